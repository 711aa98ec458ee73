"""Losses on the softmax of logits `[N, K]` or `[N, K, ...]`. The backward recomputes the probabilities.

Each is fp32, or float64 for float64 inputs, and 0 for an empty batch. Further axes are averaged like the batch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyccr import backends
from pyccr.checks import check_alike, check_tensor
from pyccr.ops.dispatch import Route, needs_dispatcher, register_operator, select_route
from pyccr.ops.gradients import Gradients, differentiate_reference, scatter_gradients
from pyccr.reference import softmax_losses as reference
from pyccr.reference.softmax_losses import ENTROPY, KL, MSE

# Longer rows do not fit in a GPU program's registers, so its forward saves statistics for an elementwise backward.
_SHORT_ROW_MAX_CLASSES = 1024


def softmax_mse(logits: Tensor, target_logits: Tensor) -> Tensor:
    """The squared difference of the probabilities, averaged over samples and classes. Both sides get a gradient."""
    check_alike("logits", logits, "target_logits", target_logits)
    return compute_softmax_loss(MSE, logits, target_logits)


def softmax_kl(logits: Tensor, target_logits: Tensor) -> Tensor:
    """KL(target || prediction), summed over classes and averaged over samples. Both sides get a gradient."""
    check_alike("logits", logits, "target_logits", target_logits)
    return compute_softmax_loss(KL, logits, target_logits)


def entropy(logits: Tensor) -> Tensor:
    """The entropy of the prediction in nats, averaged over samples."""
    check_tensor("logits", logits)
    return compute_softmax_loss(ENTROPY, logits)


def check_class_axis(logits: Tensor) -> None:
    if logits.ndim < 2 or logits.shape[1] == 0:
        raise ValueError(f"logits must be [N, K] or [N, K, ...] with at least one class, got {list(logits.shape)}")


def has_saved_statistics(logits: Tensor) -> bool:
    return logits.shape[1] > _SHORT_ROW_MAX_CLASSES and (not logits.is_cpu or backends.is_emulating_gpu())


def compute_softmax_loss(loss_kind: int, logits: Tensor, target: Tensor | None = None) -> Tensor:
    """One of the reference's losses. `target` is known to have the shape and device of `logits`."""
    check_class_axis(logits)
    shape = logits.shape
    term_count = logits.numel() // shape[1] if loss_kind in (ENTROPY, KL) else logits.numel()
    tensors = (logits,) if target is None else (logits, target)
    route = select_route("softmax_losses", tensors)
    if route is Route.REFERENCE:
        return _run_reference(loss_kind, term_count, tensors)
    if len(shape) > 3:
        logits, target = logits.flatten(2), None if target is None else target.flatten(2)
    if route is Route.AUTOGRAD:
        return SoftmaxLoss.apply(logits, target, loss_kind, term_count)
    return (_run_forward if route is Route.KERNEL else _forward_operator)(logits, target, loss_kind, term_count)[0]


def _run_reference(loss_kind: int, term_count: int, tensors: Sequence[Tensor]) -> Tensor:
    if any(tensor.dtype == torch.float64 for tensor in tensors):
        tensors = [tensor.double() for tensor in tensors]
    return reference.compute_loss(loss_kind, 1 / max(term_count, 1), *tensors)


