"""The matrices of adaptive discriminator augmentation for a whole batch, in one launch."""

from collections.abc import Sequence

from torch import Tensor

from pyccr import backends
from pyccr.ops.dispatch import Route, register_operator, select_route
from pyccr.reference import ada_matrices as reference


def ada_matrices(
    draw: Tensor, p: Tensor, multipliers: Sequence[float], channel_count: int, height: int, width: int
) -> tuple[Tensor, Tensor]:
    """Return `inverse_matrix` and `color_matrix` for `warp_affine`. `ADA` has validated the arguments.

    `draw` and the scalar `p` are fp32 tensors on one device, and need no gradient. `channel_count` is 1 or 3.
    """
    route = select_route("ada_matrices", (draw, p))
    if route is Route.REFERENCE:
        return reference.ada_matrices(draw, p, multipliers, channel_count, height, width)
    run = _operator if route is Route.OPERATOR else _run_kernel
    return run(draw, p, multipliers, channel_count, height, width)


def _allocate_matrices(draw: Tensor, channel_count: int) -> tuple[Tensor, Tensor]:
    sample_count = draw.shape[0]
    return draw.new_empty(sample_count, 2, 3), draw.new_empty(sample_count, channel_count, channel_count + 1)


def _run_kernel(
    draw: Tensor, p: Tensor, multipliers: Sequence[float], channel_count: int, height: int, width: int
) -> tuple[Tensor, Tensor]:
    matrices = _allocate_matrices(draw, channel_count)
    backends.get_kernels("ada_matrices", draw.device).ada_matrices((draw, p), matrices, multipliers, height, width)
    return matrices


_operator = register_operator(
    "ada_matrices(Tensor draw, Tensor p, float[] multipliers, SymInt channel_count, SymInt height, SymInt width) "
    "-> (Tensor, Tensor)",
    _run_kernel,
    lambda draw, p, multipliers, channel_count, height, width: _allocate_matrices(draw, channel_count),
)
