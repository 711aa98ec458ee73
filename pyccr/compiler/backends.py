"""The functions behind the entry points in the group `torch_dynamo_backends`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from pyccr.compiler import lowering, torch_internals
from pyccr.compiler.folding import fold_resampling, iterate_graphs


def compile_with_inductor(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """The back end "pyccr": `fold_resampling`, then Inductor.

    Args:
        graph_module: The graph that `torch.compile` has traced.
        example_inputs: Its inputs.
        mode: `torch.compile`'s argument, as for Inductor.
        options: The same.
        name: The same.

    Returns:
        The compiled function.

    Example:
        >>> net = torch.compile(net, backend="pyccr", mode="max-autotune")
    """
    inductor = torch_internals.create_inductor_backend(mode, options, name)
    for graph, _ in iterate_graphs(fold_resampling(graph_module), torch.is_grad_enabled()):
        lowering.lower_for_inductor(graph)
    return inductor(graph_module, example_inputs)


def compile_for_eager(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """The back end "pyccr_eager": `fold_resampling`, then eager execution. It supports double backward.

    Args:
        graph_module: The graph that `torch.compile` has traced.
        example_inputs: Its inputs.
        mode: Validated as for Inductor and otherwise unused, so that a caller can switch between the back ends.
        options: The same.
        name: Unused.

    Returns:
        The function that runs the folded graph.

    Example:
        >>> net = torch.compile(net, backend="pyccr_eager")
    """
    if mode or options:
        torch_internals.create_inductor_backend(mode, options, name)
    for graph, _ in iterate_graphs(fold_resampling(graph_module), torch.is_grad_enabled()):
        lowering.lower_for_eager(graph)
    return torch_internals.run_eager_backend(graph_module, example_inputs)


compile_with_inductor.reset = torch_internals.reset_cuda_graphs  # type: ignore[attr-defined]
