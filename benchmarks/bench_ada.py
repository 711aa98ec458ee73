import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pyccr
from benchmarks import ada_baselines, peers
from benchmarks.cases import Images, over
from benchmarks.discriminators import MinibatchDeviation

SEED_COUNT = 8


def cycle_seeds(call):
    """A call's time depends on its draw, so each implementation cycles through the same few seeds."""
    seeds = itertools.cycle(range(SEED_COUNT))

    def run():
        torch.default_generator.manual_seed(next(seeds))
        call()

    return run


@over(
    *((64, 3, 32, 32), (32, 3, 64, 64), (16, 3, 128, 128), (8, 3, 256, 256)),
    *((37, 3, 45, 51), (24, 1, 96, 80), Images((7, 3, 181, 203), torch.bfloat16, channels_last=True)),
)
def test_ada(compare, device, images):
    x, ada = images.make(device).requires_grad_(), pyccr.ADA(p=0.6).to(device)
    # On the CPU, the static form is several times slower than the cropped one, also when it is compiled.
    baseline = (
        ada_baselines.apply_cropped_ada if device.type == "cpu" else torch.compile(ada_baselines.apply_static_ada)
    )
    compare(
        "ADA at p = 0.6, with backward",
        cycle_seeds(peers.with_backward(ada, x)),
        {
            "best eager" if device.type == "cpu" else "compile": cycle_seeds(
                peers.with_backward(lambda x: baseline(x, ada.p), x)
            )
        },
        target=15,
        samples=len(x),
        memory=True,
    )


class ResidualDownBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first = nn.Conv2d(in_channels, in_channels, 3, padding=1)
        self.second = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1)
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1, bias=False)

    def forward(self, x):
        residual = F.leaky_relu(self.second(F.leaky_relu(self.first(x), 0.2)), 0.2)
        return (residual + self.shortcut(F.avg_pool2d(x, 2))) * 0.5**0.5


def make_stylegan2_discriminator(side):
    """The layers of StyleGAN2's D at half width, without its blur filters, which would only add to its time."""
    widths = [min(16384 * 2**level // side, 512) for level in range(side.bit_length() - 2)]
    return nn.Sequential(
        *(nn.Conv2d(3, widths[0], 1), nn.LeakyReLU(0.2)),
        *itertools.starmap(ResidualDownBlock, itertools.pairwise(widths)),
        *(MinibatchDeviation(4), nn.Conv2d(513, 512, 3, padding=1), nn.LeakyReLU(0.2)),
        *(nn.Flatten(), nn.Linear(512 * 16, 512), nn.LeakyReLU(0.2), nn.Linear(512, 1)),
    )


@pytest.mark.parametrize("shape", [(4, 3, 32, 32), (1, 3, 256, 256)], ids=lambda shape: "x".join(map(str, shape)))
def test_share_of_a_discriminator_pass(compare, device, shape):
    """ADA is timed apart, because its share is smaller than the variation of D's time. 20x means 5%."""
    x, ada = torch.randn(shape, device=device, requires_grad=True), pyccr.ADA(p=0.6).to(device)
    D = make_stylegan2_discriminator(shape[2]).to(device)
    compare(
        "ADA beside a StyleGAN2 D pass",
        cycle_seeds(peers.with_backward(ada, x)),
        {"D pass": lambda: torch.autograd.grad(D(x).sum(), [x, *D.parameters()])},
        target=20,
    )
