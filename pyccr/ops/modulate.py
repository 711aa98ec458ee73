"""Per-filter normalize-and-modulate, for one layer or many in one call."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from pyccr import backends
from pyccr.checks import check_alike, check_one_device, check_same_device, check_tensor
from pyccr.ops.dispatch import Route, needs_dispatcher, register_operator, select_route
from pyccr.ops.gradients import Gradients, differentiate_reference, scatter_gradients
from pyccr.ops.memory_format import get_memory_format
from pyccr.reference import modulate as reference

# In channels_last, the kernels sum a filter's taps one by one and index an output channel in 32 bits.
_CHANNELS_LAST_MAX_WINDOW_SIZE, _CHANNELS_LAST_MAX_CHANNELS = 2**12, 2**18


def modulate(weight: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """scale * (weight - mean) / deviation + shift, in the weight's dtype.

    `scale` and `shift` have the shape of the weight's leading axes, and the statistics run over the others:
    `[Cout, Cin]` is mAdaFM's per-filter form, `[Cout]` mFiLM's per-row form.
    """
    return _modulate_layers(_validate_layer(weight, scale, shift))[0]


def modulate_many(layers: Sequence[tuple[Tensor, Tensor, Tensor]]) -> Sequence[Tensor]:
    """`modulate` of each (weight, scale, shift), all on one device."""
    if not layers:
        return []
    weights, scales, shifts = zip(*[_validate_layer(*layer) for layer in layers])
    check_one_device("layers", weights)
    return _modulate_layers((*weights, *scales, *shifts))


def _validate_layer(weight: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check_tensor("weight", weight)
    check_alike("scale", scale, "shift", shift)
    check_same_device("scale", scale, "weight", weight)
    shape, style_ndim = tuple(weight.shape), scale.ndim  # slicing a torch.Size is slow
    if style_ndim == 0 or shape[:style_ndim] != scale.shape:
        raise ValueError(
            f"scale must have the shape of the leading axes of weight {list(shape)}, got {list(scale.shape)}"
        )
    if math.prod(shape[style_ndim:]) < 2:
        raise ValueError(
            f"weight {list(shape)} with scale {list(scale.shape)} leaves under 2 values a filter, which have no "
            f"deviation; for 1x1 filters give scale and shift the shape {list(shape[:1])}"
        )
    if scale.dtype != shift.dtype or scale.dtype not in (weight.dtype, torch.float32):
        dtype = torch.promote_types(torch.promote_types(scale.dtype, shift.dtype), torch.float32)
        return weight, scale.to(dtype), shift.to(dtype)
    return weight, scale, shift


def _split_in_thirds[T](items: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
    """Autograd takes flat sequences. Those of this op hold all weights, then all scales, then all shifts."""
    layer_count = len(items) // 3
    return items[:layer_count], items[layer_count : 2 * layer_count], items[2 * layer_count :]


def _modulate_layers(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    route = select_route("modulate", tensors)
    if route is Route.AUTOGRAD:
        return Modulate.apply(*tensors)
    if route is Route.REFERENCE:
        return _run_reference(*tensors)
    return (_run_forward if route is Route.KERNEL else _forward_operator)(*_split_in_thirds(tensors))


def _run_reference(*tensors: Tensor) -> list[Tensor]:
    return list(map(reference.modulate, *_split_in_thirds(tensors)))


def _select_memory_format(weight: Tensor, scale: Tensor) -> torch.memory_format:
    if scale.ndim != 2 or weight.is_contiguous():
        return torch.contiguous_format
    _, channel_count, *window_shape = weight.shape
    if math.prod(window_shape) > _CHANNELS_LAST_MAX_WINDOW_SIZE or channel_count > _CHANNELS_LAST_MAX_CHANNELS:
        return torch.contiguous_format
    return get_memory_format(weight)


def _make_dense(tensors: Sequence[Tensor], weights: Sequence[Tensor], scales: Sequence[Tensor]) -> list[Tensor]:
    """Give each weight-shaped tensor the memory format in which the kernels take its layer's weight."""
    return [
        tensor.contiguous(memory_format=_select_memory_format(weight, scale))
        for tensor, weight, scale in zip(tensors, weights, scales)
    ]


def _allocate_outputs(weights: Sequence[Tensor], scales: Sequence[Tensor], shifts: Sequence[Tensor]) -> list[Tensor]:
    return list(map(torch.empty_like, _make_dense(weights, weights, scales)))


