"""The antialiased affine warp with a color map, and its adjoint. Each is the other's backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyccr import backends
from pyccr.checks import check_same_device, check_tensor, describe
from pyccr.ops.dispatch import Route, needs_dispatcher, register_operator, select_route
from pyccr.reference import warp_affine as reference
from pyccr.reference.paired_batch import is_channels_last

MAX_SIZE = 2**24  # of the channels and of each side; the kernels hold six times a side in 32 bits


def warp_affine(x: Tensor, inverse_matrix: Tensor, color_matrix: Tensor | None = None) -> Tensor:
    """Warp each image without aliasing, then map its colors.

    The image is extended by one reflection on each side and by zeros beyond, upsampled 2x with the sym6 filter, sampled
    bilinearly, and downsampled with the same filter.

    Args:
        x: Floating-point images `[N, C, H, W]`.
        inverse_matrix: `[N, 2, 3]`. Row n is `[M | t]`, and output position `q` of sample n shows source position
            `M q + t`. Positions are (x, y) in pixels from the image's center, with y down. A matrix that is not finite
            makes its sample NaN.
        color_matrix: `[N, C, C + 1]`. Row n is `[A | b]`, which maps the channels `v` of each pixel to `A v + b`.

    Returns:
        Images with the shape, dtype and memory format of `x`. Derivatives of every order go to `x` alone.

    Example:
        >>> shift_left = torch.tensor([[1.0, 0.0, 2.5], [0.0, 1.0, 0.0]]).expand(len(x), 2, 3)
        >>> y = pyccr.ops.warp_affine(x, shift_left)
    """
    check_warp_input(x)
    sample_count, channel_count = x.shape[:2]
    inverse_matrix = _convert_matrix("inverse_matrix", inverse_matrix, (sample_count, 2, 3), x)
    if color_matrix is not None:
        color_shape = sample_count, channel_count, channel_count + 1
        color_matrix = _convert_matrix("color_matrix", color_matrix, color_shape, x)
    return apply_warp(x, inverse_matrix, color_matrix)


def check_warp_input(x: Tensor) -> None:
    check_tensor("x", x)
    shape = x.shape
    if len(shape) != 4 or not (0 < shape[1] <= MAX_SIZE and 0 < shape[2] <= MAX_SIZE and 0 < shape[3] <= MAX_SIZE):
        raise ValueError(f"x must be images [N, C, H, W] with C, H and W from 1 to 2^24, got {list(shape)}")


def _convert_matrix(name: str, matrix: Tensor, shape: tuple[int, int, int], x: Tensor) -> Tensor:
    check_tensor(name, matrix)
    if matrix.shape != shape:
        raise ValueError(f"{name} must be {list(shape)} for x of {list(x.shape)}, got {describe(matrix)}")
    check_same_device(name, matrix, "x", x)
    if matrix.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but warp_affine differentiates only x: pass {name}.detach()")
    return matrix if x.dtype is torch.float64 else matrix.float()


def apply_warp(x: Tensor, inverse_matrix: Tensor, color_matrix: Tensor | None) -> Tensor:
    """`warp_affine` for validated arguments."""
    tensors = (x, inverse_matrix) if color_matrix is None else (x, inverse_matrix, color_matrix)
    route = select_route("warp_affine", tensors)
    if route is Route.KERNEL:
        return _run_kernel(x, inverse_matrix, color_matrix, False, True)
    if route is Route.AUTOGRAD:
        return WarpAffine.apply(x, inverse_matrix, color_matrix, False, True)
    if route is Route.OPERATOR:
        return _forward_operator(x, inverse_matrix, color_matrix, True)
    return reference.warp_affine(x, inverse_matrix, color_matrix)


def _allocate_output(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last if is_channels_last(x) else torch.contiguous_format)


def _run_kernel(
    x: Tensor, inverse_matrix: Tensor, color_matrix: Tensor | None, is_adjoint: bool, adds_bias: bool
) -> Tensor:
    output = _allocate_output(x)
    inputs = x, inverse_matrix.contiguous(), None if color_matrix is None else color_matrix.contiguous()
    backends.get_kernels("warp_affine", x.device).warp_affine(inputs, (output,), is_adjoint, adds_bias)
    return output


def _save_context(ctx: Any, inverse_matrix: Tensor, color_matrix: Tensor | None, is_adjoint: bool) -> None:
    ctx.save_for_backward(inverse_matrix, color_matrix)
    ctx.set_materialize_grads(False)
    ctx.is_adjoint = is_adjoint


def _compute_input_gradient(ctx: Any, grad_output: Tensor | None) -> Tensor | None:
    """Apply the other direction. The color bias only adds, so it has no part in a derivative."""
    if grad_output is None:
        return None
    inverse_matrix, color_matrix = ctx.saved_tensors
    if needs_dispatcher((grad_output, inverse_matrix)):
        if ctx.is_adjoint:
            return _forward_operator(grad_output, inverse_matrix, color_matrix, False)
        return _adjoint_operator(grad_output, inverse_matrix, color_matrix)
    run = WarpAffine.apply if torch.is_grad_enabled() else _run_kernel
    return run(grad_output, inverse_matrix, color_matrix, not ctx.is_adjoint, False)


class WarpAffine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, inverse_matrix: Tensor, color_matrix: Tensor | None, is_adjoint: bool, adds_bias: bool
    ) -> Tensor:
        _save_context(ctx, inverse_matrix, color_matrix, is_adjoint)
        return _run_kernel(x, inverse_matrix, color_matrix, is_adjoint, adds_bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        return _compute_input_gradient(ctx, grad_output), None, None, None, None


_forward_operator: Callable[..., Tensor] = register_operator(
    "warp_affine(Tensor x, Tensor inverse_matrix, Tensor? color_matrix, bool adds_bias) -> Tensor",
    lambda x, inverse_matrix, color_matrix, adds_bias: _run_kernel(x, inverse_matrix, color_matrix, False, adds_bias),
    lambda x, inverse_matrix, color_matrix, adds_bias: _allocate_output(x),
    setup_context=lambda ctx, output, x, inverse, color, adds_bias: _save_context(ctx, inverse, color, False),
    backward=lambda ctx, grad_output: [_compute_input_gradient(ctx, grad_output)],
)
_adjoint_operator: Callable[..., Tensor] = register_operator(
    "warp_affine_adjoint(Tensor x, Tensor inverse_matrix, Tensor? color_matrix) -> Tensor",
    lambda x, inverse_matrix, color_matrix: _run_kernel(x, inverse_matrix, color_matrix, True, False),
    lambda x, inverse_matrix, color_matrix: _allocate_output(x),
    setup_context=lambda ctx, output, x, inverse, color: _save_context(ctx, inverse, color, True),
    backward=lambda ctx, grad_output: [_compute_input_gradient(ctx, grad_output)],
)
