"""Deep copies of modules that share nothing with the original through their hooks or a replaced `forward`."""

import contextlib
import copy
import dis
import functools
import weakref
from collections.abc import Iterable
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyccr._utils import sharding
from pyccr._utils.network import _get_names, _is_from_library

_MAX_ATTRIBUTE_DEPTH = 4  # of the search for process groups


def copy_module[Module: nn.Module](module: Module, memo: dict[int, Any] | None = None) -> Module:
    """Like `copy.deepcopy(module, memo)`, but for any module in training.

    Functions that refer to the original are rebound to the copy, process groups are shared, and tensors with a graph
    are detached. FSDP2's modules become plain ones with whole parameters, which takes a collective on every rank.
    """
    memo = {} if memo is None else memo
    for submodule in module.modules():
        _share_process_groups(vars(submodule), memo, _MAX_ATTRIBUTE_DEPTH)
    with _DetachNonLeafTensors(), sharding.copy_as_unsharded(module, memo):
        result = copy.deepcopy(module, memo)
    _Rebinder(memo).update_copies()
    return result


class _DetachNonLeafTensors(TorchFunctionMode):
    """deepcopy refuses tensors that a forward left behind, such as a spectral norm's weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _share_process_groups(value: Any, memo: dict[int, Any], depth: int) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        return
    if isinstance(value, (dist.ProcessGroup, dist.DeviceMesh)):
        memo[id(value)] = value
    elif depth and not isinstance(value, (nn.Module, Tensor, type, ModuleType)):
        if isinstance(value, functools.partial):
            items: Iterable[Any] = *value.args, *value.keywords.values()
        elif isinstance(value, (tuple, list, set)):
            items = value
        else:
            items = value.values() if isinstance(value, dict) else _get_attributes(value).values()
        for item in items:
            _share_process_groups(item, memo, depth - 1)


def _get_attributes(value: object) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", None)
    return attributes if isinstance(attributes, dict) else {}


class _Globals(dict[str, Any]):
    """A function's globals, of which some are replaced. The others are looked up in the original at each use."""

    def __init__(self, original: dict[str, Any], replaced: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in original.items() if name.startswith("__")} | replaced)
        self.original = original

    def __missing__(self, name: str) -> Any:
        return self.original[name]


