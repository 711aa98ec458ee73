"""Temporal Ensembling's table: one launch reads and updates the batch's rows, and one more takes the loss."""

import torch
from torch import Tensor

from pyccr import backends
from pyccr._utils.step_recording import is_capturing
from pyccr.checks import check_same_device, check_tensor, describe, fraction
from pyccr.ops.dispatch import Route, needs_dispatcher, register_operator, select_route
from pyccr.ops.softmax_losses import compute_softmax_loss
from pyccr.reference import temporal_ensemble as reference
from pyccr.reference.softmax_losses import MSE_TO_WEIGHTS

INDEX_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def temporal_ensemble(ensemble: Tensor, logits: Tensor, indices: Tensor, alpha: float) -> Tensor:
    """The softmax MSE of `logits` to rows `indices` of `ensemble`, which are then updated in place.

    A row of the ensemble `[S, K]` starts at zero and becomes alpha * row + (1 - alpha) * prediction; alpha = 1 only
    reads. Its sum is then 1 - alpha^visits, so the bias-corrected target is the row over its sum.
    """
    check_batch(ensemble, logits, indices)
    return compute_loss_to_rows(logits, exchange_rows(ensemble, logits, indices, fraction("alpha", alpha)))


def check_batch(ensemble: Tensor, logits: Tensor, indices: Tensor) -> None:
    check_tensor("ensemble", ensemble, (torch.float32, torch.float64))
    check_tensor("logits", logits)
    check_tensor("indices", indices, INDEX_DTYPES)
    if ensemble.ndim != 2 or ensemble.shape[1] == 0 or ensemble.requires_grad or 0 in ensemble.stride():
        raise ValueError(f"ensemble must be a table [S, K] of its own, without gradient, got {describe(ensemble)}")
    if logits.ndim != 2 or logits.shape[1] != ensemble.shape[1]:
        raise ValueError(f"logits must be [N, {ensemble.shape[1]}], one row a sample, got {list(logits.shape)}")
    if indices.shape != logits.shape[:1]:
        raise ValueError(f"indices must be [{logits.shape[0]}], one for each row of logits, got {list(indices.shape)}")
    check_same_device("logits", logits, "the ensemble", ensemble)
    if not indices.is_cpu:
        check_same_device("indices", indices, "the ensemble", ensemble)


def move_indices(ensemble: Tensor, indices: Tensor) -> Tensor:
    """Return int64 indices on the ensemble's device. Those on a GPU are validated there, to avoid a sync."""
    if not indices.is_cpu:
        return indices.long()
    # The transfer of a pinned tensor runs later, when the caller may have overwritten it. A replayed graph is meant to.
    needs_copy = not ensemble.is_cpu and not is_capturing(ensemble.device)
    if needs_copy:
        indices = indices.clone()
    if indices.numel():
        low, high = map(int, indices.aminmax())
        if low < 0 or high >= len(ensemble):
            raise ValueError(f"indices must be between 0 and {len(ensemble) - 1}, got {low if low < 0 else high}")
    return indices.to(ensemble.device, torch.int64, non_blocking=True)


def exchange_rows(ensemble: Tensor, logits: Tensor, indices: Tensor, alpha: float) -> Tensor:
    """Update the indexed rows, and return their previous values."""
    is_traced = torch.compiler.is_compiling() or needs_dispatcher((ensemble, logits, indices))
    return (_exchange_operator if is_traced else _run_exchange)(ensemble, logits.detach(), indices, alpha)


def compute_loss_to_rows(logits: Tensor, rows: Tensor) -> Tensor:
    return compute_softmax_loss(MSE_TO_WEIGHTS, logits, rows)


def _allocate_rows(ensemble: Tensor, logits: Tensor, indices: Tensor, alpha: float) -> Tensor:
    return ensemble.new_empty(logits.shape)


def _run_exchange(ensemble: Tensor, logits: Tensor, indices: Tensor, alpha: float) -> Tensor:
    indices = move_indices(ensemble, indices)
    if select_route("temporal_ensemble", (ensemble, logits)) is Route.REFERENCE:
        return reference.temporal_ensemble(ensemble, logits, indices, alpha)
    previous_rows = _allocate_rows(ensemble, logits, indices, alpha)
    kernels = backends.get_kernels("temporal_ensemble", ensemble.device)
    kernels.temporal_ensemble((ensemble, logits, indices), (previous_rows,), alpha)
    torch.autograd.graph.increment_version(ensemble)
    return previous_rows


_exchange_operator = register_operator(
    "temporal_ensemble(Tensor(a!) ensemble, Tensor logits, Tensor indices, float alpha) -> Tensor",
    _run_exchange,
    _allocate_rows,
    mutates_args=("ensemble",),
)
