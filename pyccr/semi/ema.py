"""An exponential moving average of a network's weights."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from pyccr import checks
from pyccr._utils import sharding
from pyccr._utils.module_copy import copy_module
from pyccr._utils.step_recording import get_step_recording, is_capturing
from pyccr.buffers import get_unprotected_items
from pyccr.semi.matching import ModulePair, describe_unmatched, match_modules, unwrap_module, use_original_modes
from pyccr.semi.precision import HALF_DTYPES, FullPrecisionModule, upcast_half
from pyccr.spectral_norm import get_vector_names

type Decay = float | Callable[[int], float]

_TASK_STATE_SUFFIX = "_task_state"  # GAN Memory's name for the newest task's version of a buffer

_verified_averages: WeakSet[nn.Module] = WeakSet()  # those that have run once without calling their model


class EMA(FullPrecisionModule):
    """Keeps `average`, an fp32 copy of `model`, which `update` moves toward it. Calling this module calls the copy.

    Args:
        model: The network to follow, with or without DDP or `torch.compile` around it. It is not a submodule.
        decay: A number, or a function of the number of earlier updates.
        buffers: The copy's buffers are the model's ("copy"), averaged like the weights ("average"), or left to its
            own forward passes ("own"). Spectral-norm vectors and integers are copied instead of averaged.

    Example:
        >>> ema = pyccr.EMA(G, decay=0.999).eval()
        >>> ema.update()  # after each optimizer step
        >>> images = ema(z)
    """

    settings: ClassVar[Mapping[str, checks.Check]] = {
        "decay": lambda name, value: value if callable(value) else checks.fraction(name, value),
        "buffer_mode": lambda name, value: checks.one_of("copy", "average", "own")("buffers", value),
    }
    replayed_attributes = ("decay", "updates")  # the replays of a captured step follow these

    def __init__(self, model: nn.Module, decay: Decay = 0.999, *, buffers: str = "copy") -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model to average must be an nn.Module, got {type(model).__name__}")
        self.decay, self.buffer_mode, self.updates = decay, buffers, 0
        # Not a child: this module's mode and state are the average's alone.
        self._source = (model if checks.is_sharded(model) else unwrap_module(model),)
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            raise ValueError("the model has lazy parameters without a shape; run it once before averaging it")
        with torch.no_grad():  # or else the copy of a TorchScript module has a graph back to the model
            self.average = copy_module(self.model)._apply(upcast_half)
        for parameter in self.average.parameters():  # TorchScript modules have no requires_grad_
            parameter.requires_grad_(False)
        sharding.shard_like(self.average, self.model)

    @property
    def model(self) -> nn.Module:
        return self._source[0]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, upcast_half, (args, kwargs))
        if torch.compiler.is_compiling() or self in _verified_averages:
            return self.average(*args, **kwargs)
        with _forbid_calls(self.model, self.average):
            output = self.average(*args, **kwargs)
        _verified_averages.add(self)
        return output

    def match_modules(self, unmatched: list[str] | None = None) -> list[ModulePair]:
        """Return the average's modules with the model's, after giving the average the model's GAN Memory tasks."""
        pairs = match_modules(self.average, self.model, unmatched)
        for pair in pairs:
            if hasattr(type(pair.copy), "sync_tasks_from"):
                pair.copy.sync_tasks_from(pair.original)  # type: ignore[operator]
        return pairs

    @torch.no_grad()
    def update(self) -> None:
        """Move the average toward the model. Call it after each optimizer step."""
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling and (recording := get_step_recording()):
            self._move_average(recording.follow_number(self._count_update))
            return
        parameter = next(self.parameters(), None) if callable(self.decay) and not is_compiling else None
        if parameter is not None and is_capturing(parameter.device):
            raise RuntimeError("a CUDA graph follows a scheduled decay only through pyccr.capture_training_step")
        self._move_average(self._get_weight())
        self.updates += 1

    def _get_weight(self) -> float:
        decay = checks.fraction("the scheduled decay", self.decay(self.updates)) if callable(self.decay) else self.decay
        return 1 - decay

    def _count_update(self) -> float:
        """Return this update's weight. A captured step calls this before each replay."""
        weight = self._get_weight()
        self.updates += 1
        return weight

    def _move_average(self, weight: float | Tensor) -> None:
        """`weight` is 1 - decay: a number, or a 0-dim tensor on the average's device. Nothing waits for the device."""
        unmatched: list[str] = []
        pairs = self.match_modules(unmatched)
        if unmatched:
            raise ValueError(unmatched[0])
        sharding.reshard(self.average)
        sharding.reshard(self.model)
        # A layer's `train` may rewrite its weights, as LoRA's does when it merges its adapter.
        overrides_train = any(type(pair.copy).train is not nn.Module.train for pair in pairs)
        with use_original_modes(pairs) if overrides_train else contextlib.nullcontext():
            parameters, buffers, copied = self._group_tensors(pairs)
            for ema_tensor, model_tensor in buffers:  # a mask of -inf must not become NaN
                new_value = torch.where(ema_tensor.isinf(), model_tensor, ema_tensor.lerp(model_tensor, weight))
                copied.append((ema_tensor, new_value))
            if parameters:
                _lerp_tensors([pair[0] for pair in parameters], [pair[1] for pair in parameters], weight)
            if copied:
                torch._foreach_copy_([pair[0] for pair in copied], [pair[1] for pair in copied])

    def _group_tensors(self, pairs: Sequence[ModulePair]) -> tuple[list[tuple[Tensor, Tensor]], ...]:
        """Return (average's tensor, model's tensor) for the averaged parameters, the averaged buffers and the rest."""
        parameters, buffers, copied = groups = [], [], []  # type: ignore[var-annotated]
        visited: set[int] = set()  # a tied tensor has several names
        for prefix, copy, original in pairs:
            for _, pair in _match_tensors(prefix, copy._parameters, original._parameters, visited):
                (parameters if pair[0].is_floating_point() or pair[0].is_complex() else copied).append(pair)
            if self.buffer_mode != "own":
                for name, pair in _match_tensors(prefix, copy._buffers, original._buffers, visited):
                    is_averaged = self.buffer_mode == "average" and pair[0].is_floating_point()
                    # The mean of unit vectors is shorter, so sigma would be too small.
                    if is_averaged and name.removesuffix(_TASK_STATE_SUFFIX) not in get_vector_names(copy):
                        buffers.append(pair)
                    else:
                        copied.append(pair)
        return groups

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.updates, device="cpu")  # not a buffer: reading one on a GPU would wait for it

    def set_extra_state(self, state: Tensor) -> None:
        self.updates = int(state)


