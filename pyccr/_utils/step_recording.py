"""What the layers tell `capture_training_step` while it runs a step: numbers that change, and generator rewinds."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor


class StepRecording(Protocol):
    def follow_number(self, get_number: Callable[[], float]) -> Tensor:
        """Return a scalar tensor with the result of `get_number`, which is called once for each run of the step."""

    def repeat_decision(self, decision: bool) -> bool:
        """Return `decision` or, during the capture, what it was in the last warm-up step."""

    def mark_rewind(self) -> None:
        """Report that the default generator of the step's device has just been set, or would be outside a capture."""


_GRAPH_DEVICE_TYPE = "cuda"  # tests emulate graphs on the CPU
_local = threading.local()


def get_step_recording() -> StepRecording | None:
    return getattr(_local, "recording", None)


@contextlib.contextmanager
def record_step(recording: StepRecording) -> Iterator[None]:
    if get_step_recording() is not None:
        raise RuntimeError("a step from capture_training_step cannot call another one; capture only the outer step")
    _local.recording = recording
    try:
        yield
    finally:
        _local.recording = None


def supports_capture(device: torch.device) -> bool:
    return device.type == _GRAPH_DEVICE_TYPE


def is_capturing(device: torch.device) -> bool:
    """Return whether a CUDA graph is being captured, when generators can be neither read nor rewound."""
    return device.type == _GRAPH_DEVICE_TYPE and torch.cuda.is_current_stream_capturing()
