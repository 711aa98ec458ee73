"""The state of a network at the start of a step, to return to after a call that has to be discarded."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from pyccr._utils.network import Network, wrap_methods
from pyccr.buffers import find_buffers
from pyccr.observation.sandbox import get_managed_buffers, save_attributes
from pyccr.observation.support import can_interrupt
from pyccr.randomness import RandomState


class NetworkSnapshot:
    def __init__(self, network: Network, device: torch.device) -> None:
        self._wrappers = network.get_modules(DistributedDataParallel)
        self._saved: list[tuple[list[Tensor], Tensor]] = []  # buffers, and all their values in one tensor
        if can_interrupt(network):  # a call is then stopped before it writes to any other buffer
            self._save_values([(buffer, buffer) for buffer in get_managed_buffers(network)])
        else:
            self._entries = find_buffers(network.modules)
            self._save_values([(buffer, buffer) for _, _, buffer in self._entries])
        self.attributes, self.random_state = save_attributes(network), RandomState(network, device)

    def _save_values(self, buffers_and_values: Iterable[tuple[Tensor, Tensor]]) -> None:
        groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
        for buffer, value in buffers_and_values:
            buffers, values = groups.setdefault((value.dtype, value.device), ([], []))
            buffers.append(buffer)
            values.append(value if value.ndim == 1 else value.flatten())
        self._saved += [(buffers, torch.cat(values)) for buffers, values in groups.values()]

    def keep_broadcasts(self) -> contextlib.AbstractContextManager[None]:
        """Within the block, DDP's broadcast updates the snapshot, because one rank cannot repeat it alone."""
        if not self._wrappers:
            return contextlib.nullcontext()
        return wrap_methods(self._wrappers, self._broadcast_buffers, "_sync_buffers")

    @torch._disable_dynamo
    def _broadcast_buffers(self, sync_buffers: Any) -> None:
        with torch._C.DisableTorchFunction():
            sync_buffers()
            owners = {id(module._buffers) for module in sync_buffers.__self__.modules()}
            self._save_values([(buffer, owner[name]) for owner, name, buffer in self._entries if id(owner) in owners])

    def restore_modules(self) -> None:
        self.attributes.restore()
        for buffers, values in self._saved:
            for buffer, value in zip(buffers, values.split([buffer.numel() for buffer in buffers])):
                buffer.data.copy_(value.view(buffer.shape))  # without a new version, which would fail an earlier graph

    def restore(self) -> None:
        self.restore_modules()
        self.random_state.rewind()
