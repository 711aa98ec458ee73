"""What the modules of a converted network do differently: in a call, an assignment, `.to()` and `load_state_dict`."""

import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from pyccr.computed_weights import get_computed_weights, register_computed_weight, set_batched_computation
from pyccr.dynamic_subclass import add_extension, remove_extension
from pyccr.memory import wrappers
from pyccr.memory.comparison import clone_tensor
from pyccr.memory.conversion import Conversion
from pyccr.memory.conversion_plan import ConversionPlan
from pyccr.memory.hooked_weights import compute_hooked_weight
from pyccr.memory.loading import load_frozen_tensors
from pyccr.memory.protection import ProtectedBuffers, ProtectedTensor, freeze_parameters
from pyccr.memory.store import create_normal_tensors


def convert_network(net: nn.Module, plan: ConversionPlan) -> Conversion:
    conversion = Conversion(net, plan)
    wrappers.retire_parameters(conversion, net.parameters())
    with create_normal_tensors():
        freeze_parameters(plan.modules, conversion)
        for key, (_, module, name) in plan.state.items():
            if key in plan.attribute_keys:
                module.register_buffer(name, vars(module).pop(name), persistent=False)
            if key not in plan.weights:
                module._buffers[name] = clone_tensor(module._buffers[name])
            module._buffers.protected_names.add(name)  # type: ignore[attr-defined]
    for module, extension in _list_extensions(conversion):
        vars(module)["_conversion"] = conversion
        add_extension(module, *extension)
    for _, module, name in plan.hooked_weights:
        vars(module).pop(name, None)
    for targets in plan.targets.values():
        for module, style in targets:
            style.activator = conversion.activator
            register_computed_weight(module, style.name, style)
    set_batched_computation(net)
    conversion.hook_handles.append(net.register_load_state_dict_pre_hook(load_frozen_tensors))
    conversion.hook_handles.append(net.register_state_dict_pre_hook(_apply_staged_source))
    conversion.activator.refresh_selection()
    return conversion


def _apply_staged_source(net: Any, *_: Any) -> None:
    net._conversion.apply_staged_source()


def remove_extensions(conversion: Conversion, get_copy: Callable[[nn.Module], nn.Module]) -> None:
    """Remove this file's additions from the copies of the network's modules."""
    for module, extension in _list_extensions(conversion):
        remove_extension(get_copy(module), *extension)
        del get_copy(module)._conversion


def _list_extensions(conversion: Conversion) -> list[tuple[nn.Module, tuple[Any, ...]]]:
    plan = conversion.store.plan
    names: dict[nn.Module, tuple[list[str], list[str]]] = {
        module: ([], []) for module in (conversion.root, *plan.modules.values())
    }
    for index, references in enumerate([plan.state.values(), plan.hooked_weights]):
        for _, module, name in references:
            names[module][index].append(name)
    return [(module, (_create_members, module is conversion.root, *map(tuple, names[module]))) for module in names]


