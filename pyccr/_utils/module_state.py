"""Detects and reverts the changes that a network makes to the attributes of its modules."""

import contextlib
import copy
import itertools
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from pyccr._utils.network import MODULE_INTERNALS, Network

_MISSING = object()
_redirection_lock = threading.RLock()


class Change(NamedTuple):
    container: Any
    saved: Any  # its earlier contents
    key: Any  # for a dict, the one that changed
    description: str | None  # None for a weight that one of torch's hooks recomputes at every call

    def revert(self) -> None:
        if not isinstance(self.container, dict):
            _set_contents(self.container, self.saved)
        elif self.key in self.saved:
            self.container[self.key] = self.saved[self.key]
        else:
            self.container.pop(self.key, None)


class AttributeSnapshot:
    """What the modules' attributes and buffers refer to, and the contents of the containers among them.

    The values of tensors are not copied. `repeat_call` runs the network again without any other effect.
    """

    def __init__(self, network: Network, repeat_call: Callable[[], None]) -> None:
        # DDP's flags change from call to call.
        wrappers = network.get_modules(DistributedDataParallel)
        self._modules = (
            [module for module in network.modules if module not in wrappers] if wrappers else network.modules
        )
        self._attributes = [module.__dict__.copy() for module in self._modules]
        containers = network.containers + [module._buffers for module in self._modules if module._buffers]
        self._containers = [(container, _copy_contents(container)) for container in containers]
        self._repeat_call, self._had_threads = repeat_call, threading.active_count() > 1

    def find_changes(self, by_any_thread: bool = False) -> list[Change]:
        changes = []
        for module, saved in zip(self._modules, self._attributes):
            if not _has_same_items(module.__dict__.values(), saved.values()):
                recomputed = _get_recomputed_names(module)
                for name in _find_changed_keys(module.__dict__, saved):
                    description = None if name in recomputed else f"the attribute {type(module).__name__}.{name}"
                    changes.append(Change(module.__dict__, saved, name, description))
        for container, saved in self._containers:
            if type(container) is dict and _has_same_items(container.values(), saved.values()):
                continue
            for key in _find_changed_keys(container, saved):
                changes.append(Change(container, saved, key, f"a {type(container).__name__} in its attributes"))
        has_threads = not by_any_thread and (self._had_threads or threading.active_count() > 1)
        return self._select_own_changes(changes) if has_threads and describe_changes(changes) else changes

    def restore(self) -> None:
        for change in self.find_changes():
            change.revert()

    def _select_own_changes(self, changes: list[Change]) -> list[Change]:
        """Repeat the call on replicas of the saved state, which no other thread sees, and keep what it changes."""
        saved_contents = {id(container): saved for container, saved in self._containers}
        replicas: dict[int, Any] = {}
        states: dict[int, tuple[Any, Any]] = {}  # for each container: its replica, and that before the call

        def fill_replica(container: Any, replica: Any, saved: Any) -> None:
            if isinstance(saved, dict):
                saved = {key: value if key in MODULE_INTERNALS else replicate(value) for key, value in saved.items()}
            _set_contents(replica, list(map(replicate, saved)) if isinstance(saved, list) else saved)
            states[id(container)] = replica, _copy_contents(replica)

        def replicate(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(replicate, value))
            container = value if id(value) in saved_contents else getattr(value, "__dict__", None)
            if id(value) not in replicas and saved_contents.get(id(container)) is not None:
                replica = replicas[id(value)] = copy.copy(value)
                fill_replica(container, replica if container is value else vars(replica), saved_contents[id(container)])
            return replicas.get(id(value), value)

        module_replicas = {id(module): object.__new__(type(module)) for module in self._modules}
        for module, saved in zip(self._modules, self._attributes):
            fill_replica(vars(module), vars(module_replicas[id(module)]), saved)
        with _redirect_modules(module_replicas):
            self._repeat_call()
        own_keys = {key: _find_changed_keys(*state) for key, state in states.items()}
        return [each for each in changes if each.key in own_keys.get(id(each.container), [each.key])]


def describe_changes(changes: list[Change]) -> str | None:
    return next((change.description for change in changes if change.description), None)


@contextlib.contextmanager
def _redirect_modules(replicas: dict[int, nn.Module]) -> Iterator[None]:
    """Within the block, this thread reads and writes the attributes of a module's replica, by the module's id."""
    thread_id, base = threading.get_ident(), nn.Module

    def redirect(method: Any) -> Callable[..., Any]:
        return lambda module, *args: method(
            replicas.get(id(module), module) if threading.get_ident() == thread_id else module, *args
        )

    with _redirection_lock, contextlib.ExitStack() as stack:
        for name in "__getattribute__", "__setattr__", "__delattr__":
            stack.callback(*((setattr, base, name, vars(base)[name]) if name in vars(base) else (delattr, base, name)))
            setattr(base, name, redirect(getattr(base, name)))
        yield


def _get_recomputed_names(module: nn.Module) -> set[str]:
    return {
        hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
        for hook in module._forward_pre_hooks.values()
        if isinstance(hook, (SpectralNorm, WeightNorm, BasePruningMethod))
    }


def _has_same_items(items: Any, other_items: Any) -> bool:
    return len(items) == len(other_items) and all(map(operator.is_, items, other_items))


def _is_same_value(value: Any, other: Any) -> bool:
    is_scalar = isinstance(value, (int, float, str)) and isinstance(other, (int, float, str))
    return value is other or (is_scalar and value == other)


def _copy_contents(container: Any) -> Any:
    if isinstance(container, dict):
        return (
            container.copy() if type(container) is dict else dict(dict.items(container))
        )  # a subclass may override `items`
    if isinstance(container, (list, set, deque)):
        return list(container)
    if isinstance(container, np.ndarray):
        return copy.copy(container) if container.flags.writeable else None
    slots = [getattr(cls, "__slots__", ()) for cls in type(container).__mro__]
    names = [name for names in slots for name in ([names] if isinstance(names, str) else names)]
    return {name: getattr(container, name) for name in names if hasattr(container, name)}


def _find_changed_keys(container: Any, saved: Any) -> list[Any]:
    """A container other than a dict changes as a whole, under the key None."""
    if isinstance(container, np.ndarray):
        return [None] * (saved is not None and container.tobytes() != saved.tobytes())
    contents = _copy_contents(container)
    if not isinstance(contents, dict):
        is_same = len(contents) == len(saved) and (
            _has_same_items(contents, saved) or all(map(_is_same_value, contents, saved))
        )
        return [] if is_same else [None]
    if _has_same_items(contents, saved):
        keys = list(itertools.compress(contents, map(operator.is_not, contents.values(), saved.values())))
    else:
        keys = [*contents, *(saved.keys() - contents.keys())]
    keys = [key for key in keys if not _is_same_value(contents.get(key, _MISSING), saved.get(key, _MISSING))]
    return keys if isinstance(container, dict) else [None] * bool(keys)


def _set_contents(container: Any, saved: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = saved
    elif isinstance(container, dict):
        for key in container.keys() - saved.keys():
            del container[key]
        for key, value in saved.items():
            container[key] = value
    elif isinstance(container, (list, set, deque)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
    else:
        for name in _copy_contents(container).keys() - saved.keys():
            delattr(container, name)
        for name, value in saved.items():
            setattr(container, name, value)
