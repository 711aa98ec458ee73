"""Tracks the selection of each thread. Selecting modifies no module: the layers ask the activator at each read."""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pyccr.memory import compiled_entry
from pyccr.memory.checkpointing import may_be_checkpointed, wrap_recomputation
from pyccr.memory.comparison import clone_tensor
from pyccr.memory.selected_tensors import SelectedTensors
from pyccr.memory.selection import Selection, TaskLabels
from pyccr.memory.store import TaskStore, create_normal_tensors
from pyccr.memory.tasks import Task
from pyccr.memory.tensor_names import STATE_SUFFIX
from pyccr.spectral_norm import get_spectral_norm_hooks, get_vector_names

_POWER_ITERATION_COUNT = 30


@dataclass(frozen=True, eq=False)
class ActiveSelection:
    tensors: SelectedTensors
    labels: TaskLabels


@dataclass(eq=False)
class _SelectionCell:
    """Threads without their own selection share one. Compiled code reads any cell by one path, so it stays valid."""

    selection: ActiveSelection


class _ThreadState:
    def __init__(self, default_cell: _SelectionCell) -> None:
        self.cell = default_cell
        self.block_depth = 0  # the number of enclosing `with` blocks
        # Copies of frozen state, and hooked weights, by key. They last for one forward; None outside any.
        self.forward_state: dict[str, Any] | None = None
        # What forwards under this selection last assigned to frozen plain attributes, which may be outputs.
        self.assigned_attributes: dict[str, Any] = {}


