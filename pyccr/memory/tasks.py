"""Tasks as plain data, and the arithmetic on them. `TaskStore` reads them from a network and writes them to it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyccr.memory.comparison import clone_tensor, is_equal_after_cast
from pyccr.memory.conversion_plan import ConversionPlan, join_path
from pyccr.memory.low_rank import (
    Basis,
    FactoredMatrix,
    compute_nuclear_norm,
    expand_factors,
    pack_basis,
    pack_matrix,
    truncate_matrix,
    unpack_basis,
    unpack_matrix,
)
from pyccr.memory.styles import COEFFICIENTS_SUFFIX
from pyccr.reference import upcast_to_float32

# The keys of a task's record in files and in `state_dict`s, and the fields of Task that they hold.
_RECORD_FIELDS = {
    "name": "name",
    "num_classes": "num_classes",
    "class_layer": "class_layer",
    "shared": "is_shared",
    "finished": "is_finished",
    "base_values": "base_value_count",
}


@dataclass(frozen=True)
class Task:
    """While the task trains, `style` holds parameters, and a shared matrix has its coefficients under a second key.

    Once it is finished, each matrix is one tensor: see `pack_matrix`.
    """

    name: str
    num_classes: int | None = None
    class_layer: str | None = None
    is_shared: bool = False
    is_finished: bool = False
    base_value_count: int = 0  # the number of values that it added to the knowledge base
    style: dict[str, Tensor] = field(default_factory=dict, compare=False)
    state: dict[str, Any] = field(default_factory=dict, compare=False)

    @staticmethod
    def from_record(record: dict[str, Any]) -> "Task":
        return Task(**{name: record[key] for key, name in _RECORD_FIELDS.items()})

    def to_record(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in _RECORD_FIELDS.items()}

    @property
    def class_key(self) -> str:
        return join_path(self.class_layer or "", "bias_task_classes")

    def count_values(self) -> int:
        return self.base_value_count + sum(tensor.numel() for tensor in self.style.values())


@dataclass
class TaskSet:
    """`base` is the knowledge base: the result of `pack_basis` for each matrix, or empty if no task is shared."""

    plan: ConversionPlan
    tasks: dict[str, Task] = field(default_factory=dict)
    base: dict[str, Tensor] = field(default_factory=dict)

    def get_basis(self, key: str) -> Basis:
        return unpack_basis(self.base[key], self.plan.parts[key].get_shape()[0])

    def get_matrix(self, task: Task, key: str) -> FactoredMatrix:
        """Return any tensor of the task's style; only a matrix can have factors."""
        if not task.is_finished:
            return FactoredMatrix(task.style[key], task.style.get(key + COEFFICIENTS_SUFFIX))
        part = self.plan.parts.get(key)
        if part is None or not part.is_matrix():
            return FactoredMatrix(task.style[key])
        return unpack_matrix(task.style[key], part.get_shape(), task.is_shared)

    def compute_dense_value(self, task: Task, key: str) -> Tensor:
        dense, coefficients, basis = self.get_matrix(task, key)
        if coefficients is None:
            assert dense is not None
            return dense
        if basis is None:
            return expand_factors(self.get_basis(key), coefficients, dense)
        return expand_factors(basis, coefficients, self.plan.parts[key].create_initial_value())

    def get_style_source(self, task: Task, key: str) -> Tensor:
        """Return the tensor of the source that the style's tensor `key` belongs to."""
        part = self.plan.parts.get(key.removesuffix(COEFFICIENTS_SUFFIX))
        return part.get_source() if part else self.plan.get_filters(self.plan.select_class_layer(task.class_layer))

    def check_shapes(self, task: Task) -> None:
        """Raise ValueError unless a loaded task fits the network and the knowledge base."""
        shapes = {key: part.get_shape() for key, part in self.plan.parts.items()}
        if task.num_classes is not None:
            path = self.plan.select_class_layer(task.class_layer)
            shapes[task.class_key] = task.num_classes, self.plan.get_output_channels(path)[0]
        for key, shape in shapes.items():
            dense, coefficients, basis = self.get_matrix(task, key) if key in task.style else FactoredMatrix()
            if (dense is None and coefficients is None) or (dense is not None and dense.shape != shape):
                actual = None if dense is None else list(dense.shape)
                raise ValueError(f"task {task.name!r} needs {key} with the shape {list(shape)}, got {actual}")
            if coefficients is not None and basis is None:
                base = self.base.get(key)
                if base is None or len(base) < len(coefficients) or base.shape[1:] != (sum(shape),):
                    raise ValueError(f"task {task.name!r} needs {len(coefficients)} knowledge base columns for {key}")

    def fill_base(self) -> None:
        """Give every matrix an entry in the knowledge base, so that the tensors' names do not depend on ranks."""
        for key in self.plan.matrix_keys if any(task.is_shared for task in self.tasks.values()) else ():
            if key not in self.base:
                part = self.plan.parts[key]
                self.base[key] = upcast_to_float32(part.get_source().new_zeros(0, sum(part.get_shape())))

    def create_initial_style(self, task: Task) -> dict[str, Tensor]:
        """Return the style that gives the source or, for a shared task, the previous shared task's coefficients."""
        style = {}
        earlier_tasks = [other for other in self.tasks.values() if other.is_shared and other.name != task.name]
        for key, part in self.plan.parts.items():
            rank = len(self.base.get(key, ())) if task.is_shared else 0
            candidates = (self.get_matrix(other, key).coefficients for other in reversed(earlier_tasks))
            coefficients = next((found for found in candidates if found is not None), None) if rank else None
            if coefficients is None:
                style[key] = part.create_initial_value()
            else:
                style[key] = coefficients.new_zeros(part.get_shape())
                style[key + COEFFICIENTS_SUFFIX] = _pad_coefficients(coefficients.detach(), rank)
        if task.num_classes is not None and task.class_layer is not None:
            shape = task.num_classes, self.plan.get_output_channels(task.class_layer)[0]
            style[task.class_key] = upcast_to_float32(self.plan.get_filters(task.class_layer).new_zeros(shape))
        return style

    def start_task(self, task: Task) -> None:
        """Add the task, or reset it, with its initial style and the source's state."""
        state = {key: clone_tensor(reference.get_tensor()) for key, reference in self.plan.state.items()}
        self.tasks[task.name] = dataclasses.replace(task, style=self.create_initial_style(task), state=state)
        self.fill_base()

    def finish_task(self, name: str) -> None:
        """Replace the task's tensors by copies, because an optimizer or an EMA may still hold them."""
        task = self.tasks[name]
        if not task.is_finished:
            keys = [key for key in task.style if not key.endswith(COEFFICIENTS_SUFFIX)]
            style = {key: clone_tensor(pack_matrix(self.get_matrix(task, key))) for key in keys}
            state = {key: clone_tensor(tensor) for key, tensor in task.state.items()}
            self.tasks[name] = dataclasses.replace(task, is_finished=True, style=style, state=state)

    def is_untrained(self, task: Task) -> bool:
        """Return whether the task has its initial values, so that overwriting it loses nothing."""
        if not task.is_finished:
            initial_style = self.create_initial_style(task)
            return all(is_equal_after_cast(tensor, initial_style.get(key)) for key, tensor in task.style.items())
        initial_style = self.create_initial_style(dataclasses.replace(task, is_shared=False))
        return all(
            is_equal_after_cast(self.compute_dense_value(task, key), tensor) for key, tensor in initial_style.items()
        ) and all(is_equal_after_cast(tensor, self.plan.state[key].get_tensor()) for key, tensor in task.state.items())

    def compute_penalty(self, task: Task, weighted: bool) -> Tensor:
        total = upcast_to_float32(next(iter(task.style.values())).new_zeros(()))
        for key in self.plan.matrix_keys:
            residual = task.style[key] - (0 if task.is_shared else self.plan.parts[key].create_initial_value())
            total = total + compute_nuclear_norm(residual, weighted).to(total.device)
        return total

    def compress_task(self, name: str, get_energy: Callable[[int], float | None]) -> None:
        """Replace each matrix of a finished task by factors, where they are smaller."""
        task = self.tasks[name]
        style, base_value_count = dict(task.style), task.base_value_count
        for key in self.plan.matrix_keys:
            part, matrix = self.plan.parts[key], self.get_matrix(task, key)
            energy = get_energy(part.get_shape()[0])
            if energy is None or (task.is_shared and matrix.dense is None):
                continue
            dense = self.compute_dense_value(task, key)
            if task.is_shared:
                assert matrix.dense is not None
                coefficients = dense.new_zeros(0) if matrix.coefficients is None else matrix.coefficients
                factors, values = truncate_matrix(matrix.dense, energy, float(coefficients.abs().sum()))
                if len(values):
                    coefficients = torch.cat([_pad_coefficients(coefficients, len(self.base[key])), values])
            else:
                factors, coefficients = truncate_matrix(dense - part.create_initial_value(), energy)
            factor_value_count = factors.left.numel() + factors.right.numel()
            if factor_value_count + len(coefficients) >= dense.numel():
                style[key] = dense
            elif task.is_shared:
                self.base[key], style[key] = torch.cat([self.base[key], pack_basis(factors)]), coefficients.clone()
                base_value_count += factor_value_count
            else:
                style[key] = pack_matrix(FactoredMatrix(None, coefficients, factors))
        self.tasks[name] = dataclasses.replace(task, style=style, base_value_count=base_value_count)


def _pad_coefficients(coefficients: Tensor, rank: int) -> Tensor:
    return torch.cat([coefficients, coefficients.new_zeros(rank - len(coefficients))])
