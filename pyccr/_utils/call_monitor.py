"""Reports the Python calls and branches of the current thread, through `sys.monitoring`."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

from pyccr._utils.compilation import skip_compilation

# Receives the callable, and the object that it is bound to or else its first argument.
type CallListener = Callable[[Any, Any], None]

_CALL: int = sys.monitoring.events.CALL
_BRANCH_NAMES = ("BRANCH_LEFT", "BRANCH_RIGHT") if sys.version_info >= (3, 14) else ("BRANCH",)
_BRANCHES: list[int] = [getattr(sys.monitoring.events, name) for name in _BRANCH_NAMES]
_LIBRARY_DIRECTORIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))

# For each listener: its thread, its events, and whether it needs the calls that library code makes.
_listeners: dict[Any, tuple[int, int, bool]] = {}
_paused_thread_ids: set[int] = set()
_lock = threading.Lock()


@functools.lru_cache(maxsize=4096)
def _is_library_file(path: str) -> bool:
    is_standard = path.startswith((os.path.dirname(os.__file__), "<frozen")) and "-packages" not in path
    return is_standard or path.startswith(_LIBRARY_DIRECTORIES)


def is_library_code(code: CodeType) -> bool:
    """Return whether the code belongs to Python, torch or pyccr."""
    return _is_library_file(code.co_filename)


@functools.cache
def _register_tool() -> int:
    # The other identifiers are reserved for debuggers, coverage, profilers and optimizers.
    tool_id = next((index for index in (4, 3) if sys.monitoring.get_tool(index) is None), None)
    if tool_id is None:
        raise RuntimeError("pyccr needs one of the sys.monitoring tool identifiers 3 and 4, but both are in use")
    sys.monitoring.use_tool_id(tool_id, "pyccr")
    sys.monitoring.register_callback(tool_id, _CALL, _report_call)
    for event in _BRANCHES:
        sys.monitoring.register_callback(tool_id, event, _report_branch)
    return tool_id


@skip_compilation
def _report_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> Any:
    thread_id, is_needed = threading.get_ident(), False
    # Compiled code replays the user's draws from Python's generators in this function.
    is_library = _is_library_file(code.co_filename) and code.co_name != "_gen_rand_values"
    for listener, (listener_thread_id, events, needs_libraries) in list(_listeners.items()):
        if events == _CALL and (needs_libraries or not is_library):
            is_needed = True
            if listener_thread_id == thread_id and thread_id not in _paused_thread_ids:
                function = function.func if type(function) is functools.partial else function
                is_method = type(function).__name__ in ("method", "builtin_function_or_method")
                listener(function, function.__self__ if is_method else first_argument)
    return sys.monitoring.DISABLE if is_library and not is_needed else None


@skip_compilation
def _report_branch(code: CodeType, source: int, destination: int) -> Any:
    if is_library_code(code):
        return sys.monitoring.DISABLE
    for listener, (thread_id, events, _) in list(_listeners.items()):
        if events != _CALL and thread_id == threading.get_ident():
            listener((code, source, destination))
    return None


def _update_events() -> None:
    with _lock:
        sys.monitoring.set_events(_register_tool(), sum({events for _, events, _ in list(_listeners.values())}))


@contextlib.contextmanager
def _add_listener(listener: Any, events: int, needs_libraries: bool) -> Iterator[None]:
    try:
        _listeners[listener] = threading.get_ident(), events, needs_libraries
        if needs_libraries:
            sys.monitoring.restart_events()
        _update_events()
        yield
    finally:
        del _listeners[listener]
        _update_events()


def monitor_calls(listener: CallListener, needs_libraries: bool = True) -> contextlib.AbstractContextManager[None]:
    """Call `listener` before each call that Python code makes on this thread. It may raise to prevent the call."""
    return _add_listener(listener, _CALL, needs_libraries)


@contextlib.contextmanager
def pause_monitoring() -> Iterator[None]:
    _paused_thread_ids.add(threading.get_ident())
    try:
        yield
    finally:
        _paused_thread_ids.discard(threading.get_ident())


def monitor_branches(branches: set[Any]) -> contextlib.AbstractContextManager[None]:
    """Add to `branches` each one that this thread takes outside library code."""
    return _add_listener(branches.add, sum(_BRANCHES), False)
