"""Moves each 2x2 average pool towards the graph's inputs, through affine operations and into convolutions.

Each new node is inserted at the node that it replaces, so no tensor is read later than before.
"""

import torch
import torch.nn.functional as F
from torch import fx

from pyccr.compiler import convolutions, effects, patterns
from pyccr.compiler.builder import NodeBuilder, aten, erase_unused_nodes, set_half_size_example
from pyccr.compiler.nodes import get_example_value


class PoolingFolder:
    """Folds the pool `node`, if a convolution precedes it."""

    def __init__(self, node: fx.Node, modes: effects.Modes) -> None:
        self.node, self.modes = node, modes
        self.replaced_nodes: list[fx.Node] = []

    def fold(self) -> None:
        pooling = patterns.match_pooling(self.node)
        if pooling is None or not self._can_absorb_pool(pooling.input):
            return
        pooled = self._build_pooled(pooling.input)
        self.node.replace_all_uses_with(NodeBuilder(self.node).convert_like(pooled, self.node))
        erase_unused_nodes([self.node, *pooling.inner_nodes, *self.replaced_nodes])

    def _can_absorb_pool(self, node: fx.Node) -> bool:
        """Return whether `node` has one user, and is a convolution or an affine function of one."""
        if len(node.users) != 1 or self.modes.get(node) != self.modes[self.node]:
            return False
        if patterns.match_convolution(node):
            return True
        operands = patterns.get_linear_operands(node)
        mutated = effects.get_mutated_input(node)
        if operands is None or (mutated is not None and not effects.is_unshared(mutated, node)):
            return False
        return any(map(self._can_absorb_pool, operands))

    def _build_pooled(self, node: fx.Node) -> fx.Node:
        """Insert the pooled value of a `node` that can absorb the pool."""
        builder, convolution = NodeBuilder(node), patterns.match_convolution(node)
        if convolution and not convolution.is_pointwise:
            pooled = convolutions.build_pooled(builder, convolution)
        else:
            operands = [convolution.input] if convolution else patterns.get_linear_operands(node) or []
            pooled = builder.copy_anchor({operand: self._build_pooled_operand(operand, node) for operand in operands})
        self.replaced_nodes.append(node)
        return set_half_size_example(pooled, node)

    def _build_pooled_operand(self, operand: fx.Node, user: fx.Node) -> fx.Node:
        if self._can_absorb_pool(operand):
            return self._build_pooled(operand)
        builder, input = NodeBuilder(user), operand
        dtype = get_example_value(operand).dtype
        wide_dtype = torch.promote_types(dtype, get_example_value(user).dtype)
        if wide_dtype != dtype and effects.get_mutated_input(user) is not operand:
            input = builder.call(aten.to.dtype, input, wide_dtype)  # The mean was taken in the wider type.
        elif self.modes[user].is_grad_enabled and not effects.is_unshared(operand, user):
            input = builder.call(torch.clone, input)  # The pool saves its input for the backward pass.
        return set_half_size_example(builder.call(F.avg_pool2d, input, 2), operand)
