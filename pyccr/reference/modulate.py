"""Normalize each filter of a weight, then scale and shift it."""

import torch
from torch import Tensor

from pyccr.reference import upcast_to_float32

# Keeps constant filters finite. Its square is still a normal fp32 number.
DEVIATION_FLOOR = 1e-12


def _center_filters(filters: Tensor) -> tuple[Tensor, Tensor]:
    """Each filter less its mean, and its deviation. Measured from the first tap, a constant filter is exactly 0."""
    offsets = filters - filters[..., :1].detach()  # its gradient is 0, but would collect every tap's rounding error
    centered = offsets - offsets.mean(-1, keepdim=True)
    variance = centered.square().sum(-1, keepdim=True) / (filters.shape[-1] - 1)
    return centered, variance.clamp(min=DEVIATION_FLOOR**2).sqrt()


def compute_filter_statistics(weight: Tensor, axes: int) -> tuple[Tensor, Tensor]:
    """Deviation and mean over all but the first `axes` axes: the scale and shift that give the weight back."""
    filters = upcast_to_float32(weight).flatten(axes)
    return _center_filters(filters)[1][..., 0], filters.mean(-1)


def modulate(weight: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    filters = upcast_to_float32(weight.to(torch.promote_types(weight.dtype, scale.dtype))).flatten(scale.ndim)
    centered, deviation = _center_filters(filters)
    return (centered / deviation * scale[..., None] + shift[..., None]).reshape(weight.shape).to(weight.dtype)
