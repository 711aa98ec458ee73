"""Makes activation checkpointing recompute a block in the context of the block's own forward."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

type ContextFactory = Callable[[], AbstractContextManager[object]]


def may_be_checkpointed() -> bool:
    """A fast test. Only inference mode and the forward of an autograd Function disable forward-mode gradients."""
    return _get_saved_tensors_hooks() is not None or _is_in_autograd_function()


def wrap_recomputation(owner: object, create_context: ContextFactory) -> None:
    """Make every enclosing checkpoint recompute within `create_context()`, unless `owner` has already wrapped it."""
    for frame in _find_non_reentrant_frames():
        if _register_owner(frame, owner):
            frame.recompute_fn = functools.partial(_call_in_context, create_context, frame.recompute_fn)
    for node in _find_function_nodes() if _is_in_autograd_function() else ():
        if _register_owner(node, owner):
            vars(node).setdefault("_pyccr_contexts", []).append(create_context)
            for name in ("apply", "apply_boxed"):  # the engine calls one of them to run the node's backward
                setattr(node, name, functools.partial(_run_backward, weakref.ref(node), name, 0))


def _get_saved_tensors_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def _is_in_autograd_function() -> bool:
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _register_owner(checkpoint: object, owner: object) -> bool:
    owner_ids = vars(checkpoint).setdefault("_pyccr_owner_ids", set())
    is_new = id(owner) not in owner_ids
    owner_ids.add(id(owner))
    return is_new


def _call_in_context(create_context: ContextFactory, function: Callable[..., Any], *args: Any) -> Any:
    with create_context():
        return function(*args)


def _run_backward(node_reference: weakref.ref[Any], method_name: str, context_index: int, *args: Any) -> Any:
    node: Any = node_reference()
    if context_index == len(node._pyccr_contexts):
        return getattr(type(node), method_name)(node, *args)
    with node._pyccr_contexts[context_index]():
        return _run_backward(node_reference, method_name, context_index + 1, *args)


def _find_non_reentrant_frames() -> Iterator[Any]:
    """Each checkpoint pushes saved-tensor hooks that refer to its frame. Only the top of that stack can be read."""
    stack = []
    try:
        while (hooks := _get_saved_tensors_hooks()) is not None:
            stack.append(torch.autograd.graph.saved_tensors_hooks(*hooks))
            stack[-1].__exit__()
    finally:
        for context in reversed(stack):
            context.__enter__()
    for context in stack:
        if getattr(context.pack_hook, "__module__", None) == "torch.utils.checkpoint":
            values = (cell.cell_contents for cell in context.pack_hook.__closure__ or ())
            yield from (value for value in values if hasattr(value, "recompute_fn"))


def _find_function_nodes() -> Iterator[BackwardCFunction]:
    """Yield the `ctx` of each running autograd Function, which is how any library implements a reentrant checkpoint."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, BackwardCFunction):
                yield context
        frame = frame.f_back
