"""Layouts, and the comparison of an op with its float64 reference."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def permuted(x):
    order = list(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def sliced(x):
    return x.new_zeros([2 * n + 1 for n in x.shape])[(slice(1, None, 2),) * x.ndim].copy_(x)


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x,
    "permuted": permuted,
    "sliced": sliced,
    "every_other_sample": lambda x: torch.stack([x, x], 1)[:, 1] if x.ndim else x,
    "expanded": lambda x: x[..., :1].expand(x.shape) if x.ndim else x,
}


def assert_rounds_to(actual, exact):
    """Within a few roundings of fp32 arithmetic at the tensor's scale, plus one of the result's own dtype."""
    finite = exact[exact.isfinite()]
    scale = finite.abs().max().item() if finite.numel() else 0.0
    own = torch.finfo(actual.dtype)
    atol = 4e-6 * scale + own.smallest_normal * own.eps
    torch.testing.assert_close(actual.double().cpu(), exact.cpu(), rtol=own.eps, atol=atol, equal_nan=True)


def assert_equals_reference(op, inputs, upstream_layout="contiguous"):
    """Outputs and gradients against the same op in float64, which always runs the reference."""
    exact_inputs = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    output, exact = op(*inputs), op(*exact_inputs)
    assert_rounds_to(output, exact)
    upstream = LAYOUTS[upstream_layout](torch.randn(output.shape, device=output.device).to(output.dtype))
    gradients = torch.autograd.grad(output, [x for x in inputs if x.requires_grad], upstream)
    exact_gradients = torch.autograd.grad(exact, [x for x in exact_inputs if x.requires_grad], upstream.double())
    for gradient, exact_gradient in zip(gradients, exact_gradients, strict=True):
        assert_rounds_to(gradient, exact_gradient)
    return output


def assert_higher_derivatives_match(op, inputs):
    """Second and third derivatives in fp32 against float64."""

    def derivatives(tensors):
        value, results = op(*tensors), []
        for _ in range(3):
            gradients = torch.autograd.grad(value.sin().sum(), tensors, create_graph=True, materialize_grads=True)
            results += gradients
            value = torch.cat([gradient.flatten() for gradient in gradients]) / 10
        return results

    for actual, exact in zip(derivatives(inputs), derivatives([x.detach().double().requires_grad_() for x in inputs])):
        torch.testing.assert_close(actual.double(), exact, rtol=1e-4, atol=1e-4 * exact.abs().max().item())


class KernelCalls(TorchDispatchMode):
    """Records each call of a pyccr kernel as (operator, arguments)."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "pyccr":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))

    @property
    def names(self):
        return [func.__name__.split(".")[0] for func, _ in self.calls]
