"""Resolves a selection to the tensors that the layers read."""

from typing import Any, NamedTuple

from torch import Tensor

from pyccr.memory.selection import Blend, Selection
from pyccr.memory.store import TaskStore
from pyccr.memory.styles import COEFFICIENTS_SUFFIX, StyleComponent
from pyccr.memory.tasks import Task, TaskSet
from pyccr.memory.tensor_names import get_state_names


class ClassTerm(NamedTuple):
    task_name: str
    blend_weight: float
    table: StyleComponent  # [class_count, channel_count]


class SelectedTensors:
    """The tensors of one selection. Dense finished tasks are referenced; blends and factors are expanded once."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.is_stale = True
        self.components: dict[str, list[StyleComponent]] = {}  # by the style's key; empty for the source's own tensor
        self.class_terms: dict[str, list[ClassTerm]] = {}  # by layer path
        self.frozen_state: dict[str, Any] = {}  # any other state is that of the task in training
        self.frozen_state_names: dict[str, str] = {}  # for the frozen state that is not a blend

    def __reduce__(self) -> tuple[Any, ...]:
        return SelectedTensors, (self.selection,)

    def resolve(self, store: TaskStore) -> None:
        """Replace the dicts and leave the old ones intact, because a CUDA graph may still read their tensors."""
        task_set = store.read_tasks(self.selection.list_task_names())
        self.components = self._resolve_components(store, task_set)
        self.class_terms = self._resolve_class_terms(store, task_set)
        self.frozen_state, self.frozen_state_names = self._resolve_state(store, task_set)

    def _resolve_components(self, store: TaskStore, task_set: TaskSet) -> dict[str, list[StyleComponent]]:
        components: dict[str, list[StyleComponent]] = {}
        disabled_parts = self.selection.disabled_parts
        for key, part in store.plan.parts.items():
            style, blend = part.target.style, self.selection.get_blend(part.layer_path)
            style_components = components.setdefault(style.key, [])
            # Initial values reproduce the source only up to rounding.
            if list(blend) != [None] and not disabled_parts.issuperset(style.part_names):
                blend = {None: 1.0} if part.part_name in disabled_parts else blend
                style_components.append(_blend_components(store, task_set, key, blend))
        return components

    def _resolve_class_terms(self, store: TaskStore, task_set: TaskSet) -> dict[str, list[ClassTerm]]:
        terms: dict[str, list[ClassTerm]] = {}
        for task in () if "bias" in self.selection.disabled_parts else task_set.tasks.values():
            if task.class_layer is not None and (weight := self.selection.get_blend(task.class_layer).get(task.name)):
                table = _create_component(store, task_set, task, task.class_key)
                terms.setdefault(task.class_layer, []).append(ClassTerm(task.name, weight, table))
        return terms

    def _resolve_state(self, store: TaskStore, task_set: TaskSet) -> tuple[dict[str, Any], dict[str, str]]:
        plan, trainable_task = store.plan, store.get_trainable_task()
        names_by_task: dict[str | None, dict[str, str]] = {None: {key: key for key in plan.state}}
        for name, task in task_set.tasks.items():
            names_by_task[name] = get_state_names(plan, task, store.task_indices[name])
        state, state_names = {}, {}
        for key, reference in plan.state.items():
            blend = self.selection.get_blend(reference.layer_path)
            if trainable_task and list(blend) == [trainable_task.name] and not self.selection.disabled_parts:
                continue
            # Negative weights are left out, because they could make a variance negative.
            terms = [(weight, names_by_task[name][key]) for name, weight in blend.items() if weight > 0]
            state[key] = _blend_state([(weight, store.get_tensor(name)) for weight, name in terms])
            if len(blend) == 1:
                state_names[key] = terms[0][1].rpartition(".")[2]
        return state, state_names


def _create_component(store: TaskStore, task_set: TaskSet, task: Task, key: str) -> StyleComponent:
    name = key.rpartition(".")[2]
    if not task.is_finished:
        basis = task_set.get_basis(key) if key + COEFFICIENTS_SUFFIX in task.style else None
        return StyleComponent(parameter_name=name, basis=basis)
    value = task_set.compute_dense_value(task, key)
    if key in store.plan.parts and store.plan.parts[key].part_name == "full":
        return StyleComponent(value.clone())  # the layer's attribute is this very tensor, so users can edit it
    is_buffer = value is task.style[key]
    return StyleComponent(value, buffer_name=f"{name}_{store.task_indices[task.name]}" if is_buffer else None)


def _blend_components(store: TaskStore, task_set: TaskSet, key: str, blend: Blend) -> StyleComponent:
    constant: Any = 0
    trainable = StyleComponent()
    for name, weight in blend.items():
        if name is None:
            component = StyleComponent(store.plan.parts[key].create_initial_value())
        else:
            component = _create_component(store, task_set, task_set.tasks[name], key)
        if len(blend) == 1:
            return component
        if component.constant is None:
            trainable = StyleComponent(None, component.parameter_name, weight, component.basis)
        else:
            constant = constant + weight * component.constant
    trainable.constant = constant
    return trainable


def _blend_state(terms: list[tuple[float, Tensor]]) -> Tensor | None:
    heaviest = max(terms, key=lambda term: term[0])[1]
    if any(t is None or heaviest is None or not t.is_floating_point() or t.shape != heaviest.shape for _, t in terms):
        return heaviest
    total = sum(weight for weight, _ in terms)
    differences = ((tensor - heaviest) * (weight / total) for weight, tensor in terms if tensor is not heaviest)
    return sum(differences, heaviest)
