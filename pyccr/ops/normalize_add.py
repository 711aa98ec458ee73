"""VAT's step: scale each sample's direction to a given length and add it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyccr import backends
from pyccr.checks import check_alike, check_same_device, check_tensor, number
from pyccr.ops.dispatch import Route, register_operator, select_route
from pyccr.ops.gradients import differentiate_reference
from pyccr.reference import normalize_add as reference


class Perturbed(NamedTuple):
    x: Tensor  # the input plus the perturbation
    perturbation: Tensor


def normalize_add(x: Tensor, direction: Tensor, radius: float | Tensor) -> Perturbed:
    """x + r and r in x's dtype, where each sample of r is its `direction` at the L2 length `radius`.

    A direction may be of any size, however tiny or huge; one of zeros gives r = 0. `radius` may be a scalar tensor.
    """
    check_alike("x", x, "direction", direction)
    if x.ndim == 0:
        raise ValueError("x must have a batch axis, got a scalar")
    if direction.dtype not in (x.dtype, torch.float64):
        direction = direction.float()
    radius_factor = None
    if isinstance(radius, Tensor):
        check_tensor("radius", radius)
        check_same_device("radius", radius, "x", x)
        if radius.ndim:
            raise ValueError(f"radius must be a number or a scalar tensor, got the shape {list(radius.shape)}")
        radius_factor, radius = radius if x.dtype == torch.float64 else radius.float(), 1.0
    radius = number("radius", radius)
    route = select_route("normalize_add", (x, direction) if radius_factor is None else (x, direction, radius_factor))
    if route is Route.REFERENCE:
        return Perturbed(*reference.normalize_add(x, direction, radius if radius_factor is None else radius_factor))
    if route is Route.AUTOGRAD:
        return Perturbed(*NormalizeAdd.apply(x, direction, radius_factor, radius))
    run = _run_forward if route is Route.KERNEL else _forward_operator
    return Perturbed(*run(x, direction, radius_factor, radius))


def _select_memory_format(x: Tensor) -> torch.memory_format:
    """The kernels take dense samples, one after another and in the same layout."""
    is_channels_last = x.ndim == 4 and not x.is_contiguous() and x.stride(1) == 1
    return torch.channels_last if is_channels_last else torch.contiguous_format


def _allocate_outputs(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    x = x.contiguous(memory_format=_select_memory_format(x))
    return torch.empty_like(x), torch.empty_like(x)


def _run_forward(x: Tensor, direction: Tensor, radius_factor: Tensor | None, radius: float) -> tuple[Tensor, Tensor]:
    if not (x.is_contiguous() and direction.is_contiguous()):
        memory_format = _select_memory_format(x)
        x, direction = x.contiguous(memory_format=memory_format), direction.contiguous(memory_format=memory_format)
    outputs = torch.empty_like(x), torch.empty_like(x)
    backends.get_kernels("normalize_add", x.device).normalize_add((x, direction, radius_factor), outputs, radius)
    return outputs


def _setup_context(
    ctx: Any, outputs: Any, x: Tensor, direction: Tensor, radius_factor: Tensor | None, radius: float
) -> None:
    ctx.save_for_backward(x, direction, *([] if radius_factor is None else [radius_factor]))
    ctx.set_materialize_grads(False)
    ctx.radius = radius


def _compute_gradients(ctx: Any, *grad_outputs: Tensor | None) -> list[Tensor | None]:
    """No method differentiates the direction, so that has no kernel."""
    needs_input_grad = ctx.needs_input_grad[:3]
    if not any(needs_input_grad[1:]):
        return [grad_outputs[0], None, None]
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        gradients = differentiate_reference(
            lambda x, direction, radius=ctx.radius: reference.normalize_add(x, direction, radius),
            ctx.saved_tensors,
            grad_outputs,
            needs_input_grad,
        )
    return [gradient if create_graph or gradient is None else gradient.detach() for gradient in gradients]


class NormalizeAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, direction: Tensor, radius_factor: Tensor | None, radius: float
    ) -> tuple[Tensor, Tensor]:
        outputs = _run_forward(x, direction, radius_factor, radius)
        _setup_context(ctx, outputs, x, direction, radius_factor, radius)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_compute_gradients(ctx, *grad_outputs), None


_forward_operator = register_operator(
    "normalize_add(Tensor x, Tensor direction, Tensor? radius_factor, float radius) -> (Tensor, Tensor)",
    _run_forward,
    _allocate_outputs,
    setup_context=_setup_context,
    backward=_compute_gradients,
)
