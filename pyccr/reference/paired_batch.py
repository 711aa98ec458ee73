"""The random image transform, and a batch made of plain and transformed views."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyccr.reference import upcast_to_float32

BORDERS = ("reflect", "zeros", "symmetric")
ABSENT = -1  # the first row of a view that a source does not have

# A draw has one row a sample, of these numbers, each uniform on [0, 1).
DRAW_COLUMNS = (
    *("flip", "shift_y", "shift_x", "cutout_y", "cutout_x"),
    *("brightness", "saturation", "contrast", "noise_key0", "noise_key1"),
)


class Transform(NamedTuple):
    """An `Augment` for one image size."""

    border: int = 0  # index into BORDERS
    shift_y: int = 0
    shift_x: int = 0
    cutout_height: int = 0
    cutout_width: int = 0
    flip: float = 0.0
    brightness: float = 0.0
    saturation: float = 0.0
    contrast: float = 0.0
    noise: float = 0.0
    probability: float = 1.0  # of each transform but the flip

    @property
    def is_identity(self) -> bool:
        """Whether every extent and strength is 0."""
        return not any(self[1:-1])


class BatchLayout(NamedTuple):
    """For each source, its sample count and the first row of its plain view, its transformed view and its draw."""

    sample_counts: Sequence[int]
    plain_rows: Sequence[int]
    transformed_rows: Sequence[int]
    draw_rows: Sequence[int]
    row_step: int  # from one sample of a view to the next: 1, or the number of views if they are interleaved
    row_count: int


def is_channels_last(images: Tensor) -> bool:
    return images.ndim == 4 and images.shape[1] > 1 and images.stride(1) == 1


def uniform_to_index(u: Tensor, index_count: int) -> Tensor:
    return (u.nan_to_num(0.0).clamp(0, 1) * index_count).long().clamp(max=index_count - 1)


def _compute_source_indices(u: Tensor, size: int, max_shift: int, border: str) -> tuple[Tensor, Tensor]:
    """For each sample and output position along an axis: the position that it shows, and whether it is zero."""
    position = torch.arange(size, device=u.device) - (uniform_to_index(u, 2 * max_shift + 1) - max_shift)[:, None]
    if border == "zeros":
        return position.clamp(0, size - 1), (position < 0) | (position >= size)
    repeated = int(border == "symmetric")
    position = torch.where(position < 0, -position - repeated, position)
    position = torch.where(position >= size, 2 * (size - 1) + repeated - position, position)
    return position, torch.zeros_like(position, dtype=torch.bool)


def _compute_interval_mask(u: Tensor, size: int, length: int) -> Tensor:
    start = uniform_to_index(u, size + 1 - length % 2) - length // 2  # an even cutout is centered between pixels
    offset = torch.arange(size, device=u.device) - start[:, None]
    return (offset >= 0) & (offset < length)


def compute_cutout_mask(x: Tensor, u_y: Tensor, u_x: Tensor, cutout_height: int, cutout_width: int) -> Tensor:
    """Return `[N, 1, H, W]`, true in each image's cutout."""
    rows = _compute_interval_mask(u_y, x.shape[2], cutout_height)
    columns = _compute_interval_mask(u_x, x.shape[3], cutout_width)
    return rows[:, None, :, None] & columns[:, None, None, :]


def _multiply_uint32(x: Tensor, factor: int) -> Tensor:
    """x * factor modulo 2^32, without overflowing int64."""
    return (x * (factor & 0xFFFF) + (((x * (factor >> 16)) & 0xFFFF) << 16)) & 0xFFFFFFFF


def _hash_uint32(x: Tensor) -> Tensor:
    x = x & 0xFFFFFFFF
    x = _multiply_uint32(x ^ (x >> 16), 0x7FEB352D)  # the multipliers of Chris Wellons's lowbias32 hash
    x = _multiply_uint32(x ^ (x >> 15), 0x846CA68B)
    return x ^ (x >> 16)


