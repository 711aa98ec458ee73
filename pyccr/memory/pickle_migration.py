"""Opens the converted networks that release 0.1.0 pickled: it undoes that release's conversion, and converts again."""

from collections import namedtuple
from types import SimpleNamespace
from typing import Any

from torch import nn

from pyccr.computed_weights import remove_computed_weight
from pyccr.dynamic_subclass import remove_extension
from pyccr.memory.conversion_plan import ConversionPlan
from pyccr.memory.network import convert_network
from pyccr.memory.protection import ProtectedBuffers, WriteHandler, unfreeze_parameters
from pyccr.memory.restoration import Update
from pyccr.memory.selection import Selection
from pyccr.memory.serialization import unflatten_tasks
from pyccr.memory.store import create_normal_tensors
from pyccr.memory.targets import StyleTarget


class _OldObject(SimpleNamespace):
    """Holds the attributes of an instance of a removed class."""


class _OldClassBias(_OldObject):
    pass


def _old_hook(*arguments: object) -> None:
    """Stands for the hooks of the root, which the migration removes."""


def _create_protected_buffers(tensors: dict[str, Any], former_parameters: dict[str, bool]) -> ProtectedBuffers:
    buffers = ProtectedBuffers(WriteHandler())
    buffers.update(tensors)
    buffers.former_parameters, buffers.protected_names = former_parameters, set(former_parameters)
    return buffers


def _create_old_root_members(base: Any) -> dict[str, Any]:
    def restore_state(net: nn.Module, state: dict[str, Any]) -> None:
        base.__setstate__(net, state)
        _migrate_network(net)

    return {"__setstate__": restore_state}


def _migrate_network(net: Any) -> None:
    switch = vars(net).pop("_switch")
    # Task and Selection have kept their class names, so these instances have the old attributes.
    old_tasks = list(switch.tasks.by_name.values())
    tensors, parameters = {}, {}
    for key, basis in switch.tasks.base.items():
        tensors[f"base.left.{key}"], tensors[f"base.right.{key}"] = basis
    for index, task in enumerate(old_tasks):
        if not task.finished:
            task.state.update({key: _get_old_state(switch, key) for key in switch._lent})
            for key in task.tensors:
                path, _, name = key.rpartition(".")
                task.tensors[key] = parameters[key] = net.get_submodule(path)._parameters.pop(name)
        tensors |= {f"tasks.{index}.style.{key}": tensor for key, tensor in task.tensors.items()}
        tensors |= {f"tasks.{index}.state.{key}": tensor for key, tensor in task.state.items() if tensor is not None}
    _undo_old_conversion(net, switch)
    plan = ConversionPlan(net, switch.layout.settings)
    source = {key: reference.get_tensor() for key, reference in plan.source.items()}
    with create_normal_tensors():
        task_set = unflatten_tasks(plan, list(map(vars, old_tasks)), tensors, source)
    if parameters:  # an optimizer in the same pickle refers to these objects
        task_set.tasks[old_tasks[-1].name].style.update(parameters)
    conversion = convert_network(net, plan)
    conversion.apply_update(Update(task_set, {}))
    selection = Selection(switch.selection.default, switch.selection.layers, switch.selection.off)
    conversion.activator.set_default(conversion.activator.create_selection(selection, switch.selection.labels))


def _get_old_state(switch: Any, key: str) -> Any:
    _, module, name = switch.layout.state[key]
    return module._buffers[name]


def _undo_old_conversion(net: nn.Module, switch: Any) -> None:
    remove_extension(net, _create_old_root_members)
    for module in net.modules():
        vars(module).pop("_label_count", None)
        for hooks in module._forward_pre_hooks, module._forward_hooks, module._load_state_dict_post_hooks:
            for key in [key for key, hook in hooks.items() if hook is _old_hook or isinstance(hook, _OldClassBias)]:
                del hooks[key]
    for module, style in (target for targets in switch.layout.sites.values() for target in targets):
        remove_computed_weight(module, style.name)
    for key, (_, module, name) in switch.layout.state.items() if switch.tasks.by_name else ():
        module._buffers[name] = switch.tasks.source_state[key]
    unfreeze_parameters(net)


_OldTriple = namedtuple("_OldTriple", ["layer_path", "owner", "name"])

# For each qualified name that a pickle of release 0.1.0 may hold, what it means now.
RENAMED: dict[str, object] = {
    "pyccr.memory.class_bias.ClassBias": _OldClassBias,
    "pyccr.memory.convert.Site": StyleTarget,
    "pyccr.memory.frozen.FrozenBuffers": _create_protected_buffers,
    "pyccr.memory.layout.Layout": _OldObject,
    "pyccr.memory.layout.Part": _OldTriple,
    "pyccr.memory.layout.Slot": _OldTriple,
    "pyccr.memory.network._after_forward": _old_hook,
    "pyccr.memory.network._after_loading": _old_hook,
    "pyccr.memory.network._before_forward": _old_hook,
    "pyccr.memory.network._members": _create_old_root_members,
    "pyccr.memory.styles.Value": _OldObject,
    "pyccr.memory.switch.Switch": _OldObject,
    "pyccr.memory.tasks.Tasks": _OldObject,
}
