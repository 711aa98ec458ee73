"""Tensors to time."""

from typing import NamedTuple

import pytest
import torch


class Images(NamedTuple):
    shape: tuple
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    one_thread: bool = False

    def make(self, device):
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return torch.randn(self.shape, device=device).to(self.dtype).contiguous(memory_format=layout)

    def __str__(self):
        extras = ["bf16"] * (self.dtype == torch.bfloat16) + ["channels_last"] * self.channels_last
        return " ".join(["x".join(map(str, self.shape)), *extras, *["1 thread"] * self.one_thread])


def over(*cases):
    return pytest.mark.parametrize("images", [c if isinstance(c, Images) else Images(c) for c in cases], ids=str)


def make_confident(logits):
    """Give 80% of the rows a confident prediction, as late in a FixMatch run."""
    margins = 20 * (torch.rand_like(logits[:, :1]) < 0.8)
    return logits.scatter_add_(1, logits.argmax(1, keepdim=True), margins.to(logits.dtype))
