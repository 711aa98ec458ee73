"""Makes one call in the sandbox, and raises UnbatchableError if it has any effect besides its result."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pyccr._utils.call_monitor import monitor_calls
from pyccr._utils.module_state import AttributeSnapshot
from pyccr._utils.network import Network, find_network
from pyccr.buffers import find_buffers
from pyccr.observation.inspector import FunctionInspector, Inspector, UnbatchableError, find_custom_nodes
from pyccr.observation.sandbox import enter_sandbox
from pyccr.observation.support import find_unsupported_module
from pyccr.randomness import is_torch_generator
from pyccr.spectral_norm import get_power_iteration_vectors


def get_managed_buffers(network: Network) -> list[Tensor]:
    """Return the buffers that a call may change, because the paired pass leaves them as separate calls do."""
    statistics = [buffer for _, _, buffer in find_buffers(network.get_batch_norms())]
    return statistics + get_power_iteration_vectors(network.modules)


def inspect_call(network: Network, call: Callable[[], Any], samples: Sequence[Tensor]) -> Inspector:
    """`call` runs the network on `samples`. Sets `network.is_compiled` if it reaches a compiled function."""
    original_buffers = [buffer for _, _, buffer in find_buffers(network.modules)]
    with enter_sandbox(network, samples[0].device) as random_state, contextlib.ExitStack() as stack:
        managed_buffers = get_managed_buffers(network)
        inspector = Inspector(samples, managed_buffers)
        listener = _CallListener(network, inspector, stack)
        with random_state.observe_draws(), monitor_calls(listener), FunctionInspector(inspector), inspector:
            if find_custom_nodes(call()):
                inspector.has_custom_backward = True
        if inspector.error:
            raise UnbatchableError(inspector.error)
        if not all(map(is_torch_generator, random_state.get_advanced(random_state.used))):
            raise UnbatchableError("it draws from Python's or NumPy's generator, once a call")
        if change := next(filter(None, map(AttributeSnapshot.find_change, listener.snapshots)), None):
            raise UnbatchableError(f"it changes {change}")
        # A kernel outside torch's dispatcher shows only in the values.
        managed_ids = set(map(id, managed_buffers))
        for (_, name, buffer), original in zip(find_buffers(network.modules), original_buffers):
            if id(buffer) not in managed_ids and not ((buffer == original) | (original != original)).all():
                raise UnbatchableError(f"it changes its buffer {name!r}")
    # A dispatch mode of the user's, such as a logger, may keep them too.
    if inspector.has_live_activations() and not torch._C._len_torch_dispatch_stack():
        gc.collect()
        if inspector.has_live_activations():
            raise UnbatchableError("it keeps tensors from each call")
    return inspector


class _CallListener:
    """Sees what `find_network` cannot: modules and compiled functions that a forward reaches as globals."""

    def __init__(self, network: Network, inspector: Inspector, stack: contextlib.ExitStack) -> None:
        self.network, self.inspector, self.stack = network, inspector, stack
        self.known_modules, self.snapshots = set(network.modules), [AttributeSnapshot(network)]

    def __call__(self, function: Any, receiver: Any) -> None:
        if issubclass(type(function), nn.Module) and function not in self.known_modules:
            other = find_network(function)
            other.modules = [module for module in other.modules if module not in self.known_modules]
            other.roots.clear()  # the sandbox has not suspended their hooks
            self.known_modules.update(other.modules)
            self.snapshots.append(AttributeSnapshot(other))
            self.stack.callback(self.snapshots[-1].restore)
            if other.get_modules(DistributedDataParallel):
                self.inspector.refuse("it communicates with other ranks")
            if reason := find_unsupported_module(other):
                self.inspector.refuse(reason)
        elif type(function).__name__ == "function" and not self.network.is_compiled:
            if "_torchdynamo_orig_callable" in vars(function) and "_torchdynamo_disable" not in vars(function):
                self.network.is_compiled = True
                self.stack.enter_context(torch.compiler.set_stance("force_eager"))
        elif type(receiver) is torch.Generator and getattr(function, "__name__", "") in ("manual_seed", "set_state"):
            self.inspector.refuse("it seeds a random generator in each call")
