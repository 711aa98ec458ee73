"""Stores the tasks as named tensors of the network, and detects changes to the frozen ones."""

import dataclasses
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pyccr.memory.comparison import compute_checksums, decode_checksums, encode_checksums, is_identical
from pyccr.memory.conversion_plan import ConversionPlan
from pyccr.memory.styles import COEFFICIENTS_SUFFIX
from pyccr.memory.tasks import Task, TaskSet
from pyccr.memory.tensor_names import (
    encode_records,
    get_base_names,
    get_metadata_names,
    get_state_names,
    get_style_names,
    list_frozen_names,
)

_MIN_ALIASED_NUMEL = 2**12  # a finished task shares the memory of larger state that it did not change


@contextmanager
def create_normal_tensors() -> Iterator[None]:
    """Within the block, new tensors are neither inference tensors nor part of a graph."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class TaskStore:
    """The network's parameters and buffers are the only copy of the tasks; `tasks` holds their records alone."""

    def __init__(self, plan: ConversionPlan) -> None:
        self.plan = plan
        self.checksums_name, self.records_name = get_metadata_names(plan)
        self.tasks: dict[str, Task] = {}
        self.task_indices: dict[str, int] = {}
        self.task_tensor_names: set[str] = set()
        self.checksum_indices = {name: index for index, name in enumerate(plan.source)}  # by frozen tensor's name
        self.aliases: dict[str, str] = {}  # a finished task's state that is the source's tensor, and the source's key
        self.originals: dict[str, Tensor] = {}  # CPU copies of frozen tensors from before a lossy cast
        self.is_initialized = True  # False while the checksums are those of meta tensors
        self.renew_version()

    def renew_version(self) -> None:
        """Two stores have the same version only if their frozen tensors are equal."""
        self.version = uuid.uuid4().int

    def get_task(self, name: str) -> Task:
        if not isinstance(name, str):
            raise TypeError(f"a task's name must be a string, got {name!r}")
        if name not in self.tasks:
            raise ValueError(f"there is no task {name!r}; the tasks are {list(self.tasks)}")
        return self.tasks[name]

    def get_trainable_task(self) -> Task | None:
        """Return the newest task, unless it is finished."""
        newest = next(reversed(self.tasks.values()), None)
        return None if newest is None or newest.is_finished else newest

    def get_tensor(self, name: str) -> Any:
        module, attribute = self.plan.locate_tensor(name)
        return module._buffers[attribute] if attribute in module._buffers else getattr(module, attribute, None)

    def get_original(self, name: str) -> Any:
        """Return the tensor as it was before any lossy cast."""
        tensor, original = self.get_tensor(name), self.originals.get(self.aliases.get(name, name))
        return original if original is not None and is_identical(original.to(tensor.dtype), tensor) else tensor

    def list_task_names(self, name: str) -> list[str]:
        """Return the names of one task's tensors."""
        arguments = self.plan, self.tasks[name], self.task_indices[name]
        return [*get_style_names(*arguments).values(), *get_state_names(*arguments).values()]

    def read_tasks(self, names: Iterable[str] | None = None, get_tensor: Callable[[str], Any] | None = None) -> TaskSet:
        """Return the knowledge base and the named tasks, by default all. The tensors are the network's own."""
        get_tensor = get_tensor or self.get_tensor
        base = {key: get_tensor(name) for key, name in get_base_names(self.plan, self.tasks.values()).items()}
        task_set = TaskSet(self.plan, base=base)
        for task_name in self.tasks if names is None else names:
            task, index = self.tasks[task_name], self.task_indices[task_name]
            style = {}
            for key, name in get_style_names(self.plan, task, index).items():
                style[key] = get_tensor(name)
                if key in base and not task.is_finished and name + COEFFICIENTS_SUFFIX in self.task_tensor_names:
                    style[key + COEFFICIENTS_SUFFIX] = get_tensor(name + COEFFICIENTS_SUFFIX)
            state = {key: get_tensor(name) for key, name in get_state_names(self.plan, task, index).items()}
            task_set.tasks[task_name] = dataclasses.replace(task, style=style, state=state)
        return task_set

    def get_parameters(self) -> list[Tensor]:
        """Return the parameters of the task in training."""
        task = self.get_trainable_task()
        return [] if task is None else list(self.read_tasks([task.name]).tasks[task.name].style.values())

    def write_tasks(self, task_set: TaskSet, changed_source_keys: Collection[str] = ()) -> None:
        """Replace all tasks. A tensor that stays keeps its checksum, so that an earlier edit is still detected."""
        plan, tasks = self.plan, list(task_set.tasks.values())
        checksums = self.read_checksums(self.checksum_indices) if self.tasks and self.is_initialized else {}
        previous = {name: self.get_tensor(name) for name in checksums if name not in changed_source_keys}
        self.remove_task_tensors()
        self.tasks = {task.name: dataclasses.replace(task, style={}, state={}) for task in tasks}
        self.task_indices = {name: index for index, name in enumerate(self.tasks)}
        self.task_tensor_names, self.aliases = set(), {}
        self.renew_version()
        self.checksum_indices = {name: index for index, name in enumerate(list_frozen_names(plan, tasks))}
        for key, name in get_base_names(plan, tasks).items():
            self._register_tensor(name, task_set.base[key])
        for index, task in enumerate(tasks):
            self._register_task(task, index)
        if not tasks:
            return
        for key in plan.attribute_keys:
            plan.state[key].module._non_persistent_buffers_set.discard(plan.state[key].name)
        tensors = {name: self.get_tensor(name) for name in self.checksum_indices}
        new_names = [name for name, tensor in tensors.items() if previous.get(name, self) is not tensor]
        checksums |= zip(new_names, compute_checksums([tensors[name] for name in new_names]))
        self.originals = {name: tensor for name, tensor in self.originals.items() if name in tensors}
        self.is_initialized = not any(tensor is not None and tensor.is_meta for tensor in tensors.values())
        weight = next(reversed(plan.parts.values())).get_source()
        self._register_tensor(
            self.checksums_name, encode_checksums([checksums[name] or 0 for name in tensors]).to(weight)
        )
        self._register_tensor(self.records_name, encode_records(plan, tasks).to(weight))

    def remove_task_tensors(self, get_module: Callable[[nn.Module], Any] = lambda module: module) -> None:
        """`get_module` maps each module to the one to remove them from, such as its copy."""
        for name in self.task_tensor_names:
            module, attribute = self.plan.locate_tensor(name)
            module = get_module(module)
            module._parameters.pop(attribute, None)
            module._buffers.pop(attribute, None)
            module._buffers.archived.pop(attribute, None)

    def _register_task(self, task: Task, index: int) -> None:
        for key, name in get_style_names(self.plan, task, index).items():
            for suffix in ("", COEFFICIENTS_SUFFIX) if key + COEFFICIENTS_SUFFIX in task.style else ("",):
                tensor = task.style[key + suffix]
                needs_wrapping = not task.is_finished and not isinstance(tensor, nn.Parameter)
                self._register_tensor(name + suffix, nn.Parameter(tensor) if needs_wrapping else tensor)
        for key, name in get_state_names(self.plan, task, index).items():
            tensor, source = task.state[key], self.get_tensor(key)
            is_large = tensor is not None and tensor.numel() >= _MIN_ALIASED_NUMEL
            if task.is_finished and is_large and is_identical(tensor, source):
                tensor, self.aliases[name] = source, key
            self._register_tensor(name, tensor)

    def _register_tensor(self, name: str, tensor: Tensor | None) -> None:
        module, attribute = self.plan.locate_tensor(name)
        if name in self.checksum_indices or name in (self.checksums_name, self.records_name):
            module._buffers.archived[attribute] = tensor
        else:
            (module._parameters if isinstance(tensor, nn.Parameter) else module._buffers)[attribute] = tensor
        self.task_tensor_names.add(name)

    def read_checksums(self, names: Collection[str]) -> dict[str, int | None]:
        encoded = self.get_tensor(self.checksums_name).cpu()
        return dict(zip(names, decode_checksums(encoded[[self.checksum_indices[name] for name in names]])))

    def find_modified_tensor(self, task_names: Iterable[str] | None = None) -> str | None:
        """Return the name of an edited tensor of the source, the knowledge base or these tasks, by default all."""
        if not self.tasks or not self.is_initialized or self.get_tensor(self.checksums_name).is_meta:
            return None
        names = list(self.checksum_indices) if task_names is None else [*self.plan.source]
        if task_names is not None:
            names += get_base_names(self.plan, self.tasks.values()).values()
            names += [
                name for task in task_names if self.tasks[task].is_finished for name in self.list_task_names(task)
            ]
        expected, actual = self.read_checksums(names), compute_checksums([self.get_tensor(name) for name in names])
        return next((name for name, checksum in zip(names, actual) if checksum != expected[name]), None)

    def write_source(self, values: Mapping[str, Tensor], assign: bool) -> None:
        """Change the source's tensors. `write_tasks` must follow, to record their checksums."""
        for key, value in values.items():
            _, module, name = self.plan.source[key]
            current = module._buffers[name]
            if assign or current is None or current.is_meta:
                module._buffers[name] = value.detach() if assign else value.detach().clone()
                continue
            if key in self.aliases.values():
                current = module._buffers[name] = current.clone()
            current.copy_(value)
            self._keep_original(key, value, current)

    def convert_tensor(self, name: str, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a change of device or dtype to a protected tensor. A later cast back restores its exact values."""
        tensor = self.get_tensor(name)
        result = self.get_tensor(self.aliases[name]) if name in self.aliases else convert(tensor)
        if name == self.records_name:  # `to_empty` discards the values
            return result.copy_(encode_records(self.plan, self.tasks.values()))
        if result.is_meta:
            self.is_initialized = False
        if result.dtype == tensor.dtype or result.is_meta or tensor.is_meta or name == self.checksums_name:
            return result
        if name not in self.aliases:
            original = self.get_original(name)
            self._keep_original(name, original, result.copy_(original))
        if self.tasks and self.is_initialized:
            old_checksum, new_checksum = compute_checksums([tensor, result])
            if old_checksum == self.read_checksums([name])[name]:  # otherwise it stays marked as edited
                row = self.get_tensor(self.checksums_name)[self.checksum_indices[name]]
                row.copy_(encode_checksums([new_checksum])[0])
        return result

    def _keep_original(self, name: str, original: Tensor, cast: Tensor) -> None:
        self.originals.pop(name, None)
        if original.is_floating_point() and not is_identical(cast.to(original.dtype), original):
            self.originals[name] = original.detach().to("cpu", copy=True)
