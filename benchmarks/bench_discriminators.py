"""A bCR discriminator step for each kind of network, against separate calls and, where it is valid, one call."""

import pytest
import torch

import pyccr
from benchmarks import gan_steps
from benchmarks.discriminators import DISCRIMINATORS

# Each batch size is compiled separately, which is slow for the deep networks.
DEEP_NETWORKS = ("SNDCGAN", "ResNet-SN", "BigGAN")
CASES = [(kind, size) for kind in DISCRIMINATORS for size in ([16] if kind in DEEP_NETWORKS else [4, 32])]


def compare_bcr_step(compare, device, suite, kind, batch_size, use_r1=False):
    create_network, score_jointly = DISCRIMINATORS[kind]
    D, bcr = create_network().to(device), pyccr.BCR()
    real, fake = (torch.randn(batch_size, 3, 32, 32, device=device) for _ in range(2))
    labels = (torch.randint(10, (batch_size,), device=device),) if kind == "BigGAN" else ()
    real.requires_grad_(use_r1)

    def make_step(regularize, is_compiled=False):
        return gan_steps.make_bcr_step(D, regularize, real, fake, labels, use_r1=use_r1, is_compiled=is_compiled)

    # With pyccr's Augment, so that this baseline differs only in how it calls D.
    separate = gan_steps.make_baseline_regularizer(D, gan_steps.score_separately, bcr.augment)
    baselines = {"separate calls": make_step(separate)}
    if score_jointly is not None:
        concatenated = gan_steps.make_baseline_regularizer(D, score_jointly)
        baselines["cat"] = make_step(concatenated)
        if not use_r1:  # torch.compile does not support R1's double backward.
            baselines["compiled cat"] = make_step(concatenated, is_compiled=True)
    pyccr_step = make_step(gan_steps.make_pyccr_regularizer(D, bcr))
    compare(suite, pyccr_step, baselines, target=0.97, samples=batch_size, memory=True)


@pytest.mark.parametrize(("kind", "batch_size"), CASES, ids=[f"{kind}, batch {size}" for kind, size in CASES])
def test_discriminator_kinds(compare, device, kind, batch_size):
    compare_bcr_step(compare, device, "bCR step", kind, batch_size)


@pytest.mark.parametrize("batch_size", [4, 32], ids="batch {}".format)
def test_r1(compare, device, batch_size):
    kind = "minibatch deviation"
    compare_bcr_step(compare, device, f"bCR step with R1, {kind}", kind, batch_size, use_r1=True)
