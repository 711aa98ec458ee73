"""Alignment for vector loads and stores."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

POINTER_ALIGNMENT = 16  # in bytes: the widest access, and what Triton specializes a pointer argument on


def get_max_vector(tensors: Sequence[Tensor]) -> int:
    """The most elements in one access that the dtype and the base pointer of every tensor allow."""
    if any(tensor.data_ptr() % POINTER_ALIGNMENT for tensor in tensors):
        return 1
    return POINTER_ALIGNMENT // max(tensor.element_size() for tensor in tensors)


@triton.jit
def align_down(value: tl.tensor, DIVISOR: tl.constexpr) -> Any:
    """Also proves to the compiler that a value is a multiple of DIVISOR. It can drop a tl.multiple_of hint."""
    return value // DIVISOR * DIVISOR


@triton.jit
def split_span(offset: tl.tensor, size: tl.tensor, lanes: tl.tensor, VECTOR: tl.constexpr) -> Any:
    """Splits `size` elements at `offset` into a body of aligned vectors and the edges before and after it.

    Returns the body's start and size, and an index for each of `lanes`, which is an edge element if it is below `size`.
    The start and the indices are relative to `offset`. It takes 2 * VECTOR lanes, and `size` of at least VECTOR.
    """
    body_start = (-offset).to(tl.int32) & (VECTOR - 1)
    body_size = align_down(size - body_start, VECTOR)
    return body_start, body_size, tl.where(lanes < body_start, lanes, lanes + body_size)
