"""Running averages stay in fp32: at a decay of 0.999, half precision rounds every update away."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from pyccr import checks

HALF_DTYPES = (torch.bfloat16, torch.float16)


def upcast_half(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


class FullPrecisionModule(checks.Checked):
    """A module that follows `.to(...)` to another device, but not to half precision."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_precision(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if result.dtype in HALF_DTYPES else result

        return super()._apply(keep_precision, recurse)
