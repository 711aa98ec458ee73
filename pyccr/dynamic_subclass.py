"""Adds members to one module by replacing its class with a generated subclass, which still copies and pickles."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn
from torch.nn.utils import parametrize

# (function, *arguments): `function(base, *arguments)` returns the members to add. Pickles refer to it by name.
type Extension = tuple[Any, ...]

# Module attributes that release 0.1.0 pickled under another name.
_RENAMED_ATTRIBUTES = {"_recipes": "_computed_weights"}

_subclasses: WeakValueDictionary[tuple[type, tuple[Extension, ...]], type] = WeakValueDictionary()


def add_extension(module: nn.Module, create_members: Callable[..., dict[str, Any]], *arguments: Any) -> None:
    """Add `create_members(base, *arguments)` to this module's class, once, and to no other module's."""
    if not has_extension(module, create_members, *arguments):
        _set_extensions(module, (*_get_extensions(module), (create_members, *arguments)))


def has_extension(module: nn.Module, create_members: Callable[..., dict[str, Any]], *arguments: Any) -> bool:
    return (create_members, *arguments) in _get_extensions(module)


def remove_extension(module: nn.Module, create_members: Callable[..., dict[str, Any]], *arguments: Any) -> None:
    """Undo `add_extension`."""
    if has_extension(module, create_members, *arguments):
        others = [extension for extension in _get_extensions(module) if extension != (create_members, *arguments)]
        _set_extensions(module, tuple(others))


def get_original_class(module: nn.Module) -> type:
    """Return the module's class without extensions and parametrizations."""
    cls = _get_unparametrized_class(module)
    return cls.__bases__[0] if "_extensions" in vars(cls) else cls


def detach_non_leaf_tensors(attributes: dict[str, Any]) -> dict[str, Any]:
    """Hooks such as spectral norm's leave the last forward's weight on the module, which deepcopy refuses."""
    return {
        name: value.detach() if isinstance(value, Tensor) and not value.is_leaf else value
        for name, value in attributes.items()
    }


def _get_unparametrized_class(module: Any) -> type:
    cls = type(module)
    has_properties = parametrize.is_parametrized(module) and any(name in vars(cls) for name in module.parametrizations)
    return cls.__bases__[0] if has_properties else cls


def _get_extensions(module: nn.Module) -> tuple[Extension, ...]:
    return vars(_get_unparametrized_class(module)).get("_extensions", ())


def _set_extensions(module: nn.Module, extensions: tuple[Extension, ...]) -> None:
    cls, subclass = type(module), _get_subclass(get_original_class(module), extensions)
    if cls is not _get_unparametrized_class(module):
        # torch adds and removes a parametrization's property on the outermost class, so that class must be torch's.
        subclass = type(cls.__name__, (subclass,), dict(vars(cls)))
    module.__class__ = subclass


def _get_subclass(base: Any, extensions: tuple[Extension, ...]) -> Any:
    if not extensions:
        return base
    subclass = _subclasses.get((base, extensions))
    if subclass is None:
        namespace = {"_extensions": extensions, "__reduce_ex__": _reduce_module, "__module__": __name__}
        for create_members, *arguments in extensions:
            namespace |= create_members(base, *arguments)
        namespace["__setstate__"] = _wrap_setstate(namespace.get("__setstate__", base.__setstate__))
        subclass = _subclasses[base, extensions] = type(base.__name__, (base,), namespace)
    return subclass


def _wrap_setstate(setstate: Any) -> Callable[[Any, Any], None]:
    def restore_state(module: nn.Module, state: Any) -> None:
        if isinstance(state, dict):
            state = {_RENAMED_ATTRIBUTES.get(name, name): value for name, value in state.items()}
        setstate(module, state)

    return restore_state


def _reduce_module(module: Any, protocol: int) -> tuple[Any, ...]:
    base: Any = get_original_class(module)
    prototype = base
    if base.__reduce__ is not object.__reduce__:  # such a class may be importable only through its own pickling
        prototype = base.__new__(base)
        nn.Module.__init__(prototype)
    state = module.__getstate__()
    state = detach_non_leaf_tensors(state) if isinstance(state, dict) else state
    return _reconstruct_module, (prototype, module._extensions), state


def _reconstruct_module(prototype: Any, extensions: tuple[Extension, ...]) -> nn.Module:
    """`prototype` is the original class, or an instance of it."""
    subclass = _get_subclass(prototype if isinstance(prototype, type) else type(prototype), extensions)
    return subclass.__new__(subclass)
