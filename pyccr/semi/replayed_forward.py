"""Forward passes that differ only in their input, and leave the model's buffers and gradients as they were."""

import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pyccr._utils.network import bypass_ddp, find_network, wrap_methods
from pyccr._utils.step_recording import get_step_recording, is_capturing
from pyccr.buffers import find_buffers, use_buffer_copies
from pyccr.randomness import SharedDraws

# A model compiled by an older torch checks its parameters again only after their dict has been written to.
_COMPILER_WATCHES_DICTS = torch.__version__ < "2.14"


class ProbeResult(NamedTuple):
    """A pass whose graph leads to the input alone."""

    x: Tensor
    logits: Tensor

    def compute_input_gradient(self, grad_logits: Tensor, retain_graph: bool = False) -> Tensor:
        gradient = None
        if self.logits.requires_grad:
            (gradient,) = torch.autograd.grad(self.logits, self.x, grad_logits, retain_graph, allow_unused=True)
        if gradient is None:
            raise ValueError("the logits have no gradient in x; the model must not detach or round its input")
        return gradient


class _CloneInferenceTensors(TorchFunctionMode):
    """Autograd cannot save a tensor that was created under `inference_mode`, such as a mask in a closure."""

    def __init__(self) -> None:
        self._clones: dict[int, tuple[Tensor, Tensor]] = {}

    def clone(self, tensor: Tensor) -> Tensor:
        if not tensor.is_inference():
            return tensor
        if id(tensor) not in self._clones:
            self._clones[id(tensor)] = tensor, tensor.detach().clone()
        return self._clones[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self.clone, (args, kwargs or {}))
        return func(*args, **kwargs)


class ReplayedForward:
    """Every pass draws the same random numbers, and runs on its own copy of the model's buffers.

    `get_logits(output, x)` returns the logits `[N, K, ...]` in the model's output.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        x: Tensor,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        get_logits: Callable[[Any, Tensor], Tensor],
    ) -> None:
        if is_capturing(x.device) and get_step_recording() is None:
            raise RuntimeError("the passes rewind the random generator; capture them with pyccr.capture_training_step")
        self.network = find_network(model)
        self._arguments, self._get_logits = (args, kwargs), get_logits
        self.modules, self.draws = self.network.modules, SharedDraws(self.network, x.device)
        parameters = [p for module in self.modules for p in module._parameters.values() if p is not None]
        self._trainable_parameters = [p for p in parameters if p.requires_grad and type(p) is nn.Parameter]
        # Probes add to these, since a model may lower its precision anywhere inside.
        self.dtypes = {x.dtype, *(p.dtype for p in parameters)}
        if torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type):
            self.dtypes.add(torch.float64 if x.dtype == torch.float64 else torch.get_autocast_dtype(x.device.type))

    def run_with_grad(self, x: Tensor) -> Tensor:
        """Return the logits, with the graph that the caller's backward takes."""
        for wrapper in self.network.get_modules(DistributedDataParallel):
            wrapper.require_forward_param_sync = False  # it would broadcast into buffers that are discarded
        with self.draws, use_buffer_copies(self.modules), self._isolate_recomputation():
            return self._call_model(x)

    def run_detached(self, x: Tensor) -> Tensor:
        # Frozen weights build no graph. Under no_grad, autocast could cache a weight's cast without its gradient.
        return self._run(x.clone()).detach()  # the model may overwrite its input

    def run_probe(self, x: Tensor) -> ProbeResult:
        def record_dtype(saved: Tensor) -> Tensor:
            self.dtypes.add(saved.dtype)
            return saved.detach()

        leaf = x.detach().clone().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(record_dtype, lambda saved: saved):
            logits = self._run(leaf.clone())
        self.dtypes.add(logits.dtype)
        return ProbeResult(leaf, logits)

    @contextlib.contextmanager
    def enable_probing(self) -> Iterator[None]:
        """For `run_detached` and `run_probe`: gradients for the input alone, in any mode, without DDP."""
        with contextlib.ExitStack() as stack:
            was_inference_mode = torch.is_inference_mode_enabled()
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            if was_inference_mode:
                cloner = _CloneInferenceTensors()
                # The mode sees neither compiled code nor what a custom Function saves.
                _replace_attribute(stack, self, "_arguments", tree_map_only(Tensor, cloner.clone, self._arguments))
                if not self.network.is_compiled:
                    stack.enter_context(cloner)
            # Backward hooks, such as those that compute per-sample gradients, are meant for the caller's backward.
            for module in self.modules:
                for name in "_backward_hooks", "_backward_pre_hooks":
                    if vars(module).get(name):
                        _replace_attribute(stack, module, name, OrderedDict())
            stack.enter_context(bypass_ddp(self.network))
            stack.enter_context(use_buffer_copies(self.modules))  # a checkpointed model runs again in the backward
            stack.callback(self._set_trainable, True)
            self._set_trainable(False)
            yield

    def _set_trainable(self, trainable: bool) -> None:
        for parameter in self._trainable_parameters:
            parameter.requires_grad_(trainable)
        if not _COMPILER_WATCHES_DICTS:
            return
        for module in self.modules:
            if isinstance(module._parameters, dict):
                parameters = dict(module._parameters)
                module._parameters.clear()
                module._parameters.update(parameters)

    @contextlib.contextmanager
    def _isolate_recomputation(self) -> Iterator[None]:
        """Make the caller's backward replay this pass's checkpointed blocks on the buffers that are installed now."""
        buffers = find_buffers(self.modules)
        if not buffers or self.network.is_compiled or not torch.is_grad_enabled():
            yield
            return
        get_hooks = torch._C._autograd._top_saved_tensors_default_hooks
        outer_hooks, inner_hooks = get_hooks(False), set()

        def record_hooks(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                inner_hooks.add(get_hooks(False))
            return forward(*args, **kwargs)

        with wrap_methods([m for m in self.modules if not isinstance(m, torch.jit.ScriptModule)], record_hooks):
            yield
        for pack_hook, _ in inner_hooks - {outer_hooks, None}:
            frame = inspect.getclosurevars(pack_hook).nonlocals.get("frame") if inspect.isfunction(pack_hook) else None
            if frame is not None and hasattr(frame, "recompute_fn"):
                frame.recompute_fn = functools.partial(_call_with_buffers, buffers, frame.recompute_fn)

    def _run(self, x: Tensor) -> Tensor:
        with self.draws, use_buffer_copies(self.modules):
            return self._call_model(x)

    def _call_model(self, x: Tensor) -> Tensor:
        args, kwargs = self._arguments
        return self._get_logits(self.network.function(x, *args, **kwargs), x)


def _replace_attribute(stack: contextlib.ExitStack, instance: object, name: str, value: object) -> None:
    stack.callback(vars(instance).__setitem__, name, vars(instance)[name])
    vars(instance)[name] = value


def _call_with_buffers(buffers: Sequence[tuple[dict[str, Any], str, Tensor]], function: Any, *args: Any) -> Any:
    originals = [owner[name] for owner, name, _ in buffers]
    try:
        for owner, name, buffer in buffers:
            owner[name] = buffer
        return function(*args)
    finally:
        for (owner, name, _), original in zip(buffers, originals):
            owner[name] = original
