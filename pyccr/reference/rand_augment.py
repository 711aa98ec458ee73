"""FixMatch's strong transform: random ops in sequence, then a gray cutout.

Magnitudes, coordinates and all arithmetic on uint8 are fixed-point integers, so that every back end selects the same
pixels and gives the same uint8 values.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pyccr.reference import upcast_to_float32
from pyccr.reference.paired_batch import compute_cutout_mask, is_channels_last, uniform_to_index

OPS = (
    *("identity", "autocontrast", "equalize", "brightness", "color", "contrast", "sharpness", "posterize", "solarize"),
    *("rotate", "shear_x", "shear_y", "translate_x", "translate_y"),
)

_FACTOR_ONE = 1 << 16  # blend factors have 16 fraction bits
_MIN_FACTOR = round(0.05 * _FACTOR_ONE)
_GRAY_WEIGHTS = (313524, 615514, 119538)  # 0.299, 0.587 and 0.114, with 20 fraction bits
_CUTOUT_LEVEL = 127


def count_draw_columns(op_count: int) -> int:
    """A row has an op and a magnitude for each step, and then the cutout's y and x, each uniform on [0, 1)."""
    return 2 * op_count + 2


def _clamp(x: Tensor) -> Tensor:
    return x.nan_to_num(0.0).clamp(0, 1) if x.is_floating_point() else x


def _quantize(x: Tensor, scale: float) -> Tensor:
    return (_clamp(x) * scale).long().clamp(max=255) if x.is_floating_point() else x


def _blend(x: Tensor, other: Tensor | int, factor: Tensor) -> Tensor:
    if x.is_floating_point():
        return _clamp(other + (x - other) * (factor.to(x.dtype) / _FACTOR_ONE))
    return other + ((x - other) * factor >> 16)


