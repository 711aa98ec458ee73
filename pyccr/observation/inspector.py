"""Checks each operator of one verification call, and stops the call before anything that a joint batch gets wrong."""

import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pyccr.observation.custom_functions import is_custom_node
from pyccr.observation.taint import Taint, get_tensors, is_elementwise
from pyccr.randomness import DROPOUT_ARGUMENTS, bind_arguments, is_random_operator
from pyccr.reference.paired_batch import is_channels_last

_HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__)
_POINTER_READS = (Tensor.data_ptr, Tensor.__dlpack__)
_VALUE_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# What a tensor of this call was computed from. A constant comes from nothing but numbers that the recorder sees.
_CONSTANT, _STATE, _SAMPLES = range(3)


class UnbatchableError(ValueError):
    """Its message says why several batches cannot share a call."""


class Inspector(TorchDispatchMode):
    """Dropout is turned off, and every other draw is filled with one value, so that calls are comparable.

    `reference_draws` are the `draws` of a separate call. `taint` is propagated, and `row_mask` marks its samples.
    """

    def __init__(self, samples: Sequence[Tensor], writable: Sequence[Tensor]) -> None:
        super().__init__()
        self.reference_draws: list[tuple[torch.Size, Tensor]] | None = None
        self.taint: Taint | None = None
        self.row_mask = torch.zeros(len(samples[0]), dtype=torch.bool)
        self.draws: list[tuple[torch.Size, Tensor]] = []
        self.scalars: set[Any] = set()  # the numbers that enter arithmetic, where a batch size would show
        self.dtypes: set[torch.dtype] = set()  # of the activations
        self.device = samples[0].device  # of the accelerator, if the network moves its input to one
        self.has_drawn = self.has_custom_backward = self.has_channels_last_norm = False
        self.largest_activation_bytes = samples[0].nbytes
        self.allows_host_reads = False
        self.error: str | None = None  # kept, in case the network catches the exception
        self.function_call: tuple[Any, Any, Any] | None = None  # the torch function that is running
        self._writable = {tensor.untyped_storage() for tensor in writable}
        self._origins = weakref.WeakKeyDictionary({tensor.untyped_storage(): _SAMPLES for tensor in samples})
        self._inputs = weakref.WeakSet(self._origins)

    def refuse(self, reason: str) -> NoReturn:
        self.error = reason
        raise UnbatchableError(reason)

    def has_live_activations(self) -> bool:
        return any(origin == _SAMPLES and key not in self._inputs for key, origin in list(self._origins.items()))

    def check_host_read(self, tensors: Sequence[Tensor]) -> None:
        func, args, kwargs = self.function_call or (None, (), {})
        is_range_check = func is F.one_hot and kwargs.get("num_classes", [*args, -1][1]) > 0
        if not (is_range_check or self.allows_host_reads) and not all(map(self._is_constant, tensors)):
            self.refuse("it reads a tensor's values on the host, and may branch on them")

    def check_external_call(self, tensors: Sequence[Tensor]) -> None:
        """A Recorder sees no arguments of code outside torch's Python API, other than those of an autograd Function."""
        has_samples = any(self._origins.get(tensor.untyped_storage()) == _SAMPLES for tensor in tensors)
        if has_samples and torch._C._is_fwd_grad_enabled() and torch._C._current_autograd_node() is None:
            self.refuse(
                "it calls TorchScript or an extension outside an autograd Function, so its arguments are hidden"
            )

    def _is_constant(self, tensor: Tensor) -> bool:
        return self._origins.get(tensor.untyped_storage()) == _CONSTANT

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        arguments = bind_arguments(func, args, kwargs)
        given = dict(zip(arguments, args)) | kwargs
        if name == "lift_fresh":
            has_array = not self.function_call or any(isinstance(x, np.ndarray) for x in self.function_call[1])
            self._origins[args[0].untyped_storage()] = _STATE if has_array else _CONSTANT
        if func.is_view or torch.Tag.inplace_view in func.tags or name in ("_unsafe_view", "record_stream"):
            return func(*args, **kwargs)
        is_factory = name.endswith("_like") or name.startswith("new_")
        inputs, written = [] if is_factory else get_tensors(given), _get_written_tensors(func, arguments)
        self._check_operator(func, arguments, inputs, written)
        is_random = is_draw = is_random_operator(func, arguments)
        if is_random and (dropouts := {"p"} if name == "native_dropout" else given.keys() & DROPOUT_ARGUMENTS):
            given, is_draw = given | dict.fromkeys(dropouts, 0.0), False
        elif is_random and len(inputs) > (bool(written) or func is torch.ops.aten.bernoulli.p):
            self.refuse(f"it draws random numbers through {func.__name__}")
        self.has_drawn |= is_random
        self.has_channels_last_norm |= "batch_norm" in name and is_channels_last(inputs[0])
        node = torch._C._current_autograd_node()
        self.has_custom_backward |= node is not None  # the forward itself differentiates
        is_tracked = (node is None or is_custom_node(node)) and not is_factory and not is_draw
        if is_tracked:
            self._record_scalars(func, arguments, inputs)
        result = self.taint.run_operator(func, given, self._is_constant) if self.taint and is_tracked else func(**given)
        if is_draw:
            self._replace_draw(result)
        origins = [self._origins.get(tensor.untyped_storage(), _STATE) for tensor in inputs]
        origin = max([_STATE if is_random or "empty" in name else _CONSTANT, *origins])
        for output in get_tensors(result) + written:
            if "empty" in name:
                output.zero_()  # uninitialized memory may hold NaN
            if output.untyped_storage() not in self._writable:
                self._origins[output.untyped_storage()] = origin
            if origin == _SAMPLES:
                self.largest_activation_bytes = max(self.largest_activation_bytes, output.nbytes)
                self.dtypes.add(output.dtype)
                self.device = self.device if output.is_cpu else output.device
        return result

    def _check_operator(self, func: Any, arguments: Any, inputs: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        if "c10d" in func.namespace:
            self.refuse("it communicates with other ranks")
        if self.function_call is None:
            self.check_external_call(inputs)
        if arguments.get("scale_grad_by_freq"):
            self.refuse("an embedding scales its gradient by the frequency of each index in the batch")
        for storage in [tensor.untyped_storage() for tensor in written if tensor.numel()]:
            if storage in self._inputs or (storage not in self._origins and storage not in self._writable):
                self.refuse(f"it modifies {'its input' if storage in self._inputs else 'its own state'} in place")
        if func is torch.ops.aten.index.Tensor:
            self.check_host_read([index for index in inputs[1:] if index.dtype in (torch.bool, torch.uint8)])
        elif _VALUE_READ_TAGS.intersection(func.tags):
            self.check_host_read(inputs)

    def _record_scalars(self, func: Any, arguments: dict[str, Any], inputs: Sequence[Tensor]) -> None:
        # Arithmetic on constants alone may just compute a size. But a float may change without a new verification.
        if all(map(self._is_constant, inputs)) and not any(type(value) is float for value in arguments.values()):
            return
        if is_elementwise(func):
            self.scalars.update((func, value) for value in arguments.values() if isinstance(value, (int, float)))
        for tensor in get_tensors([value for key, value in arguments.items() if key not in ("index", "indices")]):
            if self._is_constant(tensor) and tensor.numel() and not tensor.is_complex():
                self.scalars.add((func, *tensor.unique().tolist()))

    def _replace_draw(self, draw: Tensor) -> None:
        index = len(self.draws)
        if self.reference_draws is not None and index >= len(self.reference_draws):
            self.refuse("its samples share random draws")
        shape, value = (draw.shape, draw.max()) if self.reference_draws is None else self.reference_draws[index]
        self.draws.append((shape, value))
        draw.fill_(value)
        if self.taint is not None:
            dims = [dim for dim, size in enumerate(draw.shape) if size == len(self.row_mask) != shape[dim]]
            if len(dims) != 1:
                self.refuse("its samples share random draws")
            self.taint.set_mask(draw, self.row_mask[(..., *[None] * (draw.ndim - dims[0] - 1))])


def _get_written_tensors(func: Any, arguments: dict[str, Any]) -> list[Tensor]:
    names = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
    if arguments.get("training"):  # the schemas of the batch norms omit these
        names += "running_mean", "running_var"
    return get_tensors([arguments.get(name) for name in names])


class FunctionInspector(TorchFunctionMode):
    """Checks what reaches no operator."""

    def __init__(self, inspector: Inspector) -> None:
        self.inspector = inspector

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_READS:
            self.inspector.check_host_read(args[:1])
        elif func in _POINTER_READS:
            self.inspector.check_external_call(args[:1])
        elif func in (Tensor.register_hook, Tensor.retain_grad, Tensor.data.__set__):  # type: ignore[attr-defined]
            self.inspector.refuse("it registers a hook on a tensor, or assigns to its data")
        self.inspector.function_call = func, args, kwargs or {}
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.inspector.function_call = None
