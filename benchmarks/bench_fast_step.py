"""Whole steps with `backend="pyccr"`. The networks are narrow, so that compiling and timing them takes minutes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import pyccr
from benchmarks import gan_steps, peers
from benchmarks.bench_modulate import normalized, styles_for
from benchmarks.bench_step import BASELINES
from pyccr import models

WIDTH = 64
CASES = [(network, batch_size) for network in ("ResNet", "BigGAN") for batch_size in (16, 64)]
parametrize_cases = pytest.mark.parametrize(
    ("network", "batch_size"), CASES, ids=[f"{network} of width {WIDTH}, batch {size}" for network, size in CASES]
)


def create_network(network, role, device):
    return getattr(models, network + role)(width=WIDTH).to(device)


def create_batch(network, batch_size, device):
    labels = (torch.randint(10, (batch_size,), device=device),) if network == "BigGAN" else ()
    return torch.randn(batch_size, 3, 32, 32, device=device), labels


def make_backward_step(network, input):
    def run_step():
        network(input).square().mean().backward()
        network.zero_grad()

    return run_step


@parametrize_cases
def test_folded_bcr_step(compare, device, network, batch_size):
    D, (real, labels) = create_network(network, "Discriminator", device), create_batch(network, batch_size, device)
    fake = torch.randn_like(real)
    baselines = {
        name: gan_steps.make_bcr_step(
            D, gan_steps.make_baseline_regularizer(D, score_views), real, fake, labels, is_compiled=is_compiled
        )
        for name, (score_views, is_compiled) in BASELINES.items()
    }
    folded = torch.compile(pyccr.fuse_spectral_norm(copy.deepcopy(D)), backend="pyccr", dynamic=False)
    step = gan_steps.make_bcr_step(folded, gan_steps.make_pyccr_regularizer(folded, pyccr.BCR()), real, fake, labels)
    compare("folded bCR step", step, baselines, target=1.3, samples=batch_size, memory=True)


@parametrize_cases
def test_folded_icr_step(compare, device, network, batch_size):
    G, D = (create_network(network, role, device) for role in ("Generator", "Discriminator"))
    real, labels = create_batch(network, batch_size, device)
    baselines = {
        name: gan_steps.make_baseline_icr_step(
            *copy.deepcopy((G, D)), real, score_views, labels, is_compiled=is_compiled
        )
        for name, (score_views, is_compiled) in BASELINES.items()
    }
    step = gan_steps.make_pyccr_icr_step(G, D, real, labels, backend="pyccr")
    compare("folded ICR step", step, baselines, target=1.3, samples=batch_size, memory=True)


class EagerMAdaFM(nn.Module):
    """A parametrization for a weight that is already normalized."""

    def __init__(self, weight):
        super().__init__()
        self.scale, self.shift = (nn.Parameter(style * weight.std()) for style in styles_for(weight))

    def forward(self, weight):
        return peers.best_modulate(weight, self.scale, self.shift)


@pytest.mark.parametrize("batch_size", [8], ids="GP-GAN of width 32 at 64 px, batch {}".format)
def test_folded_gan_memory(compare, device, batch_size):
    G, z = models.GPGANGenerator(size=64, width=32).to(device), torch.randn(batch_size, 256, device=device)
    baseline = copy.deepcopy(G).requires_grad_(False)
    for layer in [layer for name, layer in baseline.named_modules() if ".conv" in name]:
        modulation = EagerMAdaFM(layer.weight)
        layer.weight.copy_(normalized(layer.weight))
        parametrize.register_parametrization(layer, "weight", modulation)
        layer.bias.requires_grad_(True)
    pyccr.GANMemory(G, "*.conv?").add_task("task")
    step = make_backward_step(torch.compile(G, backend="pyccr"), z)
    baselines = {"eager mAdaFM": make_backward_step(baseline, z)}
    compare("folded GANMemory generator", step, baselines, target=1.3, samples=batch_size, memory=True)


@pytest.mark.parametrize("batch_size", [64], ids="SNDCGAN's G of width 16, batch {}".format)
def test_nothing_to_fold(compare, device, batch_size):
    G, z = models.SNDCGANGenerator(width=16).to(device), torch.randn(batch_size, 128, device=device)
    step, baseline = (make_backward_step(torch.compile(G, backend=name), z) for name in ("pyccr", "inductor"))
    compare("nothing to fold", step, {"inductor": baseline}, target=0.97, samples=batch_size)
