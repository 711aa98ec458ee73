"""The 2x2 box filter for eager execution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _BoxFilter(torch.autograd.Function):
    """Its adjoint is the same filter with the other padding, so it saves nothing and has every derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(input: Tensor, padding: tuple[int, int], scale: float) -> Tensor:
        # On the CPU, avg_pool2d is vectorized only for channels_last, and the depthwise convolution only for float32.
        if input.is_cpu and input.dtype == torch.float32 and input.stride(1) != 1:
            channel_count = input.shape[1]
            with torch.autocast("cpu", enabled=False):
                weight = input.new_full((channel_count, 1, 2, 2), scale)
                return F.conv2d(input, weight, padding=padding, groups=channel_count)
        return F.avg_pool2d(input, 2, 1, padding, divisor_override=round(1 / scale))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, context.padding, context.scale = inputs

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        height_padding, width_padding = context.padding
        return apply_box_filter(grad_output, (1 - height_padding, 1 - width_padding), context.scale), None, None

    @staticmethod
    def jvp(context: Any, tangent: Tensor, *_: None) -> Tensor:
        return apply_box_filter(tangent, context.padding, context.scale)


def apply_box_filter(input: Tensor, padding: tuple[int, int], scale: float) -> Tensor:
    """Return `scale` (1 or 1/4) times the sum of each 2x2 window, with 0 or 1 zeros at both ends of each axis."""
    return _BoxFilter.apply(input, padding, scale)
