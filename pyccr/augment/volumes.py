"""Transforms videos and volumes `[N, C, T, H, W]` with the image kernel, on reshaped views of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyccr.ops.paired_batch import ViewIndex, join_views
from pyccr.reference.paired_batch import Transform


def join_volume_views(
    sources: Sequence[Tensor], views: Sequence[ViewIndex], draw: Tensor, transform: Transform, interleave: bool
) -> Tensor:
    """`join_views` for volumes. The result has the memory format of the first source."""
    parts = [
        sources[index] if row is None else _transform(sources[index], draw[row:][: sources[index].shape[0]], transform)
        for index, row in views
    ]
    if len(parts) == 1:
        return parts[0]
    batch = torch.stack(parts, 1).flatten(0, 1) if interleave else torch.cat(parts)
    return batch.contiguous(memory_format=torch.channels_last_3d) if _is_channels_last_3d(sources[0]) else batch


def _is_channels_last_3d(volumes: Tensor) -> bool:
    return volumes.shape[1] > 1 and volumes.stride(1) == 1


def _transform(volumes: Tensor, draw: Tensor, transform: Transform) -> Tensor:
    """Color and noise treat a volume as one image of T * H rows, and the geometry repeats in each frame."""
    geometry = transform._replace(brightness=0.0, saturation=0.0, contrast=0.0, noise=0.0)
    if geometry.is_identity:
        return _transform_values(volumes, draw, transform)
    color = Transform(
        brightness=transform.brightness,
        saturation=transform.saturation,
        contrast=transform.contrast,
        probability=transform.probability,
    )
    if not color.is_identity:
        volumes = _transform_values(volumes, draw, color)
    volumes = _transform_frames(volumes, draw, geometry)
    if transform.noise:
        volumes = _transform_values(volumes, draw, Transform(noise=transform.noise, probability=transform.probability))
    return volumes


def _transform_values(volumes: Tensor, draw: Tensor, transform: Transform) -> Tensor:
    return join_views([volumes.flatten(2, 3)], [(0, 0)], draw, transform).unflatten(2, volumes.shape[2:4])


def _transform_frames(volumes: Tensor, draw: Tensor, geometry: Transform) -> Tensor:
    """Split each volume into images that share its row of the draw, in the order in which memory holds its planes."""
    is_channels_last = _is_channels_last_3d(volumes)
    planes = volumes.transpose(1, 2) if is_channels_last else volumes
    sample_count, outer_count, inner_count, height, width = planes.shape
    image_count, channel_count = outer_count, inner_count
    if not is_channels_last:  # any grouping of planes gives the same result, and the kernels are fastest on 3 or 4
        plane_count = outer_count * inner_count
        channel_count = 4 if plane_count % 4 == 0 else 3 if plane_count % 3 == 0 else 1
        image_count = plane_count // channel_count
    images = planes.reshape(sample_count * image_count, channel_count, height, width)
    image_draw = draw[:, None].expand(-1, image_count, -1).flatten(0, 1)
    result = join_views([images], [(0, 0)], image_draw, geometry).reshape(planes.shape)
    return result.transpose(1, 2) if is_channels_last else result
