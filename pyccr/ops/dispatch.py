"""Selects how a call reaches its kernel, and registers kernels as `torch.ops.pyccr` operators.

On small tensors this Python is most of an op's time, so the eager path avoids helper calls and comprehensions.
"""

import enum
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, float64, nn
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from pyccr import backends

_PLAIN_TYPES = (Tensor, nn.Parameter)

# torch.compile's disk cache identifies an operator by its name and arguments alone. With this checksum among them, it
# cannot serve the backward or the output layouts of another version of pyccr.
_PACKAGE_PATH = Path(__file__).parents[1]
_SOURCE_PATHS = sorted(path for package in ("ops", "reference") for path in _PACKAGE_PATH.glob(f"{package}/[!.]*.py"))
REVISION = f"{zlib.crc32(b''.join(path.read_bytes() for path in _SOURCE_PATHS)):08x}"


class Route(enum.Enum):
    REFERENCE = enum.auto()  # float64, no kernel for the device, or a transform that hides the data
    OPERATOR = enum.auto()  # the registered operator, for tracing and dispatch modes
    AUTOGRAD = enum.auto()  # the op's autograd Function
    KERNEL = enum.auto()  # the kernel alone, because no input needs a gradient


def select_route(op: str, tensors: Sequence[Tensor]) -> Route:
    """Return the route of a forward call of `op` on `tensors`."""
    if torch.compiler.is_compiling():
        from pyccr.ops import traced

        can_use_kernel = (
            all(tensor.dtype != torch.float64 for tensor in tensors)
            and not torch._C._are_functorch_transforms_active()
            and not torch.onnx.is_in_onnx_export()  # ONNX has no translation of the registered operators
            and traced.has_kernel(op, tensors[0].device)
        )
        return Route.OPERATOR if can_use_kernel else Route.REFERENCE
    requires_grad = False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.dtype is float64:
            return Route.REFERENCE
        requires_grad = requires_grad or tensor.requires_grad
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0 or _is_tracing():
        return Route.REFERENCE
    if not backends.has_kernel(op, tensors[0].device):
        return Route.REFERENCE
    if needs_dispatcher(tensors):
        return Route.OPERATOR
    return Route.AUTOGRAD if requires_grad and torch.is_grad_enabled() else Route.KERNEL


def needs_dispatcher(tensors: Sequence[Tensor]) -> bool:
    """Return whether a dispatch mode is active, or a tensor's values are not simply those at its address."""
    if _len_torch_dispatch_stack():
        return True
    for tensor in tensors:  # noqa: SIM110 (any() costs more than the checks)
        if type(tensor) not in _PLAIN_TYPES or tensor._is_zerotensor() or tensor.is_neg():
            return True
    return False


def register_operator[**P, R](
    schema: str,
    run: Callable[P, R],
    allocate: Callable[P, Any],
    *,
    mutates_args: Sequence[str] = (),
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Sequence[Any]] | None = None,
) -> Callable[P, R]:
    """Register `run` under `schema`, and return a function that calls it through the dispatcher.

    `allocate` returns the outputs of `run`, uninitialized. `setup_context(ctx, output, *args)` saves what `backward`
    needs. `backward(ctx, *grad_outputs)` returns the gradients of the leading arguments; the others get None.
    """
    name, signature = schema.split("(", 1)
    definition = torch.library.custom_op(
        f"pyccr::{name}",
        lambda *args: run(*args[:-1]),  # type: ignore[call-arg]
        mutates_args=mutates_args,
        schema="(" + signature.replace(") ->", ", str revision) ->"),
    )
    definition.register_fake(lambda *args: allocate(*args[:-1]))  # type: ignore[call-arg]
    if backward and setup_context:

        def pad_gradients(ctx: Any, *grad_outputs: Any) -> tuple[Any, ...]:
            gradients = backward(ctx, *grad_outputs)
            return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

        definition.register_autograd(
            pad_gradients, setup_context=lambda ctx, inputs, output: setup_context(ctx, output, *inputs[:-1])
        )
    operator = getattr(torch.ops.pyccr, name).default

    def call_operator(*args: P.args, **kwargs: P.kwargs) -> R:
        # Autograd does not find the tensors in a tuple.
        return operator(*[list(arg) if isinstance(arg, tuple) else arg for arg in args], REVISION)

    return call_operator
