"""Weighted means of squared differences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyccr.reference import upcast_to_float32


def l2_terms(
    a_tensors: Sequence[Tensor], b_tensors: Sequence[Tensor], weights: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """The weighted sum, and the mean of each pair. An empty pair gives 0."""
    means = [
        (upcast_to_float32(a) - upcast_to_float32(b)).square().sum() / max(a.numel(), 1)
        for a, b in zip(a_tensors, b_tensors)
    ]
    return torch.stack([weight * mean for weight, mean in zip(weights, means)]).sum(), torch.stack(means)
