"""Finds the random generators that a network draws from, and rewinds only those.

Another thread may draw from the global generators meanwhile, so a changed state does not show who drew.
"""

import contextlib
import contextvars
import ctypes
import functools
import random
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyccr._utils.call_monitor import monitor_calls
from pyccr._utils.compilation import skip_compilation
from pyccr._utils.network import GENERATOR_TYPES, Network
from pyccr._utils.step_recording import get_step_recording, is_capturing

DROPOUT_ARGUMENTS = ("dropout_p", "dropout")  # of the attention and RNN operators
_MT19937_STATE_BYTES = 625 * 4
_observers: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("observers", default=())


class _DeviceGenerator(NamedTuple):
    """The default generator of an accelerator."""

    device: torch.device

    def get_state(self) -> Tensor:
        return torch.get_device_module(self.device).get_rng_state(self.device)

    def set_state(self, state: Tensor) -> None:
        torch.get_device_module(self.device).set_rng_state(state, self.device)


def _get_device_generators(device: torch.device) -> list[Any]:
    """Include every CUDA device, because a network need not be on the device of its input."""
    generators: list[Any] = list(torch.cuda.default_generators)
    return generators if device.type in ("cpu", "meta", "cuda") else [*generators, _DeviceGenerator(device)]


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


@functools.lru_cache(maxsize=1)
def _get_numpy_state(raw_state: bytes) -> Any:
    """Reading the state of NumPy's global generator costs as much as several layers, so do it only when it changes.

    `raw_state` omits the normal deviate that NumPy keeps in reserve, so this is not for a generator that is in use.
    """
    return _get_state(np.random.mtrand._rand)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _is_same_state(state: Any, other: Any) -> bool:
    if state is other:
        return True
    if isinstance(state, dict):
        return all(map(_is_same_state, state.values(), other.values()))
    if isinstance(state, Tensor):
        state, other = state.numpy(), other.numpy()
    return state.tobytes() == other.tobytes() if isinstance(state, np.ndarray) else state == other


def is_torch_generator(generator: object) -> bool:
    return isinstance(generator, (torch.Generator, _DeviceGenerator))


