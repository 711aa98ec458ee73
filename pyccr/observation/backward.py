"""Runs the backward of a verification call, where custom backward functions may couple samples."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from pyccr.batch_layout import Layout
from pyccr.observation.custom_functions import find_nodes, is_custom_node
from pyccr.observation.inspector import Inspector
from pyccr.observation.taint import get_tensors

_MAX_SUMMARY_SIZE = 256


def run_custom_backward(
    result: Any,
    weights: Sequence[Tensor],
    samples: Sequence[Tensor],
    inspector: Inspector,
    layout: Layout,
    clean_index: int | None,
) -> tuple[list[Tensor], list[tuple[torch.Size, bool]]]:
    """Return a summary of each gradient, which adds up over calls, and the taint of each custom backward's results.

    A taint is (shape, whether it reaches the view `clean_index`). Both lists are empty without custom nodes.
    """
    outputs = [output for output in get_tensors(result) if output.requires_grad]
    nodes, taints = find_nodes(outputs), []
    if not any(map(is_custom_node, nodes)):
        return [], []
    summaries = {weight: weight.new_zeros(()) for weight in weights}

    def summarize_weight(weight: Tensor) -> None:
        with _disable_current_modes():  # each gradient is freed at once, so that all never exist together
            values = weight.grad.to_dense().flatten()  # type: ignore[union-attr]
            summaries[weight], weight.grad = values[:: 1 + len(values) // _MAX_SUMMARY_SIZE].clone(), None

    def record_taints(grad_inputs: Any, grad_outputs: Any) -> None:
        with _disable_current_modes():
            for mask in map(Tensor.isnan, get_tensors(grad_inputs)):
                is_batch = mask.ndim > 0 and len(mask) == sum(layout.sizes)
                is_tainted = layout.split(mask)[clean_index or 0].any() if is_batch else mask.all()
                taints.append((mask.shape, bool(is_tainted)))

    inputs = [sample for sample in samples if sample.requires_grad]
    grad_outputs = [1.5 + output.detach().cos() for output in outputs]
    inspector.function_call = None, (), {}
    with contextlib.ExitStack() as hooks:
        for weight in weights:
            hooks.enter_context(weight.register_post_accumulate_grad_hook(summarize_weight))
        for node in filter(is_custom_node, nodes):
            hooks.enter_context(node.register_hook(record_taints))
        if torch.is_anomaly_enabled():
            grad_outputs = _convert_taint(inspector, True, grad_outputs)
            for node in nodes:
                hooks.enter_context(node.register_prehook(functools.partial(_convert_taint, inspector, False)))
                hooks.enter_context(node.register_hook(functools.partial(_convert_taint, inspector, True)))
        with inspector:
            torch.autograd.backward(outputs, grad_outputs, inputs=[*weights, *inputs])
    input_summaries = [torch.zeros(()) if each.grad is None else each.grad.sum(0) for each in inputs]
    return [*summaries.values(), *input_summaries] if clean_index is None else [], taints


def _convert_taint(inspector: Inspector, is_hidden: bool, gradients: Any, *_: Any) -> Any:
    """Anomaly mode looks for NaN between nodes, and cannot be turned off for one thread. So there the taint is inf."""
    inspector.allows_host_reads, value = is_hidden, torch.inf if is_hidden else torch.nan
    with _disable_current_modes():
        return tuple(None if each is None else each.nan_to_num(value, value, -torch.inf) for each in gradients)
