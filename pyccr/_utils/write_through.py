"""A computed tensor whose in-place operations modify the tensor that it was computed from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_IN_PLACE_OPERATORS = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"})


class WriteThroughTensor(Tensor):
    """Reads give `value`. The first write, also through a view, goes to `target`, and later reads give `target`."""

    _value: Tensor
    _target: Tensor
    _on_write: Callable[[], None]
    _writes: list[str]  # shared with the views

    @staticmethod
    def wrap(value: Tensor, target: Tensor, on_write: Callable[[], None], writes: list[str] | None = None) -> Tensor:
        """`target` has the shape of `value`, and needs no gradient."""
        tensor = value.as_subclass(WriteThroughTensor)
        tensor._value, tensor._target, tensor._on_write = value, target, on_write
        tensor._writes = [] if writes is None else writes
        return tensor

    def _unwrap(self) -> Tensor:
        return self._target if self._writes else self._value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unwrap().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        first = args[0] if args else kwargs.get("tensor")  # torch.nn.init passes it by name
        for written in tree_leaves(first if is_in_place and name != "requires_grad_" else kwargs.get("out")):
            if isinstance(written, cls):
                written._writes[:] = [name]
                written._on_write()
        args, kwargs = tree_map_only(cls, cls._unwrap, (tuple(args), kwargs))
        result = func(*args, **kwargs)
        if name == "requires_grad_":  # nn.Parameter needs this type back, but its updates must not reach the target
            return cls.wrap(result, result, lambda: None)
        if isinstance(first, cls) and not first._writes and _is_alias(result, first._value):
            return cls.wrap(result, func(first._target, *args[1:], **kwargs), first._on_write, first._writes)
        return result


def _is_alias(result: object, tensor: Tensor) -> bool:
    is_dense = isinstance(result, Tensor) and result.layout is torch.strided
    return is_dense and result.untyped_storage() is tensor.untyped_storage()  # type: ignore[attr-defined]
