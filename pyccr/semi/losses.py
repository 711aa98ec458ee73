"""The softmax losses with a weight for each sample or position. Without weights they are the fused ops."""

import torch
from torch import Tensor

from pyccr import checks, ops
from pyccr.reference import softmax_losses as reference
from pyccr.reference import upcast_to_float32

_WEIGHT_DTYPES = (*checks.FLOAT_DTYPES, torch.bool, torch.uint8, torch.int32, torch.int64)


def check_weights(weights: Tensor | None, x: Tensor) -> None:
    if weights is not None:
        checks.check_tensor("penalty_weights", weights, _WEIGHT_DTYPES)
        checks.check_same_device("penalty_weights", weights, "the batch", x)


def expand_weights(weights: Tensor, logits: Tensor) -> Tensor:
    """Return `penalty_weights` as `[N, 1, ...]` in the precision of the loss, for logits `[N, K, ...]`."""
    batch_size, positions = logits.shape[0], logits.shape[2:]
    if weights.shape == (batch_size,):
        weights = weights.reshape(batch_size, 1, *[1] * len(positions))
    elif weights.shape == (batch_size, *positions):
        weights = weights.unsqueeze(1)
    elif weights.shape != (batch_size, 1, *positions):
        dense = f", or {[batch_size, *positions]} with one for each position" if positions else ""
        raise ValueError(
            f"penalty_weights must be [{batch_size}] with a weight for each sample{dense}, got {list(weights.shape)}"
        )
    return weights.to(torch.promote_types(logits.dtype, torch.float32)).expand(batch_size, 1, *positions)


def mask_logits(logits: Tensor, weights: Tensor) -> Tensor:
    """A position of weight 0 adds nothing, even if it is padding whose logits are not finite."""
    return upcast_to_float32(logits).masked_fill(weights == 0, 0)


def compute_mse_to_probabilities(logits: Tensor, probabilities: Tensor, weights: Tensor) -> Tensor:
    errors = mask_logits(logits, weights).softmax(1) - probabilities
    return (errors.square() * weights).sum() / max(logits.numel(), 1)


def compute_mse(logits: Tensor, target_logits: Tensor, weights: Tensor | None = None) -> Tensor:
    if weights is None:
        return ops.softmax_mse(logits, target_logits)
    return compute_mse_to_probabilities(logits, mask_logits(target_logits, weights).softmax(1), weights)


def compute_kl(logits: Tensor, target_logits: Tensor, weights: Tensor | None = None) -> Tensor:
    if weights is None:
        return ops.softmax_kl(logits, target_logits)
    scales = weights / max(weights.numel(), 1)
    return reference.kl(scales, mask_logits(logits, weights), mask_logits(target_logits, weights))  # type: ignore[arg-type]


def compute_entropy(logits: Tensor, weights: Tensor | None = None) -> Tensor:
    if weights is None:
        return ops.entropy(logits)
    log_q = mask_logits(logits, weights).log_softmax(1)
    q = log_q.exp()
    return -(q * log_q.masked_fill(q == 0, 0) * weights).sum() / max(weights.numel(), 1)


LOSSES = {"mse": compute_mse, "kl": compute_kl}
