"""Weighted means of squared differences. Each argument is a tuple over the pairs, so that one launch takes them all.

In a pair, the samples (slices of axis 0) are dense and have the same layout. A pair's `sample_layout` is (sample
size, sample stride of a, sample stride of b) if there are gaps between samples, and otherwise empty.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .launcher import MAX_REGISTERS, Launch, Plan, PlanCache, Tensors, skip_launch
from .reduction import SUM_WARP_COUNT, add_partial_sums

BLOCK_SIZE = 2048
WARP_COUNT = 8
MAX_FORWARD_PROGRAMS = 1024
SINGLE_PROGRAM_MAX_BLOCKS = 8  # up to here, one program takes less time than a second launch


@triton.jit
def load_difference(
    a_ptr: tl.tensor, b_ptr: tl.tensor, sample_layout: tl.tuple, indices: tl.tensor, mask: tl.tensor
) -> Any:
    a_offsets, b_offsets = indices, indices
    if len(sample_layout) > 0:
        sample_size, a_sample_stride, b_sample_stride = sample_layout
        samples, columns = indices // sample_size, indices % sample_size
        a_offsets, b_offsets = samples * a_sample_stride + columns, samples * b_sample_stride + columns
    a = tl.load(a_ptr + a_offsets, mask, other=None if mask is None else 0.0)
    b = tl.load(b_ptr + b_offsets, mask, other=None if mask is None else 0.0)
    return a.to(tl.float32) - b.to(tl.float32)


@triton.jit
def store_means(
    square_sums: tl.tuple, total_ptr: tl.tensor, means_ptr: tl.tensor, weights: tl.tuple, scales: tl.tuple
) -> None:
    total = tl.zeros([], tl.float32)
    for pair in tl.static_range(len(square_sums)):
        mean = square_sums[pair] * scales[pair]
        if means_ptr is not None:
            tl.store(means_ptr + pair, mean)
        total += mean * weights[pair]
    tl.store(total_ptr, total)


@triton.jit
def l2_forward_kernel(
    a_ptrs: tl.tuple,
    b_ptrs: tl.tuple,
    partial_sums_ptr: tl.tensor,
    total_ptr: tl.tensor,
    means_ptr: tl.tensor,
    weights: tl.tuple,
    scales: tl.tuple,
    element_counts: tl.tuple,
    sample_layouts: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Stores partial sums [pairs, programs]. Without `partial_sums_ptr`, the only program stores the results."""
    square_sums: tl.tuple = ()
    for pair in tl.static_range(len(a_ptrs)):
        squares = tl.zeros([BLOCK_SIZE], tl.float32)
        start = tl.program_id(0).to(tl.int64) * BLOCK_SIZE
        while start + BLOCK_SIZE <= element_counts[pair]:  # no mask, which would rule out vectors for odd counts
            indices = start + tl.arange(0, BLOCK_SIZE)
            difference = load_difference(a_ptrs[pair], b_ptrs[pair], sample_layouts[pair], indices, None)
            squares = tl.fma(difference, difference, squares)
            start += tl.num_programs(0) * BLOCK_SIZE
        square_sum = tl.sum(squares)
        if start < element_counts[pair]:
            indices = start + tl.arange(0, BLOCK_SIZE)
            mask = indices < element_counts[pair]
            difference = load_difference(a_ptrs[pair], b_ptrs[pair], sample_layouts[pair], indices, mask)
            square_sum += tl.sum(difference * difference)
        square_sums += (square_sum,)
        if partial_sums_ptr is not None:
            tl.store(partial_sums_ptr + pair * tl.num_programs(0) + tl.program_id(0), square_sum)
    if partial_sums_ptr is None:
        store_means(square_sums, total_ptr, means_ptr, weights, scales)


@triton.jit(do_not_specialize=["partial_count"])
def l2_means_kernel(
    partial_sums_ptr: tl.tensor,
    total_ptr: tl.tensor,
    means_ptr: tl.tensor,
    weights: tl.tuple,
    scales: tl.tuple,
    partial_count: tl.tensor,
) -> None:
    square_sums: tl.tuple = ()
    for pair in tl.static_range(len(weights)):
        square_sums += (add_partial_sums(partial_sums_ptr + pair * partial_count, partial_count),)
    store_means(square_sums, total_ptr, means_ptr, weights, scales)


@triton.jit
def store_gradients(
    gradient: tl.tensor, grad_a_ptr: tl.tensor, grad_b_ptr: tl.tensor, indices: tl.tensor, mask: tl.tensor
) -> None:
    if grad_a_ptr is not None:
        tl.store(grad_a_ptr + indices, gradient, mask)
    if grad_b_ptr is not None:
        tl.store(grad_b_ptr + indices, -gradient, mask)


