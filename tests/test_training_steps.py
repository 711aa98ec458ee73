"""Whole training steps on the kernels give the losses and gradients of the reference."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F

import pyccr
from pyccr import backends, models
from tests.ops.compare import KernelCalls


def compute_bcr_step(discriminator, real, fake):
    augment = pyccr.Augment(cutout=0.5, brightness=1, saturation=1, contrast=1)
    result = pyccr.BCR(augment=augment)(discriminator, real, fake)
    loss = F.softplus(-result.real).mean() + F.softplus(result.fake).mean() + result.penalty
    return [loss, result.penalty, *torch.autograd.grad(loss, [fake, *discriminator.parameters()])]


def compute_memory_step(generator, real, latents):
    loss = pyccr.ops.l2_consistency(generator(latents), real)
    return [loss, *torch.autograd.grad(loss, [p for p in generator.parameters() if p.requires_grad])]


def assert_step_matches_reference(compute_step, network, inputs, expected_kernels):
    """Return the largest error, relative to each tensor's norm."""

    def run_step(context):
        torch.manual_seed(1)
        with context, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return compute_step(copy.deepcopy(network), *inputs)

    kernel_calls = KernelCalls()
    run_step(kernel_calls)
    assert expected_kernels <= set(kernel_calls.names)
    pairs = zip(run_step(contextlib.nullcontext()), run_step(backends.reference_only()), strict=True)
    error = max(((actual - expected).norm() / expected.norm()).item() for actual, expected in pairs)
    assert error < 1e-3  # rounding may move an activation across a leaky ReLU's kink
    return error


def assert_bcr_step_matches_reference(real, fake):
    discriminator = pyccr.fuse_spectral_norm(models.SNDCGANDiscriminator(width=8)).to(real.device)
    kernels = {"paired_batch", "paired_batch_adjoint", "spectral_norm", "spectral_norm_backward", "l2_consistency"}
    return assert_step_matches_reference(compute_bcr_step, discriminator, (real, fake.requires_grad_()), kernels)


def assert_memory_step_matches_reference(real):
    generator = models.GPGANGenerator(z_dim=16, size=32, width=8).to(real.device)
    pyccr.GANMemory(generator).add_task("images")
    inputs = real, torch.randn(len(real), 16, device=real.device)
    return assert_step_matches_reference(compute_memory_step, generator, inputs, {"modulate", "modulate_backward"})


@pytest.fixture
def images(device):
    return torch.rand(2, 8, 3, 32, 32, device=device) * 2 - 1


def test_bcr_step(images):
    assert_bcr_step_matches_reference(*images)


def test_gan_memory_step(images):
    assert_memory_step_matches_reference(images[0])
