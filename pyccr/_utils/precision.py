"""The precision that arithmetic really runs in."""

from collections.abc import Collection
from typing import Any

import torch


def get_lowest_precision(dtypes: Collection[torch.dtype], device: torch.device) -> str:
    """Return "bf16", "fp16", "tf32", "fp32" or "fp64". A back end may compute on float32 tensors with fewer bits."""
    if torch.bfloat16 in dtypes or torch.float16 in dtypes:
        return "bf16" if torch.bfloat16 in dtypes else "fp16"
    if torch.float32 not in dtypes:
        return "fp64"
    backends: Any = torch.backends
    settings = [backends.mkldnn.matmul, backends.mkldnn.conv] if device.type == "cpu" else []
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        settings = [backends.cuda.matmul, backends.cudnn.conv]
    modes = {setting.fp32_precision for setting in settings}
    return "bf16" if "bf16" in modes else "tf32" if "tf32" in modes else "fp32"
