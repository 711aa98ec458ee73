"""The memory format in which the kernels take a weight."""

import torch
from torch import Tensor

_CHANNELS_LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def get_memory_format(weight: Tensor) -> torch.memory_format:
    """Return channels_last if the input channels of `weight` are innermost, otherwise the contiguous format."""
    if weight.ndim not in _CHANNELS_LAST_FORMATS or weight.is_contiguous() or weight.stride(1) != 1:
        return torch.contiguous_format
    return _CHANNELS_LAST_FORMATS[weight.ndim]
