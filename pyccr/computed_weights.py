"""Module attributes that are computed when read: in one batch as a network's forward starts, otherwise one by one.

No result outlives the step, so a weight is never stale. Under torch.compile each read is traced where it happens.
"""

import functools
import operator
import threading
import types
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.module_tracker import ModuleTracker

from pyccr.dynamic_subclass import add_extension, has_extension, remove_extension
from pyccr.observation.recorder import pause_recording

_MODULE_TRACKER = ModuleTracker()  # never entered: only its `is_bw` is read


class StatefulWeight(NamedTuple):
    """A result of `compute` whose `buffers` get their new `values` only if the weight is read."""

    weight: Tensor
    buffers: Sequence[Tensor]
    values: Sequence[Tensor]
    parameter: Tensor | None  # the stored tensor that the weight was computed from


class ComputedWeight:
    """How to compute one attribute. It has no reference to its module, so it is copied with it."""

    stage: ClassVar[int] = 0  # `compute` may read the attributes of earlier stages
    cacheable_within_step: ClassVar[bool] = False  # False if the result may change between calls of one step

    @staticmethod
    def compute(layers: Sequence[tuple[nn.Module, Any]]) -> Sequence[Tensor | StatefulWeight]:
        """Return the attribute of each (module, instance). Instances that inherit one `compute` share a call."""
        raise NotImplementedError

    def should_precompute(self, module: nn.Module) -> bool:
        """Return False to leave the attribute out of the batch at the start of a forward."""
        return True

    def get_inputs(self, module: nn.Module) -> tuple[object, ...]:
        """Return the objects whose replacement, as by `functional_call`, invalidates a precomputed result."""
        return module.training, *module._parameters.values(), *module._buffers.values()

    def get_value(self, module: nn.Module, name: str) -> Tensor:
        """Return `module.<name>`: the precomputed result if it is still valid, or else a new one."""
        if is_compiling():
            return _compute_now(module, name, self)
        scope = _thread_state.scope
        entry = scope.weights.get((id(module), name))
        if entry is not None and _get_autograd_context() == scope.context:
            result, inputs = entry[0], self.get_inputs(module)
            if len(inputs) == len(entry[1]) and all(map(operator.is_, inputs, entry[1])):
                if type(result) is not StatefulWeight:
                    return result  # type: ignore[return-value]
                key = id(result.buffers[0])
                if key not in scope.step_updates:  # type: ignore[operator]
                    scope.record_update(key, result)
                    scope.pending_updates[key] = result
                if scope.step_updates[key] is result:  # type: ignore[index]  # or else the buffers have advanced since
                    return result.weight
        with pause_recording():
            return _compute_now(module, name, self)

    def set_value(self, module: nn.Module, name: str, value: object) -> None:
        """Handle an assignment to `module.<name>`."""
        raise AttributeError(f"{type(module).__name__}.{name} is computed, and cannot be assigned")


def register_computed_weight(module: nn.Module, name: str, computed_weight: ComputedWeight) -> None:
    """Make `module.<name>` computed. A parameter or buffer of that name keeps its `state_dict` key."""
    vars(module).setdefault("_computed_weights", {})[name] = computed_weight
    add_extension(module, _create_weight_property, name)


def remove_computed_weight(module: nn.Module, name: str) -> None:
    remove_extension(module, _create_weight_property, name)
    del get_computed_weights(module)[name]
    if not get_computed_weights(module):
        del module._computed_weights


def get_computed_weights(module: nn.Module) -> dict[str, ComputedWeight]:
    return vars(module).get("_computed_weights", {})


def set_batched_computation(root: nn.Module, enabled: bool = True) -> None:
    """Make each forward of `root` start by computing the computed weights of all its modules."""
    (add_extension if enabled else remove_extension)(root, _create_batched_forward)


def will_precompute(module: nn.Module) -> bool:
    """Return whether the module's own `forward` computes its weights."""
    return not is_compiling() and has_extension(module, _create_batched_forward)


class _Scope:
    """The state of the step and the forwards that are running on one thread. Updates are keyed by `id(buffers[0])`."""

    def __init__(self) -> None:
        # For each (id(module), name), a precomputed result and its inputs.
        self.weights: dict[tuple[int, str], tuple[Tensor | StatefulWeight, tuple[object, ...]]] = {}
        self.context: tuple[Any, ...] = ()  # the autograd context in which `weights` were computed
        self.cache_weights = False
        self.step_updates: dict[int, StatefulWeight] | None = None  # None outside any step or forward
        self.forward_updates: dict[int, StatefulWeight] | None = None  # None outside any forward
        self.pending_updates: dict[int, StatefulWeight] = {}  # not written to their buffers yet

    def record_update(self, key: int, update: StatefulWeight) -> None:
        if self.step_updates is not None:
            self.step_updates[key] = update
        if self.forward_updates is not None:
            self.forward_updates[key] = update

    def write_pending_updates(self) -> None:
        if updates := self.pending_updates:
            self.pending_updates = {}
            with pause_recording():
                write_updates(updates.values())


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.scope = _Scope()


_thread_state = _ThreadState()