def _generate_noise(like: Tensor, u0: Tensor, u1: Tensor) -> Tensor:
    """Box-Muller on a hash of each element's position and its sample's keys."""
    _, channels, height, width = like.shape
    index = torch.arange(height * width * channels, device=like.device).view(height, width, channels).permute(2, 0, 1)
    key0, key1 = (_hash_uint32(uniform_to_index(u, 1 << 24)).view(-1, 1, 1, 1) for u in (u0, u1))
    first = _hash_uint32(_hash_uint32(index + key0) ^ key1)
    radial, angular = (((bits >> 9).to(like.dtype) + 0.5) / 2**23 for bits in (first, _hash_uint32(first + key0)))
    return (-2 * radial.log()).sqrt() * ((angular - 0.5) * math.pi).sin()


def augment(x: Tensor, draw: Tensor, transform: Transform) -> Tensor:
    u = dict(zip(DRAW_COLUMNS, draw.unbind(1)))
    samples, channels, height, width = x.shape
    # A transform applies if its first column is below the probability. Divided by that, the column is uniform again.
    gates: dict[str, Tensor] = {}
    if transform.probability != 1:
        probability = draw.new_full((samples,), transform.probability)
        for name in "shift_y", "cutout_y", "brightness", "saturation", "contrast", "noise_key0":
            applies = u[name] < probability
            gates[name], u[name] = applies.view(-1, 1, 1, 1), torch.where(applies, u[name] / probability, 0.5)

    def get_uniform(name: str) -> Tensor:
        return u[name].to(x.dtype).view(-1, 1, 1, 1)

    def apply_gate(name: str, transformed: Tensor) -> Tensor:
        return torch.where(gates[name], transformed, x) if gates else transformed

    if transform.brightness:
        x = apply_gate("brightness", x + transform.brightness * (get_uniform("brightness") - 0.5))
    if transform.saturation:
        gray = x.mean(1, keepdim=True)
        x = apply_gate(
            "saturation", gray + (x - gray) * (1 + transform.saturation * (2 * get_uniform("saturation") - 1))
        )
    if transform.contrast:
        mean = x.mean((1, 2, 3), keepdim=True)
        x = apply_gate("contrast", mean + (x - mean) * (1 + transform.contrast * (get_uniform("contrast") - 0.5)))
    x = torch.where((u["flip"] < transform.flip).view(-1, 1, 1, 1), x.flip(3), x)
    rows, zero_rows = _compute_source_indices(u["shift_y"], height, transform.shift_y, BORDERS[transform.border])
    columns, zero_columns = _compute_source_indices(u["shift_x"], width, transform.shift_x, BORDERS[transform.border])
    shifted = x.gather(2, rows.view(samples, 1, height, 1).expand(-1, channels, -1, width))
    shifted = shifted.gather(3, columns.view(samples, 1, 1, width).expand(-1, channels, height, -1))
    x = apply_gate("shift_y", shifted.masked_fill(zero_rows[:, None, :, None] | zero_columns[:, None, None, :], 0))
    if transform.cutout_height and transform.cutout_width:
        mask = compute_cutout_mask(x, u["cutout_y"], u["cutout_x"], transform.cutout_height, transform.cutout_width)
        x = apply_gate("cutout_y", x.masked_fill(mask, 0))
    if transform.noise:
        x = apply_gate("noise_key0", x + transform.noise * _generate_noise(x, u["noise_key0"], u["noise_key1"]))
    return x


def paired_batch(sources: Sequence[Tensor], draw: Tensor, layout: BatchLayout, transform: Transform) -> Tensor:
    views = []
    for source, sample_count, plain_row, transformed_row, draw_row in zip(map(upcast_to_float32, sources), *layout[:4]):
        if plain_row != ABSENT:
            views.append((plain_row, source))
        if transformed_row != ABSENT:
            views.append((transformed_row, augment(source, draw[draw_row : draw_row + sample_count], transform)))
    ordered = [view for _, view in sorted(views, key=lambda entry: entry[0])]
    batch = torch.stack(ordered, 1).flatten(0, 1) if layout.row_step > 1 else torch.cat(ordered)
    memory_format = torch.channels_last if is_channels_last(sources[0]) else torch.contiguous_format
    return batch.to(sources[0].dtype).contiguous(memory_format=memory_format)
