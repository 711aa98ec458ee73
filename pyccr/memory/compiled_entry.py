"""Binds enclosing checkpoints to the selection before each call of compiled code that runs a converted network.

A graph cannot run Python, but its guards read every module attribute that tracing has read. So reading `is_bound`,
which this module computes at each read, does the work on the calling thread, with no graph break.
"""

import weakref
from typing import Any

from pyccr.memory.checkpointing import may_be_checkpointed

activators: weakref.WeakSet[Any] = weakref.WeakSet()


def __getattr__(name: str) -> bool:
    if name != "is_bound":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if may_be_checkpointed():
        for activator in list(activators):
            activator.bind_checkpoints()
    return True
