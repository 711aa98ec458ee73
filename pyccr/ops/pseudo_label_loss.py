"""FixMatch's threshold, pseudo-labels, cross-entropy and mask rate in one op."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyccr import backends, checks
from pyccr.ops.dispatch import Route, needs_dispatcher, register_operator, select_route
from pyccr.ops.gradients import differentiate_reference
from pyccr.ops.softmax_losses import check_class_axis, has_saved_statistics
from pyccr.reference import pseudo_label_loss as reference

_MAX_CLASSES = 2**24  # the kernels hold a label in a float32
_MIN_TEMPERATURE = 1e-6


class PseudoLabelResult(NamedTuple):
    loss: Tensor
    confidence_mask: Tensor  # bool, with the shape of the logits less their class axis
    mask_rate: Tensor  # the fraction of `confidence_mask` that is True


def validate_temperature(name: str, value: object) -> float | None:
    return None if value is None else checks.number(name, value, low=_MIN_TEMPERATURE)


def pseudo_label_loss(
    logits: Tensor,
    target_logits: Tensor,
    threshold: float = 0.95,
    temperature: float | None = None,
    weights: Tensor | None = None,
) -> PseudoLabelResult:
    """The cross-entropy against the target's prediction, summed over the confident rows and divided by all rows.

    Args:
        logits: `[N, K]`, or `[N, K, ...]` with a row for each position.
        target_logits: Of the same shape. They get no gradient.
        threshold: A row is confident if its largest target probability is at least this.
        temperature: None takes the most probable class as the label. A number takes
            `softmax(target_logits / temperature)`, as UDA does with 0.4.
        weights: A factor for each row's loss, `[N]` or `[N, ...]`.

    Returns:
        The loss in fp32 (float64 for float64 inputs), the mask of the confident rows, and their fraction.

    Example:
        >>> target_logits = torch.tensor([[9.0, 0.0], [0.1, 0.0]])
        >>> pseudo_label_loss(torch.zeros(2, 2), target_logits).confidence_mask
        tensor([ True, False])
    """
    checks.check_alike("logits", logits, "target_logits", target_logits)
    check_class_axis(logits)
    threshold = checks.fraction("threshold", threshold)
    temperature = validate_temperature("temperature", temperature) or 0.0
    tensors = [logits, target_logits.detach() if target_logits.requires_grad else target_logits]
    row_shape = (logits.shape[0], *logits.shape[2:])
    if weights is not None:
        checks.check_tensor("weights", weights)
        checks.check_same_device("weights", weights, "logits", logits)
        if weights.shape != row_shape:
            raise ValueError(f"weights must be {list(row_shape)}, a value for each row, got {list(weights.shape)}")
        tensors.append(weights)
    route = select_route("pseudo_label_loss", tensors)
    if route is Route.REFERENCE or logits.shape[1] > _MAX_CLASSES or (weights is not None and weights.requires_grad):
        if any(tensor.dtype == torch.float64 for tensor in tensors):
            logits, target_logits = logits.double(), target_logits.double()
        mask = reference.compute_confidence_mask(target_logits, threshold)
        loss = reference.compute_loss(logits, target_logits, mask, weights, temperature)
        return PseudoLabelResult(loss, mask, mask.sum().to(loss.dtype) / max(mask.numel(), 1))
    logits, target = (logits.flatten(2), tensors[1].flatten(2)) if len(row_shape) > 2 else tensors[:2]
    weights = None if weights is None else weights.float().flatten().contiguous()
    run = PseudoLabelLoss.apply if route is Route.AUTOGRAD else _run_forward if route is Route.KERNEL else _operator
    loss, mask, mask_rate = run(logits, target, weights, threshold, temperature)[:3]
    return PseudoLabelResult(loss, mask.view(row_shape) if len(row_shape) > 1 else mask, mask_rate)


def _allocate_outputs(
    logits: Tensor, target: Tensor, weights: Tensor | None, threshold: float, temperature: float
) -> list[Tensor]:
    """The loss, the mask, its rate, and each row's state for the backward (see kernels/pseudo_label_formulas.py)."""
    loss, row_count = logits.new_empty(size=(), dtype=torch.float32), logits.numel() // logits.shape[1]
    row_state = loss.new_empty((5 if has_saved_statistics(logits) else 1, row_count))
    return [loss, loss.new_empty(row_count, dtype=torch.bool), torch.empty_like(loss), row_state]


def _run_forward(
    logits: Tensor, target: Tensor, weights: Tensor | None, threshold: float, temperature: float
) -> list[Tensor]:
    outputs = loss, mask, mask_rate, row_state = _allocate_outputs(logits, target, weights, threshold, temperature)
    backends.get_kernels("pseudo_label_loss", logits.device).pseudo_label_loss(
        (logits, target, weights), (loss, mask.view(torch.uint8), mask_rate, row_state), threshold, temperature
    )
    return outputs


def _allocate_gradient(
    logits: Tensor, target: Tensor, weights: Tensor | None, row_state: Tensor, grad_loss: Tensor, temperature: float
) -> list[Tensor]:
    return [torch.empty_like(logits)]


def _run_backward(
    logits: Tensor, target: Tensor, weights: Tensor | None, row_state: Tensor, grad_loss: Tensor, temperature: float
) -> list[Tensor]:
    grad_logits = torch.empty_like(logits)
    backends.get_kernels("pseudo_label_loss", logits.device).pseudo_label_loss_backward(
        (logits, target, weights, row_state, grad_loss), (grad_logits,), temperature
    )
    return [grad_logits]


def _setup_context(
    ctx: Any,
    outputs: Sequence[Tensor],
    logits: Tensor,
    target: Tensor,
    weights: Tensor | None,
    threshold: float,
    temperature: float,
) -> None:
    ctx.save_for_backward(logits, target, weights, outputs[3])
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)
    ctx.temperature = temperature


def _compute_gradient(ctx: Any, grad_loss: Tensor | None) -> Tensor | None:
    if grad_loss is None:
        return None
    logits, target, weights, row_state = ctx.saved_tensors
    if torch.is_grad_enabled():
        mask = (row_state[0] >= 0).view(logits.shape[0], *logits.shape[2:])
        row_weights = None if weights is None else weights.view(mask.shape)
        return differentiate_reference(
            lambda alias: [reference.compute_loss(alias, target, mask, row_weights, ctx.temperature)],
            [logits],
            [grad_loss],
            [True],
        )[0]
    run = _backward_operator if needs_dispatcher((logits, target, grad_loss)) else _run_backward
    return run(logits, target, weights, row_state, grad_loss, ctx.temperature)[0]


class PseudoLabelLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        outputs = _run_forward(*inputs)
        _setup_context(ctx, outputs, *inputs)
        return tuple(outputs[:3])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return _compute_gradient(ctx, grad_outputs[0]), None, None, None, None


_operator = register_operator(
    "pseudo_label_loss(Tensor logits, Tensor target, Tensor? weights, float threshold, float temperature) -> Tensor[]",
    _run_forward,
    _allocate_outputs,
    setup_context=_setup_context,
    backward=lambda ctx, grad_outputs: [_compute_gradient(ctx, grad_outputs[0])],
)
_backward_operator = register_operator(
    "pseudo_label_loss_backward(Tensor logits, Tensor target, Tensor? weights, Tensor row_state, Tensor grad_loss, "
    "float temperature) -> Tensor[]",
    _run_backward,
    _allocate_gradient,
)
