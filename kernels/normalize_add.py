"""Adds a perturbation of a given L2 norm to each sample. The tensors are dense and have the same strides.

A short sample stays in registers between its norm and its outputs. A long one is split into parts, and one launch
pipelines two passes over them: the i-th program to start measures part i, and then writes the outputs of part
i - lag. The lag is a few megabytes, so the second read of the direction hits L2.

Squares are summed in float64, where no square of a float32 overflows or underflows.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .alignment import align_down, get_max_vector, split_span
from .launcher import WARP_SIZE, Launch, Plan, PlanCache, Tensors, skip_launch

SHORT_MAX_SIZE = 8192  # the elements in a short sample
SHORT_MIN_BLOCK_SIZE = 2048  # shorter samples share a program
SHORT_THREAD_ELEMENTS = 16

LONG_WARP_COUNT = 8
LONG_THREAD_ACCESSES = 4  # the loads of a tensor in each iteration
EXTRA_LAG = 128  # in parts, beyond one sample; it makes waiting rare
MEASURE_EVICTION_POLICY = "evict_last"
OUTPUT_EVICTION_POLICY = "evict_first"  # for the loads of the second pass

# Sums of squares beyond this factor from 1 are rescaled into the range of float32.
RESCALE_THRESHOLD = tl.constexpr(2.0**100)
COUNTER_SIZE = tl.constexpr(16)  # in float64s: a cache line that no program polls


@triton.jit
def square_in_float64(direction: tl.tensor) -> Any:
    wide = direction.to(tl.float32).to(tl.float64)
    return wide * wide


@triton.jit
def compute_scales(square_sum: tl.tensor) -> Any:
    """Two float32 factors whose product is 1 / norm. They are NaN if the direction is not finite."""
    prescale = tl.where(square_sum < 1 / RESCALE_THRESHOLD, RESCALE_THRESHOLD, 1.0)
    prescale = tl.where(square_sum > RESCALE_THRESHOLD, 1 / RESCALE_THRESHOLD, prescale).to(tl.float32)
    scaled_sum = (square_sum * square_in_float64(prescale)).to(tl.float32)
    return prescale, 1 / tl.sqrt(tl.where(scaled_sum == 0, 1.0, scaled_sum)) + (scaled_sum - scaled_sum)


@triton.jit
def store_outputs(
    x: tl.tensor,
    direction: tl.tensor,
    scales: tl.tuple,
    radius: tl.tensor,
    perturbed_ptr: tl.tensor,
    perturbation_ptr: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
) -> None:
    perturbation = direction.to(tl.float32) * scales[0] * scales[1] * radius
    tl.store(perturbation_ptr + offsets, perturbation, mask)
    tl.store(perturbed_ptr + offsets, x.to(tl.float32) + perturbation, mask)


@triton.jit(do_not_specialize=["sample_count", "vector_count"])
def short_samples_kernel(
    x_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    radius_factor_ptr: tl.tensor,
    perturbed_ptr: tl.tensor,
    perturbation_ptr: tl.tensor,
    radius: tl.tensor,
    sample_count: tl.tensor,
    vector_count: tl.tensor,
    VECTOR: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    sample_size = vector_count * VECTOR
    first_sample = tl.program_id(0).to(tl.int64) * BLOCK_SAMPLES
    samples, columns = tl.arange(0, BLOCK_SAMPLES)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    start, offsets = first_sample * sample_size, samples * sample_size + columns
    mask = (first_sample + samples < sample_count) & (columns < sample_size)
    direction = tl.load(direction_ptr + start + offsets, mask, other=0.0)
    x = tl.load(x_ptr + start + offsets, mask)
    if radius_factor_ptr is not None:
        radius *= tl.load(radius_factor_ptr)
    scales = compute_scales(tl.sum(square_in_float64(direction), 1, keep_dims=True))
    store_outputs(x, direction, scales, radius, perturbed_ptr + start, perturbation_ptr + start, offsets, mask)


@triton.jit
def locate_part(
    part: tl.tensor, sample_parts: tl.tensor, part_size: tl.tensor, sample_size: tl.tensor, VECTOR: tl.constexpr
) -> Any:
    """The range of a part's offsets, which is aligned, and the offsets and mask of its sample's unaligned edges."""
    sample_start = (part // sample_parts).to(tl.int64) * sample_size
    body_start, body_size, edges = split_span(sample_start, sample_size, tl.arange(0, 2 * VECTOR), VECTOR)
    body_offset = align_down(sample_start + body_start, VECTOR)
    start = (part % sample_parts).to(tl.int64) * part_size
    end = tl.minimum(start + part_size, body_size)
    edge_mask = edges < tl.where(start == 0, sample_size, 0)  # the first part takes the edges
    return body_offset + start, body_offset + end, sample_start + edges, edge_mask


@triton.jit
def wait_for_square_sum(square_sums_ptr: tl.tensor, sample_parts: tl.tensor, THREAD_COUNT: tl.constexpr) -> Any:
    """The sum over a sample's parts, once all are stored. Each has one thread, so all threads agree when to stop.

    This cannot deadlock: the programs that measure those parts have started, and they store before they wait.
    """
    parts = tl.arange(0, THREAD_COUNT)
    total = tl.full([], -1, tl.float64)
    while total < 0:
        square_sums = tl.load(square_sums_ptr + parts, parts < sample_parts, other=0.0, volatile=True)
        total = tl.sum(tl.where(square_sums < 0, -float("inf"), square_sums))  # NaN is final, whatever is missing
    return total


@triton.jit(do_not_specialize=["part_count", "sample_parts", "part_blocks", "sample_size", "lag"])
def long_samples_kernel(
    workspace_ptr: tl.tensor,
    x_ptr: tl.tensor,
    direction_ptr: tl.tensor,
    radius_factor_ptr: tl.tensor,
    perturbed_ptr: tl.tensor,
    perturbation_ptr: tl.tensor,
    radius: tl.tensor,
    part_count: tl.tensor,
    sample_parts: tl.tensor,
    part_blocks: tl.tensor,
    sample_size: tl.tensor,
    lag: tl.tensor,
    VECTOR: tl.constexpr,
    HAS_EDGES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    THREAD_COUNT: tl.constexpr,
    MEASURE_POLICY: tl.constexpr,
    OUTPUT_POLICY: tl.constexpr,
) -> None:
    """The workspace is float64 and initially -1: a counter of started programs, then each part's sum of squares."""
    part = tl.atomic_add(workspace_ptr, 1.0, sem="relaxed").to(tl.int32) + 1  # programs may start in any order
    square_sums_ptr, offsets = workspace_ptr + COUNTER_SIZE, tl.arange(0, BLOCK_SIZE)
    part_size = part_blocks.to(tl.int64) * BLOCK_SIZE
    if part < part_count:
        start, end, edges, edge_mask = locate_part(part, sample_parts, part_size, sample_size, VECTOR)
        square_sum = tl.zeros([], tl.float64)
        while start < end:
            mask = offsets < tl.minimum(end - start, BLOCK_SIZE).to(tl.int32)
            direction = tl.load(direction_ptr + start + offsets, mask, other=0.0, eviction_policy=MEASURE_POLICY)
            square_sum += tl.sum(square_in_float64(direction))
            start += BLOCK_SIZE
        if HAS_EDGES:
            square_sum += tl.sum(square_in_float64(tl.load(direction_ptr + edges, edge_mask, other=0.0)))
        bits_ptr = (square_sums_ptr + part).to(tl.pointer_type(tl.int64))  # the interpreter exchanges only integers
        tl.atomic_xchg(bits_ptr, square_sum.to(tl.int64, bitcast=True), sem="relaxed")
    part -= lag
    if part >= 0:
        if radius_factor_ptr is not None:
            radius *= tl.load(radius_factor_ptr)
        first_part = part - part % sample_parts
        scales = compute_scales(wait_for_square_sum(square_sums_ptr + first_part, sample_parts, THREAD_COUNT))
        start, end, edges, edge_mask = locate_part(part, sample_parts, part_size, sample_size, VECTOR)
        while start < end:
            mask = offsets < tl.minimum(end - start, BLOCK_SIZE).to(tl.int32)
            x = tl.load(x_ptr + start + offsets, mask, eviction_policy=OUTPUT_POLICY)
            direction = tl.load(direction_ptr + start + offsets, mask, eviction_policy=OUTPUT_POLICY)
            store_outputs(x, direction, scales, radius, perturbed_ptr + start, perturbation_ptr + start, offsets, mask)
            start += BLOCK_SIZE
        if HAS_EDGES:
            edge_x, edge_direction = tl.load(x_ptr + edges, edge_mask), tl.load(direction_ptr + edges, edge_mask)
            store_outputs(edge_x, edge_direction, scales, radius, perturbed_ptr, perturbation_ptr, edges, edge_mask)


