"""Argument checks. Each error names the argument and its value."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Check = Callable[[str, Any], Any]


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def check_tensor(name: str, value: object, dtypes: Collection[torch.dtype] = FLOAT_DTYPES) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {', '.join(map(str, dtypes))}, got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")


def check_same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} is on {tensor.device} but {other_name} is on {other.device}")


def check_one_device(name: str, tensors: Sequence[Tensor]) -> None:
    """`tensors` has one tensor of each item of the list argument `name`."""
    device = tensors[0].device
    for index in range(1, len(tensors)):
        if tensors[index].device != device:
            raise ValueError(f"{name}[{index}] is on {tensors[index].device}, expected {device} (that of {name}[0])")


def check_alike(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    """Two floating-point tensors of one shape on one device."""
    check_tensor(name, tensor)
    check_tensor(other_name, other)
    if tensor.shape != other.shape:
        raise ValueError(
            f"{name} and {other_name} must have the same shape, got {list(tensor.shape)} and {list(other.shape)}"
        )
    check_same_device(name, tensor, other_name, other)


def is_sharded(module: nn.Module) -> bool:
    """Whether it is one of FSDP's. By name, because importing FSDP takes a second."""
    return any(cls.__name__ in ("FSDPModule", "FullyShardedDataParallel") for cls in type(module).__mro__)


def number(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):  # the abstract class is slow to ask
        raise TypeError(f"{name} must be a number, got {value!r}")
    result = float(value)
    if not (low <= result <= high and result != math.inf):
        bounds = f"finite and at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {bounds}, got {value!r}")
    return result


def fraction(name: str, value: object) -> float:
    return number(name, value, high=1)


def integer(name: str, value: object, low: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, got {value!r}")
    return int(value)


def one_of(*choices: object) -> Check:
    def check(name: str, value: object) -> object:
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
        return value

    return check


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


class Checked(nn.Module):
    """A module whose settings are checked on every assignment, so that a schedule may change them mid-run."""

    settings: ClassVar[Mapping[str, Check]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        value = self.settings[name](name, value) if name in self.settings else value
        if not isinstance(value, nn.Module):  # torch would refuse a function in the place of a module
            vars(self).get("_modules", {}).pop(name, None)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self.settings)
