"""FixMatch's loss: the cross-entropy against the target's prediction, on the rows where that is confident."""

import torch
from torch import Tensor

from pyccr.reference import upcast_to_float32


def compute_confidence_mask(target_logits: Tensor, threshold: float) -> Tensor:
    return upcast_to_float32(target_logits).softmax(1).amax(1) >= threshold


def compute_loss(
    logits: Tensor, target_logits: Tensor, mask: Tensor, weights: Tensor | None, temperature: float
) -> Tensor:
    """The mean over all rows. A `temperature` of 0 makes the target one-hot, at its first largest logit."""
    # Replacing the other rows keeps their NaNs out of the gradient too.
    logits, target = (torch.where(mask[:, None], upcast_to_float32(x), 0) for x in (logits, target_logits.detach()))
    log_q = logits.log_softmax(1)
    if temperature == 0:
        losses = -log_q.gather(1, target.argmax(1, keepdim=True))[:, 0]
    else:
        p = ((target - target.amax(1, keepdim=True)) / temperature).softmax(1)
        losses = -(p * log_q.masked_fill(p == 0, 0)).sum(1)
    return torch.where(mask, losses if weights is None else losses * weights, 0).sum() / max(mask.numel(), 1)
