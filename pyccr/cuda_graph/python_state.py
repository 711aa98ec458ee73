"""The Python state that a graph records as constants: attributes, hyperparameters and the addresses of tensors."""

import gc
import weakref
from collections.abc import Hashable, Iterator
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _has_storage
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pyccr.buffers import get_unprotected_items

type Owner = nn.Module | Optimizer | LRScheduler
type State = dict[Any, Hashable]

_VALUE_TYPES = frozenset({type(None), bool, int, float, str})
_PLAIN_TENSOR_TYPES = frozenset({Tensor, nn.Parameter})


def find_owners() -> list[Owner]:
    """Return every module, optimizer and scheduler: a compiled function reads its modules without calling them."""
    is_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    objects = gc.get_objects()
    if is_frozen:
        gc.freeze()
    types = {each for each in set(map(type, objects)) if issubclass(each, (nn.Module, Optimizer, LRScheduler))}
    # The compiler's own modules have no state of the user's.
    types = {each for each in types if not issubclass(each, (torch.fx.GraphModule, torch.jit.ScriptModule))}
    return [each for each in objects if type(each) in types]


def _identify(value: Any) -> Hashable:
    """Return a number or a string as it is, and a tuple for anything else: its items, or its address."""
    value_type = type(value)
    if value_type in _VALUE_TYPES:
        return value
    if value_type in _PLAIN_TENSOR_TYPES and _has_storage(value):
        return (value.data_ptr(),)
    if value_type in (tuple, list) and len(value) <= 8:  # such as betas
        return tuple(value) if _VALUE_TYPES.issuperset(map(type, value)) else tuple(map(_identify, value))
    return float(value) if isinstance(value, Real) else (id(value),)


def read_state(owner: Owner) -> State:
    """Return the public attributes and, for a module or an optimizer, its tensors and hyperparameters."""
    attributes = vars(owner)
    if isinstance(owner, Optimizer):
        state: State = {
            (f"param_groups[{index}]", name): len(value) if name == "params" else _identify(value)
            for index, group in enumerate(attributes.get("param_groups", ()))
            for name, value in group.items()
        }
        state["len(param_groups)"] = len(attributes.get("param_groups", ()))
        for index, values in enumerate(attributes.get("state", {}).values()):
            state["state", index] = tuple(map(_identify, values.values())) if type(values) is dict else None
        return state
    state = {name: _identify(attributes[name]) for name in attributes if name[0] != "_"}
    for name, parameter in attributes.get("_parameters", {}).items():
        state[name] = _identify(parameter)
        state[name, "requires_grad"] = parameter is not None and parameter.requires_grad
    for name, buffer in get_unprotected_items(attributes.get("_buffers", {})):
        state[name] = _identify(buffer)
    if "_gan_memory" in attributes:  # its key covers the protected buffers
        state["GAN Memory's selection"] = attributes["_conversion"].get_selection_key()
    if "_modules" in attributes:
        state["modules()"] = tuple(map(id, attributes["_modules"].values()))
        state["hooks"] = (*attributes["_forward_pre_hooks"], *attributes["_forward_hooks"])
    return state


def get_tensors(owner: Owner) -> Iterator[tuple[str, Tensor]]:
    """Yield a module's own parameters, buffers and public tensor attributes."""
    attributes = vars(owner)
    public = {name: value for name, value in attributes.items() if name[0] != "_"}
    for values in public, attributes.get("_parameters", {}), attributes.get("_buffers", {}):
        yield from ((name, value) for name, value in values.items() if type(value) in _PLAIN_TENSOR_TYPES)


def format_name(owner: object, key: Any) -> str:
    return ".".join([type(owner).__name__, *map(str, key if isinstance(key, tuple) else [key])])


class StateGuard:
    """Compares the present state with the one under which a step ran. It keeps no module alive."""

    def __init__(self) -> None:
        self._states: list[tuple[weakref.ref[Owner], State]] = []
        self._switches: list[tuple[weakref.ref[Owner], str, bool]] = []
        self._gradients: list[tuple[weakref.ref[Tensor], str, Hashable]] = []
        self._modes = self._get_modes()

    @staticmethod
    def _get_modes() -> tuple[Any, ...]:
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")

    def expect_state(self, owner: Owner, state: State) -> None:
        self._states.append((weakref.ref(owner), state))

    def expect_switch(self, owner: Owner, name: str, is_nonzero: bool) -> None:
        """A graph follows this number, but a term whose weight is 0 is not part of the graph."""
        self._switches.append((weakref.ref(owner), name, is_nonzero))

    def expect_gradient(self, parameter: Tensor, name: str, gradient: Tensor | None) -> None:
        self._gradients.append((weakref.ref(parameter), name, _identify(gradient)))

    def find_change(self) -> str | None:
        """Return the name of something that has changed."""
        if self._get_modes() != self._modes:
            return "the grad mode or autocast"
        for reference, expected in self._states:
            owner = reference()
            if owner is not None and not expected.items() <= (state := read_state(owner)).items():
                return format_name(owner, next(key for key in expected if (key, expected[key]) not in state.items()))
        for reference, name, is_nonzero in self._switches:
            if (owner := reference()) is not None and bool(getattr(owner, name)) != is_nonzero:
                return format_name(owner, name)
        for parameter_reference, name, address in self._gradients:
            parameter = parameter_reference()
            if parameter is not None and _identify(parameter.grad) != address:
                return f"{name}.grad"
        return None
