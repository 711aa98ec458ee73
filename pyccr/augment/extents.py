"""Lengths that are given in pixels, as an int, or as a fraction of the side, as a float."""

import math
from numbers import Integral

from pyccr import checks
from pyccr.ops.paired_batch import MAX_PIXELS


def validate_extent(name: str, value: object) -> int | float:
    if isinstance(value, Integral):
        return int(checks.number(f"{name} (an int is pixels)", value, high=MAX_PIXELS // 4))
    return checks.fraction(f"{name} (a float is a fraction of the side)", value)


def convert_to_pixels(extent: int | float, height: int, width: int, rounded: bool) -> tuple[int, int]:
    if isinstance(extent, int):
        return extent, extent
    rounding_offset = (0.5 if rounded else 0) + 1e-9  # 100 * 0.29 is just under 29 in binary
    return math.floor(height * extent + rounding_offset), math.floor(width * extent + rounding_offset)
