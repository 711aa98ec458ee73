"""The random transform T of images, signals and volumes."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeGuard

import torch
from torch import Tensor

from pyccr import checks
from pyccr.augment.extents import convert_to_pixels, validate_extent
from pyccr.augment.subclasses import restore_subclass, view_as_batch
from pyccr.augment.volumes import join_volume_views
from pyccr.ops.paired_batch import IMAGE_DTYPES, MAX_PIXELS, ViewIndex, create_draw, join_views, resolve_draw
from pyccr.reference.paired_batch import BORDERS, Transform

_POLICIES: dict[str, dict[str, Any]] = {
    "color": {"brightness": 1, "saturation": 1, "contrast": 1},
    "translation": {"shift": 1 / 8, "round_shift": True},
    "cutout": {"cutout": 0.5},
}
_POLICY_EXTENTS = {"translation": "shift", "cutout": "cutout"}  # the setting that a suffix such as "_0.5" replaces

# The accepted shapes for each value of spatial_dims.
_BATCH_SHAPES = {
    None: "images [N, C, H, W] or volumes [N, C, T, H, W]",
    1: "signals [N, C, L]",
    2: "images [N, C, H, W]",
    3: "volumes [N, C, T, H, W]",
}


def _validate_spatial_dims(name: str, value: object) -> object:
    return checks.one_of(1, 2, 3)(name, checks.integer(name, value))


class Augment(checks.Checked):
    """Brightness, saturation, contrast, flip, shift, cutout and noise, in that order, drawn per sample.

    It transforms in eval mode too. All frames of a video or slices of a volume get the same transform.

    Args:
        flip: The probability of reversing the last dimension.
        shift: The largest shift along each axis. An `int` is pixels, a `float` a fraction of the side.
        border: What a shift exposes: "reflect", "symmetric" or "zeros".
        cutout: The side of a zeroed rectangle, in the units of `shift`.
        brightness: The width of the range of an added offset.
        saturation: The largest relative change of a pixel's distance from its mean over the channels.
        contrast: The width of the range of the factor on the distance from the sample's mean.
        noise: The standard deviation of Gaussian noise.
        round_shift: Whether a fractional `shift` is rounded to the nearest pixel instead of down.
        p: The probability with which each transform applies to a sample, independently of the others.
        spatial_dims: 1 for signals `[N, C, L]`, 2 for images `[N, C, H, W]`, 3 for videos and volumes
            `[N, C, T, H, W]`. `None` takes images and volumes, by their number of dimensions.

    Example:
        >>> augment = Augment(shift=4, cutout=0.5, p=0.8)
        >>> augment(torch.rand(64, 3, 32, 32)).shape
        torch.Size([64, 3, 32, 32])
    """

    settings: ClassVar[Mapping[str, checks.Check]] = {
        "flip": checks.fraction,
        "shift": validate_extent,
        "border": checks.one_of(*BORDERS),
        "cutout": validate_extent,
        **dict.fromkeys(("brightness", "saturation", "contrast", "noise"), checks.number),
        "round_shift": checks.one_of(False, True),
        "p": checks.fraction,
        "spatial_dims": checks.optional(_validate_spatial_dims),
    }

    def __init__(
        self,
        flip: float = 0.5,
        shift: int | float = 1 / 8,
        border: str = "reflect",
        cutout: int | float = 0,
        brightness: float = 0,
        saturation: float = 0,
        contrast: float = 0,
        noise: float = 0,
        *,
        round_shift: bool = False,
        p: float = 1,
        spatial_dims: int | None = None,
    ) -> None:
        super().__init__()
        self.flip = flip
        self.shift = shift
        self.border = border
        self.cutout = cutout
        self.brightness = brightness
        self.saturation = saturation
        self.contrast = contrast
        self.noise = noise
        self.round_shift = round_shift
        self.p = p
        self.spatial_dims = spatial_dims

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"p": 1.0, "spatial_dims": None} | state)  # pickles of 0.1.0 lack these

    @classmethod
    def from_policy(cls, policy: str, **settings: Any) -> Self:
        """Return DiffAugment's transform for a policy.

        Args:
            policy: Some of "color", "translation" and "cutout", in that order and separated by commas. The last two
                take a fraction of the side as a suffix.
            **settings: Arguments of the constructor, which take precedence.

        Example:
            >>> Augment.from_policy("color,translation,cutout_0.2", p=0.5).cutout
            0.2
        """
        return cls(**_parse_policy(policy) | settings)

    def draw(self, x: Tensor) -> Tensor:
        """Return the random numbers for one call on x, a row a sample, from torch's generator on x's device."""
        return create_draw(self._as_batch(x).shape[0], x.device)

    def forward(self, x: Tensor, draw: Tensor | None = None) -> Tensor:
        """Transform a batch, or one sample without the dimension N.

        Args:
            x: Floating-point values, or uint8 if only the flip, the shift and the cutout are enabled.
            draw: The result of `draw(x)`, to repeat a transform. By default it is drawn anew.

        Returns:
            A tensor with the shape, dtype, memory format and subclass of `x`.
        """
        batch = self._as_batch(x)
        result = self.join_views([batch], [(0, 0)], resolve_draw(draw, batch.shape[0], batch))
        return result if batch is x else restore_subclass(result if batch.ndim == x.ndim else result[0], x)

    def apply_geometry(self, y: Tensor, draw: Tensor, fill: float = 0) -> Tensor:
        """Apply only the flip and the shift of `draw`, as a condition, dense logits or a label map needs.

        Args:
            y: `[N, ..., H, W]` of any dtype, with the height and width of the input, or `[N, ..., L]` with
                `spatial_dims=1`. The map of a single sample may also be `[H, W]` or `[L]`.
            draw: The result of `draw(x)`.
            fill: The value where a "zeros" border shows no pixel, such as the label that a loss ignores.

        Returns:
            A tensor with the shape, dtype and subclass of `y`. Its elements are exact copies, and gradients flow back.
        """
        if not isinstance(y, Tensor) or not isinstance(draw, Tensor):
            raise TypeError(f"y and draw must be tensors, got {type(y).__name__} and {type(draw).__name__}")
        axis_count = self._count_shifted_axes()
        maps = y[None] if y.ndim == axis_count and draw.shape[:1] == (1,) else y
        if maps.ndim <= axis_count or 0 in maps.shape[-axis_count:]:
            expected = "[N, ..., L]" if axis_count == 1 else "[N, ..., H, W]"
            raise ValueError(f"y must be {expected} with at least one pixel, got {list(y.shape)}")
        _check_fill(fill, y.dtype)
        sample_count, (height, width) = maps.shape[0], self._get_plane_size(maps)
        # Transforming the coordinates, counted from 1, tells which pixel each position shows. 0 means none.
        dtype = torch.float32 if max(height, width) <= 2**24 else torch.float64
        rows, columns = (torch.arange(1, size + 1, device=y.device, dtype=dtype) for size in (height, width))
        coordinates = torch.stack(torch.meshgrid(rows, columns, indexing="ij")).expand(sample_count, 2, height, width)
        resolved = self.resolve(coordinates)
        geometry = Transform(*resolved[:3], flip=resolved.flip, probability=resolved.probability)
        sources = join_views([coordinates], [(0, 0)], resolve_draw(draw, sample_count, y), geometry).long() - 1
        index = (sources[:, :1] * width + sources[:, 1:]).flatten(2)
        planes = maps.reshape(sample_count, math.prod(maps.shape[1:-axis_count]), height * width)
        moved = planes.gather(2, index.clamp(min=0).expand(planes.shape))
        result = moved.masked_fill(index < 0, fill) if self.border == "zeros" else moved
        return restore_subclass(result.reshape(y.shape), y)

    # The remaining methods serve the regularizers, in whose inputs the first dimension always counts samples.

    def check_batch(self, name: str, batch: Tensor) -> None:
        """Accept `[N, C, ...]` and, if `spatial_dims` is set, a batch without the dimension C."""
        checks.check_tensor(name, batch, IMAGE_DTYPES)
        shape, spatial_dims = batch.shape, self.spatial_dims
        if len(shape) not in ((4, 5) if spatial_dims is None else (spatial_dims + 1, spatial_dims + 2)):
            hint = f" with spatial_dims={spatial_dims}"
            if spatial_dims is None:
                hint = ". Set Augment's spatial_dims to 1 for signals [N, C, L], or to 2 for images [N, H, W]"
            raise ValueError(f"{name} must be {_BATCH_SHAPES[spatial_dims]}, got {list(shape)}{hint}")
        pixel_count = (
            shape[2] * shape[3]
            if len(shape) == 4 and spatial_dims is None
            else math.prod(shape[-(spatial_dims or 3) :])
        )
        if not 0 < pixel_count <= MAX_PIXELS or not 0 < shape[1] <= MAX_PIXELS:
            raise ValueError(f"{name} must have 1 to 2^30 pixels and channels in a sample, got {list(shape)}")

    def join_views(
        self, sources: Sequence[Tensor], views: Sequence[ViewIndex], draw: Tensor, interleave: bool = False
    ) -> Tensor:
        """Return plain and transformed views of checked batches as one batch."""
        ndim = sources[0].ndim
        if ndim - 1 == self.spatial_dims:
            return self.join_views([source[:, None] for source in sources], views, draw, interleave)[:, 0]
        transform = self.resolve(sources[0])
        if ndim == 3:
            return join_views([source[:, :, None] for source in sources], views, draw, transform, interleave)[:, :, 0]
        return (join_views if ndim == 4 else join_volume_views)(sources, views, draw, transform, interleave)

    def resolve(self, batch: Tensor) -> Transform:
        """Return the settings in pixels, checked against `batch`."""
        border, (height, width) = self.border, self._get_plane_size(batch)
        shift_y, shift_x = convert_to_pixels(self.shift, height, width, self.round_shift)
        cutout_height, cutout_width = convert_to_pixels(self.cutout, height, width, True)
        if self.spatial_dims == 1:  # a signal is an image of one row
            shift_y, cutout_height = 0, min(cutout_width, 1)
        if border != "zeros" and min(height - shift_y, width - shift_x) < (1 if border == "reflect" else 0):
            raise ValueError(
                f"shift={self.shift!r} is too large for a {border} border on inputs of size {self.describe_size(batch)}"
            )
        photometric_strengths = self.brightness, self.saturation, self.contrast, self.noise
        if batch.dtype == torch.uint8 and any(photometric_strengths):
            raise TypeError("brightness, saturation, contrast and noise need floating-point images, got torch.uint8")
        geometry = BORDERS.index(border), shift_y, shift_x, cutout_height, cutout_width, self.flip * self.p
        return Transform(*geometry, *photometric_strengths, self.p)

    def can_follow(self, y: Tensor, batch: Tensor) -> bool:
        """Return whether `y` matches `batch` in N and along the axes that `apply_geometry` moves."""
        return y.shape[0] == batch.shape[0] and self._get_plane_size(y) == self._get_plane_size(batch)

    def describe_size(self, batch: Tensor) -> str:
        return "x".join(map(str, batch.shape[-self._count_shifted_axes() :]))

    def _count_shifted_axes(self) -> int:
        return 1 if self.spatial_dims == 1 else 2

    def _get_plane_size(self, batch: Tensor) -> tuple[int, int]:
        shape = batch.shape
        return 1 if self.spatial_dims == 1 else shape[-2], shape[-1]

    def _as_batch(self, x: Tensor) -> Tensor:
        batch = view_as_batch(x, (self.spatial_dims or 2) + 1)
        self.check_batch("x", batch)
        return batch


def is_fused(augment: object) -> TypeGuard[Augment]:
    """Return whether the kernel computes `augment`. A subclass with its own forward is just another callable."""
    return isinstance(augment, Augment) and type(augment).forward is Augment.forward


def transform_batch(augment: Callable[..., Tensor], batch: Tensor, *args: Any) -> Tensor:
    """Return `augment(batch, *args)`, where an `Augment` never takes the batch for a single sample."""
    if isinstance(augment, Augment):
        if is_fused(augment) or batch.ndim == 3:
            augment.check_batch("the input that Augment transforms", batch)
        if batch.ndim - 1 == augment.spatial_dims:
            return augment(batch[:, None], *args)[:, 0]
    return augment(batch, *args)


def _parse_policy(policy: str) -> dict[str, Any]:
    if not isinstance(policy, str):
        raise TypeError(f"policy must be a string, got {policy!r}")
    entries = [entry.strip().partition("_") for entry in policy.split(",") if entry.strip()]
    names = [name for name, _, _ in entries]
    if names != [name for name in _POLICIES if name in names]:
        raise ValueError(f"policy must list some of {','.join(_POLICIES)}, once each and in that order, got {policy!r}")
    settings: dict[str, Any] = {"flip": 0, "shift": 0, "border": "zeros"}
    for name, separator, suffix in entries:
        settings |= _POLICIES[name]
        if not separator:
            continue
        if name not in _POLICY_EXTENTS or not re.fullmatch(r"\d*\.?\d+", suffix) or float(suffix) > 1:
            raise ValueError(
                "in a policy, only translation and cutout take a suffix, which is a fraction of the side between 0 "
                f"and 1 as in 'cutout_0.5', got {name + separator + suffix!r}"
            )
        settings[_POLICY_EXTENTS[name]] = float(suffix)
    return settings


def _check_fill(fill: object, dtype: torch.dtype) -> None:
    if not isinstance(fill, (int, float)):
        raise TypeError(f"fill must be a number, got {fill!r}")
    if not dtype.is_floating_point and not dtype.is_complex:
        low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not (low <= fill <= high and fill == int(fill)):
            raise ValueError(f"fill must be an integer between {low} and {high} for y of {dtype}, got {fill!r}")
