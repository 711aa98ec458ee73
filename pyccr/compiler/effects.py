"""Mutation, aliasing and global modes: the conditions under which an operation may be moved.

A tensor is moved only if every operation on it is known. Example values cannot show that: two inputs of a graph may
share memory in a later call, and the caller may write to an input or an output before the backward pass.
"""

import inspect
from typing import Any, NamedTuple

from torch import SymBool, Tensor, fx

from pyccr.compiler import patterns, torch_internals
from pyccr.compiler.builder import BUILT_KEY
from pyccr.compiler.nodes import (
    NUMBER_TYPES,
    get_call_name,
    get_example_value,
    get_first_input,
    get_operation_name,
    get_tensor,
)

# With the pointwise functions, these allocate their result and leave their feature maps unchanged.
_PURE_FUNCTIONS = patterns.NORMALIZATIONS | {"conv2d", "convolution", "conv_transpose2d", "cat", "size"}
_PURE_FUNCTIONS |= {"avg_pool2d", "adaptive_avg_pool2d", "interpolate", "upsample", "upsample_nearest"}
_VALUE_TYPES = (Tensor, SymBool, *NUMBER_TYPES)
_METADATA_MUTATIONS = frozenset(
    {
        "t_",
        "transpose_",
        "swapaxes_",
        "swapdims_",
        "squeeze_",
        "unsqueeze_",
        "resize_",
        "resize_as_",
        "as_strided_",
        "set_",
    }
)


def get_mutated_input(node: fx.Node) -> Any:
    """Return the tensor that an in-place call writes to, or None for any other node."""
    name = get_call_name(node)
    if node.kwargs.get("out") is not None:
        return node.kwargs["out"]
    is_inplace = name.endswith("_") or node.kwargs.get("inplace")
    if name and inspect.isfunction(node.target):
        is_inplace = is_inplace or dict(zip(inspect.signature(node.target).parameters, node.args)).get("inplace")
    return get_first_input(node) if is_inplace else None


def may_return_input(node: fx.Node) -> bool:
    """Return whether the result of a pointwise `node` may be its first input."""
    is_conversion = get_operation_name(node) in patterns.CONVERSIONS | patterns.DROPOUTS
    return is_conversion or get_mutated_input(node) is not None


def _is_known(node: fx.Node) -> bool:
    return patterns.is_pointwise(node) or (get_call_name(node) in _PURE_FUNCTIONS and node.kwargs.get("out") is None)


def _is_alias_of(user: fx.Node, node: fx.Node) -> bool:
    return may_return_input(user) and get_first_input(user) is node


def is_only_read(node: fx.Node, ignored_user: fx.Node | None = None) -> bool:
    """Return whether no user of `node` but `ignored_user` can write to it, return it or create a view of it."""
    return all(_is_known(user) and not _is_alias_of(user, node) for user in node.users if user is not ignored_user)


def has_only_known_users(node: fx.Node) -> bool:
    """Return whether `node` has no view, hook or caller to observe it, and only its last use may overwrite it."""
    for user in node.users:
        if not _is_known(user):
            return False
        if _is_alias_of(user, node):
            is_last_use = user is max(node.users)
            if not (len(node.users) == 1 or (is_last_use and get_mutated_input(user) is node)):
                return False
    return True


def is_unshared(node: fx.Node, ignored_user: fx.Node | None = None) -> bool:
    """Return whether the graph allocates the memory of `node`, and only `ignored_user` can change or expose it."""
    if not _is_known(node) or not is_only_read(node, ignored_user):
        return False
    if not may_return_input(node):
        return True
    input = get_first_input(node)
    return node is max(input.users) and is_unshared(input, node)


def is_mutated_between(node: fx.Node, start: fx.Node, end: fx.Node) -> bool:
    """Return whether an in-place call after `start` and before `end` writes to `node` or to a view of its memory."""
    tensor, current = get_example_value(node), start
    while (current := current.next) is not end:
        mutated = get_tensor(get_mutated_input(current))
        if mutated is not None and torch_internals.is_same_storage(mutated, tensor):
            return True
    return False


def prepare_inplace_calls(graph: fx.Graph) -> None:
    """Make the graph's edges and example values describe each tensor as it is at the time of its use."""
    reshaped = []
    for node in graph.nodes:
        mutated = get_mutated_input(node)
        if get_tensor(mutated) is None:  # `+=` on a symbolic size creates a new value.
            continue
        if get_call_name(node) in _METADATA_MUTATIONS:
            reshaped.append(get_example_value(mutated))
        elif patterns.is_pointwise(node):
            # After the statement `x.relu_()`, later uses refer to x and not to the call, which returns the same tensor.
            for user in [user for user in mutated.users if user > node]:
                user.replace_input_with(mutated, node)
    for node in graph.nodes if reshaped else ():
        if any(get_example_value(node) is value for value in reshaped):
            node.meta.pop(torch_internals.EXAMPLE_VALUE_KEY, None)


class Mode(NamedTuple):
    """The global state under which a node runs. Operations are exchanged only if theirs is the same."""

    is_grad_enabled: bool
    autocast_stack: tuple[Any, ...] = ()
    last_unknown_switch: fx.Node | None = None
    annotations: Any = None  # Such as the stream.


Modes = dict[fx.Node, Mode]


def compute_modes(graph: fx.Graph, is_grad_enabled: bool) -> Modes:
    modes, mode = {}, Mode(is_grad_enabled)
    for node in graph.nodes:
        if node.target is torch_internals.SET_GRAD_ENABLED:
            mode = mode._replace(is_grad_enabled=node.args[0])
        elif node.target is torch_internals.ENTER_AUTOCAST:
            mode = mode._replace(autocast_stack=(*mode.autocast_stack, node.args))
        elif node.target is torch_internals.EXIT_AUTOCAST and mode.autocast_stack:
            mode = mode._replace(autocast_stack=mode.autocast_stack[:-1])
        elif _may_switch_mode(node):
            mode = mode._replace(last_unknown_switch=node)
        modes[node] = mode._replace(annotations=node.meta.get("custom"))
    return modes


def _may_switch_mode(node: fx.Node) -> bool:
    """Return whether `node` is a call that neither takes nor returns a tensor or a size, as torch's switches are."""
    if node.op != "call_function" or BUILT_KEY in node.meta or isinstance(get_example_value(node), _VALUE_TYPES):
        return False
    return not any(isinstance(get_example_value(input), _VALUE_TYPES) for input in node.all_input_nodes)
