"""The host time that the paired pass adds to a bare joint call, and the peak memory of one side at a time.

Run `python -m benchmarks.pairing_overhead`. The networks are tiny, so that their time is the host's.
"""

import functools
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import pyccr
from benchmarks.conftest import peak_bytes
from benchmarks.discriminators import MinibatchDeviation
from benchmarks.gan_steps import LAMBDA_BCR, compute_hinge_loss
from pyccr import models, ops

WIDTH, SIDE, BATCH_SIZE, ROUND_COUNT = 4, 32, 4, 40


class EqualizedConv2d(nn.Conv2d):
    """StyleGAN2's convolution, with a gain at run time and an optional activation."""

    def __init__(self, in_channels, kernel_size, stride=1, has_activation=True):
        super().__init__(in_channels, WIDTH, kernel_size, stride, kernel_size // 2, bias=has_activation)
        self.gain, self.has_activation = (in_channels * kernel_size**2) ** -0.5, has_activation
        nn.init.normal_(self.weight)

    def forward(self, x):
        x = F.conv2d(x, self.weight * self.gain, self.bias, self.stride, self.padding)
        return F.leaky_relu(x, 0.2) * 2**0.5 if self.has_activation else x


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(EqualizedConv2d(WIDTH, 3), EqualizedConv2d(WIDTH, 3, stride=2))
        self.shortcut = EqualizedConv2d(WIDTH, 1, stride=2, has_activation=False)

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)) * 0.5**0.5


def make_stylegan2_discriminator(group_size=4):
    body = EqualizedConv2d(3, 1), ResidualBlock(), ResidualBlock(), ResidualBlock()
    head = nn.Flatten(), nn.Linear(16 * WIDTH, WIDTH), nn.LeakyReLU(0.2), nn.Linear(WIDTH, 1)
    return nn.Sequential(*body, MinibatchDeviation(group_size), EqualizedConv2d(WIDTH + 1, 3), *head)


# name: (constructor, layout)
DISCRIMINATORS = {
    "SNDCGAN": (lambda: models.SNDCGANDiscriminator(WIDTH, SIDE), "concat"),
    "SNDCGAN, fused": (lambda: pyccr.fuse_spectral_norm(models.SNDCGANDiscriminator(WIDTH, SIDE)), "concat"),
    "StyleGAN2": (make_stylegan2_discriminator, "interleave"),
}


def call_jointly(D, real, fake, augment, layout):
    """bCR from the fused ops and one unchecked call."""
    scores = D(ops.paired_batch(real, fake, augment, interleave=layout == "interleave"))
    scores = scores.unflatten(0, (-1, 4)).unbind(1) if layout == "interleave" else scores.chunk(4)
    return scores[0], scores[1], ops.l2_terms([scores[0::2], scores[1::2]], [LAMBDA_BCR] * 2).total


def time_step(regularize):
    start = time.process_time()
    real_scores, fake_scores, penalty = regularize()[:3]
    if torch.is_grad_enabled():
        (compute_hinge_loss(real_scores, fake_scores) + penalty).backward()
    return time.process_time() - start


def measure_time_ratios(D, layout):
    """Return the bare call's seconds, and the median ratios of a verified and a declared step to it."""
    real, fake = torch.randn(2, BATCH_SIZE, 3, SIDE, SIDE)
    steps = [functools.partial(call_jointly, D, real, fake, pyccr.Augment(), layout)]
    steps += [functools.partial(pyccr.BCR(pair=pair), D, real, fake) for pair in (True, layout)]
    rounds = [[statistics.median(time_step(step) for _ in range(5)) for step in steps] for _ in range(ROUND_COUNT)]
    ratios = [statistics.median(seconds[index] / seconds[0] for seconds in rounds) for index in (1, 2)]
    return statistics.median(seconds[0] for seconds in rounds), *ratios


def measure_memory_ratio(D, layout):
    """Return the peak memory of one side at a time over that of one call."""
    bcr, (real, fake) = pyccr.BCR(pair=layout), torch.randn(2, 8 * BATCH_SIZE, 3, SIDE, SIDE)

    def measure_peak_bytes(*calls):
        return peak_bytes(lambda: [bcr(D, *sides).penalty.backward() for sides in calls], real.device)

    return measure_peak_bytes((real, None), (None, fake)) / measure_peak_bytes((real, fake))


def measure_unpairable_ratio():
    """Return the time of a step whose D cannot be paired, over that with pair=False."""
    D, (real, fake) = make_stylegan2_discriminator(group_size=None), torch.randn(2, BATCH_SIZE, 3, SIDE, SIDE)
    steps = [functools.partial(pyccr.BCR(pair=pair), D, real, fake) for pair in (False, True)]
    rounds = [[statistics.median(time_step(step) for _ in range(3)) for step in steps] for _ in range(ROUND_COUNT // 2)]
    return statistics.median(checked / unchecked for unchecked, checked in rounds)


def main():
    torch.set_num_threads(1)
    for name, (make_discriminator, layout) in DISCRIMINATORS.items():
        D = make_discriminator()
        for mode in torch.enable_grad, torch.no_grad:
            with mode():
                seconds, verified, declared = measure_time_ratios(D, layout)
            ratios = f"verified {verified:.2f}x, {layout} {declared:.2f}x"
            print(f"{name}, {mode.__name__}: bare call {seconds * 1e3:.2f} ms, {ratios}")
        print(f"{name}: one side at a time needs {measure_memory_ratio(D, layout):.2f}x the memory")
    print(f"ProGAN, which cannot be paired: {measure_unpairable_ratio():.2f}x the time of pair=False")


if __name__ == "__main__":
    main()
