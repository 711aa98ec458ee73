"""Imported only while torch.compile traces, because the decorator loads the whole compiler."""

import torch

from pyccr import backends


@torch.compiler.assume_constant_result
def has_kernel(op: str, device: torch.device) -> bool:
    return backends.has_kernel(op, device)
