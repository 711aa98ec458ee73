"""`GANMemory`: one frozen network, and a small trained style for each task."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pyccr.checks import fraction, integer, is_sharded, one_of
from pyccr.memory.activator import SelectionScope, is_capturing
from pyccr.memory.conversion import Conversion
from pyccr.memory.conversion_plan import Patterns, create_plan
from pyccr.memory.export import export_network
from pyccr.memory.network import convert_network
from pyccr.memory.restoration import Update
from pyccr.memory.selection import Choice, Labels, parse_selection
from pyccr.memory.serialization import read_task_file, save_tasks
from pyccr.memory.store import create_normal_tensors
from pyccr.memory.summary import format_summary
from pyccr.memory.targets import check_convertible
from pyccr.memory.tasks import Task, TaskSet


class GANMemory:
    """Converts `net` in place: its weights are frozen, and each task trains a scale and a shift for every filter.

    Args:
        net: The pretrained network.
        include: The layers or blocks to modulate, with `*` as a wildcard. By default all.
        exclude: The layers or blocks to leave frozen.
        full: The layers, blocks or single parameters that each task copies and trains in full.
        normalize: False gives plain AdaFM.

    Example:
        >>> memory = pyccr.GANMemory(G)
        >>> memory.add_task("flowers")
        >>> optimizer = torch.optim.Adam(G.parameters())
    """

    def __init__(
        self,
        net: nn.Module,
        include: Patterns = None,
        exclude: Patterns = None,
        *,
        full: Patterns = None,
        normalize: bool = True,
    ) -> None:
        check_convertible("net", net)
        one_of(True, False)("normalize", normalize)
        self.net = _unwrap_compiled(net)
        convert_network(self.net, create_plan(self.net, include, exclude, full, bool(normalize)))
        vars(self.net)["_gan_memory"] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.net = state["net"]  # release 0.1.0 stored more

    @property
    def _conversion(self) -> Conversion:
        conversion = vars(self.net)["_conversion"]
        conversion.apply_pending_changes()
        return conversion

    @staticmethod
    def of(net: nn.Module) -> "GANMemory":
        """Return the memory of a converted network, or of a copy of one, such as an EMA. Looks inside wrappers."""
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be an nn.Module, got {type(net).__name__}")
        memories = [vars(module)["_gan_memory"] for module in net.modules() if "_gan_memory" in vars(module)]
        if len(memories) != 1:
            raise ValueError(f"net must hold exactly one converted network, but it holds {len(memories)}")
        return memories[0]

    @property
    def tasks(self) -> list[str]:
        """The names, oldest first."""
        return list(self._conversion.store.tasks)

    @property
    def active(self) -> str | dict[str | None, float] | None:
        """This thread's selection, outside any `blocks`: a task, a blend, or None for the source."""
        blend = self._conversion.activator.peek_selection().tensors.selection.blend
        return next(iter(blend)) if len(blend) == 1 else dict(blend)

    def num_classes(self, name: str) -> int | None:
        return self._conversion.store.get_task(name).num_classes

    def size(self, name: str) -> int:
        """Return the number of the task's trained values, including those that it added to the knowledge base."""
        store = self._conversion.store
        return store.read_tasks([store.get_task(name).name]).tasks[name].count_values()

    def add_task(
        self, name: str, num_classes: int | None = None, shared: bool = False, *, class_layer: str | None = None
    ) -> None:
        """Finish the task in training, and start and select a new one. It needs a new optimizer and DDP wrapper."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        if name in self.tasks:
            raise ValueError(f"there is already a task {name!r}")
        one_of(True, False)("shared", shared)
        if num_classes is not None:
            num_classes = integer("num_classes", num_classes)
            class_layer = self._conversion.store.plan.select_class_layer(class_layer)
        elif class_layer is not None:
            raise ValueError("class_layer needs num_classes")
        with self._edit_tasks() as task_set:
            for earlier_name in self.tasks:
                task_set.finish_task(earlier_name)
            task_set.start_task(Task(name, num_classes, class_layer, bool(shared)))

    def finish(self) -> None:
        """Freeze the task in training permanently, as `add_task` does."""
        with self._edit_tasks() as task_set:
            for name in self.tasks:
                task_set.finish_task(name)

    def parameters(self) -> Iterator[Tensor]:
        """Return the parameters of the active task, which must be in training."""
        self._get_trainable_name()
        return iter(self._conversion.store.get_parameters())

    def use(
        self,
        task: Choice,
        *,
        blocks: Mapping[str, Choice] | None = None,
        off: str | Iterable[str] = (),
        labels: Labels = None,
    ) -> AbstractContextManager[object]:
        """Select what the network runs.

        Args:
            task: A name, a blend `{name: share}` whose remainder to 1 goes to the source, or None for the source.
            blocks: Another choice for some layers or blocks.
            off: "scale", "shift" or "bias", to reset those parts to their initial values.
            labels: The classes of the next batches, for tasks that have classes.

        Returns:
            A context manager. As a `with` block, the selection holds on this thread only, until the block ends.
        """
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.use)(task, blocks=blocks, off=off, labels=labels)
        conversion = self._conversion
        activator = conversion.activator
        selection, task_labels = parse_selection(conversion.store, task, blocks, off, labels)
        if selection != activator.peek_selection().tensors.selection:
            conversion.check_modules()
            if labels is None and not is_capturing():  # a call with labels is part of a step, so it must not sync
                conversion.check_frozen_tensors(selection.list_task_names())
        activator.bind_checkpoints()
        return SelectionScope(activator, activator.create_selection(selection, task_labels))

    def penalty(self, weighted: bool = False) -> Tensor:
        """Return the sum of the nuclear norms of what `compress` will factor. `weighted` is the authors' form."""
        name = self._get_trainable_name()
        task_set = self._conversion.store.read_tasks([name])
        return task_set.compute_penalty(task_set.tasks[name], weighted)

    def compress(self, energy: float | Mapping[int, float], name: str | None = None) -> None:
        """Finish a task, by default the active one, and keep the fraction `energy` of each matrix's singular values.

        A mapping gives the energy from each number of rows up; smaller matrices stay dense.
        """
        items = energy.items() if isinstance(energy, Mapping) else [(1, energy)]
        energies = {integer("a key of energy", row_count): fraction("energy", value) for row_count, value in items}

        def get_energy(row_count: int) -> float | None:
            return energies.get(max((minimum for minimum in energies if minimum <= row_count), default=0))

        name = self._conversion.store.get_task(self._get_active_name() if name is None else name).name
        with self._edit_tasks() as task_set:
            if keys := [key for key, tensor in task_set.tasks[name].style.items() if not tensor.isfinite().all()]:
                raise ValueError(f"task {name!r} cannot be compressed: {keys[0]} is not finite")
            task_set.finish_task(name)
            task_set.compress_task(name, get_energy)

    def export(
        self,
        task: Choice,
        *,
        blocks: Mapping[str, Choice] | None = None,
        off: str | Iterable[str] = (),
        labels: Labels = None,
    ) -> nn.Module:
        """Return a copy of the network, of its original class and keys, with this choice of `use` in its weights."""
        with self.use(task, blocks=blocks, off=off, labels=labels):
            conversion = self._conversion
            conversion.check_modules()
            conversion.check_frozen_tensors(conversion.activator.peek_selection().tensors.selection.list_task_names())
            return export_network(conversion)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all tasks, and none of the source's weights, to one safetensors file."""
        self._conversion.check_frozen_tensors()
        save_tasks(self._conversion.store, path)

    @classmethod
    def load(cls, net: nn.Module, path: str | os.PathLike[str]) -> "GANMemory":
        """Convert `net`, which must hold the source's weights, as the file specifies, and select the newest task."""
        check_convertible("net", net)
        memory = cls.__new__(cls)
        memory.net = _unwrap_compiled(net)
        with create_normal_tensors():
            task_set, dtypes = read_task_file(memory.net, path)
        conversion = convert_network(memory.net, task_set.plan)
        vars(memory.net)["_gan_memory"] = memory
        conversion.apply_update(Update(task_set, {}))
        conversion.cast_tensors(dtypes)
        return memory

    @contextmanager
    def _edit_tasks(self) -> Iterator[TaskSet]:
        """Yield the tasks, and write them back unless the block raises."""
        conversion = self._conversion
        if any(map(is_sharded, self.net.modules())):
            raise ValueError("the tasks of a network that FSDP has sharded cannot change; load it unsharded first")
        conversion.check_modules()
        conversion.check_frozen_tensors()
        task_set = conversion.store.read_tasks()
        with create_normal_tensors():
            yield task_set
        conversion.apply_update(Update(task_set, {}))

    def _get_active_name(self) -> str:
        if not isinstance(self.active, str):
            raise ValueError(f"this needs one active task, but {self.active or 'the source'} is in use; see add_task")
        return self.active

    def _get_trainable_name(self) -> str:
        name = self._get_active_name()
        if self._conversion.store.get_task(name).is_finished:
            raise ValueError(f"the active task {name!r} is finished; only the newest task trains, until compressed")
        return name

    def __repr__(self) -> str:
        return format_summary(self.net, self._conversion.store, self.active)


def _unwrap_compiled(net: nn.Module) -> nn.Module:
    return net.get_submodule("_orig_mod") if "_orig_mod" in net._modules else net
