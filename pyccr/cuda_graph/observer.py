"""Observes the last warm-up step: whether a replay could repeat it, and which Python state it depends on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyccr._utils.network import Network
from pyccr.cuda_graph.graph import EagerRecording
from pyccr.cuda_graph.python_state import Owner, StateGuard, find_owners, format_name, get_tensors, read_state
from pyccr.randomness import RandomState


class _InputListener(TorchDispatchMode):
    """Collects the storages that this thread's operators take."""

    def __init__(self) -> None:
        super().__init__()
        self.addresses: set[int] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.addresses.update(_get_storage(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        return func(*args, **(kwargs or {}))


def _get_storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


class _OwnerSnapshot:
    """One module, optimizer or scheduler before the step."""

    def __init__(self, owner: Owner, device: torch.device) -> None:
        self.owner, self.state, self.tensors = owner, read_state(owner), dict(get_tensors(owner))
        self.gradients = {name: each.grad for name, each in self.tensors.items() if isinstance(each, nn.Parameter)}
        self.host_versions = {
            name: each._version
            for name, each in self.tensors.items()
            if each.is_cpu and device.type != "cpu" and not each.is_inference()
        }

    def find_obstacle(self, read_storages: set[int], is_followed: bool) -> str | None:
        """Describe a change that the step has made on the host, where a replay would not make it."""
        state, owner = read_state(self.owner), self.owner
        replayed_attributes = getattr(owner, "replayed_attributes", ()) if is_followed else ()
        for key, before in self.state.items():
            after = state.get(key, before)
            if after is before or after == before or isinstance(after, bool) or key in replayed_attributes:
                continue
            if key in self.tensors and _get_storage(self.tensors[key]) in read_storages:
                return f"replaces the tensor {format_name(owner, key)}; update it in place, as with copy_"
            if isinstance(after, (int, float, str)):
                return (
                    f"changes {format_name(owner, key)} from {before!r} to {after!r} in Python; change it between "
                    "the steps, or keep it in a tensor on the GPU"
                )
        for name, version in self.host_versions.items():
            if self.tensors[name]._version != version:
                return f"modifies {format_name(owner, name)}, which is on the CPU; move it to the GPU"
        return None

    def add_to_guard(self, guard: StateGuard) -> None:
        owner, state = self.owner, read_state(self.owner)
        followed = (*getattr(owner, "device_settings", ()), *getattr(owner, "replayed_attributes", ()))
        # A flag that the step sets may have decided something before that. Anything else that it sets is a result.
        expected = {
            key: before
            for key, before in self.state.items()
            if key not in followed and (isinstance(before, bool) or (key, before) in state.items())
        }
        guard.expect_state(owner, expected)
        for name in getattr(owner, "device_settings", ()):
            guard.expect_switch(owner, name, bool(self.state[name]))
        for name, before in self.gradients.items():
            after = self.tensors[name].grad
            # The graph then depends on whether, and where, there is a gradient to add to.
            if after is not None and (before is None or before is after):
                guard.expect_gradient(self.tensors[name], format_name(owner, name), before)


def observe_step(
    run_step: Callable[[], Any], recording: EagerRecording, device: torch.device
) -> tuple[Any, StateGuard, list[Tensor]]:
    """Run the step, and return its output, the guard for its replays and all parameters.

    Raises:
        RuntimeError: If the step has an effect on the host that a replay would omit.
    """
    snapshots, guard = [_OwnerSnapshot(owner, device) for owner in find_owners()], StateGuard()
    random_state, listener = RandomState(Network(object, []), device), _InputListener()
    with random_state.observe_draws(), listener:
        output = recording.run_step(run_step)
    obstacles = [
        each.find_obstacle(listener.addresses, id(each.owner) in recording.number_owners) for each in snapshots
    ]
    for generator in random_state.used:
        if getattr(generator, "device", None) != device:
            name = "torch's CPU generator" if isinstance(generator, torch.Generator) else type(generator).__name__
            obstacles.append(f"draws from {name} on the host; draw on the GPU, or pass the numbers as an argument")
    if obstacle := next(filter(None, obstacles), None):
        raise RuntimeError(f"a CUDA graph cannot replay step_function, because it {obstacle}")
    for snapshot in snapshots:
        snapshot.add_to_guard(guard)
    return output, guard, [snapshot.tensors[name] for snapshot in snapshots for name in snapshot.gradients]
