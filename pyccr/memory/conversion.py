"""The state of one converted network, and the single path by which its tasks and its source change."""

import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pyccr.memory import wrappers
from pyccr.memory.activator import TaskActivator
from pyccr.memory.class_bias import ClassBiasHook
from pyccr.memory.comparison import clone_tensor, is_equal_after_cast, is_same_memory
from pyccr.memory.conversion_plan import ConversionPlan
from pyccr.memory.protection import ProtectedTensor, WriteHandler
from pyccr.memory.restoration import Update, plan_restoration
from pyccr.memory.selection import Selection
from pyccr.memory.store import TaskStore, create_normal_tensors
from pyccr.memory.synchronization import plan_synchronization
from pyccr.memory.tensor_names import get_style_names


class Provenance(NamedTuple):
    """The network that a tensor was read from, and its store's version at that time."""

    conversion: weakref.ref[Any]
    version: int

    def get_conversion(self) -> "Conversion | None":
        """Return None if the tensor may no longer be that network's."""
        conversion = self.conversion()
        return conversion if conversion is not None and conversion.store.version == self.version else None


class Conversion(WriteHandler):
    """A copy into a frozen tensor is staged, and applied with the rest of its group: see `restoration.py`."""

    def __init__(self, root: nn.Module, plan: ConversionPlan) -> None:
        super().__init__()
        self.root, self.store = root, TaskStore(plan)
        self.activator = TaskActivator(self.store)
        self.class_bias_hooks: dict[str, ClassBiasHook] = {}  # by layer path
        self.hook_handles: list[RemovableHandle] = []
        self.lineage = self.store.version  # shared with deep copies
        self._staged_values: dict[str, Tensor] = {}
        self._before_broadcast: tuple[Any, Any] | None = None  # the arguments of _finish_broadcast
        self._synchronized_version: int | None = None  # of the network that this one is an average of
        self._record_module_links()
        wrappers.register_global_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        wrappers.register_global_hooks()

    def get_selection_key(self) -> Hashable:
        """Return a value that stays equal as long as a forward on this thread reads the same tensors."""
        active = self.activator.peek_selection()
        selection = active.tensors.selection
        blends = [(path, *blend.items()) for path, blend in [(None, selection.blend), *selection.layer_blends.items()]]
        labels = [
            (name, value if isinstance(value, int) else value.data_ptr()) for name, value in active.labels.items()
        ]
        has_pending_changes = self.activator.pending_action is not None
        return *blends, selection.disabled_parts, *labels, self.activator.revision, has_pending_changes

    def _record_module_links(self) -> None:
        paths = {module: path for path, module in self.root.named_modules()}
        for path, module in self.store.plan.modules.items():
            if module not in paths:
                raise ValueError(
                    f"the layer {path!r} was replaced or removed after GANMemory converted the network, so it has no "
                    "tasks; call convert_sync_batchnorm and the like first. The memory can still be saved."
                )
        ancestors = {paths[module] for module in self.store.plan.modules.values()}
        for path in list(ancestors):
            while path := path.rpartition(".")[0]:
                ancestors.add(path)
        modules = {path: module for module, path in paths.items()}
        splits = [(path.rpartition("."), modules[path]) for path in sorted(ancestors - {""})]
        self._module_links = [(modules[parent], name, module) for (parent, _, name), module in splits]

    def check_modules(self) -> None:
        """Raise if a converted layer has left the network. Wrapping one is allowed."""
        for parent, name, module in self._module_links:
            if parent._modules.get(name) is not module:
                self._record_module_links()
                return

    def check_frozen_tensors(self, task_names: Iterable[str] | None = None) -> None:
        """Raise if the source, the knowledge base or these tasks, by default all, were edited."""
        self.apply_pending_changes()
        edited_names, self.scaled_names, self.shifted_names = self.scaled_names ^ self.shifted_names, set(), set()
        if edited_names:
            raise ValueError(f"{min(edited_names)} is frozen, so the arithmetic in place on it was ignored")
        if not self.store.is_initialized and self.store.tasks:  # the user has filled in a meta network
            self.apply_update(Update(self.store.read_tasks(), {}))
        elif (modified_name := self.store.find_modified_tensor(task_names)) is not None:
            self.store.renew_version()
            raise ValueError(
                f"{modified_name} is frozen but was modified, which changes the tasks {list(self.store.tasks)}; "
                "load a state_dict or the source's checkpoint to restore it"
            )

    def apply_update(self, update: Update, assign: bool = False) -> None:
        store, activator = self.store, self.activator
        task_names, old_parameters = list(store.tasks), store.get_parameters()
        with create_normal_tensors():
            store.write_source(update.source, assign)
            if update.restarts_task:
                _restart_task(update)
            store.write_tasks(update.task_set, update.source)
        self._synchronized_version = None
        self._register_class_bias_hooks()
        self._announce_parameters(old_parameters)
        activator.invalidate_selections()
        if list(store.tasks) != task_names:
            activator.set_default(activator.create_selection(Selection({list(store.tasks)[-1]: 1.0}), {}))
        activator.refresh_selection()

    def _register_class_bias_hooks(self) -> None:
        plan = self.store.plan
        for path in (task.class_layer for task in self.store.tasks.values()):
            if path is not None and path not in self.class_bias_hooks:
                hook = ClassBiasHook(self.activator, path, plan.get_output_channels(path)[1])
                self.class_bias_hooks[path] = hook
                self.hook_handles.append(plan.layers[path].register_forward_hook(hook, prepend=True))

    def _announce_parameters(self, old_parameters: list[Tensor]) -> None:
        parameters, task = self.store.get_parameters(), self.store.get_trainable_task()
        old_ids = set(map(id, old_parameters))
        if set(map(id, parameters)) != old_ids:
            wrappers.retire_parameters(self, old_parameters)
        if task and (new_parameters := [parameter for parameter in parameters if id(parameter) not in old_ids]):
            wrappers.announce_parameters(self, task.name, new_parameters)

    def cast_tensors(self, dtypes: Mapping[str, torch.dtype]) -> None:
        """Cast frozen tensors, by name."""
        for name, dtype in dtypes.items():
            module, attribute = self.store.plan.locate_tensor(name)
            with create_normal_tensors():
                module._buffers[attribute] = self.store.convert_tensor(name, functools.partial(Tensor.to, dtype=dtype))
        self.activator.invalidate_selections()
        self.activator.refresh_selection()

    def restore_values(self, values: Mapping[str, Any], assign: bool = False) -> None:
        with create_normal_tensors():
            update = plan_restoration(self.store, values, assign)
        if update is not None:
            self.apply_update(update, assign)

    def synchronize_tasks(self, original: "Conversion") -> bool:
        """Follow the tasks of the network that this one is an average of. Return whether they had changed."""
        original.apply_pending_changes()
        if original.store.version in (self.store.version, self._synchronized_version):
            return False
        original.check_frozen_tensors()
        self.check_frozen_tensors()
        with create_normal_tensors():
            update = plan_synchronization(self.store, original.store)
        self.apply_update(update)
        self._synchronized_version = original.store.version
        return True

    def get_provenance(self) -> Provenance:
        return Provenance(weakref.ref(self), self.store.version)

    def is_alias(self, name: str) -> bool:
        return name in self.store.aliases

    def check_writable(self, name: str, operation: str) -> None:
        if self.store.tasks:
            raise ValueError(f"{name} is frozen, so {operation} was refused; only the newest task can change")

    def copy_into(self, target: ProtectedTensor, values: Tensor, provenance: Provenance | None) -> None:
        store, name = self.store, target.tensor_name
        if self._before_broadcast is not None:
            self.apply_pending_changes()
        # Before the first task, the source may be edited without a new version.
        known_versions = (store.version, self._synchronized_version) if store.tasks else ()
        if provenance is not None and (provenance.version in known_versions or is_same_memory(values, target.plain)):
            return
        if name in store.plan.source:
            values = values.expand_as(target.plain)
        original = provenance and provenance.get_conversion()
        if original and name == store.records_name:
            self._staged_values, self.activator.pending_action = {}, None
            self._copy_from(original)
            return
        # An average may copy some buffers, such as counters. A whole copy also reaches the records.
        may_be_average = original and (original.lineage == self.lineage or not values.is_floating_point())
        if may_be_average and name not in store.plan.source:
            return
        self._staged_values[name] = values if original else values.clone()
        self.activator.pending_action = self.apply_pending_changes
        is_complete = name == store.records_name and len(self._staged_values) == len(store.checksum_indices) + 2
        if is_complete or not store.tasks:
            self.apply_pending_changes()

    def apply_pending_changes(self) -> None:
        if (before_broadcast := self._before_broadcast) is not None:
            self._before_broadcast = self.activator.pending_action = None
            self._finish_broadcast(*before_broadcast)
        if self._staged_values:
            values, self._staged_values, self.activator.pending_action = self._staged_values, {}, None
            self.restore_values(values)

    def apply_staged_source(self) -> None:
        """Apply a copy into the source alone, unless it needs tasks that a copy in progress has yet to bring."""
        values = self._staged_values
        if values and values.keys() <= self.store.plan.source.keys():
            try:
                self.apply_pending_changes()
            except ValueError:
                self._staged_values, self.activator.pending_action = values, self.apply_pending_changes

    def prepare_broadcast(self) -> None:
        """Call it before DDP overwrites all tensors with those of rank 0. The next read completes the change."""
        self.apply_pending_changes()
        store = self.store
        states = {
            name: {key: clone_tensor(t) for key, t in task.state.items() if t is not store.get_tensor(key)}
            for name, task in store.read_tasks().tasks.items()
            if task.is_finished
        }
        self._before_broadcast = store.read_checksums(store.checksum_indices) if store.tasks else {}, states
        self.activator.pending_action = self.apply_pending_changes
        store.renew_version()

    def _finish_broadcast(self, old_checksums: dict[str, int | None], old_states: dict[str, dict[str, Any]]) -> None:
        """Each rank finishes a task with its own statistics. It keeps them, unless rank 0 had another task."""
        store, task_set = self.store, self.store.read_tasks()
        checksums = store.read_checksums(old_checksums) if store.tasks else {}
        for name, state in old_states.items():
            task = task_set.tasks[name]
            style_names = get_style_names(store.plan, task, store.task_indices[name]).values()
            if all(checksums[key] == old_checksums[key] for key in (*store.plan.source, *style_names)):
                task_set.tasks[name] = dataclasses.replace(task, state=task.state | state)
        self.apply_update(Update(task_set, {}))

    def _copy_from(self, original: "Conversion") -> None:
        """Handle a copy of all buffers: a resume if the parameters were copied too, and else part of an average."""
        if self.is_average_of(original, {name: self.store.get_tensor(name) for name in self.store.task_tensor_names}):
            self.synchronize_tasks(original)
            return
        names = *original.store.plan.source, *original.store.task_tensor_names
        self.restore_values({name: t for name in names if (t := original.store.get_tensor(name)) is not None})

    @torch.no_grad()
    def is_average_of(self, original: "Conversion", values: Mapping[str, Any]) -> bool:
        """Return whether the parameters in `values` are an average of those of `original`, and not a copy."""
        task = original.store.get_trainable_task()
        if task is None:
            return False
        task_set = original.store.read_tasks()
        pairs = [(values[key], tensor) for key, tensor in task_set.tasks[task.name].style.items() if key in values]
        if all(is_same_memory(*pair) for pair in pairs):
            return False
        if not all(is_equal_after_cast(*pair) for pair in pairs):
            return True
        # Until the first step of a new task, an average has the same parameters as its original.
        return original.lineage == self.lineage and task_set.is_untrained(task_set.tasks[task.name])


def _restart_task(update: Update) -> None:
    """Move the only task to the initial values of the new source, in place, so that its optimizer keeps working."""
    task_set = update.task_set
    (task,) = task_set.tasks.values()
    task_set.start_task(task)
    restarted = task_set.tasks[task.name]
    for key, parameter in task.style.items():
        if not parameter.is_meta:
            restarted.style[key] = parameter.copy_(restarted.style[key])
