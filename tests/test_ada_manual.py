"""Runs the code in docs/ada.md."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pyccr
from tests.commands import ROOT


def run_section(heading, **names):
    sections = re.split(r"^#+ (.*)\n", (ROOT / "docs" / "ada.md").read_text(), flags=re.MULTILINE)
    names |= {"pyccr": pyccr, "torch": torch, "F": F}
    for block in re.findall(r"```python\n(.*?)```", sections[sections.index(heading) + 1], re.DOTALL):
        exec(block, names)
    return names


def assert_has_gradient(loss, tensor):
    (gradient,) = torch.autograd.grad(loss, tensor)
    assert gradient.isfinite().all() and gradient.any()


class ConditionalDiscriminator(nn.Module):
    def __init__(self, input_size):
        super().__init__()
        self.hidden, self.head = nn.Linear(input_size, 8), nn.Linear(8, 1)

    def forward(self, x, *conditions):
        return self.head(self.hidden(x.flatten(1)).tanh()) + sum(c.reshape(len(x), -1).sum(1, True) for c in conditions)


def test_first_example():
    D, G = ConditionalDiscriminator(192), nn.Sequential(nn.Linear(4, 192), nn.Unflatten(1, (3, 8, 8)))
    inputs = {"D": D, "G": G, "real": torch.randn(5, 3, 8, 8), "z": torch.randn(5, 4)}
    ada = run_section("Adaptive discriminator augmentation", **inputs)["ada"]
    assert ada.pending_update_count == 1 and all(p.grad.any() for p in [*D.parameters(), *G.parameters()])


def test_stylegan2_ada():
    names, D = run_section("Replacing AugmentPipe in StyleGAN2-ADA"), ConditionalDiscriminator(768)
    real, fake, c = torch.randn(4, 3, 16, 16), torch.randn(4, 3, 16, 16, requires_grad=True), torch.empty(4, 0)
    D.head.bias.data.fill_(5)
    names["ada"].p = 0.5
    for function in ("compute_discriminator_loss", "compute_discriminator_loss_with_bcr") * 2:
        assert_has_gradient(names[function](D, real, c, fake, c), D.hidden.weight)
    assert_has_gradient(names["compute_r1_loss"](D, real, c), D.hidden.weight)
    assert_has_gradient(names["compute_generator_loss"](D, fake, c), fake)
    assert names["ada"].p.item() == pytest.approx(0.5 + 16 / 500_000, abs=1e-7)


@pytest.mark.parametrize("uses_ada", [False, True])
def test_tokenizer(uses_ada):
    names = run_section("A tokenizer's discriminator")
    if uses_ada:
        names["bcr"].adversarial_augment = pyccr.ADA(p=0.5)
    backbone, head = nn.Conv2d(3, 6, 4, 4).requires_grad_(False), nn.utils.spectral_norm(nn.Conv1d(6, 1, 1))
    D = nn.Sequential(backbone, nn.Flatten(2), nn.GELU(), head, nn.Flatten())
    images, reconstructions = torch.randn(4, 3, 16, 16), torch.randn(4, 3, 16, 16, requires_grad=True)
    assert_has_gradient(names["compute_discriminator_loss"](D, images, reconstructions), head.weight_orig)
    assert_has_gradient(names["compute_tokenizer_loss"](D, reconstructions.detach(), reconstructions), reconstructions)


@pytest.mark.parametrize("shape", [(4, 3, 5), (4, 2, 3, 5)], ids=str)
def test_approximate_r1_is_close_to_r1(shape):
    names, D = run_section("Approximate R1 on latents"), ConditionalDiscriminator(torch.Size(shape).numel())
    real, fake = torch.randn(2, 4000, *shape)
    conditions = torch.rand(4000), torch.randn(4000, 7, 2)
    loss = names["compute_discriminator_loss"](D, real, fake, *conditions)
    real_logits = D(real.requires_grad_(), *conditions)
    penalty = loss - F.softplus(-real_logits).mean() - F.softplus(D(fake, *conditions)).mean()
    exact = torch.autograd.grad(real_logits.sum(), real)[0].square().sum() / len(real) * names["gamma"] / 2
    assert penalty.item() == pytest.approx(exact.item(), rel=0.1)


def test_warp_example():
    real = torch.arange(33.0).expand(1, 1, 33, 33)
    sheared = run_section("The warp", real=real)["sheared"]
    assert sheared[0, 0, [8, 16, 24], 16].tolist() == pytest.approx([14, 16, 18], abs=0.1)