def _run_forward(weights: Sequence[Tensor], scales: Sequence[Tensor], shifts: Sequence[Tensor]) -> list[Tensor]:
    if not all(map(Tensor.is_contiguous, (*weights, *scales, *shifts))):
        weights = _make_dense(weights, weights, scales)
        scales, shifts = list(map(Tensor.contiguous, scales)), list(map(Tensor.contiguous, shifts))
    outputs = list(map(torch.empty_like, weights))
    backends.get_kernels("modulate", weights[0].device).modulate((weights, scales, shifts), outputs)
    return outputs


def _allocate_gradients(
    weights: Sequence[Tensor], scales: Sequence[Tensor], grad_outputs: Sequence[Tensor], needs_grad: Sequence[bool]
) -> list[Tensor]:
    grad_weights = compress(_make_dense(weights, weights, scales), needs_grad)
    return list(map(torch.empty_like, (*grad_weights, *map(Tensor.contiguous, (*scales, *scales)))))


def _run_backward(
    weights: Sequence[Tensor], scales: Sequence[Tensor], grad_outputs: Sequence[Tensor], needs_grad: Sequence[bool]
) -> list[Tensor]:
    """Return the gradients of the weights that `needs_grad` marks, of all scales, and of all shifts."""
    if not all(map(Tensor.is_contiguous, (*weights, *scales, *grad_outputs))):
        weights, grad_outputs = _make_dense(weights, weights, scales), _make_dense(grad_outputs, weights, scales)
        scales = list(map(Tensor.contiguous, scales))
    grad_weights = list(map(torch.empty_like, compress(weights, needs_grad))) if True in needs_grad else []
    grad_scales, grad_shifts = list(map(torch.empty_like, scales)), list(map(torch.empty_like, scales))
    kernels = backends.get_kernels("modulate", weights[0].device)
    kernels.modulate_backward(
        (weights, scales, grad_outputs), (scatter_gradients(grad_weights, needs_grad), grad_scales, grad_shifts)
    )
    return grad_weights + grad_scales + grad_shifts


def _save_inputs(ctx: Any, tensors: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, grad_outputs: Any, needs_input_grad: Sequence[bool]) -> Gradients:
    tensors = ctx.saved_tensors
    if torch.is_grad_enabled():
        return differentiate_reference(_run_reference, tensors, grad_outputs, needs_input_grad)
    layer_count = len(grad_outputs)
    weights, scales, used_grad_outputs, needs_weight_grad = [], [], [], []
    is_computed = [False] * len(tensors)
    for index, grad_output in enumerate(grad_outputs):
        if grad_output is not None and True in needs_input_grad[index::layer_count]:
            weights.append(tensors[index])
            scales.append(tensors[layer_count + index])
            used_grad_outputs.append(grad_output)
            needs_weight_grad.append(needs_input_grad[index])
            is_computed[index::layer_count] = needs_input_grad[index], True, True
    if not weights:
        return [None] * len(tensors)
    run = _backward_operator if needs_dispatcher(weights + scales + used_grad_outputs) else _run_backward
    return scatter_gradients(run(weights, scales, used_grad_outputs, needs_weight_grad), is_computed)


class Modulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        _save_inputs(ctx, tensors)
        return tuple(_run_forward(*_split_in_thirds(tensors)))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(_compute_gradients(ctx, grad_outputs, ctx.needs_input_grad))


def _backward_of_operator(ctx: Any, grad_outputs: Gradients) -> Sequence[Gradients]:
    needs_input_grad = [needed for flags in ctx.needs_input_grad[:3] for needed in flags]
    return _split_in_thirds(_compute_gradients(ctx, grad_outputs, needs_input_grad))


_forward_operator = register_operator(
    "modulate(Tensor[] weights, Tensor[] scales, Tensor[] shifts) -> Tensor[]",
    _run_forward,
    _allocate_outputs,
    setup_context=lambda ctx, outputs, weights, scales, shifts: _save_inputs(ctx, (*weights, *scales, *shifts)),
    backward=_backward_of_operator,
)
_backward_operator = register_operator(
    "modulate_backward(Tensor[] weights, Tensor[] scales, Tensor[] grad_outputs, bool[] needs_grad) -> Tensor[]",
    _run_backward,
    _allocate_gradients,
)