def get_writable_tensors(tensors: Any) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in get_unprotected_items(tensors) if tensor is not None}


def _match_tensors(
    prefix: str, ema_dict: Any, model_dict: Any, visited: set[int]
) -> list[tuple[str, tuple[Tensor, Tensor]]]:
    """Return each name with the average's local tensor, and the model's in the same dtype, device and sharding."""
    if not (len(ema_dict) or len(model_dict)):
        return []
    ema_tensors, model_tensors, matches = get_writable_tensors(ema_dict), get_writable_tensors(model_dict), []
    if ema_tensors.keys() != model_tensors.keys():
        name = min(ema_tensors.keys() ^ model_tensors.keys())
        raise ValueError(describe_unmatched(prefix + name, is_in_model=name in model_tensors))
    for name, ema_tensor in ema_tensors.items():
        model_tensor = model_tensors[name]
        if ema_tensor.shape != model_tensor.shape:
            shapes = f"{list(model_tensor.shape)} in the model but {list(ema_tensor.shape)} in its average"
            raise ValueError(f"{prefix}{name} is {shapes}")
        if ema_tensor.dtype in HALF_DTYPES:
            raise TypeError(
                f"the average's {prefix}{name} was cast to {ema_tensor.dtype}, which loses updates; cast a copy instead"
            )
        if id(ema_tensor) not in visited:
            visited.add(id(ema_tensor))
            matches.append((name, sharding.align_tensors(ema_tensor, model_tensor)))
    return matches


def _lerp_tensors(tensors: list[Tensor], ends: list[Tensor], weight: float | Tensor) -> None:
    if isinstance(weight, Tensor):  # _foreach_lerp_ would read it on the host
        differences = torch._foreach_sub(ends, tensors)
        torch._foreach_mul_(differences, weight)
        torch._foreach_add_(tensors, differences)
    else:
        torch._foreach_lerp_(tensors, ends, weight)


@contextlib.contextmanager
def _forbid_calls(model: nn.Module, average: nn.Module) -> Iterator[None]:
    """Raise if this thread calls a trainable module of the model, through a reference that was not rebound."""
    thread_id, shared = threading.get_ident(), set(average.modules())
    names = {module: name for name, module in model.named_modules(prefix="model") if module not in shared}

    def raise_error(module: nn.Module, args: Any) -> None:
        if threading.get_ident() == thread_id:
            raise ValueError(
                f"the average calls the original's {names[module]}, through a global variable in a class's method or "
                "through a wrapper or hook that cannot be copied; reach submodules through `self`"
            )

    with contextlib.ExitStack() as stack:
        for module in names:
            is_trainable = any(parameter.requires_grad for parameter in module.parameters())
            if is_trainable and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(raise_error, prepend=True))
        yield
