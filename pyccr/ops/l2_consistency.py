"""Means of squared differences: any number of weighted terms in one launch, and their gradients in one more."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyccr import backends
from pyccr.checks import check_alike, check_one_device
from pyccr.ops.dispatch import Route, needs_dispatcher, register_operator, select_route
from pyccr.ops.gradients import Gradients, differentiate_reference, scatter_gradients
from pyccr.reference import l2_consistency as reference

_ATEN_MSE_MAX_NUMEL = 8192  # up to here, torch's own op takes less time than any autograd Function written in Python


class L2Terms(NamedTuple):
    total: Tensor  # the weighted sum
    means: Tensor  # one a pair, unweighted and detached


def l2_consistency(a: Tensor, b: Tensor) -> Tensor:
    """mean((a - b)^2) in fp32, or in float64 for float64 inputs. Both sides get a gradient; empty inputs give 0."""
    a, b = _validate_pair(a, b)
    if (
        a.dtype is torch.float32
        and not torch.compiler.is_compiling()
        and 0 < a.numel() <= _ATEN_MSE_MAX_NUMEL
        and not backends.is_emulating_gpu()
    ):
        # F.mse_loss's mean, without a second round of checks.
        return torch._C._nn.mse_loss(a, b, 1)  # type: ignore[arg-type]
    return _compute_terms((a,), (b,), (1.0,), False)[0]


def l2_terms(pairs: Sequence[tuple[Tensor, Tensor]], weights: Sequence[float | Tensor]) -> L2Terms:
    """`l2_consistency` of each pair, and the weighted sum. A weight may be a scalar tensor, which a graph follows."""
    if not pairs or len(pairs) != len(weights):
        raise ValueError(f"pairs and weights must be as many and not empty, got {len(pairs)} and {len(weights)}")
    a_tensors, b_tensors = zip(*[_validate_pair(a, b) for a, b in pairs])
    check_one_device("pairs", a_tensors)
    if any(isinstance(weight, Tensor) for weight in weights):
        return _compute_terms_with_tensor_weights(a_tensors, b_tensors, weights)
    total, means = _compute_terms(a_tensors, b_tensors, [float(weight) for weight in weights], True)
    return L2Terms(total, means.detach())


def _compute_terms_with_tensor_weights(
    a_tensors: Sequence[Tensor], b_tensors: Sequence[Tensor], weights: Sequence[float | Tensor]
) -> L2Terms:
    for index, weight in enumerate(weights):
        if isinstance(weight, Tensor) and weight.ndim:
            raise ValueError(
                f"weights[{index}] must be a number or a scalar tensor, got the shape {list(weight.shape)}"
            )
    means = torch.stack([l2_consistency(a, b) for a, b in zip(a_tensors, b_tensors)])
    factors = [weight.to(means) if isinstance(weight, Tensor) else means.new_full((), weight) for weight in weights]
    return L2Terms((means * torch.stack(factors)).sum(), means.detach())


def _validate_pair(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    check_alike("a", a, "b", b)
    if a.dtype == b.dtype:
        return a, b
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype), b.to(dtype)


def _compute_terms(
    a_tensors: Sequence[Tensor], b_tensors: Sequence[Tensor], weights: Sequence[float], return_means: bool
) -> Sequence[Tensor]:
    tensors = (*a_tensors, *b_tensors)
    route = select_route("l2_consistency", tensors)
    if route is Route.AUTOGRAD:
        return L2Consistency.apply(weights, return_means, *tensors)
    if route is Route.REFERENCE:
        return reference.l2_terms(a_tensors, b_tensors, weights)
    return (_run_forward if route is Route.KERNEL else _forward_operator)(a_tensors, b_tensors, weights, return_means)


def _get_sample_strides(tensor: Tensor) -> list[int] | None:
    """The strides within a sample (a slice of axis 0), if it fills its memory without gaps."""
    strides, dense_stride = [0] * (tensor.ndim - 1), 1
    for dim in sorted(range(1, tensor.ndim), key=tensor.stride):
        if tensor.shape[dim] != 1 and tensor.stride(dim) != dense_stride:
            return None
        strides[dim - 1] = dense_stride
        dense_stride *= tensor.shape[dim]
    return strides


def _allocate_dense(tensor: Tensor) -> Tensor:
    """Samples laid out as the tensor's where those are dense, with no gaps between them."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return torch.empty_like(tensor)
    strides = _get_sample_strides(tensor)
    if strides is None:
        return tensor.new_empty(tensor.shape)
    return tensor.new_empty_strided(tensor.shape, [tensor.numel() // tensor.shape[0], *strides])


def _make_pair_dense(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels take any stride between samples, but dense samples that have the same layout in `a` and `b`."""
    if a.stride() == b.stride() and (a.is_contiguous() or a.is_contiguous(memory_format=torch.channels_last)):
        return a, b
    if _get_sample_strides(a) is None:
        a = _allocate_dense(b).copy_(a)
    if _get_sample_strides(b) is None or any(
        size > 1 and a_stride != b_stride
        for size, a_stride, b_stride in zip(a.shape[1:], a.stride()[1:], b.stride()[1:])
    ):
        b = _allocate_dense(a).copy_(b)
    return a, b


def _make_pairs_dense(a_tensors: Sequence[Tensor], b_tensors: Sequence[Tensor]) -> Sequence[Sequence[Tensor]]:
    if all(map(Tensor.is_contiguous, (*a_tensors, *b_tensors))):
        return a_tensors, b_tensors
    return list(zip(*map(_make_pair_dense, a_tensors, b_tensors)))


def _allocate_outputs(
    a_tensors: Sequence[Tensor], b_tensors: Sequence[Tensor], weights: Sequence[float], return_means: bool
) -> list[Tensor]:
    total = a_tensors[0].new_empty(size=(), dtype=torch.float32)
    return [total, total.new_empty(len(weights))] if return_means else [total]


def _run_forward(
    a_tensors: Sequence[Tensor], b_tensors: Sequence[Tensor], weights: Sequence[float], return_means: bool
) -> list[Tensor]:
    a_tensors, b_tensors = _make_pairs_dense(a_tensors, b_tensors)
    outputs = _allocate_outputs(a_tensors, b_tensors, weights, return_means)
    kernels = backends.get_kernels("l2_consistency", outputs[0].device)
    kernels.l2_consistency((a_tensors, b_tensors), (outputs[0], outputs[1] if return_means else None), weights)
    return outputs


def _allocate_gradients(
    a_tensors: Sequence[Tensor],
    b_tensors: Sequence[Tensor],
    grad_total: Tensor,
    weights: Sequence[float],
    needs_input_grad: Sequence[bool],
) -> list[Tensor]:
    a_tensors, b_tensors = _make_pairs_dense(a_tensors, b_tensors)
    return list(map(_allocate_dense, compress((*a_tensors, *b_tensors), needs_input_grad)))


def _run_backward(
    a_tensors: Sequence[Tensor],
    b_tensors: Sequence[Tensor],
    grad_total: Tensor,
    weights: Sequence[float],
    needs_input_grad: Sequence[bool],
) -> list[Tensor]:
    """Return the gradients that `needs_input_grad` marks among all of `a_tensors` and then all of `b_tensors`."""
    a_tensors, b_tensors = _make_pairs_dense(a_tensors, b_tensors)
    gradients = list(map(_allocate_dense, compress((*a_tensors, *b_tensors), needs_input_grad)))
    outputs, pair_count = scatter_gradients(gradients, needs_input_grad), len(weights)
    kernels = backends.get_kernels("l2_consistency", grad_total.device)
    kernels.l2_consistency_backward(
        (a_tensors, b_tensors, grad_total), (outputs[:pair_count], outputs[pair_count:]), weights
    )
    return gradients


def _save_context(ctx: Any, tensors: Sequence[Tensor], weights: Sequence[float]) -> None:
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    ctx.weights = weights


def _compute_gradients(ctx: Any, grad_total: Tensor | None, needs_input_grad: Sequence[bool]) -> Gradients:
    if grad_total is None:
        return [None] * len(needs_input_grad)
    tensors, weights, pair_count = ctx.saved_tensors, ctx.weights, len(ctx.weights)
    if torch.is_grad_enabled():
        return differentiate_reference(
            lambda *aliases: reference.l2_terms(aliases[:pair_count], aliases[pair_count:], weights),
            tensors,
            [grad_total],
            needs_input_grad,
        )
    run = _backward_operator if needs_dispatcher((*tensors, grad_total)) else _run_backward
    gradients = run(tensors[:pair_count], tensors[pair_count:], grad_total, weights, needs_input_grad)
    return scatter_gradients(gradients, needs_input_grad)


class L2Consistency(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Sequence[float], return_means: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        _save_context(ctx, tensors, weights)
        return tuple(_run_forward(tensors[: len(weights)], tensors[len(weights) :], weights, return_means))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_compute_gradients(ctx, grad_outputs[0], ctx.needs_input_grad[2:])


def _backward_of_operator(ctx: Any, grad_outputs: Gradients) -> Sequence[Gradients]:
    needs_a_grad, needs_b_grad = ctx.needs_input_grad[:2]
    gradients = _compute_gradients(ctx, grad_outputs[0], [*needs_a_grad, *needs_b_grad])
    return gradients[: len(needs_a_grad)], gradients[len(needs_a_grad) :]


_forward_operator = register_operator(
    "l2_consistency(Tensor[] a_tensors, Tensor[] b_tensors, float[] weights, bool return_means) -> Tensor[]",
    _run_forward,
    _allocate_outputs,
    setup_context=lambda ctx, outputs, a_tensors, b_tensors, weights, return_means: _save_context(
        ctx, (*a_tensors, *b_tensors), weights
    ),
    backward=_backward_of_operator,
)
_backward_operator = register_operator(
    "l2_consistency_backward(Tensor[] a_tensors, Tensor[] b_tensors, Tensor grad_total, float[] weights, "
    "bool[] needs_input_grad) -> Tensor[]",
    _run_backward,
    _allocate_gradients,
)
