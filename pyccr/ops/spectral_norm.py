"""The power iteration and the division of spectral norm, for many layers at once.

The forward also returns one fp32 state tensor, which holds u, v and sigma of each layer in turn.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyccr import backends
from pyccr.checks import check_one_device, check_same_device, check_tensor, describe, integer, number
from pyccr.ops.dispatch import Route, needs_dispatcher, register_operator, select_route
from pyccr.ops.gradients import Gradients, differentiate_reference, scatter_gradients
from pyccr.ops.memory_format import get_memory_format
from pyccr.reference import spectral_norm as reference

_MAX_MATRIX_SIDE = 2**30  # the kernels count rows and columns in 32 bits


class SpectralNorms(NamedTuple):
    weights: Sequence[Tensor]  # each divided by its sigma
    vectors: Sequence[Tensor]  # the new u and v of each layer in turn, in fp32 or wider


class _Settings(NamedTuple):
    state_sizes: Sequence[int]  # the sizes of u, v and sigma of each layer in turn
    iteration_count: int
    u_first: bool
    eps: float


def spectral_norm(
    layers: Sequence[tuple[Tensor, Tensor, Tensor]], iterations: int = 1, u_first: bool = False, eps: float = 1e-12
) -> SpectralNorms:
    """Each (weight, u, v) after `iterations` power iterations, with axis 0 of the weight as its rows.

    torch's hook updates v first, and its parametrization u. u and v are left as they are, and get no gradient.
    """
    iterations, eps = integer("iterations", iterations, low=0), number("eps", eps)
    if not layers:
        return SpectralNorms([], [])
    weights, u_vectors, v_vectors = zip(*layers)
    state_sizes: list[int] = []
    for weight, u, v in layers:
        state_sizes += *_validate_layer(weight, u, v), 1
    check_one_device("layers", weights)
    route = select_route("spectral_norm", (*weights, *u_vectors, *v_vectors))
    if route is Route.REFERENCE:
        pairs = [reference.run_power_iteration(*layer, iterations, u_first, eps) for layer in layers]
        outputs = [reference.divide_by_sigma(weight, *pair) for weight, pair in zip(weights, pairs)]
        return SpectralNorms(outputs, [vector for pair in pairs for vector in pair])
    settings = _Settings(state_sizes, iterations, bool(u_first), eps)
    if route is Route.AUTOGRAD:
        *outputs, state = SpectralNorm.apply(u_vectors, v_vectors, settings, *weights)
    else:
        run = _run_forward if route is Route.KERNEL else _forward_operator
        *outputs, state = run(weights, u_vectors, v_vectors, *settings)
    return SpectralNorms(outputs, _split_vectors(state, state_sizes))


def _validate_layer(weight: Tensor, u: Tensor, v: Tensor) -> tuple[int, int]:
    """Return the row and column counts of the weight's matrix."""
    check_tensor("weight", weight)
    row_count = weight.shape[0] if weight.ndim > 1 else 0
    column_count = weight.numel() // row_count if row_count else 0
    if not (0 < column_count <= _MAX_MATRIX_SIDE and row_count <= _MAX_MATRIX_SIDE):
        raise ValueError(f"weight must have at least 2 axes, and 1 to 2^30 rows and columns, got {describe(weight)}")
    for name, vector, length in ("u", u, row_count), ("v", v, column_count):
        check_tensor(name, vector)
        check_same_device(name, vector, "weight", weight)
        if vector.shape != (length,):
            raise ValueError(f"{name} must be [{length}] for the weight {list(weight.shape)}, got {list(vector.shape)}")
    return row_count, column_count


def _split_vectors(state: Tensor, state_sizes: Sequence[int]) -> list[Tensor]:
    vectors = list(state.detach().split_with_sizes(state_sizes))
    del vectors[2::3]
    return vectors


