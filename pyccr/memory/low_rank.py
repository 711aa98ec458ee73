"""Style matrices as sums of rank-one terms: expansion, truncation by energy, packing, and the nuclear norm."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyccr.reference import upcast_to_float32


class Basis(NamedTuple):
    left: Tensor  # [row_count, rank]
    right: Tensor  # [column_count, rank]


class FactoredMatrix(NamedTuple):
    """A task's scale or shift matrix, in one of four forms:

    dense                 dense
    dense, coefficients   knowledge base * coefficients + dense
    coefficients          knowledge base * coefficients
    coefficients, basis   initial value + basis * coefficients
    """

    dense: Tensor | None = None
    coefficients: Tensor | None = None
    basis: Basis | None = None


def pack_basis(basis: Basis) -> Tensor:
    """Return `[rank, row_count + column_count]`."""
    return torch.cat([basis.left.T, basis.right.T], 1)


def unpack_basis(packed: Tensor, row_count: int) -> Basis:
    return Basis(packed[:, :row_count].T, packed[:, row_count:].T)


def pack_matrix(matrix: FactoredMatrix) -> Tensor:
    """Return the dense form as it is, and any other as a vector, so that a matrix has one name in every form."""
    if matrix.coefficients is None:
        assert matrix.dense is not None
        return matrix.dense
    remainder = matrix.dense if matrix.basis is None else pack_basis(matrix.basis)
    return matrix.coefficients if remainder is None else torch.cat([matrix.coefficients, remainder.flatten()])


def unpack_matrix(packed: Tensor, shape: Sequence[int], is_shared: bool) -> FactoredMatrix:
    """Undo `pack_matrix`. The length tells the form, because factors are kept only where they are smaller."""
    row_count, column_count = shape
    if packed.ndim != 1:
        return FactoredMatrix(packed)
    if not is_shared:
        rank, remainder = divmod(len(packed), 1 + row_count + column_count)
        if remainder:
            raise ValueError(f"{len(packed)} values are not the factors of a matrix with the shape {list(shape)}")
        basis = unpack_basis(packed[rank:].view(rank, row_count + column_count), row_count)
        return FactoredMatrix(None, packed[:rank], basis)
    rank = len(packed) - row_count * column_count
    return FactoredMatrix(packed[rank:].view(*shape), packed[:rank]) if rank > 0 else FactoredMatrix(None, packed)


def expand_factors(basis: Basis, coefficients: Tensor, residual: Tensor | None = None) -> Tensor:
    """Return left diag(coefficients) right^T + residual, over as many leading columns as there are coefficients."""
    # In float64, so that neither autocast, TF32 nor a later, wider basis changes a finished task.
    left, right = (factor[:, : len(coefficients)].double().contiguous() for factor in basis)
    product = ((left * coefficients.double()) @ right.T).to(coefficients.dtype)
    return product if residual is None else product + residual


def truncate_matrix(matrix: Tensor, energy: float, kept_energy: float = 0.0) -> tuple[Basis, Tensor]:
    """Return the fewest singular triples with (kept_energy + their values) / (kept_energy + all values) >= energy."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    totals = kept_energy + torch.cat([values.new_zeros(1), values.cumsum(0)])
    rank = int((totals < energy * totals[-1]).sum())
    left, right, values = (factor.to(matrix.dtype) for factor in (left[:, :rank], right[:rank].T, values[:rank]))
    return Basis(left, right), values.clone()


def compute_nuclear_norm(matrix: Tensor, weighted: bool) -> Tensor:
    """Sum the singular values; if `weighted`, the i-th of n has the weight 0.01 (0.1 + sigmoid(10 i / n))."""
    values = torch.linalg.svdvals(upcast_to_float32(matrix))
    # Values that are zero up to rounding have arbitrary vectors, which must not become a gradient.
    values = values * (values > values[0] * torch.finfo(values.dtype).eps * len(values) ** 0.5)
    if weighted:
        positions = torch.arange(len(values), device=values.device, dtype=values.dtype) / len(values)
        values = values * 0.01 * (0.1 + torch.sigmoid(10 * positions))
    return values.sum()
