"""The calls that a step would make one by one, and how several become one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pyccr.augment import Augment, is_fused, transform_batch
from pyccr.checks import check_same_device, describe
from pyccr.observation.recorder import Arguments
from pyccr.observation.support import SCALAR_TYPES
from pyccr.ops.paired_batch import create_draw
from pyccr.reference.paired_batch import is_channels_last

type Augmentation = Augment | Callable[[Tensor], Tensor]
type Transform = tuple[Augment, Tensor, int]  # with the step's draw, and the view's first row in it


class View:
    """The call `net(input, *args, **kwargs)`. With a `transform`, the input is augmented as it is joined with others.

    The input is a tensor, or lists, tuples and dicts with one. Tensors that are as long as it count as per-sample.
    """

    def __init__(self, input: Any, args: Any = (), kwargs: Any = None, transform: Transform | None = None) -> None:
        self.arguments: Arguments = input, tuple(args), dict(kwargs or {})
        self.transform = transform
        if isinstance(input, Tensor) and not args and not kwargs:
            self.leaves, self.structure, self.first_tensor = [input], None, input
        else:
            self.leaves, self.structure = pytree.tree_flatten(self.arguments)
            self.first_tensor = next(leaf for leaf in self.leaves if isinstance(leaf, Tensor))
        self.batch_size = self.first_tensor.shape[0]
        self.is_per_sample = [has_batch_size(leaf, self.batch_size) for leaf in self.leaves]
        # An input that requires a gradient, as for R1, keeps its own call: that backward must not cross other views.
        self.needs_own_call = transform is None and self.first_tensor.requires_grad and torch.is_grad_enabled()

    def replace_leaves(self, leaves: Sequence[Any]) -> Arguments:
        return (leaves[0], (), {}) if self.structure is None else pytree.tree_unflatten(leaves, self.structure)

    def map_samples(self, function: Callable[[Tensor], Tensor]) -> "View":
        leaves = [function(leaf) if is_batch else leaf for leaf, is_batch in zip(self.leaves, self.is_per_sample)]
        return View(*self.replace_leaves(leaves))

    def narrow(self, start: int, end: int) -> "View":
        return self.map_samples(lambda leaf: leaf[start:end])

    def split(self, count: int) -> list["View"]:
        """Return `count` slices whose sizes differ by at most one."""
        return [self.narrow(self.batch_size * k // count, self.batch_size * (k + 1) // count) for k in range(count)]

    def is_compatible(self, other: "View") -> bool:
        """Return whether one call could serve both views, because they differ only in their samples."""
        if self.needs_own_call or other.needs_own_call or self.structure != other.structure:
            return False
        return self.is_per_sample == other.is_per_sample and all(
            map(_can_merge, self.leaves, other.leaves, self.is_per_sample)
        )


def has_batch_size(value: object, batch_size: int) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape[0] == batch_size


def _can_merge(leaf: Any, other: Any, is_per_sample: bool) -> bool:
    if leaf is other and isinstance(leaf, Tensor):
        return True
    if not is_per_sample:
        return isinstance(leaf, SCALAR_TYPES) and type(leaf) is type(other) and leaf == other
    is_promotable = leaf.dtype == other.dtype or (leaf.is_floating_point() and other.is_floating_point())
    return is_promotable and leaf.shape[1:] == other.shape[1:] and leaf.device == other.device


def augment_views(views: Sequence[View], augment: Augmentation) -> list[View]:
    """Return the views with transformed inputs. One draw serves all, so the numbers do not depend on the plan."""
    inputs = [view.first_tensor for view in views]
    if not is_fused(augment):
        results = [transform_batch(augment, images) for images in inputs]
        for images, result in zip(inputs, results):
            if not has_batch_size(result, images.shape[0]):
                actual = describe(result) if isinstance(result, Tensor) else type(result).__name__
                raise ValueError(f"augment must return one image for each of {describe(images)}, got {actual}")
        views = [View(result, *view.arguments[1:]) for result, view in zip(results, views)]
        for view in views:
            view.needs_own_call = False
        return views
    rows = [0]
    for images in inputs:
        augment.check_batch("each input that Augment transforms", images)
        check_same_device("a later input", images, "the first", inputs[0])
        rows.append(rows[-1] + images.shape[0])
    draw = create_draw(rows[-1], inputs[0].device)
    return [View(*view.arguments, (augment, draw, row)) for view, row in zip(views, rows)]


def find_view_kinds(views: Sequence[View]) -> tuple[int, ...]:
    """Return for each view the index of the first view that is compatible with it."""
    kinds: list[int] = []
    for index, view in enumerate(views):
        matches = [kind for kind in range(index) if kinds[kind] == kind and views[kind].is_compatible(view)]
        kinds.append(matches[0] if matches else index)
    return tuple(kinds)


class Layout(NamedTuple):
    """Views in one batch: concatenated or, interleaved, with view v of sample b in row `b * view_count + v`."""

    sizes: tuple[int, ...]
    interleave: bool = False

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        batch = torch.stack(list(parts), 1).flatten(0, 1) if self.interleave else torch.cat(list(parts))
        return batch.contiguous(memory_format=torch.channels_last) if is_channels_last(parts[0]) else batch

    def split(self, batch: Tensor) -> Sequence[Tensor]:
        if self.interleave:
            return batch.unflatten(0, (-1, len(self.sizes))).unbind(1)
        return batch.split_with_sizes(self.sizes)

    def join_views(self, views: Sequence[View]) -> Arguments:
        """Return the arguments of one call on all the views. One kernel transforms and joins their inputs."""
        transforms = [view.transform for view in views if view.transform is not None]
        if len(views) == 1 and not transforms:
            return views[0].arguments
        leaves = list(views[0].leaves)
        for index, is_batch in enumerate(views[0].is_per_sample):
            if index == 0 and transforms:
                leaves[0] = self._augment_inputs(views, transforms[0][0], transforms[0][1])
            elif is_batch and len(views) > 1:
                leaves[index] = self.join([view.leaves[index] for view in views])
        return views[0].replace_leaves(leaves)

    def _augment_inputs(self, views: Sequence[View], augment: Augment, draw: Tensor) -> Tensor:
        sources: list[Tensor] = []
        indices: list[tuple[int, int | None]] = []
        reusable: list[int] = []  # sources of an untransformed view, whose read can serve a transformed view too
        for view in views:
            matches = [] if view.transform is None else [k for k in reusable if sources[k] is view.first_tensor]
            if matches:
                reusable.remove(matches[0])
            else:
                reusable += [len(sources)] if view.transform is None else []
                sources.append(view.first_tensor)
            indices.append((matches[0] if matches else len(sources) - 1, view.transform[2] if view.transform else None))
        return augment.join_views(sources, indices, draw, self.interleave)
