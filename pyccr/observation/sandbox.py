"""Runs a network so that it leaves no trace in its modules, their hooks or the random generators."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pyccr._utils.compilation import force_eager
from pyccr._utils.module_state import AttributeSnapshot
from pyccr._utils.network import Network, bypass_ddp
from pyccr.buffers import find_buffers, use_buffer_copies
from pyccr.observation.inspector import FunctionInspector, Inspector
from pyccr.observation.taint import get_tensors
from pyccr.randomness import RandomState
from pyccr.spectral_norm import get_power_iteration_vectors

_NEAR_ZERO_THRESHOLD = 1e-2


def is_user_hook(hook: object) -> bool:
    """torch's spectral norm, weight norm and pruning, and pyccr's hooks, are part of the network."""
    return not (getattr(hook, "__module__", None) or "").startswith(("torch.nn.utils.", "pyccr."))


def _replace_item(stack: contextlib.ExitStack, items: dict[str, Any], key: str, value: Any) -> None:
    stack.callback(items.__setitem__, key, items[key])
    items[key] = value


def _detach_unrecorded(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        return tensor.detach()


def get_managed_buffers(network: Network) -> list[Tensor]:
    """Return the buffers that a call may change, because the paired pass leaves them as separate calls do."""
    statistics = [buffer for _, _, buffer in find_buffers(network.get_batch_norms())]
    return statistics + get_power_iteration_vectors(network.modules)


def repeat_calls(network: Network) -> None:
    """Run the step's calls up to the first operator with a lasting effect. Only modules' attributes may change."""
    for input, args, kwargs in network.calls:
        samples = [tensor for tensor in get_tensors((input, args, kwargs)) if tensor.ndim]
        with enter_sandbox(network, samples[0].device, False), contextlib.suppress(Exception):
            inspector = Inspector(samples, get_managed_buffers(network))
            with FunctionInspector(inspector), inspector:
                network.function(input, *args, **kwargs)


def save_attributes(network: Network) -> AttributeSnapshot:
    return AttributeSnapshot(network, functools.partial(repeat_calls, network))


@contextlib.contextmanager
def enter_sandbox(network: Network, device: torch.device, restores_attributes: bool = True) -> Iterator[RandomState]:
    """Within the block, the network runs uncompiled, on copies of its buffers, and without its roots' pre-hooks."""
    with contextlib.ExitStack() as stack:
        random_state, is_grad_enabled = RandomState(network, device), torch.is_grad_enabled()
        stack.callback(random_state.rewind)
        if restores_attributes:
            stack.callback(save_attributes(network).restore)
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if torch.is_inference_mode_enabled():  # which hides the parts of composite operators from dispatch modes
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(is_grad_enabled))
        if torch._C._autograd._top_saved_tensors_default_hooks(False):  # such as those of activation checkpointing
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_detach_unrecorded, lambda saved: saved))
        if network.is_compiled:
            stack.enter_context(force_eager())
        for root in network.roots:
            hooks = [(key, hook) for key, hook in root._forward_pre_hooks.items() if not is_user_hook(hook)]
            _replace_item(stack, vars(root), "_forward_pre_hooks", OrderedDict(hooks))
        stack.enter_context(bypass_ddp(network))
        stack.enter_context(use_buffer_copies(network.modules))
        yield random_state


@contextlib.contextmanager
def substitute_weights(network: Network, detach_all: bool) -> Iterator[list[Tensor]]:
    """Replace near-zero weights with random values: a zero-initialized residual scale hides what its branch does.

    With `detach_all`, every parameter becomes an alias without hooks. Yields the new parameters that require gradients.
    """
    entries = [(module._parameters, *item) for module in network.modules for item in module._parameters.items()]
    generator = torch.Generator().manual_seed(0)
    substitutes: dict[Tensor, Tensor] = {}
    with contextlib.ExitStack() as stack:
        for tensors, name, tensor in [*entries, *find_buffers(network.modules)]:
            if tensor is None or not tensor.is_floating_point() or not tensor.numel():
                continue
            values = tensor.detach()
            is_near_zero = "bias" not in name and torch.linalg.vector_norm(values, torch.inf) < _NEAR_ZERO_THRESHOLD
            if is_near_zero:
                fan_in = tensor[0].numel() if tensor.ndim else 1
                values = ((1 + torch.rand(tensor.shape, generator=generator, device="cpu")) / (2 * fan_in)).to(tensor)
            if is_near_zero or detach_all:
                values = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
                _replace_item(stack, tensors, name, substitutes.setdefault(tensor, values))
        yield [tensor for tensor in substitutes.values() if tensor.requires_grad]
