"""Detects images that are normalized or scaled to 0..255, without waiting for a GPU."""

from typing import Any

import torch
from torch import Tensor

from pyccr._utils.step_recording import is_capturing
from pyccr.ops.dispatch import needs_dispatcher

_TOLERANCE = 0.5  # bicubic resizing and noise leave 0..1 by less than this


class ValueRangeCheck:
    """Checks floating-point batches until one has passed. A GPU's result is read in a later call, once it is ready."""

    def __init__(self) -> None:
        self.has_passed = False
        self._pending: tuple[Tensor, torch.cuda.Event] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # an event can be neither pickled nor copied

    def check(self, images: Tensor) -> None:
        if self.has_passed or not images.is_floating_point() or not images.numel():
            return
        if images.is_meta or is_capturing(images.device):
            return
        if needs_dispatcher((images,)) or torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
            return
        if self._pending is None:
            extremes = torch.stack(torch.aminmax(images.detach()))
            if images.is_cuda:
                self._pending = (
                    extremes.to("cpu", non_blocking=True),
                    torch.cuda.current_stream(images.device).record_event(),
                )
                return
        else:
            extremes, event = self._pending
            if not event.query():
                return
            self._pending = None
        low, high = extremes.tolist()
        if not (low >= -_TOLERANCE and high <= 1 + _TOLERANCE):
            raise ValueError(
                f"RandAugment needs floating-point values between 0 and 1, got {low:.3g} to {high:.3g}. Pass uint8 "
                "images or divide by 255, and normalize after the transform."
            )
        self.has_passed = True
