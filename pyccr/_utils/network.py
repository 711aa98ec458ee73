"""Finds the modules, random generators and mutable attributes of a module or a plain callable."""

import contextlib
import dataclasses
import functools
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)

_MODULE_INTERNALS = frozenset({*vars(nn.Module()), "_computed_weights"})  # the last holds pyccr's computed weights
_ATOMIC_TYPES = frozenset({type(None), bool, int, float, str, Tensor, nn.Parameter})
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "pyccr"}
_MAX_DEPTH = 6
_MAX_CONTAINER_LENGTH = 256  # a longer one holds data, not modules


@dataclasses.dataclass
class Network:
    """A callable and what it is made of."""

    function: Callable[..., Any]
    modules: list[nn.Module]
    is_compiled: bool = False
    roots: list[nn.Module] = dataclasses.field(default_factory=list)  # the modules that are not inside another one
    generators: list[Any] = dataclasses.field(default_factory=list)
    # The lists, dicts, sets, deques, arrays and objects with slots in the modules' attributes.
    containers: list[Any] = dataclasses.field(default_factory=list)
    has_iterator: bool = False

    def get_modules[Module](self, module_type: type[Module]) -> list[Module]:
        # isinstance is slow for classes with an abstract base, such as DDP.
        return [module for module in self.modules if module_type in type(module).__mro__]  # type: ignore[misc]

    def get_batch_norms(self) -> list[_BatchNorm]:
        """Return those that normalize by the statistics of the batch."""
        return [norm for norm in self.get_modules(_BatchNorm) if norm.training or norm.running_mean is None]


def find_network(function: Callable[..., Any]) -> Network:
    """Search a module's attributes, or a function's closure, defaults and the globals that it names."""
    search = _Search(Network(function, []))
    search.visit(function, (), False, 0)
    return search.network


@functools.lru_cache(maxsize=1024)
def _get_names(code: CodeType) -> tuple[str, ...]:
    nested = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _get_names(constant)]
    return tuple(dict.fromkeys([*code.co_names, *nested]))


def _is_from_library(value: Any) -> bool:
    module_name = getattr(value, "__module__", None) or ""
    return module_name != "__main__" and module_name.partition(".")[0] in _LIBRARIES


class _Search:
    """`names` are those that the enclosing function uses. `is_attribute` is true within a module's attributes."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._visited: set[Any] = set()
        self._module_depth = 0

    def _mark_visited(self, key: object) -> bool:
        is_new = key not in self._visited
        self._visited.add(key)
        return is_new

    def visit(self, value: Any, names: tuple[str, ...], is_attribute: bool, depth: int) -> None:
        if isinstance(value, nn.Module):
            if not self._module_depth:
                self.network.roots.append(value)
            self._module_depth += 1
            self._visit_module(value)
            self._module_depth -= 1
        elif type(value) in _ATOMIC_TYPES or depth > _MAX_DEPTH or not self._mark_visited((id(value), names)):
            return
        elif isinstance(value, (tuple, list, set, deque, dict, np.ndarray)):
            if is_attribute and not isinstance(value, tuple):
                self.network.containers.append(value)
            if not isinstance(value, np.ndarray) and len(value) <= _MAX_CONTAINER_LENGTH:
                for item in list(value.values() if isinstance(value, dict) else value):
                    self.visit(item, names, is_attribute, depth + 1)
        elif isinstance(value, GENERATOR_TYPES):
            self.network.generators.append(value)
        elif isinstance(value, Iterator):
            self.network.has_iterator = True
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth + 1)
        elif isinstance(value, (MethodType, functools.partial)):
            self._visit_bound_function(value, depth + 1)
        elif isinstance(value, (SimpleNamespace, Namespace)) or not _is_from_library(type(value)):
            self._visit_object(value, names, is_attribute, depth + 1)

    def _visit_module(self, module: nn.Module) -> None:
        if id(module) in self._visited:
            return
        self._visited.add(id(module))
        self.network.modules.append(module)
        attributes, children = vars(module), module._modules
        if "_orig_mod" in children or attributes.get("_compiled_call_impl"):
            self.network.is_compiled = True
        elif not isinstance(module, (DistributedDataParallel, torch.jit.ScriptModule)):
            for name, value in attributes.items():
                if name in _MODULE_INTERNALS or type(value) in _ATOMIC_TYPES:
                    continue
                if type(value) is not tuple or not _ATOMIC_TYPES.issuperset(map(type, value)):
                    self.visit(value, (), True, 1)
        for child in children.values():
            if child is not None:
                self._visit_module(child)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        self.network.is_compiled |= hasattr(function, "_torchdynamo_orig_callable")
        names, values = _get_names(function.__code__), []
        if hasattr(function, "__wrapped__"):
            values.append(function.__wrapped__)
        elif not _is_from_library(function):
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # the variable is not assigned yet
                    values.append(cell.cell_contents)
            values += *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
            values += map(function.__globals__.get, names)
        for value in values:
            self.visit(value, names, False, depth)

    def _visit_bound_function(self, bound: MethodType | functools.partial[Any], depth: int) -> None:
        if isinstance(bound, MethodType):
            function, arguments = bound.__func__, [bound.__self__]
        else:
            function, arguments = bound.func, [*bound.args, *bound.keywords.values()]
        names = _get_names(function.__code__) if isinstance(function, FunctionType) else ()
        for value in (*arguments, function):
            self.visit(value, names, False, depth)

    def _visit_object(self, value: Any, names: tuple[str, ...], is_attribute: bool, depth: int) -> None:
        attributes = getattr(value, "__dict__", None)
        if not is_attribute:
            used_names = [*names, "__call__"]
            for name in used_names:  # grows by the names that the object's methods use
                method = getattr(type(value), name, None)
                method = method.fget if isinstance(method, property) else method
                if isinstance(method, FunctionType):
                    used_names += [used for used in _get_names(method.__code__) if used not in used_names]
            for name in used_names if attributes else ():
                self.visit(attributes.get(name), tuple(used_names), False, depth)  # type: ignore[union-attr]
        elif isinstance(attributes, dict):
            # Not much deeper, because it may be a trainer that refers to the whole program.
            self.visit(attributes, (), True, max(depth, _MAX_DEPTH - 2))
        elif hasattr(value, "__slots__"):
            self.network.containers.append(value)


@contextlib.contextmanager
def wrap_methods(modules: Sequence[nn.Module], wrapper: Callable[..., Any], name: str = "forward") -> Iterator[None]:
    """Within the block, each module's method `name` runs `wrapper(that method, *args, **kwargs)`."""
    previous_methods = [vars(module).get(name) for module in modules]
    for module in modules:
        vars(module)[name] = functools.partial(wrapper, getattr(module, name))
    try:
        yield
    finally:
        for module, method in zip(modules, previous_methods):
            if method is None:
                del vars(module)[name]
            else:
                vars(module)[name] = method


def bypass_ddp(network: Network) -> contextlib.AbstractContextManager[None]:
    """Within the block, each DistributedDataParallel calls its module directly, without collectives."""
    return wrap_methods(network.get_modules(DistributedDataParallel), _call_wrapped_module)


def _call_wrapped_module(forward: Any, *args: Any, **kwargs: Any) -> Any:
    return forward.__self__.module(*args, **kwargs)
