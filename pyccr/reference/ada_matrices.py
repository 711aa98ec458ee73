"""Turns uniform random numbers into the geometric and color matrices of adaptive discriminator augmentation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

GEOMETRIC_STEPS = ("xflip", "rotate90", "xint", "scale", "rotate", "aniso", "rotate", "xfrac")
COLOR_STEPS = ("brightness", "contrast", "lumaflip", "hue", "saturation")
MATRIX_STEPS = (*GEOMETRIC_STEPS, *COLOR_STEPS)
# For each step a draw has this many numbers, uniform on [0, 1): one decides whether it applies, and two give its value.
STEP_COLUMN_COUNT = 3


def convert_to_normals(u0: Tensor, u1: Tensor) -> tuple[Tensor, Tensor]:
    """Return two independent standard normal numbers, by the Box-Muller transform."""
    radius, angle = (-2 * (1 - u0).clamp(min=2**-24).log()).sqrt(), 2 * math.pi * u1
    return radius * angle.cos(), radius * angle.sin()


def ada_matrices(
    draw: Tensor, p: Tensor, multipliers: Sequence[float], channel_count: int, height: int, width: int
) -> tuple[Tensor, Tensor]:
    """`multipliers` has one entry for each of `MATRIX_STEPS`. `channel_count` is 1 or 3."""
    steps = draw[:, : len(MATRIX_STEPS) * STEP_COLUMN_COUNT].unflatten(1, (-1, STEP_COLUMN_COUNT))
    selector, u0, u1 = steps.unbind(2)
    normal0, normal1 = convert_to_normals(u0, u1)
    signed0, signed1, coin = 2 * u0 - 1, 2 * u1 - 1, (u0 >= 0.5).to(draw.dtype)

    def select_value(step: int, values: Tensor) -> Tensor:
        """Return the step's column of `values` where it applies, and 0 elsewhere."""
        probability = p * multipliers[step]
        if MATRIX_STEPS[step] == "rotate":  # so that at least one of the two rotations has that probability
            probability = 1 - (1 - probability).clamp(min=0).sqrt()
        return torch.where(selector[:, step] < probability, values[:, step], 0)[:, None]

    # The columns of the inverse matrix. Each step multiplies it from the right.
    x_axis, y_axis = torch.eye(2, device=draw.device, dtype=draw.dtype)

    def rotate_axes(cosine: Tensor, sine: Tensor) -> tuple[Tensor, Tensor]:
        return x_axis * cosine + y_axis * sine, y_axis * cosine - x_axis * sine

    x_axis = x_axis * (1 - 2 * select_value(0, coin))
    angle = select_value(1, (4 * u0).floor()) * (math.pi / 2)
    x_axis, y_axis = rotate_axes(angle.cos().round(), angle.sin().round())
    shift = x_axis * (select_value(2, signed0) * (width / 8)).round()
    shift = shift + y_axis * (select_value(2, signed1) * (height / 8)).round()
    scale, angle = (0.2 * select_value(3, normal0)).exp2(), math.pi * select_value(4, signed0)
    x_axis, y_axis = rotate_axes(scale * angle.cos(), scale * angle.sin())
    aspect, angle = (0.2 * select_value(5, normal0)).exp2(), math.pi * select_value(6, signed0)
    x_axis, y_axis = x_axis * aspect, y_axis / aspect
    x_axis, y_axis = rotate_axes(angle.cos(), angle.sin())
    shift = shift + x_axis * select_value(7, normal0) * (width / 8) + y_axis * select_value(7, normal1) * (height / 8)
    inverse_matrix = torch.stack([x_axis, y_axis, shift], 2)

    # Each color step scales the gray axis, and scales or rotates the plane that is orthogonal to it.
    contrast = (0.5 * select_value(9, normal0)).exp2()
    gray_gain = contrast * (1 - 2 * select_value(10, coin))
    bias = gray_gain * 0.2 * select_value(8, normal0)
    if channel_count == 1:
        return inverse_matrix, torch.stack([gray_gain, bias], 2)
    chroma_gain, angle = contrast * select_value(12, normal0).exp2(), math.pi * select_value(11, signed0)
    cosine, sine = chroma_gain * angle.cos(), chroma_gain * angle.sin() / math.sqrt(3)
    mean = (gray_gain - cosine) / 3
    first_row = torch.cat([mean + cosine, mean - sine, mean + sine], 1)
    return inverse_matrix, torch.stack([torch.cat([first_row.roll(row, 1), bias], 1) for row in range(3)], 1)
