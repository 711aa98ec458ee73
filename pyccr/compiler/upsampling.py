"""Moves each 2x nearest upsampling towards the graph's outputs, through pointwise operations and into convolutions.

A node is "upsampled" if it equals the upsampling of a small tensor that can be computed without it. Other users of such
a node get that small tensor upsampled again, so a residual block keeps only the upsampling on its shortcut.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from pyccr.compiler import convolutions, effects, patterns
from pyccr.compiler.builder import NodeBuilder, aten, erase_unused_nodes, set_half_size_example
from pyccr.compiler.nodes import get_example_value, get_shape


class UpsamplingFolder:
    """Folds all upsamplings of a graph that a convolution follows."""

    def __init__(self, graph: fx.Graph, modes: effects.Modes) -> None:
        self.graph, self.modes = graph, modes
        self.roots: dict[fx.Node, patterns.Resampling] = {}
        self.operands: dict[fx.Node, list[fx.Node]] = {}  # For each upsampled node, those that it is computed from.
        self.small_nodes: dict[fx.Node, fx.Node] = {}

    def fold(self) -> None:
        targets = {}
        for node in self.graph.nodes:
            convolution = patterns.match_convolution(node)
            if not convolution:
                self._record_if_upsampled(node)
            elif self._can_read_small(node, convolution.input) and convolutions.can_fold_upsampling(convolution):
                targets[node] = convolution
                if convolution.is_pointwise:
                    self.operands[node] = [convolution.input]
        # All conditions are evaluated on the original graph: first insert every new node, then redirect the users.
        needs_copy = {
            root: not effects.is_unshared(match.input, *match.inner_nodes[:1]) for root, match in self.roots.items()
        }
        results = {}
        for node, convolution in targets.items():
            if convolution.is_pointwise:
                self._build_small(node, needs_copy)
            else:
                builder, small = NodeBuilder(node), self._build_small(convolution.input, needs_copy)
                results[node] = builder.convert_like(convolutions.build_upsampled(builder, convolution, small), node)
        moved = [node for node in self.small_nodes if node not in self.roots]
        replaced = {*results, *moved}
        for node in moved:
            if node.users.keys() - replaced:
                builder = NodeBuilder(node)
                large = builder.call(F.interpolate, self.small_nodes[node], scale_factor=2.0)
                results[node] = builder.convert_like(large, node)
        for node, result in results.items():
            node.replace_all_uses_with(result)
        roots = [root for root in self.roots if root in self.small_nodes]
        erase_unused_nodes([*replaced, *roots, *(node for root in roots for node in self.roots[root].inner_nodes)])

    def _record_if_upsampled(self, node: fx.Node) -> None:
        if upsampling := patterns.match_upsampling(node):
            if node.users and not effects.is_mutated_between(upsampling.input, node, max(node.users)):
                self.roots[node], self.operands[node] = upsampling, []
            return
        normalization = patterns.match_normalization(node)
        operands = [normalization["input"]] if normalization else patterns.get_spatial_operands(node)
        if operands and all(self._can_read_small(node, operand) for operand in operands):
            self.operands[node] = operands

    def _can_read_small(self, node: fx.Node, operand: fx.Node) -> bool:
        is_upsampled = operand in self.operands and self.modes[operand] == self.modes[node]
        return is_upsampled and effects.has_only_known_users(operand)

    def _build_small(self, node: fx.Node, needs_copy: dict[fx.Node, bool]) -> fx.Node:
        if node in self.small_nodes:
            return self.small_nodes[node]
        builder = NodeBuilder(node)
        if node in self.roots:
            small, dtype = self.roots[node].input, get_example_value(node).dtype
            if get_example_value(small).dtype != dtype:  # CUDA's autocast interpolates in float32.
                small = set_half_size_example(builder.call(aten.to.dtype, small, dtype, copy=True), node)
            elif needs_copy[node]:  # It is now read later, and saved for the backward pass.
                small = set_half_size_example(builder.call(torch.clone, small), node)
        else:
            inputs = {operand: self._build_small(operand, needs_copy) for operand in self.operands[node]}
            if (mutated := effects.get_mutated_input(node)) is not None:
                inputs[mutated] = set_half_size_example(builder.call(torch.clone, inputs[mutated]), mutated)
            arguments = patterns.match_normalization(node)
            if arguments and arguments.get("training") and arguments["running_var"] is not None:
                small = _build_small_batch_norm(builder, arguments | {"input": inputs[arguments["input"]]})
            else:
                small = builder.copy_anchor(inputs)
            set_half_size_example(small, node)
        self.small_nodes[node] = small
        return small


def _build_small_batch_norm(builder: NodeBuilder, arguments: dict[str, Any]) -> fx.Node:
    """Upsampling keeps the batch's mean and variance, but not the sample count in the running variance's correction."""
    batch_size, _, height, width = get_shape(builder.anchor)
    large_count = batch_size * height * width
    correction = (large_count - 4) / (large_count - 1)
    increment = builder.call(torch.zeros_like, arguments["running_var"])
    output = builder.call(F.batch_norm, *(arguments | {"running_var": increment}).values())
    # Like batch_norm, leave the version counter alone: an earlier call may have saved the buffer.
    running_var = builder.call(getattr, arguments["running_var"], "data")
    running_var = builder.call(operator.imul, running_var, 1 - arguments["momentum"])
    builder.call(operator.iadd, running_var, builder.call(torch.mul, increment, correction))
    return output
