"""The order of several views in one batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyccr.reference.paired_batch import is_channels_last


class Layout(NamedTuple):
    """Views in one batch: concatenated or, interleaved, with view v of sample b in row `b * view_count + v`."""

    sizes: tuple[int, ...]
    interleave: bool = False

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        batch = torch.stack(list(parts), 1).flatten(0, 1) if self.interleave else torch.cat(list(parts))
        return batch.contiguous(memory_format=torch.channels_last) if is_channels_last(parts[0]) else batch

    def split(self, batch: Tensor) -> Sequence[Tensor]:
        if self.interleave:
            return batch.unflatten(0, (-1, len(self.sizes))).unbind(1)
        return batch.split_with_sizes(self.sizes)
