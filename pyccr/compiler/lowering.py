"""Replaces box filters and upsamplings with the spelling that is fastest for a back end."""

import torch
from torch import fx

from pyccr.compiler import patterns
from pyccr.compiler.box_filter import apply_box_filter
from pyccr.compiler.builder import NodeBuilder, aten
from pyccr.compiler.convolutions import BOX_FILTER_KEY
from pyccr.compiler.nodes import get_dim_order


def lower_for_eager(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if arguments := node.meta.get(BOX_FILTER_KEY):
            _replace_node(node, NodeBuilder(node).call(apply_box_filter, node.args[0], *arguments))


def lower_for_inductor(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if (upsampling := patterns.match_upsampling(node)) and not upsampling.inner_nodes:
            _replace_node(node, _build_broadcast(node, upsampling.input))


def _replace_node(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def _build_broadcast(node: fx.Node, input: fx.Node) -> fx.Node:
    """Inductor differentiates interpolate into an atomic scatter, and a broadcast into a sum that it can fuse."""
    builder = NodeBuilder(node)
    order = get_dim_order(node)
    result = builder.call(torch.permute, input, order)
    row_dim, column_dim, sizes = order.index(2), order.index(3) + 1, [-1] * 6
    for dim in row_dim, column_dim:
        result, sizes[dim + 1] = builder.call(torch.unsqueeze, result, dim + 1), 2
    result = builder.call(aten.expand.default, result, sizes)
    result = builder.call(torch.clone, result, memory_format=torch.contiguous_format)
    for dim in column_dim, row_dim:
        result = builder.call(torch.flatten, result, dim, dim + 1)
    result = builder.call(torch.permute, result, [order.index(dim) for dim in range(4)])
    return builder.convert_like(result, node)
