"""The FX pass that folds 2x resampling into convolutions."""

from collections.abc import Iterator

import torch
from torch import fx

from pyccr.compiler import effects, patterns, torch_internals
from pyccr.compiler.pooling import PoolingFolder
from pyccr.compiler.upsampling import UpsamplingFolder


def fold_resampling(graph_module: fx.GraphModule) -> fx.GraphModule:
    """Rewrite convolutions next to a 2x average pool or a 2x nearest upsampling to need fewer multiplications.

    Outputs and derivatives of every order stay the same up to rounding. The back ends "pyccr" and "pyccr_eager" run
    this pass. Call it yourself to put it before another back end.

    Args:
        graph_module: A graph that `torch.compile` has passed to a back end. It is changed in place. Nodes without
            Dynamo's example values, such as those of `torch.fx.symbolic_trace`, are left alone.

    Returns:
        `graph_module`.

    Example:
        >>> def backend(graph_module, example_inputs):
        ...     return other_backend(fold_resampling(graph_module), example_inputs)
        >>> net = torch.compile(net, backend=backend)
    """
    for graph, is_grad_enabled in iterate_graphs(graph_module, torch.is_grad_enabled()):
        if not any(patterns.match_pooling(node) or patterns.match_upsampling(node) for node in graph.nodes):
            continue
        effects.prepare_inplace_calls(graph)
        UpsamplingFolder(graph, effects.compute_modes(graph, is_grad_enabled)).fold()
        modes = effects.compute_modes(graph, is_grad_enabled)
        for node in list(graph.nodes):
            PoolingFolder(node, modes).fold()
    return graph_module


def iterate_graphs(graph_module: fx.GraphModule, is_grad_enabled: bool) -> Iterator[tuple[fx.Graph, bool]]:
    """Yield the graph and its checkpointed regions, each with its initial grad mode, and recompile them afterwards."""
    regions = {
        node.args[0].target: mode.is_grad_enabled
        for node, mode in effects.compute_modes(graph_module.graph, is_grad_enabled).items()
        if torch_internals.is_checkpoint(node) and isinstance(node.args[0], fx.Node)
    }
    for name, is_region_grad_enabled in regions.items():
        yield from iterate_graphs(getattr(graph_module, str(name)), is_region_grad_enabled)
    yield graph_module.graph, is_grad_enabled
    graph_module.recompile()
