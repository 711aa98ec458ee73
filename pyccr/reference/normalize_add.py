"""A perturbation of a given length for each sample."""

import torch
from torch import Tensor

from pyccr.reference import upcast_to_float32


def normalize_add(x: Tensor, direction: Tensor, radius: float | Tensor) -> tuple[Tensor, Tensor]:
    """x + r and r in x's dtype, with r = radius * direction / |direction| for each sample, or 0 if that is 0."""
    rows = direction.to(torch.promote_types(upcast_to_float32(x).dtype, direction.dtype))
    if x.numel():
        rows = rows.reshape(x.shape[0], -1)
        # Divided by the largest magnitude first, no square overflows and not all of them vanish.
        largest = rows.detach().abs().amax(1, keepdim=True)
        zero = largest == 0
        rows = rows / largest.masked_fill(zero, 1)
        rows = rows.masked_fill(zero, 0) / rows.square().sum(1, keepdim=True).masked_fill(zero, 1).sqrt()
    r = (rows * radius).reshape(x.shape)
    return (x + r).to(x.dtype), r.to(x.dtype)
