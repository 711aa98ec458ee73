"""Decides what becomes of values that are loaded or copied into the source and the finished tasks.

Each group of tensors (the source, the knowledge base, one task) is handled as a whole:

    it matches the checksums that came with it   a copy: restored
    its checksums were averaged too              an average: ignored
    anything else                                an edit: refused, unless the group was never trained
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from pyccr.memory.comparison import (
    CHECKSUM_BYTE_COUNT,
    compute_checksums,
    decode_checksums,
    is_close,
    is_equal_after_cast,
)
from pyccr.memory.store import TaskStore
from pyccr.memory.styles import COEFFICIENTS_SUFFIX
from pyccr.memory.tasks import Task, TaskSet
from pyccr.memory.tensor_names import (
    decode_records,
    get_base_names,
    get_state_names,
    get_style_names,
    list_frozen_names,
)

_AVERAGE_DRIFT = 1e-2  # a relative bound on the rounding errors that a long average of equal values accumulates


class Update(NamedTuple):
    task_set: TaskSet
    source: dict[str, Tensor]  # only the tensors that change
    restarts_task: bool = False  # the source changes under a task that has not trained yet


def plan_restoration(store: TaskStore, values: Mapping[str, Any], assign: bool = False) -> Update | None:
    """Return how `values`, by name, change the store, or None if they do not. Raise ValueError to refuse them."""
    return _Restoration(store, values, assign).create_update()


class _Restoration:
    def __init__(self, store: TaskStore, values: Mapping[str, Any], assign: bool) -> None:
        self.store, self.plan, self.values, self.assign = store, store.plan, values, assign
        self.current = store.read_tasks()
        records = decode_records(values[store.records_name]) if store.records_name in values else None
        self.tasks = list(map(Task.from_record, records["tasks"])) if records else list(store.tasks.values())
        if records:
            check_compatible(store, records["normalize"], self.tasks, "the state_dict")
        self.checksums: dict[str, int | None] = {}
        if store.checksums_name in values:
            names, encoded = list_frozen_names(self.plan, self.tasks), values[store.checksums_name]
            if encoded.shape != (len(names), CHECKSUM_BYTE_COUNT):
                raise ValueError("the state_dict is of another conversion: pass the same include, exclude and full")
            self.checksums = dict(zip(names, decode_checksums(encoded)))

    def create_update(self) -> Update | None:
        source = self._restore_source()
        task_set = TaskSet(self.plan, base=self._restore_base())
        for index, task in enumerate(self.tasks):
            restore = self._restore_finished_task if task.is_finished else self._restore_trainable_task
            task_set.tasks[task.name] = restore(task, index, source)
            if task_set.tasks[task.name] is not self.current.tasks.get(task.name):
                task_set.check_shapes(task_set.tasks[task.name])
        current = self.current
        is_unchanged = list(task_set.tasks) == list(current.tasks) and task_set.base is current.base
        is_unchanged = is_unchanged and all(task is current.tasks[name] for name, task in task_set.tasks.items())
        if is_unchanged and not source and self.store.is_initialized:
            return None
        return Update(task_set, source, bool(source and self.tasks and not self.checksums and self._is_fresh()))

    def _is_fresh(self) -> bool:
        """Return whether the source may be replaced without tasks that come with it."""
        tasks = list(self.current.tasks.values())
        return all(not task.is_finished and self._is_untrained(task) for task in tasks)

    def _is_untrained(self, task: Task) -> bool:
        return not self.store.is_initialized or self.current.is_untrained(task)

    def _select_changes(
        self, description: str, names: dict[str, str], current: Mapping[str, Any], is_replaceable: Callable[[], bool]
    ) -> dict[str, Tensor]:
        """Return the values of one group that replace the current ones. `names` has the name for each key."""
        given = {key: self.values[name] for key, name in names.items() if name in self.values}
        changes = {key: value for key, value in given.items() if not self._is_unchanged(current[key], value)}
        if not changes:
            return {}
        checksums = dict(zip(given, compute_checksums(list(given.values()))))
        if all(self.checksums.get(names[key]) == checksums[key] for key in given):
            return changes
        if self.store.tasks and self.store.is_initialized and self.store.checksum_indices.keys() >= {*names.values()}:
            recorded = self.store.read_checksums([names[key] for key in changes])
            if list(recorded.values()) == [checksums[key] for key in changes]:  # the values from before an edit
                return changes
        is_average = any(self.checksums.get(name, 0) is None for name in names.values())
        tolerance = _AVERAGE_DRIFT if is_average else 0
        edited_keys = [
            key
            for key, value in changes.items()
            if not is_close(current[key], value, tolerance) and not (self.checksums and _is_integer(current[key]))
        ]
        if edited_keys and is_replaceable():
            return changes
        if edited_keys and not is_average:
            raise ValueError(f"the write changes {description} in {names[edited_keys[0]]}, which is frozen")
        return {}

    def _is_unchanged(self, current: Tensor | None, value: Tensor) -> bool:
        if self.assign and current is not None and (current.dtype, current.device) != (value.dtype, value.device):
            return False
        return is_equal_after_cast(current, value)

    def _restore_source(self) -> dict[str, Tensor]:
        def is_replaceable() -> bool:
            return self._is_fresh() or (bool(self.checksums) and all(map(self._is_untrained, tasks.values())))

        tasks, names = self.current.tasks, {key: key for key in self.plan.source}
        current = {key: self.store.get_tensor(key) for key in names}
        return self._select_changes(f"the source of the tasks {list(tasks)}", names, current, is_replaceable)

    def _restore_base(self) -> dict[str, Tensor]:
        names, current = get_base_names(self.plan, self.tasks), self.current.base
        if names.keys() != current.keys():
            return {key: self._copy_value(name, self.plan.parts[key].get_source()) for key, name in names.items()}
        changes = self._select_changes(
            "the knowledge base", names, current, lambda: not any(map(len, current.values()))
        )
        return current | {key: self._copy_value(names[key], current[key]) for key in changes} if changes else current

    def _restore_finished_task(self, task: Task, index: int, source: dict[str, Tensor]) -> Task:
        style_names, state_names = get_style_names(self.plan, task, index), get_state_names(self.plan, task, index)
        current = self.current.tasks.get(task.name)
        if current is not None and (not current.is_finished or current.style.keys() != style_names.keys()):
            current = None
        style, state = ({}, dict.fromkeys(state_names)) if current is None else (current.style, current.state)
        keys = {*style_names, *(key for key, name in state_names.items() if name in self.values)}
        if current is not None:
            is_complete = all(name in self.values for name in style_names.values())
            names, description = style_names | state_names, f"the finished task {task.name!r}"
            keys = set(
                self._select_changes(
                    description, names, style | state, lambda: is_complete and self._is_untrained(current)
                )
            )
            if not keys:
                return current
        style = style | {k: self._copy_style(task, k, name) for k, name in style_names.items() if k in keys}
        state = state | {k: self._copy_state(k, name, source) for k, name in state_names.items() if k in keys}
        return dataclasses.replace(task, style=style, state=state)

    def _restore_trainable_task(self, task: Task, index: int, source: dict[str, Tensor]) -> Task:
        """Create only the tensors that are missing or have another shape. The caller copies into the others."""
        current = self.current.tasks.get(task.name)
        is_same_task = current is not None and current == task
        style, state = (dict(current.style), dict(current.state)) if current and is_same_task else ({}, {})
        keys = list(get_style_names(self.plan, task, index))
        if all(key in self.values for key in keys):
            keys += [key + COEFFICIENTS_SUFFIX for key in keys if key + COEFFICIENTS_SUFFIX in self.values]
            style = {key: style[key] for key in keys if key in style}
        for key in keys:
            if key not in style or (key.endswith(COEFFICIENTS_SUFFIX) and self._needs_new_tensor(style[key], key)):
                style[key] = self._copy_style(task, key, key)
        for key, name in get_state_names(self.plan, task, index).items():
            if name in self.values and self._needs_new_tensor(state.get(key), name):
                state[key] = self._copy_state(key, name, source)
            state.setdefault(key, None)
        if current and is_same_task and _has_same_tensors(style | state, current.style | current.state):
            return current
        return dataclasses.replace(task, style=style, state=state)

    def _needs_new_tensor(self, current: Tensor | None, name: str) -> bool:
        return current is None or current.shape != self.values[name].shape

    def _copy_value(self, name: str, reference: Tensor | None) -> Tensor:
        """Return a copy on the device of `reference`."""
        if name not in self.values:
            raise ValueError(f"the tasks {[task.name for task in self.tasks]} need {name}, which is missing")
        value = self.values[name].detach()
        keeps_device = self.assign or reference is None or reference.is_meta
        return value.clone() if keeps_device or reference is None else value.to(reference.device, copy=True)

    def _copy_style(self, task: Task, key: str, name: str) -> Tensor:
        return self._copy_value(name, self.current.get_style_source(task, key))

    def _copy_state(self, key: str, name: str, source: dict[str, Tensor]) -> Tensor:
        reference = source[key] if self.assign and key in source else self.store.get_tensor(key)
        value = self._copy_value(name, reference)
        return value if reference is None or self.assign else value.to(reference.dtype)


def _is_integer(tensor: Tensor | None) -> bool:
    """An average copies or truncates integers."""
    return tensor is not None and not tensor.is_floating_point()


def _has_same_tensors(tensors: dict[str, Any], others: dict[str, Any]) -> bool:
    return tensors.keys() == others.keys() and all(tensor is others[key] for key, tensor in tensors.items())


def check_compatible(store: TaskStore, normalize: bool, tasks: list[Task], description: str) -> None:
    if normalize != store.plan.settings["normalize"]:
        raise ValueError(f"{description} was converted with normalize={normalize}, but this network was not")
    if missing := [name for name in store.tasks if name not in {task.name for task in tasks}]:
        raise ValueError(f"{description} lacks the tasks {missing}, which this network would lose")
