"""The bias for each class that a conditional task adds to one layer's output."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pyccr.memory.activator import TaskActivator


class ClassBiasHook:
    """A forward hook of the layer at `path`, whose output has its channels in `dim`."""

    def __init__(self, activator: TaskActivator, path: str, dim: int) -> None:
        self.activator, self.path, self.dim = activator, path, dim
        self.has_run = False

    def __call__(self, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        self.has_run = True
        selection = self.activator.get_selection()
        for name, blend_weight, table in selection.tensors.class_terms.get(self.path, ()):
            if name not in selection.labels:
                raise ValueError(f"task {name!r} has classes: run it under `with memory.use({name!r}, labels=y):`")
            rows = _look_up_rows(table.get_value(layer), selection.labels[name]) * blend_weight
            if len(rows) not in (1, len(output)):
                raise ValueError(f"got {len(rows)} labels for a batch of {len(output)}")
            shape = [len(rows)] + [1] * (output.ndim - 1)
            shape[self.dim] = -1
            output = output + rows.view(shape).to(output.dtype)
        return output


def _look_up_rows(table: Tensor, labels: Tensor | int) -> Tensor:
    if isinstance(labels, int):
        return table[labels : labels + 1]
    if torch.compiler.is_compiling() or not labels.is_cpu:  # a GPU asserts the range as it reads
        return F.embedding(labels.to(table.device), table)
    if not table.is_cpu:
        _check_label_range(labels, len(table))
        # A copy from pageable memory is staged before it returns, so it needs no synchronization.
        return F.embedding(labels.to(table.device, non_blocking=not labels.is_pinned()), table)
    try:
        return F.embedding(labels, table)
    except IndexError:
        _check_label_range(labels, len(table))
        raise


def _check_label_range(labels: Tensor, class_count: int) -> None:
    if len(invalid := labels[(labels < 0) | (labels >= class_count)]):
        raise ValueError(f"labels must be between 0 and {class_count - 1}, got {int(invalid[0])}")
