"""Gives an average of a converted network, such as an EMA or a teacher, the new tasks of its original."""

import dataclasses

import torch
from torch import Tensor

from pyccr.memory.comparison import clone_tensor, is_equal_after_cast
from pyccr.memory.restoration import Update, check_compatible
from pyccr.memory.store import TaskStore
from pyccr.memory.tasks import Task, TaskSet
from pyccr.reference import upcast_to_float32


def plan_synchronization(store: TaskStore, original: TaskStore) -> Update:
    """Return how an average gains the new tasks of its original. It keeps the values that it has averaged."""
    check_compatible(store, original.plan.settings["normalize"], list(original.tasks.values()), "the averaged model")
    if store.plan.parts.keys() != original.plan.parts.keys() or store.plan.source.keys() != original.plan.source.keys():
        raise ValueError("the averaged model has other layers than its average, or was converted with other arguments")
    average, model = store.read_tasks(), original.read_tasks()
    source = {
        key: tensor
        for key in store.plan.source
        if (tensor := original.get_tensor(key)) is not None and not is_equal_after_cast(store.get_tensor(key), tensor)
    }
    trained_names = [name for name, task in average.tasks.items() if not average.is_untrained(task)]
    if source and any(average.tasks[name].is_finished for name in trained_names):
        raise ValueError(f"the averaged model's {next(iter(source))} is not the source of the average's finished tasks")
    kept_names = set() if source else set(trained_names)
    for name, task in average.tasks.items():
        if task.is_finished and not model.tasks[name].is_finished:
            raise ValueError(f"task {name!r} is finished in the average, but still trains in the averaged model")
        if model.tasks[name].is_finished:
            average.finish_task(name)
        elif not source and _has_same_shapes(task.style, model.tasks[name].style):
            kept_names.add(name)
        else:
            kept_names.discard(name)
    result = TaskSet(store.plan, base=average.base)
    needs_base = any(
        task.is_shared and (name not in kept_names or not task.is_finished) for name, task in model.tasks.items()
    )
    if needs_base:
        result.base = {key: _copy_upcast(rows, store.plan.parts[key].get_source()) for key, rows in model.base.items()}
    for name, task in model.tasks.items():
        if name in kept_names:
            result.tasks[name] = _rebase_task(average, average.tasks[name], result.base)
        else:
            style = {key: _copy_upcast(t, average.get_style_source(task, key)) for key, t in task.style.items()}
            state = {key: _copy_state(tensor, store.get_tensor(key)) for key, tensor in task.state.items()}
            result.tasks[name] = dataclasses.replace(task, style=style, state=state)
    return Update(result, source)


def _has_same_shapes(tensors: dict[str, Tensor], others: dict[str, Tensor]) -> bool:
    return {key: tensor.shape for key, tensor in tensors.items()} == {key: t.shape for key, t in others.items()}


def _copy_upcast(tensor: Tensor, reference: Tensor) -> Tensor:
    tensor = upcast_to_float32(tensor.detach())
    return tensor.to(reference.device, torch.promote_types(tensor.dtype, reference.dtype), copy=True)


def _copy_state(tensor: Tensor | None, reference: Tensor | None) -> Tensor | None:
    return clone_tensor(tensor) if tensor is None or reference is None else tensor.detach().to(reference, copy=True)


def _rebase_task(task_set: TaskSet, task: Task, base: dict[str, Tensor]) -> Task:
    """Make each matrix of a finished task dense whose columns `base` does not start with, which keeps its values."""
    if not (task.is_shared and task.is_finished) or base is task_set.base:
        return task
    style = dict(task.style)
    for key, rows in base.items():
        coefficients = task_set.get_matrix(task, key).coefficients
        rank = 0 if coefficients is None else len(coefficients)
        if not torch.equal(task_set.base[key][:rank].to(rows.dtype), rows[:rank]):
            style[key] = task_set.compute_dense_value(task, key)
    return dataclasses.replace(task, style=style)
