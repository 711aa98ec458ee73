"""Temporal Ensembling's read and update by index."""

import torch
from torch import Tensor


def temporal_ensemble(ensemble: Tensor, logits: Tensor, indices: Tensor, alpha: float) -> Tensor:
    """Returns the indexed rows, then moves each towards the mean of the batch's predictions for it that are not NaN."""
    old = ensemble.index_select(0, indices)
    p = logits.to(torch.promote_types(logits.dtype, ensemble.dtype)).softmax(1).to(ensemble.dtype)
    valid = ~p.isnan().any(1, keepdim=True)
    # Repeats meet at the position where their index first appears in sorted order.
    position = torch.searchsorted(indices.sort().values, indices.contiguous())
    sums = torch.zeros_like(old).index_add_(0, position, p.where(valid, 0))[position]
    counts = old.new_zeros(len(old), 1).index_add_(0, position, valid.to(old.dtype))[position]
    ensemble.index_copy_(0, indices, old.where(counts == 0, alpha * old + (1 - alpha) * sums / counts))
    return old
