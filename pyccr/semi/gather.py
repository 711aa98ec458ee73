"""Gathers the batches of all ranks, which may differ in size."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def has_other_ranks(group: Any) -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


@functools.cache
def _get_host_group(group: Any) -> Any:
    """Batch sizes are exchanged over gloo, so that no rank synchronizes with its GPU to read them."""
    if "gloo" in dist.get_backend_config(group):
        return group
    return dist.new_group(dist.get_process_group_ranks(group), backend="gloo", use_local_synchronization=True)


def _all_gather(tensor: Tensor, group: Any) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor, group)
    return parts


@torch._disable_dynamo
def gather_batches(logits: Tensor, indices: Tensor, group: Any) -> tuple[Tensor, Tensor, int]:
    """Return every rank's logits and int64 indices in rank order, and the offset of this rank's rows."""
    group = group or dist.group.WORLD
    sizes = [int(size) for size in _all_gather(torch.tensor([len(logits)], device="cpu"), _get_host_group(group))]
    # One message: each row is the bytes of an index and of its logits.
    fields = [indices[:, None], logits]
    rows = torch.cat([field.clone(memory_format=torch.contiguous_format).view(torch.uint8) for field in fields], 1)
    parts = _all_gather(F.pad(rows, (0, 0, 0, max(*sizes, 1) - len(rows))), group)
    rows = torch.cat([part[:size] for part, size in zip(parts, sizes)])
    all_indices, all_logits = (part.flatten().clone() for part in rows.tensor_split([indices.element_size()], 1))
    start = sum(sizes[: dist.get_rank(group)])
    return all_logits.view(logits.dtype).view(-1, logits.shape[1]), all_indices.view(indices.dtype), start
