"""Every kernel on a tensor above 2^31 elements, where a 32-bit offset would wrap. Only the last sample is not zero."""

import pytest
import torch

from pyccr import Augment, ops
from tests.ops.compare import assert_rounds_to

pytestmark = pytest.mark.slow


def huge(sample, device, grad=True):
    x = torch.zeros(2**31 // sample.numel() + 2, *sample.shape, dtype=torch.bfloat16, device=device)
    x[-1] = sample
    return x.requires_grad_(grad)


def last(x):
    return x[-1:].detach().double().requires_grad_()


def test_augment(device):
    x, augment = huge(torch.randn(3, 64, 64), device), Augment.from_policy("color,translation,cutout")
    draw, small = augment.draw(x), last(x)
    output, exact = augment(x, draw), augment(small, draw[-1:])
    assert_rounds_to(output[-1:], exact)
    assert_rounds_to(torch.autograd.grad(output, x, x)[0][-1:], torch.autograd.grad(exact, small, small)[0])


def test_l2_consistency(device):
    x = huge(torch.randn(4096), device)
    loss = ops.l2_consistency(x, x.new_zeros(1, 4096).expand_as(x))
    assert_rounds_to(loss, last(x).square().sum() / x.numel())
    assert_rounds_to(torch.autograd.grad(loss, x)[0][-1:], 2 * last(x) / x.numel())


@pytest.mark.parametrize(("shape", "axes"), [((512, 3, 3), 2), ((4096,), 1)])
def test_modulate(device, shape, axes):
    weight = huge(torch.randn(shape), device, grad=False)
    style = weight.new_ones(weight.shape[:axes]).requires_grad_()
    small = last(style)
    output, exact = ops.modulate(weight, style, style.detach()), ops.modulate(last(weight), small, small.detach())
    assert_rounds_to(output[-1:], exact)
    assert_rounds_to(
        torch.autograd.grad(output, style, weight)[0][-1:], torch.autograd.grad(exact, small, last(weight))[0]
    )


def test_modulate_with_a_filter_above_32_bits(device):
    pattern = torch.tensor([1.0, 2.0, 3.0, 4.0], device=device)
    weight = pattern.bfloat16().repeat(1, 2**30 + 1)
    output = ops.modulate(weight, torch.ones(1, device=device), torch.zeros(1, device=device))
    for part in output[0, :4], output[0, -4:]:
        assert_rounds_to(part, (pattern.double() - 2.5) / 1.25**0.5)


def test_spectral_norm(device):
    weight = huge(torch.rand(4096), device)
    u, v, small = weight.new_ones(len(weight)), weight.new_ones(4096), last(weight)
    (output,), (exact,) = (
        ops.spectral_norm([(weight, u, v)]).weights,
        ops.spectral_norm([(small, last(u), v.double())]).weights,
    )
    assert_rounds_to(output[-1:], exact)
    upstream = output.detach()
    upstream[-1].normal_()
    assert_rounds_to(
        torch.autograd.grad(output, weight, upstream)[0][-1:], torch.autograd.grad(exact, small, last(upstream))[0]
    )


def test_softmax_losses(device):
    logits = huge(torch.randn(1000), device)
    uniform, small = logits.new_zeros(1, 1000), last(logits)
    loss, exact = (
        ops.softmax_mse(logits, uniform.expand_as(logits)),
        ops.softmax_mse(small, uniform.double()) / len(logits),
    )
    assert_rounds_to(loss, exact)
    assert_rounds_to(torch.autograd.grad(loss, logits)[0][-1:], torch.autograd.grad(exact, small)[0])


def test_normalize_add(device):
    x = huge(torch.randn(4096), device, grad=False)
    for result, exact in zip(ops.normalize_add(x, x, 3), ops.normalize_add(last(x), last(x), 3)):
        assert_rounds_to(result[-1:], exact)


def test_temporal_ensemble(device):
    table, logits = torch.zeros(2**31 // 1000 + 2, 1000, device=device), torch.randn(1, 1000, device=device)
    ops.temporal_ensemble(table, logits, torch.tensor([len(table) - 1]), 0.6)
    assert_rounds_to(table[-1:], 0.4 * logits.double().softmax(1))
    assert table.count_nonzero() == 1000