def bind_arguments(operator: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments of an ATen operator by name, with their defaults."""
    schema = operator._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, args)) | kwargs


def is_random_operator(operator: Any, arguments: dict[str, Any]) -> bool:
    """torch also tags attention, RNNs and dropout as random where they drop nothing."""
    if torch.Tag.nondeterministic_seeded not in operator.tags or arguments.get("train") is False:
        return False
    if "rrelu" in operator.__name__:
        return arguments["training"]
    return all(arguments[name] for name in DROPOUT_ARGUMENTS if name in arguments)


class _DrawListener(TorchDispatchMode):
    """Passes each generator to `on_draw` before this thread draws from it."""

    def __init__(self, on_draw: Callable[[Any], None]) -> None:
        super().__init__()
        self.on_draw = on_draw

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            arguments = bind_arguments(func, args, kwargs)
            devices = [leaf.device for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
            device = arguments.get("device") or (devices[0] if devices else torch.device("cpu"))
            if is_random_operator(func, arguments) and (arguments.get("generator") or device.type == "cpu"):
                self.on_draw(arguments.get("generator") or torch.default_generator)
        return func(*args, **kwargs)


class _GeneratorArgumentListener(TorchFunctionMode):
    """Reports each `generator` argument, at a fraction of the cost of a _DrawListener."""

    @skip_compilation
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs:
            return func(*args)
        if not torch.compiler.is_dynamo_compiling():
            report_generator(kwargs.get("generator"))
        return func(*args, **kwargs)


def report_generator(generator: Any) -> None:
    """Tell this thread's `observe_draws` that a torch function is about to draw from `generator`, unless it is None."""
    for on_draw in () if generator is None else _observers.get():
        on_draw(generator)


def _report_generator_call(on_draw: Callable[[Any], None], function: Any, receiver: Any) -> None:
    if issubclass(type(receiver), GENERATOR_TYPES) and type(receiver) is not random.SystemRandom:
        is_under_construction = isinstance(receiver, random.Random) and not hasattr(receiver, "gauss_next")
        if not is_under_construction:
            on_draw(receiver)


def _get_key(network: Network) -> Any:
    return network.modules[0] if network.modules else getattr(network.function, "__code__", None)


# For each network, the generators that it has been seen to draw from.
_used_generators: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()
_observed_networks: weakref.WeakSet[Any] = weakref.WeakSet()


class RandomState:
    """The present state of the global generators and of the network's."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self._key = _get_key(network)
        self.used = set() if self._key is None else _used_generators.setdefault(self._key, set())
        self.device_generators = _get_device_generators(device)
        self._shared = torch.default_generator, random._inst, np.random.mtrand._rand
        self.generators = {*self._shared, *network.generators, *self.used}
        if is_capturing(device):
            self.generators -= set(self.device_generators)
            self.device_generators = []
        self.generators.update(self.device_generators)
        self._states = {
            each: self._get_state(each) for each in self.generators if type(each) is not random.SystemRandom
        }

    def _get_state(self, generator: Any) -> Any:
        if generator is np.random.mtrand._rand and generator not in self.used:
            bit_generator = np.random.get_bit_generator()
            if type(bit_generator) is np.random.MT19937:
                return _get_numpy_state(ctypes.string_at(bit_generator.ctypes.state_address, _MT19937_STATE_BYTES))
        return _get_state(generator)

    def get_advanced(self, generators: Iterable[Any] | None = None) -> set[Any]:
        """Return those of `generators` (all by default) that any thread has drawn from."""
        candidates = self._states if generators is None else self._states.keys() & generators
        return {each for each in candidates if not _is_same_state(self._states[each], self._get_state(each))}

    def attribute_draws(self) -> set[Any]:
        """Add to `used` the generators that only the network can have advanced. Return the other advanced ones."""
        advanced = self.get_advanced(self._states.keys() - self.used)
        ambiguous = advanced.intersection(self._shared) if threading.active_count() > 1 else set()
        self.used |= advanced - ambiguous
        return ambiguous

    @contextlib.contextmanager
    def observe_draws(self, pending: Iterable[Any] = (), is_complete: bool = True) -> Iterator[None]:
        """Add to `used` what this thread draws from. Each `pending` generator is rewound if and when it is used.

        Without `is_complete` it is much faster, and sees torch's generators only through `report_generator`.
        """
        pending, touched = set(pending), set()

        def on_draw(generator: Any) -> None:
            if generator not in touched:
                touched.add(generator)
                if generator in pending:
                    _set_state(generator, self._states[generator])
                elif generator not in self._states or generator is np.random.mtrand._rand:
                    self._states[generator] = _get_state(generator)

        listener, token = (
            functools.partial(_report_generator_call, on_draw),
            _observers.set((*_observers.get(), on_draw)),
        )
        try:
            with (
                _DrawListener(on_draw) if is_complete else contextlib.nullcontext(),
                monitor_calls(listener, is_complete),
            ):
                yield
        finally:
            _observers.reset(token)
            self.used |= {each for each in touched if not _is_same_state(self._states[each], _get_state(each))}
            self.attribute_draws()
            self.mark_observed()

    def mark_observed(self) -> None:
        if self._key is not None:
            _observed_networks.add(self._key)

    def rewind(self) -> None:
        """Take back the network's draws."""
        self.attribute_draws()
        self.restore(self.used)

    def restore(self, generators: Iterable[Any]) -> None:
        for generator in self._states.keys() & generators:
            _set_state(generator, self._states[generator])


class SharedDraws:
    """A reusable context manager. The network gets the same random numbers in each `with` block.

    `needs_mode` is False if a Recorder reports `generator` arguments, or if the caller is being traced.
    """

    @torch._disable_dynamo
    def __init__(self, network: Network, device: torch.device, needs_mode: bool = True) -> None:
        if is_capturing(device) and any(rnn.training and rnn.dropout for rnn in network.get_modules(nn.RNNBase)):
            raise RuntimeError(
                "cuDNN's RNN dropout has a state of its own, which passes cannot share in a CUDA graph; use nn.Dropout "
                "between single-layer RNNs"
            )
        self._state = RandomState(network, device)
        self._needs_mode, self._is_compiled = needs_mode, network.is_compiled
        # Observing would slow a compilation down.
        self._is_known = network.is_compiled or _get_key(network) in _observed_networks
        self._block_count = 0
        self._stack = contextlib.ExitStack()

    @property
    def has_drawn(self) -> bool:
        return bool(self._state.get_advanced())

    @torch._disable_dynamo
    def __enter__(self) -> None:
        state = self._state
        self._block_count += 1
        ambiguous = state.attribute_draws() if self._block_count > 1 else set()
        # Also before the first block: cuDNN's RNNs keep a dropout state of their own, and seed it from the device's
        # generator again only after that generator's state has been set.
        state.restore([*state.device_generators, *(state.used if self._block_count > 1 else ())])
        if recording := get_step_recording():
            recording.mark_rewind()
        if ambiguous or not (self._block_count > 1 or self._is_known):
            self._stack.enter_context(state.observe_draws(ambiguous))
        elif self._block_count == 1 or self._is_compiled:  # where one mode in all blocks means one graph
            self._stack.enter_context(state.observe_draws(is_complete=False))  # it may use a new generator
            if self._needs_mode:
                self._stack.enter_context(_GeneratorArgumentListener())

    @torch._disable_dynamo
    def __exit__(self, *exception: object) -> None:
        self._stack.close()
        self._state.mark_observed()


@torch._disable_dynamo
def share_draws(network: Network, device: torch.device, needs_mode: bool) -> contextlib.AbstractContextManager[None]:
    """Return SharedDraws or, during the capture of a CUDA graph, make sure that there is nothing to share."""
    if not is_capturing(device) or get_step_recording():
        return SharedDraws(network, device, needs_mode)
    if _get_key(network) in _observed_networks and not _used_generators[_get_key(network)]:
        return contextlib.nullcontext()
    raise RuntimeError(
        "random generators cannot be rewound while a CUDA graph is captured, so G(z) and G(z') cannot share their "
        "noise. Use pyccr.capture_training_step, or pass shared_noise=False for independent draws. If G draws nothing, "
        "run a step before capturing."
    )
