"""Losses on the softmax over axis 1, each a scaled sum over the rows. q is the prediction and p the target."""

import math

import torch
from torch import Tensor

from pyccr.reference import upcast_to_float32


def _half_log_softmax(logits: Tensor) -> Tensor:
    """Half of the log-probabilities, which unlike the whole cannot overflow."""
    logits = upcast_to_float32(logits)
    top = logits.detach().amax(1, keepdim=True)
    return logits / 2 - top / 2 - (logits - top).exp().sum(1, keepdim=True).log() / 2


def entropy(scale: float, logits: Tensor) -> Tensor:
    q = upcast_to_float32(logits).softmax(1)
    return (q * _half_log_softmax(logits).masked_fill(q == 0, 0)).sum() * (-2 * scale)


def kl(scale: float, logits: Tensor, target_logits: Tensor) -> Tensor:
    p = upcast_to_float32(target_logits).softmax(1)
    half_ratio = (_half_log_softmax(target_logits) - _half_log_softmax(logits)).masked_fill(p == 0, 0)
    missed = (logits == -math.inf) & (target_logits > -math.inf)  # there p is positive in truth, however small
    return (p * (half_ratio * scale) + torch.where(missed, math.inf, 0)).sum() * 2


def mse(scale: float, logits: Tensor, target_logits: Tensor) -> Tensor:
    return (upcast_to_float32(logits).softmax(1) - upcast_to_float32(target_logits).softmax(1)).square().sum() * scale


def mse_to_weights(scale: float, logits: Tensor, weights: Tensor) -> Tensor:
    """The target is the row of non-negative weights over its sum. A row of zeros adds no loss."""
    total = weights.sum(1, keepdim=True)
    p = weights / total.masked_fill(total == 0, 1)
    return ((upcast_to_float32(logits).softmax(1) - p) * (total != 0)).square().sum() * scale


ENTROPY, KL, MSE, MSE_TO_WEIGHTS = range(4)


def compute_loss(kind: int, scale: float, *tensors: Tensor) -> Tensor:
    if kind == ENTROPY:
        return entropy(scale, *tensors)
    return (kl if kind == KL else mse if kind == MSE else mse_to_weights)(scale, *tensors)
