"""Power iteration, and a weight divided by its largest singular value."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyccr.reference import upcast_to_float32


def _to_matrix(weight: Tensor) -> Tensor:
    return upcast_to_float32(weight).flatten(1)


def _multiply_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector).sum(1)  # not mv, which autocast would run in half precision


@torch.no_grad()
def run_power_iteration(
    weight: Tensor, u: Tensor, v: Tensor, iterations: int, u_first: bool, eps: float
) -> tuple[Tensor, Tensor]:
    matrix = _to_matrix(weight.detach())
    u, v = u.detach().to(matrix.dtype, copy=True), v.detach().to(matrix.dtype, copy=True)
    for step in range(2 * iterations):
        if (step % 2 == 0) == u_first:
            u = F.normalize(_multiply_vector(matrix, v), dim=0, eps=eps)
        else:
            v = F.normalize(_multiply_vector(matrix.T, u), dim=0, eps=eps)
    return u, v


def divide_by_sigma(weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
    upcast_weight = upcast_to_float32(weight)
    return (upcast_weight / (u * _multiply_vector(_to_matrix(upcast_weight), v)).sum()).to(weight.dtype)
