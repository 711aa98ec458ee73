"""Augments views while recording their flips and shifts, and aligns the dense logits of two such views."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyccr._utils.network import find_network
from pyccr.augment import Augment, is_fused
from pyccr.pairing import Augmentation, View, augment_views
from pyccr.pairing.views import Layout


class Geometry(NamedTuple):
    """How a view was made: by at most one `Augment` whose draw is known, and by other stages."""

    augment: Augment | None = None
    draw: Tensor | None = None
    input_shape: Sequence[int] = ()  # of the batch that `augment` transformed
    other_stages: tuple[Any, ...] = ()

    def moves_pixels(self) -> bool:
        return self.augment is not None and _moves_pixels(self.augment)


def _moves_pixels(module: nn.Module) -> bool:
    if isinstance(module, Augment):
        return bool(module.flip or module.shift)
    return any(f"{cls.__module__}".startswith("pyccr.augment") for cls in type(module).__mro__)  # the others warp


def _split_stages(augment: Any) -> list[Any]:
    """Take an `Augment` out of torch.compile's wrapper and out of `nn.Sequential`, so that its draw can be kept."""
    inner = augment._modules.get("_orig_mod", augment) if isinstance(augment, nn.Module) else augment
    stages = [stage for child in inner for stage in _split_stages(child)] if type(inner) is nn.Sequential else [inner]
    return stages if any(map(is_fused, stages)) else [augment]


def materialize_input(view: View) -> Tensor:
    """Return the view's input, after the transform that `augment_views` may have deferred."""
    return Layout((view.batch_size,)).join_views([view])[0]


def create_views(views: Sequence[View], augment: Augmentation | None) -> tuple[list[View], list[Geometry]]:
    """Return the augmented views, and the geometry of each. Their inputs stay as they are."""
    results, geometries = list(views), [Geometry()] * len(views)
    for stage in [] if augment is None else _split_stages(augment):
        # A function may work in place.
        inputs = [materialize_input(view) if is_fused(stage) else materialize_input(view).clone() for view in results]
        results = augment_views([View(x, *view.arguments[1:]) for x, view in zip(inputs, results)], stage)
        for index, (view, geometry) in enumerate(zip(results, geometries)):
            if view.transform is None or geometry.moves_pixels():
                geometries[index] = Geometry(*geometry[:3], (*geometry.other_stages, stage))
            else:
                _, draw, row = view.transform
                draw = draw[row : row + view.batch_size]
                geometries[index] = Geometry(stage, draw, inputs[index].shape, geometry.other_stages)
    return results, geometries


def needs_alignment(logits: Tensor, geometry: Geometry, target_geometry: Geometry) -> bool:
    """Return whether the logits `[N, K, ...]` are dense, and either view has moved their pixels."""
    if math.prod(logits.shape[2:]) <= 1 or not logits.shape[0]:
        return False
    _check_alignable(geometry, logits)
    _check_alignable(target_geometry, logits)
    return geometry.moves_pixels() or target_geometry.moves_pixels()


def _check_alignable(geometry: Geometry, logits: Tensor) -> None:
    """Raise unless the positions of the logits `[N, K, ...]` can be traced back to the pixels of the batch."""
    for stage in geometry.other_stages:
        if torch.compiler.is_compiling():
            modules = list(stage.modules()) if isinstance(stage, nn.Module) else []
        else:
            modules = find_network(stage).modules
        for module in filter(_moves_pixels, modules):
            raise ValueError(
                f"the dense logits {list(logits.shape)} cannot be aligned, because the transform moves pixels with a "
                f"{type(module).__name__} whose draw is not known. Flip and shift with one Augment, alone or in an "
                "nn.Sequential, or pass spatial_logits=False if the logits' positions are not pixels"
            )
    if geometry.augment is not None and geometry.moves_pixels():
        axis_count = _count_moved_axes(geometry.augment)
        size = list(geometry.input_shape[-axis_count:])
        if logits.ndim < 2 + axis_count or (geometry.augment.shift and list(logits.shape[-axis_count:]) != size):
            raise ValueError(
                f"the dense logits {list(logits.shape)} cannot be aligned, because they do not end in the size {size} "
                "of the flipped or shifted input. Resize them in the model or in select=, or pass spatial_logits=False "
                "if their positions are not pixels"
            )


def _count_moved_axes(augment: Augment) -> int:
    return 1 if augment.spatial_dims == 1 else 2


def _find_source_pixels(geometry: Geometry, pixels: Tensor) -> Tensor:
    """Return the index of the batch's pixel at each position of the view, or -1 in the border that a shift exposes."""
    if geometry.augment is None or geometry.draw is None or not geometry.moves_pixels():
        return pixels.flatten(1)
    settings: dict[str, Any] = {name: getattr(geometry.augment, name) for name in Augment.settings}
    settings["border"] = "zeros"  # a reflected border repeats pixels, in mirrored surroundings
    return Augment(**settings).apply_geometry(pixels, geometry.draw, -1).flatten(1)


def _gather_pixels(maps: Tensor, index: Tensor, axis_count: int) -> Tensor:
    planes = maps.reshape(maps.shape[0], math.prod(maps.shape[1:-axis_count]), index.shape[1])
    return planes.gather(2, index.clamp(min=0)[:, None].expand(planes.shape)).view(maps.shape)


def align_target(
    target_logits: Tensor, weights: Tensor | None, geometry: Geometry, target_geometry: Geometry
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Move the target's logits, and weights `[N, 1, ...]` in the batch's frame, into the frame of `geometry`.

    Also returns a mask, which broadcasts with the logits, of the positions whose pixel both views show.
    """
    augment: Any = geometry.augment if geometry.moves_pixels() else target_geometry.augment
    axis_count = _count_moved_axes(augment)
    batch_size, size = target_logits.shape[0], target_logits.shape[-axis_count:]
    positions = torch.arange(math.prod(size), device=target_logits.device).expand(batch_size, -1)
    sources = _find_source_pixels(geometry, positions.view(batch_size, *size))
    target_sources = _find_source_pixels(target_geometry, positions.view(batch_size, *size))
    # For each pixel, its position in the target's view. Column 0 collects the border.
    target_positions = positions.new_full((batch_size, 1 + positions.shape[1]), -1)
    index = target_positions.scatter(1, target_sources + 1, positions).gather(1, sources + 1)
    is_shared = (sources >= 0) & (index >= 0)
    return (
        _gather_pixels(target_logits, index, axis_count),
        None if weights is None else _gather_pixels(weights, sources, axis_count),
        is_shared.view(batch_size, *[1] * (target_logits.ndim - 1 - axis_count), *size),
    )
