"""Parses the arguments of `GANMemory.use`: which tasks each layer runs, and with which labels."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyccr.checks import check_tensor, integer, number, one_of
from pyccr.memory.conversion_plan import match_paths
from pyccr.memory.store import TaskStore

Choice = str | None | Mapping[str | None, float] | Mapping[str, float]
Labels = Tensor | int | Mapping[str, Tensor | int] | None
TaskLabels = dict[str, Tensor | int]  # by task name
Blend = dict[str | None, float]  # non-zero weights that sum to 1, by task name; None is the source


@dataclass(frozen=True)
class Selection:
    blend: Blend = field(default_factory=lambda: {None: 1.0})
    layer_blends: dict[str, Blend] = field(default_factory=dict)
    disabled_parts: frozenset[str] = frozenset()

    def get_blend(self, layer_path: str) -> Blend:
        return self.layer_blends.get(layer_path, self.blend)

    def list_task_names(self) -> list[str]:
        blends = self.blend, *self.layer_blends.values()
        return list(dict.fromkeys(name for blend in blends for name in blend if name is not None))


def parse_selection(
    store: TaskStore, choice: Choice, blocks: Mapping[str, Choice] | None, off: str | Iterable[str], labels: Labels
) -> tuple[Selection, TaskLabels]:
    if blocks is not None and not isinstance(blocks, Mapping):
        raise TypeError(f"blocks must map block names to tasks, got {type(blocks).__name__}")
    blend = _parse_blend(store, choice)
    layer_blends: dict[str, Blend] = {}
    for pattern, block_choice in (blocks or {}).items():
        paths = match_paths("blocks", [pattern], store.plan.layers)
        layer_blends |= dict.fromkeys(sorted(paths), _parse_blend(store, block_choice))
    disabled_parts = [off] if isinstance(off, str) else list(off)
    for part_name in disabled_parts:
        one_of("scale", "shift", "bias")("off", part_name)
    selection = Selection(blend, layer_blends, frozenset(disabled_parts))
    if labels is None:
        return selection, {}
    # A task with the weight 0 counts, as at the ends of an interpolation.
    choices = choice, *(blocks or {}).values()
    names = [name for item in choices for name in (item if isinstance(item, Mapping) else [item]) if name is not None]
    if not any(store.get_task(name).num_classes for name in names):
        raise ValueError("labels were given, but no task in use has classes; see num_classes in add_task")
    labels_by_name = labels if isinstance(labels, Mapping) else dict.fromkeys(names, labels)
    class_counts = {name: store.get_task(name).num_classes for name in labels_by_name}
    return selection, {
        name: _validate_labels(labels_by_name[name], class_count)
        for name in selection.list_task_names()
        if (class_count := class_counts.get(name))
    }


def _parse_blend(store: TaskStore, choice: Choice) -> Blend:
    weights: Blend = {}
    for name, weight in choice.items() if isinstance(choice, Mapping) else [(choice, 1.0)]:
        if name is not None:
            store.get_task(name)
        weight = weight.item() if isinstance(weight, Tensor) and weight.numel() == 1 else weight
        weights[name] = number(f"the share of {name!r}", weight, low=-1e6, high=1e6)
    remainder = 1 - math.fsum(weights.values())
    if abs(remainder) > 1e-6:
        weights[None] = weights.get(None, 0.0) + remainder
    return {name: weight for name, weight in weights.items() if weight}


def _validate_labels(labels: object, class_count: int) -> Tensor | int:
    """A tensor's values are checked where they are used, because reading them here would synchronize."""
    if not isinstance(labels, Tensor):
        label = integer("labels", labels, low=0)
        if label >= class_count:
            raise ValueError(f"labels must be between 0 and {class_count - 1}, got {label}")
        return label
    check_tensor("labels", labels, (torch.int64, torch.int32))
    if labels.ndim > 1:
        raise ValueError(f"labels must have the shape [N], got {list(labels.shape)}")
    return labels if labels.ndim else labels[None]
