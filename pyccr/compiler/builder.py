"""Inserts calls into a Dynamo graph.

Each call is of a function of torch, never of a helper in this package. The disk caches of Inductor hash the graph's
code, so they see the whole rewrite, and they accept the graph.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from pyccr.compiler.nodes import get_dim_order, get_example_value, get_memory_format
from pyccr.compiler.torch_internals import EXAMPLE_VALUE_KEY

aten = torch.ops.aten

BUILT_KEY = "pyccr_built"  # In `Node.meta` of each inserted call. Most of these have no example value.
_INHERITED_KEYS = ("custom", "stack_trace", "nn_module_stack", "source_fn_stack")


class NodeBuilder:
    """Inserts nodes before `anchor`, where they run under its global modes and read its inputs' current values."""

    def __init__(self, anchor: fx.Node) -> None:
        self.anchor = anchor

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        with self.anchor.graph.inserting_before(self.anchor):
            node = self.anchor.graph.call_function(function, args, kwargs)
        node.meta = {key: value for key, value in self.anchor.meta.items() if key in _INHERITED_KEYS} | {
            BUILT_KEY: True
        }
        return node

    def copy_anchor(self, replacements: dict[fx.Node, fx.Node]) -> fx.Node:
        """Insert the anchor's call with other inputs."""
        with self.anchor.graph.inserting_before(self.anchor):
            return self.anchor.graph.node_copy(self.anchor, lambda input: replacements.get(input, input))

    def convert_like(self, node: fx.Node, original: fx.Node) -> fx.Node:
        """Give `node` the dtype and the memory format of `original`, which it replaces. Usually this copies nothing."""
        node = self.call(aten.to.dtype, node, get_example_value(original).dtype)
        node = self.call(aten.contiguous.default, node, memory_format=get_memory_format(original))
        node.meta[EXAMPLE_VALUE_KEY] = get_example_value(original)
        return node


def set_half_size_example(node: fx.Node, large: fx.Node) -> fx.Node:
    """Record that `node` is like `large` with half the height and width. Method calls are cached only with that."""
    tensor = get_example_value(large)
    batch_size, channel_count, height, width = tensor.shape
    shape = [batch_size, channel_count, height // 2, width // 2]
    order = get_dim_order(large)
    example = tensor.new_empty([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(4)])
    node.meta[EXAMPLE_VALUE_KEY] = example
    return node


def erase_unused_nodes(nodes: list[fx.Node]) -> None:
    """Erase those of `nodes` that only others among them use. The graph's own pass would also drop in-place calls."""
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)