def _get_autograd_context() -> tuple[Any, ...]:
    """A checkpointed block is replayed after the forward has ended, so it must compute its own weights both times."""
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_in_backward() -> bool:
    return not is_compiling() and _MODULE_TRACKER.is_bw


def is_in_step() -> bool:
    """Return whether eager code is inside `step_scope` or `precompute_weights`."""
    return not is_compiling() and _thread_state.scope.step_updates is not None


def needs_update(buffer: Tensor, parameter: Tensor | None) -> bool:
    """Return whether the state that starts with `buffer` is due to advance. If not, its buffers are current.

    It advances once in a step, and again only if the same forward substitutes another `parameter`.
    """
    scope, key = _thread_state.scope, id(buffer)
    if scope.step_updates is None or key not in scope.step_updates:
        return True
    if key in scope.pending_updates:
        write_updates([scope.pending_updates.pop(key)])
    previous = (scope.forward_updates or {}).get(key)
    return previous is not None and previous.parameter is not parameter


def write_updates(updates: Iterable[StatefulWeight]) -> None:
    buffers: list[Tensor] = []
    values: list[Tensor] = []
    for update in updates:
        buffers += update.buffers
        values += update.values
    torch._foreach_copy_(buffers, values)


def _compute_now(module: nn.Module, name: str, computed_weight: ComputedWeight) -> Tensor:
    try:
        result = computed_weight.compute([(module, computed_weight)])[0]
    except AttributeError as error:  # nn.Module would swallow it and return the stored tensor
        raise RuntimeError(f"could not compute {name}: {error}") from error
    if not isinstance(result, StatefulWeight):
        return result
    write_updates([result])
    if not is_compiling():
        _thread_state.scope.record_update(id(result.buffers[0]), result)
    return result.weight


@contextmanager
def step_scope(cache_weights: bool = False) -> Iterator[None]:
    """Within the block, state advances once for all forwards. With `cache_weights`, they share cacheable weights."""
    scope = _thread_state.scope
    outer = scope.weights, scope.context, scope.cache_weights, scope.step_updates
    scope.cache_weights, scope.step_updates = cache_weights, {} if scope.step_updates is None else scope.step_updates
    try:
        yield
    finally:
        scope.weights, scope.context, scope.cache_weights, scope.step_updates = outer
        scope.write_pending_updates()


@contextmanager
def precompute_weights(root: nn.Module) -> Iterator[None]:
    """Within the block, the computed weights of `root`'s modules are computed once. Nested blocks share results."""
    scope, context = _thread_state.scope, _get_autograd_context()
    weights = dict(scope.weights) if context == scope.context else {}
    batches = _find_batches(root, weights)
    outer = scope.weights, scope.context, scope.cache_weights, scope.step_updates, scope.forward_updates
    try:
        scope.weights, scope.context, scope.cache_weights = weights, context, False
        scope.step_updates = {} if scope.step_updates is None else scope.step_updates
        scope.forward_updates = {} if scope.forward_updates is None else scope.forward_updates
        for batch in batches:
            layers = list(batch.values())
            with pause_recording():
                results = layers[0][1].compute(layers)
            for key, (module, computed_weight), result in zip(batch, layers, results):
                weights[key] = result, computed_weight.get_inputs(module)
        yield
    finally:
        scope.weights, scope.context, scope.cache_weights, scope.step_updates, scope.forward_updates = outer
        scope.write_pending_updates()
    if scope.cache_weights and all(layer[1].cacheable_within_step for batch in batches for layer in batch.values()):
        scope.weights, scope.context = weights, context


def _find_batches(root: nn.Module, known: Container[tuple[int, str]]) -> list[dict[tuple[int, str], Any]]:
    """Return, by stage, the (module, computed weight) of each (id(module), name) that one `compute` call takes."""
    batches: dict[tuple[int, Any], dict[tuple[int, str], Any]] = {}
    modules, visited = [root], {None, root}
    for module in modules:  # several times faster than root.modules(), which builds every module's name
        attributes = module.__dict__
        if "_computed_weights" in attributes:
            for name, computed_weight in attributes["_computed_weights"].items():
                if (id(module), name) not in known and computed_weight.should_precompute(module):
                    batch = batches.setdefault((computed_weight.stage, computed_weight.compute), {})
                    batch[id(module), name] = module, computed_weight
        for child in attributes["_modules"].values():
            if child not in visited:
                visited.add(child)
                modules.append(child)
    return [batches[key] for key in sorted(batches, key=operator.itemgetter(0))]


def _create_weight_property(base: type, name: str) -> dict[str, Any]:
    def get_weight(module: Any) -> Tensor:
        return module._computed_weights[name].get_value(module, name)

    def set_weight(module: Any, value: object) -> None:
        module._computed_weights[name].set_value(module, name, value)

    return {name: property(get_weight, set_weight)}


def _create_batched_forward(base: Any) -> dict[str, Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return base.forward(self, *args, **kwargs)
        with precompute_weights(self):
            return base.forward(self, *args, **kwargs)

    # torch.compile limits recompilations for each code object, so every class gets its own.
    forward_copy = types.FunctionType(forward.__code__.replace(), globals(), closure=forward.__closure__)
    return {"forward": functools.wraps(base.forward)(forward_copy)}
