"""Reads the names, arguments and example values of the nodes in a Dynamo graph."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pyccr.compiler import torch_internals

SPATIAL_DIMS = (2, 3)
NUMBER_TYPES = (int, float, torch.SymInt, torch.SymFloat)

_NAMESPACES = (torch, F, torch_internals.NATIVE_FUNCTIONAL)
_OPERATOR_NAMES = {
    operator.add: "add",
    operator.iadd: "add_",
    operator.sub: "sub",
    operator.isub: "sub_",
    operator.mul: "mul",
    operator.imul: "mul_",
    operator.truediv: "div",
    operator.itruediv: "div_",
    operator.pow: "pow",
    operator.ipow: "pow_",
    operator.neg: "neg",
    operator.abs: "abs",
    operator.setitem: "setitem_",
}
_ALIASES = {"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg"}


def get_call_name(node: fx.Node) -> str:
    """Return the name of the torch function, tensor method or Python operator that `node` calls, otherwise ""."""
    target: Any = node.target
    if node.op == "call_method":
        return target if get_tensor(node.args[0]) is not None else ""
    if node.op != "call_function":
        return ""
    name = getattr(target, "__name__", "")
    if any(vars(namespace).get(name) is target for namespace in _NAMESPACES):
        return name
    return torch_internals.get_aten_name(target) or _OPERATOR_NAMES.get(target, "")


def get_operation_name(node: fx.Node) -> str:
    """Return the name that all spellings of the operation share, in-place ones included."""
    name = get_call_name(node).removesuffix("_")
    return _ALIASES.get(name, name)


def bind_arguments(node: fx.Node, **defaults: Any) -> dict[str, Any] | None:
    """Return the arguments by name, or None if they do not fit the parameters, which `defaults` lists in order."""
    if len(node.args) > len(defaults) or not node.kwargs.keys() <= defaults.keys():
        return None
    return defaults | dict(zip(defaults, node.args)) | dict(node.kwargs)


def get_first_input(node: fx.Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("self"))


def get_example_value(argument: Any) -> Any:
    """Return what Dynamo computed for a node, None if that is unknown, and any other argument itself."""
    return argument.meta.get(torch_internals.EXAMPLE_VALUE_KEY) if isinstance(argument, fx.Node) else argument


def get_tensor(argument: Any) -> Tensor | None:
    value = get_example_value(argument)
    return value if torch_internals.is_plain_fake_tensor(value) else None


def is_feature_map(argument: Any) -> bool:
    """Return whether `argument` is a dense floating-point tensor `[N, C, H, W]`."""
    tensor = get_tensor(argument)
    return tensor is not None and tensor.ndim == 4 and tensor.is_floating_point() and tensor.layout == torch.strided


def get_shape(node: fx.Node) -> torch.Size:
    return get_example_value(node).shape


def is_known_equal(first: Any, second: Any) -> bool:
    """Compare two sizes without adding a guard: symbolic sizes are equal only if that holds for every input."""
    return statically_known_true(first == second)


def has_spatial_ratio(large: fx.Node, small: fx.Node, ratio: int) -> bool:
    return all(is_known_equal(get_shape(large)[dim], ratio * get_shape(small)[dim]) for dim in SPATIAL_DIMS)


def is_spatially_constant(argument: Any) -> bool:
    """Return whether `argument` is a number, or a tensor that broadcasts along the height and the width."""
    value = get_example_value(argument)
    if torch_internals.is_plain_fake_tensor(value):
        return all(is_known_equal(size, 1) for size in value.shape[-2:])
    return isinstance(value, NUMBER_TYPES)


def get_memory_format(node: fx.Node) -> torch.memory_format:
    tensor = get_example_value(node)
    is_channels_last = is_known_equal(tensor.stride(1), 1) and not is_known_equal(tensor.stride(3), 1)
    return torch.channels_last if is_channels_last else torch.contiguous_format


def get_dim_order(node: fx.Node) -> list[int]:
    """Return the dimensions from the outermost in memory to the innermost."""
    return [0, 2, 3, 1] if get_memory_format(node) == torch.channels_last else [0, 1, 2, 3]


def parse_pair(argument: Any) -> tuple[Any, Any] | None:
    """Return the constants for the height and the width, or None if `argument` is anything else."""
    values = list(argument) if isinstance(argument, list | tuple) else [argument]
    if len(values) not in (1, 2) or not all(isinstance(value, int | float) for value in values):
        return None
    return values[0], values[-1]
