"""Adapts the wrappers of a converted network, and makes a DDP wrapper or an optimizer raise after `add_task`.

None of them leaves a trace on the network, so two global hooks of torch observe them after the first conversion.
"""

import functools
import weakref
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pyccr.buffers import get_unprotected_items
from pyccr.memory.conversion_plan import join_path


class _ParameterChange(NamedTuple):
    task_name: str
    old_parameters: list[weakref.ref[Tensor]]
    new_parameters: list[weakref.ref[Tensor]]


_ddp_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# By network, until an optimizer has stepped the new parameters.
_unoptimized_changes: weakref.WeakKeyDictionary[object, _ParameterChange] = weakref.WeakKeyDictionary()
_retired_parameters: weakref.WeakKeyDictionary[object, list[weakref.ref[Tensor]]] = weakref.WeakKeyDictionary()


@functools.cache
def register_global_hooks() -> None:
    nn.modules.module.register_module_module_registration_hook(_observe_wrapper)
    register_optimizer_step_pre_hook(_check_optimizer)


def retire_parameters(owner: object, parameters: Iterable[Tensor]) -> None:
    """Record parameters that have left the network of `owner`."""
    alive = [reference for reference in _retired_parameters.get(owner, ()) if reference() is not None]
    _retired_parameters[owner] = alive + list(map(weakref.ref, parameters))
    _unoptimized_changes.pop(owner, None)


def announce_parameters(owner: Any, task_name: str, parameters: Collection[Tensor]) -> None:
    """Record new parameters of the network `owner.root`, which no existing optimizer or DDP wrapper knows."""
    old_parameters = _retired_parameters.get(owner, [])
    _unoptimized_changes[owner] = _ParameterChange(task_name, old_parameters, list(map(weakref.ref, parameters)))
    for wrapper in [wrapper for wrapper in _ddp_wrappers if owner.root in wrapper.modules()]:
        _ddp_wrappers.remove(wrapper)
        wrapper.register_forward_pre_hook(_StaleWrapperHook(task_name), prepend=True)


class _StaleWrapperHook:
    def __init__(self, task_name: str) -> None:
        self.task_name = task_name

    def __call__(self, wrapper: nn.Module, inputs: Any) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"this DistributedDataParallel was created before the parameters of task {self.task_name!r}, and "
                "would not synchronize their gradients; wrap the network again after add_task"
            )


def find_conversions(net: nn.Module) -> list[Any]:
    return list(dict.fromkeys(vars(module)["_conversion"] for module in net.modules() if "_conversion" in vars(module)))


def _observe_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None or name not in ("module", "_orig_mod"):
        return
    conversions = find_conversions(child)
    if conversions and isinstance(parent, DistributedDataParallel):
        _ddp_wrappers.add(parent)
        for conversion in conversions:
            parent.parameters_to_ignore.update(_list_foreign_buffers(child, conversion))
            conversion.prepare_broadcast()
        vars(parent)["_assign_modules_buffers"] = functools.partial(_assign_ddp_buffers, parent)
    elif conversions and isinstance(parent, nn.DataParallel):
        parent.register_forward_pre_hook(_refuse_replication)
    elif conversions and name == "_orig_mod":
        parent.register_forward_pre_hook(_CompiledCallHook(conversions))


def _assign_ddp_buffers(wrapper: Any) -> None:
    """List what DDP broadcasts at each forward, without the frozen tensors. Its constructor broadcasts those once."""
    buffers: dict[int, tuple[str, Tensor]] = {}
    for path, module in wrapper.module.named_modules():
        for name, buffer in get_unprotected_items(module._buffers):
            if buffer is not None and join_path(path, name) not in wrapper.parameters_to_ignore:
                buffers.setdefault(id(buffer), (join_path(path, name), buffer))
    wrapper.named_module_buffers = dict(buffers.values())
    wrapper.modules_buffers = list(wrapper.named_module_buffers.values())


def _refuse_replication(wrapper: Any, inputs: Any) -> None:
    if len(wrapper.device_ids) > 1:
        raise RuntimeError("nn.DataParallel cannot replicate a network that GANMemory converted; use DDP")


def _list_foreign_buffers(net: nn.Module, conversion: Any) -> list[str]:
    """A tensor that was a plain attribute may be on a device that the process group cannot broadcast from."""
    plan = conversion.store.plan
    device = next(iter(plan.parts.values())).get_source().device
    owners = {plan.state[key].module for key in plan.attribute_keys}
    return [
        name
        for path, module in net.named_modules()
        if module in owners
        for name, buffer in module.named_buffers(path, recurse=False)
        if buffer.device != device
    ]


class _CompiledCallHook:
    """Runs, before the graph of `torch.compile(net)`, what a graph cannot contain."""

    def __init__(self, conversions: list[Any]) -> None:
        self.conversions = conversions

    def __call__(self, wrapper: nn.Module, inputs: Any) -> None:
        if not torch.compiler.is_compiling():
            for conversion in self.conversions:
                conversion.check_modules()
                conversion.activator.get_selection()


def _check_optimizer(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not _unoptimized_changes:
        return
    optimized_ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for owner, change in list(_unoptimized_changes.items()):
        parameters = [parameter for reference in change.new_parameters if (parameter := reference()) is not None]
        old_ids = {id(parameter) for reference in change.old_parameters if (parameter := reference()) is not None}
        if not old_ids or not optimized_ids.isdisjoint(map(id, parameters)):
            del _unoptimized_changes[owner]
        elif old_ids & optimized_ids and any(parameter.grad is not None for parameter in parameters):
            raise RuntimeError(
                f"this {type(optimizer).__name__} was created before the parameters of task {change.task_name!r}, and "
                "would not train them; create a new optimizer after add_task"
            )
