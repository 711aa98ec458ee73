"""Runs a model on copies of its buffers."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_DDP_BROADCAST_BUMPS_VERSION = torch.__version__ < "2.14"


def get_unprotected_items(tensors: Any) -> Iterable[tuple[str, Any]]:
    """Return the items of a module's `_buffers` or `_parameters`, without GAN Memory's source and finished tasks."""
    return getattr(tensors, "unprotected_items", tensors.items)()


def find_buffers(modules: Iterable[nn.Module]) -> list[tuple[dict[str, Any], str, Tensor]]:
    """Return (the module's dict of buffers, name, buffer) for each buffer that a forward can change."""
    return [
        (module._buffers, name, buffer)
        for module in modules
        for name, buffer in get_unprotected_items(module._buffers)
        if type(buffer) is Tensor  # not lazy
    ]


@contextlib.contextmanager
def use_buffer_copies(modules: Sequence[nn.Module], keep_changes: bool = False) -> Iterator[None]:
    originals = find_buffers(modules)
    try:
        for buffers, name, buffer in originals:
            buffers[name] = buffer.clone()
        yield
    finally:
        for buffers, name, buffer in originals:
            changed = buffers.get(name)
            if changed is not None and changed.shape == buffer.shape:  # else a cache that the model has rebuilt
                if keep_changes:
                    buffer.data.copy_(changed.detach())  # as BatchNorm itself does, without a new version
                buffers[name] = buffer


def isolate_ddp_buffers(modules: Iterable[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Let the caller run a DDP model among these modules in the same step, before or after.

    DDP broadcasts into the buffers at each forward, which before torch 2.14 fails the backward of an earlier one.
    """
    if not _DDP_BROADCAST_BUMPS_VERSION or torch.compiler.is_compiling():
        return contextlib.nullcontext()
    wrappers = [
        module for module in modules if isinstance(module, DistributedDataParallel) and module.broadcast_buffers
    ]
    if not wrappers:
        return contextlib.nullcontext()
    return use_buffer_copies([module for wrapper in wrappers for module in wrapper.modules()], keep_changes=True)
