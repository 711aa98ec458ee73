"""Imported only while torch.compile traces, because the decorator loads the whole compiler."""

import torch

from pyccr._utils.device_settings import instances


@torch.compiler.assume_constant_result
def create_traced_copy(module_id: int, device: torch.device) -> str:
    """Create the tensor outside the graph, which then takes it as an input."""
    return instances[module_id]._create_copy(device)