def _plan_short_samples(sample_count: int, sample_size: int, vector: int) -> Plan:
    block_size = triton.next_power_of_2(sample_size)
    block_samples = max(1, SHORT_MIN_BLOCK_SIZE // block_size)
    return Launch(
        short_samples_kernel,
        triton.cdiv(sample_count, block_samples),
        sample_count,
        sample_size // vector,
        vector,
        block_samples,
        block_size,
        num_warps=block_samples * block_size // (WARP_SIZE * SHORT_THREAD_ELEMENTS),
    )


def _plan_long_samples(sample_count: int, sample_size: int, vector: int) -> Plan:
    thread_count = WARP_SIZE * LONG_WARP_COUNT
    block_size = thread_count * LONG_THREAD_ACCESSES * vector
    part_blocks = triton.cdiv(sample_size, block_size * thread_count)  # at most one part for each thread
    sample_parts = triton.cdiv(sample_size, part_blocks * block_size)
    part_count = sample_count * sample_parts
    lag = min(sample_parts + EXTRA_LAG, part_count)
    launch = Launch(
        long_samples_kernel,
        part_count + lag,
        part_count,
        sample_parts,
        part_blocks,
        sample_size,
        lag,
        vector,
        sample_size % vector != 0,
        block_size,
        thread_count,
        MEASURE_EVICTION_POLICY,
        OUTPUT_EVICTION_POLICY,
        num_warps=LONG_WARP_COUNT,
    )

    def run(x: Tensor, *arguments: Any) -> None:
        workspace = x.new_full((COUNTER_SIZE.value + part_count,), -1, dtype=torch.float64)
        launch(workspace, x, *arguments)

    return run


def _plan_forward(tensors: Tensors) -> Plan:
    x, direction, _, perturbed, perturbation = tensors
    if x.numel() == 0:
        return skip_launch
    sample_count, sample_size = len(x), x.numel() // len(x)
    vector = get_max_vector((x, direction, perturbed, perturbation))
    if sample_size <= SHORT_MAX_SIZE:
        return _plan_short_samples(sample_count, sample_size, math.gcd(vector, sample_size))
    return _plan_long_samples(sample_count, sample_size, vector)


_plans = PlanCache(_plan_forward)


def normalize_add(inputs: Tensors, outputs: Tensors, radius: float) -> None:
    """(x, direction, radius_factor or None) -> (perturbed, perturbation)"""
    tensors = (*inputs, *outputs)
    _plans.get_plan(tensors)(*tensors, float(radius))
