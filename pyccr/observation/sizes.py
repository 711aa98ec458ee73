"""Sizes that report how Python code uses them. A network may treat one batch size differently from another."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_BINARY_OPERATORS = "add sub mul floordiv truediv mod divmod pow lshift rshift and or xor"
_OTHER_OPERATORS = "eq ne lt le gt ge neg pos abs invert bool int float hash repr format round floor ceil"

_length_callers: set[str] = set()  # the names of the Python modules that have called len() on a tensor


class TrackedSize(int):
    """An integer that passes each operation on it to the active Recorder. Integer results are tracked in turn."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int.__int__(self),)


def track_sizes(result: Any) -> Any:
    """Return the result of a torch function, with each size in it tracked."""
    if type(result) is torch.Size:
        return torch.Size(map(TrackedSize, result))
    return TrackedSize(result) if type(result) is int else result


def register_length_caller(namespace: dict[str, Any]) -> None:
    if getattr(sys.modules.get(namespace.get("__name__", "")), "__dict__", None) is namespace:
        _length_callers.add(namespace["__name__"])


def shadow_len() -> list[dict[str, Any]]:
    """len() converts any result to a plain int. Give its callers one that does not, and return their namespaces."""
    namespaces = [vars(sys.modules[name]) for name in list(_length_callers) if name in sys.modules]
    return [namespace for namespace in namespaces if namespace.setdefault("len", _get_length) is _get_length]


def _get_length(value: Any, /) -> int:
    return value.shape[0] if type(value) is Tensor and value.dim() else len(value)


def _create_operator(name: str) -> Callable[..., Any]:
    operator, is_conversion = getattr(int, name), name in ("__int__", "__hash__")

    def run_operator(size: TrackedSize, *operands: Any) -> Any:
        result = operator(size, *operands)
        if operands and isinstance(operands[0], Tensor):  # the tensor's operator is a torch function
            return result
        is_tracked = type(result) is int and not is_conversion
        # Where int cannot compute the result, the operand's type will, from the plain value.
        outcome = None if is_tracked else int.__int__(size) if result is NotImplemented else result
        for mode in torch.overrides._get_current_function_mode_stack():
            if hasattr(mode, "record_size_use"):
                mode.record_size_use(name, (size, *operands), outcome)
        return TrackedSize(result) if is_tracked else result

    return run_operator


for _name in (
    *_BINARY_OPERATORS.split(),
    *[f"r{name}" for name in _BINARY_OPERATORS.split()],
    *_OTHER_OPERATORS.split(),
):
    setattr(TrackedSize, f"__{_name}__", _create_operator(f"__{_name}__"))