def _make_dense(tensors: Sequence[Tensor], weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """Give each weight-shaped tensor the memory format in which the kernels take its layer's weight."""
    if all(map(Tensor.is_contiguous, (*tensors, *weights))):
        return tensors
    return [tensor.contiguous(memory_format=get_memory_format(weight)) for tensor, weight in zip(tensors, weights)]


def _allocate_workspace(state: Tensor, layer_count: int) -> Tensor:
    return state.new_empty(2 * state.numel() + 4 * layer_count)  # see SpectralNormLayer in csrc/spectral_norm.h


def _allocate_outputs(
    weights: Sequence[Tensor], u_vectors: Any, v_vectors: Any, state_sizes: Sequence[int], *settings: Any
) -> list[Tensor]:
    state = weights[0].new_empty(sum(state_sizes), dtype=torch.float32)
    return [*map(torch.empty_like, _make_dense(weights, weights)), state]


def _run_forward(
    weights: Sequence[Tensor],
    u_vectors: Sequence[Tensor],
    v_vectors: Sequence[Tensor],
    state_sizes: Sequence[int],
    iteration_count: int,
    u_first: bool,
    eps: float,
) -> list[Tensor]:
    """Return the normalized weights, then the state."""
    weights = _make_dense(weights, weights)
    inputs = weights, list(map(Tensor.contiguous, u_vectors)), list(map(Tensor.contiguous, v_vectors))
    outputs = list(map(torch.empty_like, weights))
    state = weights[0].new_empty(sum(state_sizes), dtype=torch.float32)
    kernels = backends.get_kernels("spectral_norm", state.device)
    kernels.spectral_norm(
        inputs, (outputs, state, _allocate_workspace(state, len(weights))), iteration_count, u_first, eps
    )
    return [*outputs, state]


def _allocate_gradients(weights: Sequence[Tensor], *args: Any) -> list[Tensor]:
    return list(map(torch.empty_like, _make_dense(weights, weights)))


def _run_backward(
    weights: Sequence[Tensor], grad_outputs: Sequence[Tensor], state: Tensor, state_offsets: Sequence[int]
) -> list[Tensor]:
    weights = _make_dense(weights, weights)
    inputs = weights, _make_dense(grad_outputs, weights), state.contiguous()
    grad_weights = list(map(torch.empty_like, weights))
    kernels = backends.get_kernels("spectral_norm", state.device)
    kernels.spectral_norm_backward(inputs, (grad_weights, _allocate_workspace(state, len(weights))), state_offsets)
    return grad_weights


def _setup_context(
    ctx: Any,
    outputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    u_vectors: Any,
    v_vectors: Any,
    state_sizes: Sequence[int],
    *settings: Any,
) -> None:
    ctx.save_for_backward(*weights, outputs[-1])
    ctx.set_materialize_grads(False)
    ctx.state_sizes = state_sizes


def _compute_gradients(ctx: Any, grad_outputs: Gradients, needs_weight_grad: Sequence[bool]) -> Gradients:
    *weights, state = ctx.saved_tensors
    state_sizes = ctx.state_sizes
    if torch.is_grad_enabled():
        vectors = _split_vectors(state, state_sizes)
        return differentiate_reference(
            lambda *aliases: list(map(reference.divide_by_sigma, aliases, vectors[::2], vectors[1::2])),
            weights,
            grad_outputs,
            needs_weight_grad,
        )
    used_weights, used_grad_outputs, state_offsets, is_computed, offset = [], [], [], [], 0
    for index, (weight, grad_output) in enumerate(zip(weights, grad_outputs)):
        is_computed.append(needs_weight_grad[index] and grad_output is not None)
        if needs_weight_grad[index] and grad_output is not None:
            used_weights.append(weight)
            used_grad_outputs.append(grad_output)
            state_offsets.append(offset)
        offset = offset + sum(state_sizes[3 * index : 3 * index + 3])
    if not used_weights:
        return [None] * len(weights)
    run = _backward_operator if needs_dispatcher((*used_weights, *used_grad_outputs, state)) else _run_backward
    return scatter_gradients(run(used_weights, used_grad_outputs, state, state_offsets), is_computed)


class SpectralNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, u_vectors: Sequence[Tensor], v_vectors: Sequence[Tensor], settings: _Settings, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        outputs = _run_forward(weights, u_vectors, v_vectors, *settings)
        _setup_context(ctx, outputs, weights, u_vectors, v_vectors, *settings)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *_compute_gradients(ctx, grad_outputs, ctx.needs_input_grad[3:])


def _backward_of_operator(ctx: Any, grad_outputs: Gradients) -> Sequence[Gradients]:
    grad_weights = _compute_gradients(ctx, grad_outputs, ctx.needs_input_grad[0])
    return grad_weights, [None] * len(grad_weights), [None] * len(grad_weights)


_forward_operator = register_operator(
    "spectral_norm(Tensor[] weights, Tensor[] u_vectors, Tensor[] v_vectors, SymInt[] state_sizes, "
    "SymInt iteration_count, bool u_first, float eps) -> Tensor[]",
    _run_forward,
    _allocate_outputs,
    setup_context=_setup_context,
    backward=_backward_of_operator,
)
_backward_operator = register_operator(
    "spectral_norm_backward(Tensor[] weights, Tensor[] grad_outputs, Tensor state, SymInt[] state_offsets) -> Tensor[]",
    _run_backward,
    _allocate_gradients,
)
