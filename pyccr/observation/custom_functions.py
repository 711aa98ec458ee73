"""Finds the nodes of a user's autograd Functions, and runs their backward without changing them."""

import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_map_only


def find_nodes(outputs: Iterable[Tensor], inputs: Iterable[Tensor] = ()) -> list[Any]:
    """Return the autograd nodes between `inputs` and `outputs`, from the last to the first."""
    visited: set[Any] = {None, *[tensor.grad_fn for tensor in inputs]}
    nodes: list[Any] = list(dict.fromkeys(tensor.grad_fn for tensor in outputs if tensor.grad_fn not in visited))
    visited.update(nodes)
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in visited:
                visited.add(child)
                nodes.append(child)
    return nodes


def is_custom_node(node: Any) -> bool:
    """The backward of any other node keeps samples apart wherever its forward does."""
    function = getattr(node, "_forward_cls", None)
    if function is None:
        return "CppNode" in node.name()
    return not (function.__module__.startswith("pyccr.") or "_pyccr_" in node.name())


def has_python_backward(node: Any) -> bool:
    """Return whether the node runs a user's Python code, unlike those of DDP and of compiled graphs."""
    if not isinstance(node, BackwardCFunction) or not is_custom_node(node):
        return False
    module_name = node._forward_cls.__module__  # type: ignore[attr-defined]
    return not module_name.startswith("torch.") or module_name.startswith("torch._library")


def has_packed_tensors(node: Any) -> bool:
    """Return whether reading the node's saved tensors would run hooks, such as a checkpoint's recomputation."""
    return any(saved.unpack_hook is not None for saved in node._raw_saved_tensors)


def create_backward_arguments(node: Any, device: torch.device) -> list[Any]:
    """Return a copy of the node's `ctx`, which a backward may overwrite, and a gradient of zeros for each output."""
    state = vars(node) | {"saved_tensors": node.saved_tensors, "needs_input_grad": node.needs_input_grad}
    state = tree_map_only(Tensor, torch.clone, state)
    gradients = [
        torch.zeros(output.shape, dtype=output.dtype, device=getattr(output, "device", device))
        for output in node._input_metadata
    ]
    return [types.SimpleNamespace(**state, saved_variables=state["saved_tensors"]), *gradients]