def _create_members(
    base: Any, is_root: bool, state_names: tuple[str, ...], hooked_names: tuple[str, ...]
) -> dict[str, Any]:
    def set_attribute(module: Any, name: str, value: Any) -> None:
        if name in state_names:
            _assign_state(module, name, value)
        elif name in hooked_names:
            if (forward_state := module._conversion.activator.thread.forward_state) is not None:
                forward_state[module._buffers.prefix + name] = value
        elif isinstance(value, Tensor) and _is_protected(module._buffers, name):
            module._buffers.get_protected(name).copy_(value)
        else:
            base.__setattr__(module, name, value)

    def apply_conversion(module: Any, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        conversion: Conversion = module._conversion

        def convert_tensor(tensor: Tensor) -> Tensor:
            if isinstance(tensor, ProtectedTensor) and tensor.handler is conversion:
                return conversion.store.convert_tensor(tensor.tensor_name, convert)
            return convert(tensor)

        conversion.apply_pending_changes()
        with torch.inference_mode(False):
            base._apply(module, convert_tensor, *args, **kwargs)
        conversion.activator.invalidate_selections()
        if is_root:
            conversion.activator.refresh_selection()
        return module

    members = {"__setattr__": set_attribute, "_apply": apply_conversion}
    members |= {name: _create_state_property(name) for name in state_names}  # type: ignore[misc]
    members |= {name: _create_hooked_property(name) for name in hooked_names}  # type: ignore[misc]
    if is_root:
        members |= {"sync_tasks_from": _sync_tasks_from, "use_selection_of": _use_selection_of}
    return members | ({"__call__": _create_call(base, is_root)} if is_root or state_names or hooked_names else {})


def _is_protected(buffers: dict[str, Any], name: str) -> bool:
    return isinstance(buffers, ProtectedBuffers) and buffers.is_protected(name)


def _create_state_property(name: str) -> property:
    def get_state(module: Any) -> Any:
        return module._conversion.activator.get_state(module, module._buffers.prefix + name, name)

    return property(get_state)


def _create_hooked_property(name: str) -> property:
    def get_weight(module: Any) -> Tensor:
        if name in get_computed_weights(module):  # a fused spectral norm
            return get_computed_weights(module)[name].get_value(module, name)
        forward_state, key = module._conversion.activator.thread.forward_state, module._buffers.prefix + name
        is_stored = forward_state is not None and key in forward_state
        return forward_state[key] if is_stored else compute_hooked_weight(module, name)

    return property(get_weight)


def _assign_state(module: Any, name: str, value: Any) -> None:
    conversion, key = module._conversion, module._buffers.prefix + name
    if value is not None and not isinstance(value, Tensor):
        raise TypeError(f"{key} is stored for each task, so it must be a tensor or None, got {type(value).__name__}")
    if isinstance(value, ProtectedTensor) and value.plain is module._buffers[name]:  # load_state_dict(assign=True)
        return
    if not conversion.activator.set_state(module, key, name, value):
        conversion.check_writable(key, "an assignment")
        module._buffers[name] = value
        conversion.activator.invalidate_selections()


def _create_call(base: Any, is_root: bool) -> Callable[..., Any]:
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        conversion = module._conversion
        activator, is_traced = conversion.activator, torch.compiler.is_dynamo_compiling()
        thread = activator.thread
        if thread.forward_state is not None:
            return base.__call__(module, *args, **kwargs)
        if is_traced and activator.needs_refresh():
            torch.compiler.disable(activator.refresh_selection)()
        if is_root and not is_traced:
            conversion.check_modules()
        # A traced checkpoint may not add to a dict from outside it. The compiler drops the copies that are unused.
        frozen_state = activator.peek_selection().tensors.frozen_state if is_traced else {}
        thread.forward_state = {key: clone_tensor(tensor) for key, tensor in frozen_state.items()}
        try:
            output = base.__call__(module, *args, **kwargs)
        finally:
            thread.forward_state = None
        for path in activator.peek_selection().tensors.class_terms if is_root else ():
            if not conversion.class_bias_hooks[path].has_run:
                raise ValueError(f"the network never calls {path!r}, so pass another class_layer to add_task")
        return output

    # torch.compile limits recompilations for each code object, so every class gets its own.
    return types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)


def _sync_tasks_from(average: Any, original: Any) -> bool:
    """Give this copy the new tasks of `original`, and keep its own values. Return whether anything changed."""
    has_changed = average._conversion.synchronize_tasks(_get_conversion(original))
    for parameter in average._conversion.store.get_parameters() if has_changed else ():
        parameter.requires_grad_(False)
    return has_changed


def _use_selection_of(module: Any, original: Any) -> AbstractContextManager[None]:
    """Within the block, this copy runs the task, blend and labels that `original` has on this thread."""
    selection, activator = _get_conversion(original).activator.peek_selection(), module._conversion.activator
    return activator.override_selection(activator.create_selection(selection.tensors.selection, selection.labels))


def _get_conversion(original: nn.Module) -> Conversion:
    if "_conversion" not in vars(original):
        raise ValueError("the copy was converted by GANMemory, but its original was not")
    return vars(original)["_conversion"]
