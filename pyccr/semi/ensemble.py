"""Temporal Ensembling (Laine and Aila, 2016)."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pyccr import checks
from pyccr.ops.temporal_ensemble import check_batch, compute_loss_to_rows, exchange_rows, move_indices
from pyccr.semi.gather import gather_batches, has_other_ranks
from pyccr.semi.losses import check_weights, compute_mse_to_probabilities, expand_weights
from pyccr.semi.precision import FullPrecisionModule


class EnsembleResult(NamedTuple):
    penalty: Tensor


def _validate_momentum(name: str, value: object) -> float:
    alpha = checks.fraction(name, value)
    if alpha == 1:
        raise ValueError(f"{name} must be below 1, or the ensemble stays empty")
    return alpha


class TemporalEnsemble(FullPrecisionModule):
    """Compares each sample's prediction with a moving average of its earlier ones, which training mode then updates.

    Where torch.distributed is initialized, each rank of `process_group` applies the updates of all, unless
    `distributed` is False.
    """

    settings: ClassVar[Mapping[str, checks.Check]] = {
        "alpha": _validate_momentum,
        "distributed": checks.one_of(False, True),
    }
    ensemble: Tensor

    def __init__(
        self,
        num_samples: int,
        num_classes: int,
        alpha: float = 0.6,
        *,
        distributed: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__()
        self.alpha, self.distributed, self.process_group = alpha, distributed, process_group
        shape = checks.integer("num_samples", num_samples), checks.integer("num_classes", num_classes, low=2)
        self.register_buffer("ensemble", torch.zeros(shape, dtype=torch.float32))

    def forward(self, logits: Tensor, indices: Tensor, *, penalty_weights: Tensor | None = None) -> EnsembleResult:
        """`logits` is `[N, K]`. `indices` and `penalty_weights` are `[N]`: indices in the data set, and factors."""
        check_batch(self.ensemble, logits, indices)
        check_weights(penalty_weights, logits)
        weights = None if penalty_weights is None else expand_weights(penalty_weights, logits)
        if self.training and self.distributed and has_other_ranks(self.process_group):
            rows = self._exchange_with_all_ranks(logits.detach(), indices)
        else:
            rows = exchange_rows(self.ensemble, logits, indices, self.alpha if self.training else 1.0)
        if weights is None:
            return EnsembleResult(compute_loss_to_rows(logits, rows))
        is_visited = rows.sum(1, keepdim=True) != 0
        return EnsembleResult(compute_mse_to_probabilities(logits, _normalize_rows(rows), weights * is_visited))

    def _exchange_with_all_ranks(self, logits: Tensor, indices: Tensor) -> Tensor:
        # On the CPU, indices are checked after the gather, so that a bad one stops every rank.
        indices = indices.long() if self.ensemble.is_cpu else move_indices(self.ensemble, indices)
        all_logits, all_indices, start = gather_batches(logits.to(self.ensemble.dtype), indices, self.process_group)
        return exchange_rows(self.ensemble, all_logits, all_indices, self.alpha)[start : start + len(logits)]

    def targets(self) -> Tensor:
        """The bias-corrected average prediction of every sample, and zeros for those not seen yet."""
        return _normalize_rows(self.ensemble)


def _normalize_rows(rows: Tensor) -> Tensor:
    sums = rows.sum(1, keepdim=True)
    return rows / sums.masked_fill(sums == 0, 1)