@triton.jit
def l2_backward_kernel(
    a_ptrs: tl.tuple,
    b_ptrs: tl.tuple,
    grad_total_ptr: tl.tensor,
    grad_a_ptrs: tl.tuple,
    grad_b_ptrs: tl.tuple,
    weights: tl.tuple,
    scales: tl.tuple,
    element_counts: tl.tuple,
    sample_layouts: tl.tuple,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    block_index = tl.num_programs(0) - 1 - tl.program_id(0)  # the forward's last blocks may still be in L2
    start = block_index.to(tl.int64) * BLOCK_SIZE
    indices, grad_total = start + tl.arange(0, BLOCK_SIZE), tl.load(grad_total_ptr)
    for pair in tl.static_range(len(a_ptrs)):
        factor = grad_total * (2 * weights[pair] * scales[pair])
        if start + BLOCK_SIZE <= element_counts[pair]:
            difference = load_difference(a_ptrs[pair], b_ptrs[pair], sample_layouts[pair], indices, None)
            store_gradients(difference * factor, grad_a_ptrs[pair], grad_b_ptrs[pair], indices, None)
        elif start < element_counts[pair]:
            mask = indices < element_counts[pair]
            difference = load_difference(a_ptrs[pair], b_ptrs[pair], sample_layouts[pair], indices, mask)
            store_gradients(difference * factor, grad_a_ptrs[pair], grad_b_ptrs[pair], indices, mask)


def _get_sample_layout(a: Tensor, b: Tensor) -> tuple[int, ...]:
    if a.numel() <= 1 or len(a) == 1:
        return ()
    sample_size = a.numel() // len(a)
    return () if a.stride(0) == b.stride(0) == sample_size else (sample_size, a.stride(0), b.stride(0))


def _describe_pairs(tensors: Tensors, pair_count: int) -> tuple[tuple[Any, ...], ...]:
    """The kernels' scales, element_counts and sample_layouts. `tensors` starts with each a, and then each b."""
    element_counts = tuple(a.numel() for a in tensors[:pair_count])
    sample_layouts = tuple(map(_get_sample_layout, tensors[:pair_count], tensors[pair_count:]))
    return tuple(1 / max(count, 1) for count in element_counts), element_counts, sample_layouts


def _get_options(sample_layouts: tuple[Any, ...]) -> dict[str, int | None]:
    return {"num_warps": WARP_COUNT, "maxnreg": MAX_REGISTERS if any(sample_layouts) else None}


def _plan_forward(tensors: Tensors, pair_count: int) -> Plan:
    scales, element_counts, sample_layouts = _describe_pairs(tensors, pair_count)
    block_count = triton.cdiv(max(element_counts), BLOCK_SIZE)
    program_count = 1 if block_count <= SINGLE_PROGRAM_MAX_BLOCKS else min(block_count, MAX_FORWARD_PROGRAMS)
    launch = Launch(
        l2_forward_kernel,
        program_count,
        scales,
        element_counts,
        sample_layouts,
        BLOCK_SIZE,
        **_get_options(sample_layouts),
    )
    launch_means = Launch(l2_means_kernel, 1, scales, program_count, num_warps=SUM_WARP_COUNT)

    def run(a_tensors: Tensors, b_tensors: Tensors, total: Tensor, means: Tensor | None, weights: Any) -> None:
        partial_sums = None if program_count == 1 else total.new_empty(pair_count * program_count)
        launch(a_tensors, b_tensors, partial_sums, total, means, weights)
        if partial_sums is not None:
            launch_means(partial_sums, total, means, weights)

    return run


def _plan_backward(tensors: Tensors, pair_count: int) -> Plan:
    scales, element_counts, sample_layouts = _describe_pairs(tensors, pair_count)
    block_count = triton.cdiv(max(element_counts), BLOCK_SIZE)
    if block_count == 0:
        return skip_launch
    return Launch(
        l2_backward_kernel,
        block_count,
        scales,
        element_counts,
        sample_layouts,
        BLOCK_SIZE,
        **_get_options(sample_layouts),
    )


_forward_plans, _backward_plans = PlanCache(_plan_forward), PlanCache(_plan_backward)


def l2_consistency(inputs: Tensors, outputs: Tensors, weights: Sequence[float]) -> None:
    """(a_tensors, b_tensors) -> (total, means or None)"""
    a_tensors, b_tensors = inputs
    plan = _forward_plans.get_plan((*a_tensors, *b_tensors, *outputs), len(weights))
    plan(tuple(a_tensors), tuple(b_tensors), *outputs, tuple(map(float, weights)))


def l2_consistency_backward(inputs: Tensors, outputs: Tensors, weights: Sequence[float]) -> None:
    """(a_tensors, b_tensors, grad_total) -> (a_gradients, b_gradients), with None for those that are not needed"""
    (a_tensors, b_tensors, grad_total), (a_gradients, b_gradients) = inputs, outputs
    plan = _backward_plans.get_plan((*a_tensors, *b_tensors, grad_total, *a_gradients, *b_gradients), len(weights))
    weights = tuple(map(float, weights))
    plan(tuple(a_tensors), tuple(b_tensors), grad_total, tuple(a_gradients), tuple(b_gradients), weights)
