"""Helpers for the ops' backward passes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

type Gradients = Sequence[Tensor | None]


def scatter_gradients(gradients: Gradients, needs_input_grad: Sequence[bool]) -> Gradients:
    """Return one entry per input: the next of `gradients` where `needs_input_grad` is true, otherwise None."""
    if len(gradients) == len(needs_input_grad):
        return gradients
    if not gradients:
        return [None] * len(needs_input_grad)
    remaining = iter(gradients)
    return [next(remaining) if needs_grad else None for needs_grad in needs_input_grad]


def differentiate_reference(
    reference: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    grad_outputs: Gradients,
    needs_input_grad: Sequence[bool],
) -> Gradients:
    """Run a backward through `reference`, for `create_graph=True`: it has derivatives of every order."""
    aliases = [tensor.view_as(tensor) for tensor in inputs]  # so that one input that depends on another counts once
    pairs = [
        (output, grad_output)
        for output, grad_output in zip(reference(*aliases), grad_outputs)
        if grad_output is not None and output.requires_grad
    ]
    if not pairs:
        return [None] * len(needs_input_grad)
    outputs, used_grad_outputs = zip(*pairs)
    targets = [alias for alias, needs_grad in zip(aliases, needs_input_grad) if needs_grad]
    gradients = torch.autograd.grad(outputs, targets, used_grad_outputs, create_graph=True, allow_unused=True)
    return scatter_gradients(gradients, needs_input_grad)
