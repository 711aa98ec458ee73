"""Records the torch functions that a network calls, with their arguments and the data flow between them."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _is_fwd_grad_enabled
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from pyccr._utils.call_monitor import is_library_code, pause_monitoring
from pyccr._utils.compilation import mark_constant, skip_compilation
from pyccr._utils.network import Network, wrap_methods
from pyccr.observation import custom_functions
from pyccr.observation.sizes import TrackedSize, register_length_caller, shadow_len, track_sizes
from pyccr.randomness import report_generator

type Arguments = tuple[Any, tuple[Any, ...], dict[str, Any]]  # (input, args, kwargs)
# An event is (function, *encoded arguments). A tensor that an earlier event returned is encoded as a Producer, and
# any other as (shape, requires_grad).
type Event = tuple[Any, ...]
type Producer = tuple[int, int, None]  # (index of the event, index among its results, None)

_FLOAT_TYPES, _INT_TYPE = (float, np.floating), frozenset({int})
_LITERAL_TYPES = frozenset({type(None), bool, int, str, torch.dtype, torch.memory_format, type(...)})
# These read no values. What the network does with their results shows in later events.
_UNRECORDED_FUNCTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad", "is_cuda")]
    + [getattr(Tensor, name) for name in ("size", "dim", "numel", "__len__", "stride", "is_contiguous")]
    + [torch._C._set_grad_enabled]
)
_OPERATOR_TYPES = frozenset({torch._ops.OpOverload, torch._ops.OpOverloadPacket})
_RANK_FUNCTIONS = Tensor.dim, Tensor.ndim.__get__  # type: ignore[attr-defined]


class TraceMismatchError(Exception):
    """A call was about to do something that the verified call did not."""


class Recorder(TorchFunctionMode):
    """Given `expected` events, it raises TraceMismatchError before the first function that differs from them runs.

    An event holds only whether a float is zero. The values go to `coefficients`, because schedules change them often.

    With `is_thorough`, it also records what no torch function shows: the use of sizes in Python, and custom autograd
    Functions. `may_unpack` lets it read tensors that were saved through hooks, which only a sandbox can afford.
    """

    def __init__(
        self, expected: list[Event] | None = None, is_thorough: bool = False, may_unpack: bool = False
    ) -> None:
        self.events: list[Event] = []
        self.python_events: list[Event] = []  # operations on sizes, and the arguments and state of custom Functions
        self.coefficients: set[float] = set()
        self.size_outcomes: list[list[Any]] = []  # for each call, the plain values that Python code got from sizes
        self.expected, self.is_thorough, self.may_unpack = expected, is_thorough, may_unpack
        self.has_mismatch = self.has_skipped_backward = self._has_custom_node = self._tracks_sizes = False
        self._producers: dict[int, tuple[weakref.ref[Tensor], Producer]] = {}
        self._watches_functions = False

    def record_call(self, network: Network, arguments: Arguments) -> Any:
        input, args, kwargs = arguments
        inputs = _get_leaves((input, *args, *kwargs.values()))
        self._register(inputs)
        self.size_outcomes.append([])
        # The compiler's guards cover sizes. Forward-mode AD is off within a Function, and under inference_mode.
        self._tracks_sizes = self.is_thorough and not network.is_compiled
        self._watches_functions = self.is_thorough and _is_fwd_grad_enabled()
        namespaces = shadow_len() if self._tracks_sizes else ()
        try:
            with contextlib.nullcontext() if network.is_compiled else _hide_spectral_norms(network), self:
                output = network.function(input, *args, **kwargs)
        finally:
            for namespace in namespaces:
                namespace.pop("len", None)
        outputs = _get_leaves([output])
        if self._watches_functions:
            self._record_custom_nodes(outputs, inputs, network.is_compiled)
        self._append(None, outputs)
        return output

    def get_trace(self) -> tuple[Any, ...]:
        """Return the compiled graphs that ran, and all events."""
        return *[name for name in vars(self) if name.startswith("graph ")], *self.events, *self.python_events

    def get_producer(self, tensor: Tensor) -> Producer | None:
        entry = self._producers.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    def record_size_use(self, name: str, operands: Sequence[Any], outcome: Any) -> None:
        self.python_events.append(self._encode(operands, [name]))
        self.size_outcomes[-1].append(outcome)

    @skip_compilation
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            # Compiled code repeats this assignment whenever it runs, and its guards cover all that the network read.
            setattr(self, _get_graph_attribute(), True)
            return func(*args, **(kwargs or {}))
        if self._watches_functions and not _is_fwd_grad_enabled():
            self._record_caller_arguments()
        is_recorded = func not in _UNRECORDED_FUNCTIONS
        if is_recorded:
            self._append(func, (*args, *kwargs, *kwargs.values()) if kwargs else args)
        if kwargs and "generator" in kwargs:
            report_generator(kwargs["generator"])
        result = func(*args, **kwargs) if kwargs else func(*args)
        if type(result) is int or type(result) is torch.Size:
            if not self._tracks_sizes or func in _RANK_FUNCTIONS:
                return result
            if func is Tensor.__len__:
                if not is_library_code((caller := _find_caller()).f_code):
                    register_length_caller(caller.f_globals)
                self.record_size_use("len", (result,), result)
            self.python_events.append((func,))  # C code can convert a size unnoticed, so a new read counts too
            return track_sizes(result)
        if is_recorded and isinstance(result, Tensor):
            self._producers[id(result)] = weakref.ref(result), (len(self.events) - 1, 0, None)
        elif is_recorded and isinstance(result, (tuple, list)):
            self._register(result)
        return result

    def _record_caller_arguments(self) -> None:
        """The arguments of a Function's forward, or of its helper, are those that it can pass to its own kernels."""
        self._has_custom_node, frame = True, _find_caller()
        code = frame.f_code
        if not is_library_code(code):
            count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & 4)  # with *args
            self.python_events.append(self._encode(list(map(frame.f_locals.get, code.co_varnames[:count])), [code]))

    def _record_custom_nodes(self, outputs: list[Any], inputs: list[Any], is_compiled: bool) -> None:
        """A backward may read anything, so run each Function's now, on the last node that has the same settings."""
        outputs, inputs = ([each for each in leaves if isinstance(each, Tensor)] for leaves in (outputs, inputs))
        if not (is_compiled or self._has_custom_node or any(isinstance(x.grad_fn, BackwardCFunction) for x in outputs)):
            return
        self._has_custom_node = False
        settings: dict[Any, Any] = {}
        for node in filter(custom_functions.has_python_backward, custom_functions.find_nodes(outputs, inputs)):
            function, state = node._forward_cls, list(vars(node).values())
            self.python_events.append(self._encode(state, [getattr(function.backward, "__code__", None)]))
            key = [each if type(each) in (bool, str, float) else id(each) for each in state if not _is_data(each)]
            settings.setdefault((function, node.needs_input_grad, *key), node)
        for node in settings.values():
            coefficients, is_packed = self.coefficients, custom_functions.has_packed_tensors(node)
            if is_packed and not self.may_unpack:
                self.has_skipped_backward = True
                continue
            self.coefficients = set() if is_packed else coefficients  # a real call will not have these
            device = outputs[0].device
            # A checkpoint's recomputation sets the generators' states, which is no seeding by the network.
            with torch.no_grad(), torch.autocast(device.type, enabled=False), pause_monitoring():
                arguments = custom_functions.create_backward_arguments(node, device)
                with torch.autograd.forward_ad._set_fwd_grad_enabled(False), self:
                    gradients = node._forward_cls.backward(*arguments)
            self._append(BackwardCFunction, _get_leaves([gradients]))
            self.coefficients = coefficients

    def _register(self, values: Iterable[Any]) -> None:
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                self._producers[id(value)] = weakref.ref(value), (len(self.events) - 1, index, None)

    def _append(self, func: Any, values: Iterable[Any]) -> None:
        encoded = [func]
        if type(func) in _OPERATOR_TYPES:  # a registered operator may have a backward in Python
            self._has_custom_node = True
        for value in values:  # the hottest path, so the common cases avoid further calls
            value_type = type(value)
            if value_type is Tensor or value_type is Parameter:
                entry = self._producers.get(id(value))
                if entry and entry[0]() is value:
                    encoded.append(entry[1])
                else:
                    encoded.append((value.shape, value.requires_grad))
                    if value_type is Tensor and isinstance(value.grad_fn, BackwardCFunction):
                        self._has_custom_node |= custom_functions.is_custom_node(value.grad_fn)
            elif value_type in _LITERAL_TYPES or (value_type is tuple and _INT_TYPE.issuperset(map(type, value))):
                encoded.append(value)
            elif value_type is float:
                self.coefficients.add(value)
                encoded.append(float if value else 0)
            else:
                encoded += self._encode([value], [])
        event, expected, events = tuple(encoded), self.expected, self.events
        if expected is not None and (
            self.has_mismatch or len(events) >= len(expected) or expected[len(events)] != event
        ):
            self.has_mismatch = True  # kept, in case the network catches the exception
            raise TraceMismatchError
        events.append(event)

    def _encode(self, values: Iterable[Any], encoded: list[Any]) -> Event:
        for value in values:
            if type(value) is TrackedSize:
                encoded.append(int.__int__(value))
            elif type(value) in _LITERAL_TYPES or isinstance(value, np.integer):
                encoded.append(value)
            elif isinstance(value, _FLOAT_TYPES):
                self.coefficients.add(float(value))
                encoded.append(float if value else 0)
            elif isinstance(value, (tuple, list, slice)):
                items = (value.start, value.stop, value.step) if isinstance(value, slice) else value
                encoded += self._encode(items, [len(items)])
            elif isinstance(value, Tensor):  # a subclass may have no shape yet
                is_plain = type(value) in (Tensor, Parameter)
                encoded.append(self.get_producer(value) or ((value.shape, value.requires_grad) if is_plain else Tensor))
            else:
                encoded.append(type(value))
        return tuple(encoded)