def _compute_gray(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return x
    red, green, blue = (channel * weight for channel, weight in zip(x.split(1, 1), _GRAY_WEIGHTS))
    return (red + green + blue) / 2**20 if x.is_floating_point() else (red + green + blue) >> 20


def _compute_mean_gray(x: Tensor) -> Tensor:
    gray, pixel_count = _clamp(_compute_gray(x)), x.shape[2] * x.shape[3]
    if x.is_floating_point():
        return gray.mean((2, 3), keepdim=True)
    return (gray.sum((2, 3), keepdim=True) + pixel_count // 2) // pixel_count


def _blur(x: Tensor) -> Tensor:
    """The center has the weight 5 and its eight neighbors 1. Pixels on the border stay."""
    height, width = x.shape[2:]
    padded = F.pad(x, (1, 1, 1, 1))
    total = 4 * x + sum(padded[:, :, i : i + height, j : j + width] for i in range(3) for j in range(3))
    rows, columns = torch.arange(height, device=x.device)[:, None], torch.arange(width, device=x.device)
    is_interior = (rows > 0) & (rows < height - 1) & (columns > 0) & (columns < width - 1)
    return torch.where(is_interior, total / 13 if x.is_floating_point() else (total + 6) // 13, x)


def _autocontrast(x: Tensor) -> Tensor:
    low = x.amin((2, 3), keepdim=True)
    span = x.amax((2, 3), keepdim=True) - low
    stretched = (x - low) / span if x.is_floating_point() else (x - low) * 255 // span.clamp(min=1)
    return _clamp(torch.where(span > 0, stretched, x))


def _equalize(x: Tensor) -> Tensor:
    levels = _quantize(x, 255.999).flatten(2)  # torchvision's conversion to uint8
    histogram = levels.new_zeros(*levels.shape[:2], 256).scatter_add(2, levels, torch.ones_like(levels))
    lower_counts = histogram.cumsum(2) - histogram
    step = lower_counts.gather(2, levels.amax(2, keepdim=True)) // 255
    table = ((lower_counts + step // 2) // step.clamp(min=1)).clamp(max=255)
    equalized = torch.where(step > 0, table.gather(2, levels), levels).reshape(x.shape)
    return equalized.to(x.dtype) / 255 if x.is_floating_point() else equalized


def _posterize(x: Tensor, dropped_bits: Tensor) -> Tensor:
    levels = _quantize(x, 256) >> dropped_bits << dropped_bits
    return levels.to(x.dtype) / 256 if x.is_floating_point() else levels


def _solarize(x: Tensor, threshold: Tensor) -> Tensor:
    if not x.is_floating_point():
        return torch.where(x >= threshold, 255 - x, x)
    threshold = threshold.to(x.dtype)
    return torch.where(x >= threshold / torch.full_like(threshold, 255), 1 - x, x)  # CUDA multiplies by 1 / a scalar


def _compute_series(square: Tensor, divisors: tuple[int, ...]) -> Tensor:
    """1 - square / divisors[-1] * (1 - square / divisors[-2] * ...), with 30 fraction bits."""
    result = torch.full_like(square, 1 << 30)
    for divisor in divisors:
        result = (1 << 30) - (square * result >> 30) // divisor
    return result


def _warp(x: Tensor, op: Tensor, magnitude: Tensor) -> Tensor:
    """Apply each sample's op if it is geometric. Coordinates have 32 fraction bits, and pixel i covers [i, i + 1)."""
    height, width = x.shape[2:]
    signed_magnitude = uniform_to_index(magnitude, 1 << 24) - (1 << 23)
    angle = signed_magnitude * round(math.pi / 6 * 2**30) >> 23
    square = angle * angle >> 30
    sine = 4 * (angle * _compute_series(square, (72, 42, 20, 6)) >> 30)
    cosine = 4 * _compute_series(square, (56, 30, 12, 2))
    slope = 4 * (signed_magnitude * round(0.3 * 2**30) >> 23)

    one, half = 1 << 32, 1 << 31
    rows, columns = torch.arange(height, device=x.device)[:, None], torch.arange(width, device=x.device)
    doubled_y, doubled_x = 2 * rows + 1 - height, 2 * columns + 1 - width  # from the image's center
    center_y, center_x = rows * one + half, columns * one + half
    source_y = _select(
        op,
        center_y,
        rotate=height * half + (sine // 2) * doubled_x + (cosine // 2) * doubled_y,
        shear_y=center_y + (slope // 2) * (2 * columns + 1),
        translate_y=center_y - slope * height,
    )
    source_x = _select(
        op,
        center_x,
        rotate=width * half + (cosine // 2) * doubled_x - (sine // 2) * doubled_y,
        shear_x=center_x + (slope // 2) * (2 * rows + 1),
        translate_x=center_x - slope * width,
    )
    source_y, source_x = source_y >> 32, source_x >> 32
    is_inside = (source_y >= 0) & (source_y < height) & (source_x >= 0) & (source_x < width)
    index = torch.where(is_inside, source_y * width + source_x, 0).flatten(2).expand(-1, x.shape[1], -1)
    return torch.where(is_inside, x.flatten(2).gather(2, index).reshape(x.shape), 0)


def _select(op: Tensor, default: Tensor, **results: Tensor) -> Tensor:
    """Return for each sample the result that has its op's name."""
    for name, result in results.items():
        default = torch.where(op == OPS.index(name), result, default)
    return default


def _apply_op(images: Tensor, op: Tensor, magnitude: Tensor) -> Tensor:
    x = upcast_to_float32(images) if images.is_floating_point() else images.long()
    factor = _MIN_FACTOR + uniform_to_index(magnitude, _FACTOR_ONE - 2 * _MIN_FACTOR + 1)
    return _select(
        op,
        _warp(x, op, magnitude),
        autocontrast=_autocontrast(x),
        equalize=_equalize(x),
        brightness=_blend(x, 0, factor),
        color=_blend(x, _compute_gray(x), factor),
        contrast=_blend(x, _compute_mean_gray(x), factor),
        sharpness=_blend(x, _blur(x), factor),
        posterize=_posterize(x, 4 - uniform_to_index(magnitude, 5)),
        solarize=_solarize(x, uniform_to_index(magnitude, 257)),
    ).to(images.dtype)


def rand_augment(images: Tensor, draw: Tensor, cutout_height: int, cutout_width: int) -> Tensor:
    x, columns = images, draw[:, :, None, None, None].unbind(1)
    for op, magnitude in zip(columns[:-2:2], columns[1:-2:2]):
        x = _apply_op(x, uniform_to_index(op, len(OPS)), magnitude)
    mask = compute_cutout_mask(x, draw[:, -2], draw[:, -1], cutout_height, cutout_width)
    x = x.masked_fill(mask, _CUTOUT_LEVEL / 255 if x.is_floating_point() else _CUTOUT_LEVEL)
    return x.contiguous(memory_format=torch.channels_last if is_channels_last(images) else torch.contiguous_format)
