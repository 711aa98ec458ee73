"""Each op in plain PyTorch: its definition, and the back end wherever there is no kernel."""

import torch
from torch import Tensor


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """The tensor in fp32, or in float64 if it is that already."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
