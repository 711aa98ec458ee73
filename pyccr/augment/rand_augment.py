"""FixMatch's strong transform."""

import functools
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from pyccr import checks
from pyccr.augment.extents import convert_to_pixels, validate_extent
from pyccr.augment.subclasses import restore_subclass, view_as_batch
from pyccr.augment.value_range import ValueRangeCheck
from pyccr.ops.paired_batch import create_draw, resolve_draw
from pyccr.ops.rand_augment import check_images, rand_augment
from pyccr.reference.rand_augment import OPS, count_draw_columns


class RandAugment(checks.Checked):
    """Applies `num_ops` random ops with random magnitudes to each image, and then a gray cutout.

    It takes images before normalization, transforms in eval mode too, and passes no gradient.

    Args:
        num_ops: How many of `RandAugment.OPS` each image gets, drawn uniformly with replacement.
        cutout: The side of the cutout. An `int` is pixels, a `float` a fraction of the image's side.

    Example:
        >>> images = torch.randint(256, (448, 3, 32, 32), dtype=torch.uint8)
        >>> RandAugment()(images).shape
        torch.Size([448, 3, 32, 32])
    """

    OPS: ClassVar[tuple[str, ...]] = OPS
    settings: ClassVar[Mapping[str, checks.Check]] = {
        "num_ops": functools.partial(checks.integer, low=0),
        "cutout": validate_extent,
    }

    def __init__(self, num_ops: int = 2, cutout: int | float = 0.5) -> None:
        super().__init__()
        self.num_ops = num_ops
        self.cutout = cutout
        self._value_range = ValueRangeCheck()

    def draw(self, x: Tensor) -> Tensor:
        """Return the random numbers for one call on x, a row a sample, from torch's generator on x's device."""
        return create_draw(_as_batch(x).shape[0], x.device, count_draw_columns(self.num_ops))

    def forward(self, x: Tensor, draw: Tensor | None = None) -> Tensor:
        """Transform images `[N, C, H, W]`, or one image `[C, H, W]`.

        Args:
            x: Gray or RGB images, as uint8 or as floating-point values between 0 and 1.
            draw: The result of `draw(x)`, to repeat a transform. By default it is drawn anew.

        Returns:
            A tensor with the shape, dtype, memory format and subclass of `x`.
        """
        images = _as_batch(x)
        if not torch.compiler.is_compiling():
            self._value_range.check(images)
        sample_count, _, height, width = images.shape
        draw = resolve_draw(draw, sample_count, images, count_draw_columns(self.num_ops))
        result = rand_augment(images, draw, *convert_to_pixels(self.cutout, height, width, True))
        return result if images is x else restore_subclass(result if x.ndim == 4 else result[0], x)


def _as_batch(x: Tensor) -> Tensor:
    images = view_as_batch(x, 3)
    check_images("x", images)
    return images