def _allocate_outputs(logits: Tensor, target: Tensor | None, loss_kind: int, term_count: int) -> list[Tensor]:
    """The loss and, for long rows on a GPU, their statistics (see kernels/softmax_formulas.py)."""
    loss, class_count = logits.new_empty(size=(), dtype=torch.float32), logits.shape[1]
    if not has_saved_statistics(logits):
        return [loss]
    field_count = 5 if loss_kind in (ENTROPY, KL) else 9
    return [loss, loss.new_empty((field_count, logits.numel() // class_count))]


def _run_forward(logits: Tensor, target: Tensor | None, loss_kind: int, term_count: int) -> list[Tensor]:
    outputs = _allocate_outputs(logits, target, loss_kind, term_count)
    statistics = outputs[1] if len(outputs) > 1 else None
    kernels = backends.get_kernels("softmax_losses", logits.device)
    kernels.softmax_losses((logits, target), (outputs[0], statistics), loss_kind, term_count)
    return outputs


def _allocate_gradients(
    logits: Tensor,
    target: Tensor | None,
    statistics: Tensor | None,
    grad_loss: Tensor,
    loss_kind: int,
    term_count: int,
    needs_input_grad: Sequence[bool],
) -> list[Tensor]:
    gradients = [torch.empty_like(logits)] if needs_input_grad[0] else []
    if target is not None and needs_input_grad[1]:
        gradients.append(torch.empty_like(target))
    return gradients


def _run_backward(
    logits: Tensor,
    target: Tensor | None,
    statistics: Tensor | None,
    grad_loss: Tensor,
    loss_kind: int,
    term_count: int,
    needs_input_grad: Sequence[bool],
) -> list[Tensor]:
    gradients = _allocate_gradients(logits, target, statistics, grad_loss, loss_kind, term_count, needs_input_grad)
    outputs = gradients[0] if needs_input_grad[0] else None, gradients[-1] if needs_input_grad[1] else None
    kernels = backends.get_kernels("softmax_losses", logits.device)
    kernels.softmax_losses_backward((logits, target, statistics, grad_loss), outputs, loss_kind, term_count)
    return gradients


def _setup_context(
    ctx: Any, outputs: Sequence[Tensor], logits: Tensor, target: Tensor | None, loss_kind: int, term_count: int
) -> None:
    ctx.save_for_backward(logits, target, outputs[1] if len(outputs) > 1 else None)
    ctx.set_materialize_grads(False)
    ctx.settings = loss_kind, term_count


def _compute_gradients(ctx: Any, grad_loss: Tensor | None) -> Gradients:
    """Return the gradients of the logits and of the target."""
    if grad_loss is None:
        return [None, None]
    logits, target, statistics = ctx.saved_tensors
    (loss_kind, term_count), needs_input_grad = ctx.settings, ctx.needs_input_grad[:2]
    tensors = (logits,) if target is None else (logits, target)
    if torch.is_grad_enabled():
        return differentiate_reference(
            lambda *aliases: [_run_reference(loss_kind, term_count, aliases)], tensors, [grad_loss], needs_input_grad
        )
    run = _backward_operator if needs_dispatcher((*tensors, grad_loss)) else _run_backward
    gradients = run(logits, target, statistics, grad_loss, loss_kind, term_count, needs_input_grad)
    return scatter_gradients(gradients, needs_input_grad)


class SoftmaxLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor | None, loss_kind: int, term_count: int) -> Tensor:
        outputs = _run_forward(logits, target, loss_kind, term_count)
        _setup_context(ctx, outputs, logits, target, loss_kind, term_count)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_compute_gradients(ctx, grad_loss), None, None


def _setup_operator_context(ctx: Any, outputs: Sequence[Tensor], *args: Any) -> None:
    ctx.mark_non_differentiable(*outputs[1:])
    _setup_context(ctx, outputs, *args)


_forward_operator = register_operator(
    "softmax_losses(Tensor logits, Tensor? target, int loss_kind, SymInt term_count) -> Tensor[]",
    _run_forward,
    _allocate_outputs,
    setup_context=_setup_operator_context,
    backward=lambda ctx, grad_outputs: _compute_gradients(ctx, grad_outputs[0]),
)
_backward_operator = register_operator(
    "softmax_losses_backward(Tensor logits, Tensor? target, Tensor? statistics, Tensor grad_loss, int loss_kind, "
    "SymInt term_count, bool[] needs_input_grad) -> Tensor[]",
    _run_backward,
    _allocate_gradients,
)