class _Rebinder:
    """deepcopy shares functions. This replaces each one that reaches a copied object with one that reaches the copy."""

    def __init__(self, memo: dict[int, Any]) -> None:
        # deepcopy stores its list of the originals under the memo's own id.
        self._memo = {key: value for key, value in memo.items() if key not in (id(memo), id(value))}
        self._copies = {id(value): value for value in self._memo.values()}
        self._results: dict[tuple[int, tuple[str, ...]], tuple[Any, Any]] = {}  # (value, result), to keep ids unique

    def update_copies(self) -> None:
        for value in self._copies.values():
            for container in value, _get_attributes(value):
                if isinstance(container, dict):
                    for key, item in self._get_changes(dict.items(container), ()).items():
                        container[key] = item
                elif isinstance(container, list):
                    for index, item in self._get_changes(enumerate(container), ()).items():
                        container[index] = item

    def _get_changes(self, items: Iterable[tuple[Any, Any]], names: tuple[str, ...]) -> dict[Any, Any]:
        return {key: result for key, value in list(items) if (result := self._rebind(value, names)) is not value}

    def _rebind(self, value: Any, names: tuple[str, ...]) -> Any:
        """Return `value` itself if it reaches no copied object. `names` are those that the enclosing function uses."""
        if value is None or isinstance(value, (str, int, float, type, ModuleType)):
            return value
        result = self._memo.get(id(value), value)
        is_immutable = isinstance(result, (tuple, MethodType, functools.partial))
        if result is not value and not is_immutable:
            return result
        if id(result) in self._copies and not is_immutable:
            return result  # update_copies modifies it in place
        key = id(result), () if isinstance(result, FunctionType) else names
        if key not in self._results:
            self._results[key] = result, result  # ends a cycle
            self._results[key] = result, self._rebuild(result, names)
        return self._results[key][1]

    def _rebuild(self, value: Any, names: tuple[str, ...]) -> Any:
        if isinstance(value, FunctionType):
            return self._rebuild_function(value)
        if isinstance(value, MethodType):
            function = self._rebind(value.__func__, ())
            instance = self._rebind(value.__self__, _get_used_names(value.__func__))
            is_same = function is value.__func__ and instance is value.__self__
            return value if is_same else MethodType(function, instance)
        if isinstance(value, BuiltinMethodType):  # such as `activations.append`
            instance = self._rebind(value.__self__, names)
            return value if instance is value.__self__ else getattr(instance, value.__name__)
        if isinstance(value, weakref.ref):
            referent = value()
            return weakref.ref(self._memo[id(referent)]) if id(referent) in self._memo else value
        if isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords
            if not (changes := self._get_changes(enumerate(parts), _get_used_names(value.func))):
                return value
            function, args, keywords = [changes.get(index, part) for index, part in enumerate(parts)]
            result = type(value)(function, *args, **keywords)
            vars(result).update(vars(value) | self._get_changes(vars(value).items(), ()))
            return result
        if isinstance(value, (tuple, list, dict)):
            return self._rebuild_container(value, names)
        return self._rebuild_object(value, names)

    def _rebuild_container(self, value: Any, names: tuple[str, ...]) -> Any:
        changes = self._get_changes(dict.items(value) if isinstance(value, dict) else enumerate(value), names)
        if not changes:
            return value
        if isinstance(value, tuple):
            return tuple.__new__(type(value), [changes.get(index, item) for index, item in enumerate(value)])
        result = copy.copy(value)
        for key, item in changes.items():
            result[key] = item
        return result

    def _rebuild_object(self, value: Any, names: tuple[str, ...]) -> Any:
        """Rebind only the attributes that are used, because the object may be a trainer with the whole program."""
        attributes = _get_attributes(value)
        if isinstance(value, nn.Module):  # a wrapper or a parent of the original
            used_names, names = list(attributes), ()
        elif isinstance(value, SimpleNamespace) or not _is_from_library(type(value)):
            used_names = [*names, "__call__"]
            for name in used_names:  # grows by the names that the object's methods use
                member = getattr(type(value), name, None)
                member_names = _get_used_names(member.fget if isinstance(member, property) else member)
                used_names += [other for other in member_names if other not in used_names]
            names = tuple(sorted(used_names))
        else:
            return value
        changes = self._get_changes([(name, attributes[name]) for name in used_names if name in attributes], names)
        if not changes:
            return value
        cls: Any = type(value)
        result = cls.__new__(cls)
        vars(result).update(attributes | changes)
        return result

    def _rebuild_function(self, function: FunctionType) -> FunctionType:
        names, closure = _get_names(function.__code__), function.__closure__ or ()
        cell_values = {}
        for index, cell in enumerate(closure):
            with contextlib.suppress(ValueError):  # the variable is not assigned yet
                cell_values[index] = cell.cell_contents
        namespace = function.__globals__
        is_library = _is_from_library(SimpleNamespace(__module__=namespace.get("__name__")))
        global_names = set() if is_library else _find_global_names(function.__code__)
        global_values = [(name, namespace[name]) for name in global_names if name in namespace]
        defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        new_cells, new_globals = self._get_changes(cell_values.items(), names), self._get_changes(global_values, names)
        new_defaults = self._get_changes(defaults.items(), names)
        if not (new_cells or new_globals or new_defaults):
            return function
        result = FunctionType(
            function.__code__,
            _Globals(namespace, new_globals) if new_globals else namespace,
            closure=tuple(CellType(new_cells[k]) if k in new_cells else cell for k, cell in enumerate(closure)),
        )
        for attribute in "__module__", "__name__", "__qualname__", "__doc__":
            setattr(result, attribute, getattr(function, attribute))
        for name, value in (defaults | new_defaults).items():
            setattr(result, name, value)
        vars(result).update(vars(function) | self._get_changes(vars(function).items(), names))
        return result


def _find_global_names(code: CodeType) -> set[str]:
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"}
    return names.union(*[_find_global_names(nested) for nested in code.co_consts if isinstance(nested, CodeType)])


def _get_used_names(function: object) -> tuple[str, ...]:
    return _get_names(function.__code__) if isinstance(function, FunctionType) else ()