class _ThreadLocal(threading.local):
    """It has one constant attribute, because Dynamo loses assignments to the attributes of a `threading.local`."""

    def __init__(self, default_cell: _SelectionCell) -> None:
        self.state = _ThreadState(default_cell)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class TaskActivator:
    def __init__(self, store: TaskStore) -> None:
        self.store = store
        self.default_cell = _SelectionCell(ActiveSelection(SelectedTensors(Selection()), {}))
        self.revision = 0  # changes whenever the store's tensors are replaced
        self.pending_action: Callable[[], None] | None = None  # must run before the next read
        self._create_transient_state()

    def _create_transient_state(self) -> None:
        self._local = _ThreadLocal(self.default_cell)
        self._lock = threading.RLock()
        self._resolved: weakref.WeakSet[SelectedTensors] = weakref.WeakSet()
        self._captured: dict[int, Any] = {}  # what CUDA graphs read, which must outlive the selection
        compiled_entry.activators.add(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: vars(self)[name] for name in ("store", "revision", "pending_action")}
        return state | {"default_cell": _SelectionCell(self.peek_selection())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._create_transient_state()

    @property
    def thread(self) -> _ThreadState:
        return self._local.state

    def peek_selection(self) -> ActiveSelection:
        """Return this thread's selection, whose tensors may be stale."""
        return self._local.state.cell.selection

    def get_selection(self) -> ActiveSelection:
        """Return this thread's selection. Every read of a style, of state or of labels goes through here."""
        if torch.compiler.is_dynamo_compiling() and compiled_entry.is_bound:
            return self.peek_selection()
        selection = self.refresh_selection()
        self.bind_checkpoints()
        if is_capturing():
            tensors = selection.tensors
            self._captured[id(tensors.components)] = tensors.components, tensors.class_terms, tensors.frozen_state
            self._captured[id(selection.labels)] = selection.labels
        return selection

    def needs_refresh(self) -> bool:
        return self.pending_action is not None or self.peek_selection().tensors.is_stale

    def refresh_selection(self) -> ActiveSelection:
        if self.pending_action is not None:
            self.pending_action()
        selection = self._local.state.cell.selection
        if selection.tensors.is_stale:
            self._resolve(selection.tensors)
        return selection

    def invalidate_selections(self) -> None:
        self.revision += 1
        for tensors in list(self._resolved):
            tensors.is_stale = True

    def create_selection(self, selection: Selection, labels: TaskLabels) -> ActiveSelection:
        tensors = self.peek_selection().tensors
        if tensors.selection != selection:
            tensors = SelectedTensors(selection)
        if tensors.is_stale:
            self._resolve(tensors)
        return ActiveSelection(tensors, labels)

    def set_thread_cell(self, cell: _SelectionCell) -> None:
        self.thread.cell, self.thread.assigned_attributes = cell, {}
        if self.thread.forward_state is not None:
            self.thread.forward_state = {}

    def set_default(self, selection: ActiveSelection) -> None:
        """Select for this thread, and for every thread that is outside a `with` block."""
        self.default_cell.selection = selection
        self.set_thread_cell(_SelectionCell(selection) if self.thread.block_depth else self.default_cell)

    @contextmanager
    def override_selection(self, selection: ActiveSelection) -> Iterator[None]:
        """Within the block, this thread alone has the selection, and is outside any forward."""
        thread = self.thread
        outer = thread.cell, thread.forward_state
        thread.cell, thread.forward_state = _SelectionCell(selection), None
        thread.block_depth += 1
        try:
            yield
        finally:
            thread.cell, thread.forward_state = outer
            thread.block_depth -= 1

    def bind_checkpoints(self) -> None:
        """Make the enclosing checkpoints that are not bound yet recompute with this thread's selection."""
        if may_be_checkpointed():
            replay = functools.partial(self._replay, self.peek_selection(), self.store.get_trainable_task())
            wrap_recomputation(self, replay)

    def _replay(self, selection: ActiveSelection, trainable_task: Task | None) -> Any:
        is_selected = trainable_task and trainable_task.name in selection.tensors.selection.list_task_names()
        if trainable_task and is_selected and self.store.get_task(trainable_task.name).is_finished:
            raise RuntimeError(f"task {trainable_task.name!r} was finished between a checkpoint's forward and backward")
        return self.override_selection(selection)

    def get_state(self, module: nn.Module, key: str, name: str) -> Any:
        """Return the buffer of the task in training, or else a copy that lasts until the forward ends."""
        tensors, copies = self.get_selection().tensors, self.thread.forward_state
        if key not in tensors.frozen_state:
            return module._buffers[name + STATE_SUFFIX]
        if copies is not None and key in copies:
            return copies[key]
        if not torch.compiler.is_dynamo_compiling() and key in tensors.frozen_state_names:
            tensor = module._buffers[tensors.frozen_state_names[key]]
        else:
            tensor = tensors.frozen_state[key]
        if copies is None and key in self.thread.assigned_attributes:
            return self.thread.assigned_attributes[key]
        if copies is None:  # until the first task, the source may still be filled in
            return clone_tensor(tensor) if self.store.tasks else tensor
        copies[key] = clone_tensor(tensor)
        return copies[key]

    def set_state(self, module: nn.Module, key: str, name: str, tensor: Any) -> bool:
        """Return False if the state is frozen and no forward is running."""
        if key not in self.get_selection().tensors.frozen_state:
            module._buffers[name + STATE_SUFFIX] = tensor
        elif self.thread.forward_state is not None:
            self.thread.forward_state[key] = tensor
            if key in self.store.plan.attribute_keys and not torch.compiler.is_compiling():
                self.thread.assigned_attributes[key] = tensor
        else:
            return False
        return True

    def _resolve(self, tensors: SelectedTensors) -> None:
        with self._lock, create_normal_tensors():
            if tensors.is_stale:
                resolved = SelectedTensors(tensors.selection)
                resolved.resolve(self.store)
                resolved.is_stale = False
                self._converge_spectral_norms(resolved)
                vars(tensors).update(vars(resolved))
                self._resolved.add(tensors)

    def _converge_spectral_norms(self, tensors: SelectedTensors) -> None:
        """Neither a task's singular vectors nor their mean are those of a blended weight."""
        selection, copies = tensors.selection, dict[str, Any]()
        for path, targets in self.store.plan.targets.items():
            blend = selection.get_blend(path)
            if len(blend) == 1 and (None in blend or not selection.disabled_parts):
                continue
            layer = self.store.plan.layers[path]
            with self.override_selection(ActiveSelection(tensors, {})):
                self.thread.forward_state = copies
                for hook in get_spectral_norm_hooks(layer) * _POWER_ITERATION_COUNT:
                    hook.compute_weight(layer, do_power_iteration=True)
                for module, style in targets:
                    for norm in filter(get_vector_names, module.children() if module is not layer else ()):
                        weight, training_norm = getattr(module, style.name), copy.copy(norm).train()
                        for _ in range(_POWER_ITERATION_COUNT):
                            training_norm.forward(weight)
        tensors.frozen_state |= copies
        tensors.frozen_state_names = {
            key: name for key, name in tensors.frozen_state_names.items() if key not in copies
        }


class SelectionScope:
    """The result of `GANMemory.use`, which has already selected for this thread.

    As a `with` block it stays on this thread and is undone at the end. If it is dropped instead, the selection
    becomes the default of all threads.
    """

    def __init__(self, activator: TaskActivator, selection: ActiveSelection) -> None:
        self._activator, self._cell = activator, _SelectionCell(selection)
        self._previous_cell, self._was_entered = activator.thread.cell, False
        activator.set_thread_cell(self._cell)

    def __enter__(self) -> "SelectionScope":
        thread = self._activator.thread
        if thread.cell is not self._cell:  # entered later, or again
            self._previous_cell = thread.cell
            self._activator.set_thread_cell(self._cell)
        self._was_entered = True
        thread.block_depth += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._activator.thread.block_depth -= 1
        self._activator.set_thread_cell(self._previous_cell)

    def __del__(self) -> None:
        thread = self._activator.thread
        if not self._was_entered and not thread.block_depth and thread.cell is self._cell:
            self._activator.set_default(self._cell.selection)