def _find_caller() -> FrameType:
    """Return the innermost frame of the user's code, or of one of torch's forward methods."""
    frame = sys._getframe(2)
    while frame.f_back and is_library_code(frame.f_code) and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return frame


def _is_data(value: Any) -> bool:
    """Tensors and sizes differ from layer to layer, and rarely select what a backward does."""
    return isinstance(value, (Tensor, int, tuple, list)) and type(value) is not bool


def _get_leaves(values: Iterable[Any]) -> list[Any]:
    """Like tree_leaves, but much faster on tensors, lists and tuples."""
    leaves = []
    for value in values:
        if isinstance(value, Tensor):
            leaves.append(value)
        else:
            leaves += _get_leaves(value) if type(value) in (tuple, list) else tree_leaves(value)
    return leaves


def pause_recording() -> contextlib.AbstractContextManager[Any]:
    """Hide a computation that reads no samples from the active Recorder, to save its time."""
    is_recording = isinstance(torch.overrides._get_current_function_mode(), Recorder)
    return torch._C.DisableTorchFunction() if is_recording else contextlib.nullcontext()


def _call_unrecorded(function: Callable[..., Any], *args: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return function(*args)


@contextlib.contextmanager
def _hide_spectral_norms(network: Network) -> Iterator[None]:
    """Hide torch's spectral norms, which read no samples but make most of a network's function calls."""
    hooks = [
        (module._forward_pre_hooks, key, hook)
        for module in network.modules
        if module._forward_pre_hooks
        for key, hook in module._forward_pre_hooks.items()
        if type(hook) is SpectralNorm
    ]
    try:
        for module_hooks, key, hook in hooks:
            module_hooks[key] = functools.partial(_call_unrecorded, hook)
        with wrap_methods(network.get_modules(_SpectralNorm), _call_unrecorded):
            yield
    finally:
        for module_hooks, key, hook in hooks:
            module_hooks[key] = hook


@mark_constant
def _get_graph_attribute() -> str:
    return f"graph {torch._guards.CompileContext.current_compile_id()}"
