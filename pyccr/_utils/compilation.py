"""Controls torch.compile without loading the compiler, which takes seconds."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo import eval_frame


def mark_constant[F: Callable[..., Any]](function: F) -> F:
    """Like torch.compiler.assume_constant_result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def skip_compilation[F: Callable[..., Any]](function: F) -> F:
    """The function and its callees get no graph of their own. Compiled code still inlines them."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


class _ThreadStance(threading.local):
    """Stands in for the compiler's stance. An attribute that a thread has not set is that of the original."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


@contextlib.contextmanager
def force_eager() -> Iterator[None]:
    """Like torch.compiler.set_stance("force_eager"), but for the current thread alone."""
    dynamo: Any = torch._dynamo.eval_frame
    stance = dynamo._stance = _ThreadStance(dynamo._stance)
    vars(stance)["stance"] = "force_eager"
    try:
        yield
    finally:
        del vars(stance)["stance"]
        if dynamo._stance is stance:  # else another thread has replaced it, and will restore it
            dynamo._stance = stance.original
