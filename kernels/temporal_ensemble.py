"""Temporal Ensembling's read and update by index. The first occurrence of an index does the work of all its repeats."""

from typing import Any

import triton
import triton.language as tl

from .launcher import MAX_REGISTERS, Launch, Plan, PlanCache, Tensors, skip_launch
from .softmax_formulas import INFINITY, LOWEST, accumulate_softmax, compute_shifted_exp, invert_sum

INDEX_BLOCK_SIZE = 1024
MAX_CHUNK_SIZE = 1024


@triton.jit
def find_occurrence(
    indices_ptr: tl.tensor,
    indices_stride: tl.tensor,
    batch_size: tl.tensor,
    index: tl.tensor,
    start: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> Any:
    """The first row of the batch from `start` on that has `index`, or `batch_size`."""
    found = batch_size.to(tl.int64)
    while start < found:
        rows = start + tl.arange(0, BLOCK_SIZE)
        matches = tl.load(indices_ptr + rows * indices_stride, rows < batch_size, other=-1) == index
        found = tl.min(tl.where(matches, rows, batch_size))
        start += BLOCK_SIZE
    return found


@triton.jit
def load_logits(row_ptr: tl.tensor, class_stride: tl.tensor, classes: tl.tensor, CLASS_COUNT: tl.constexpr) -> Any:
    return tl.load(row_ptr + classes * class_stride, classes < CLASS_COUNT, other=-INFINITY).to(tl.float32)


@triton.jit
def compute_row_max_and_sum(
    row_ptr: tl.tensor, class_stride: tl.tensor, CLASS_COUNT: tl.constexpr, CHUNK_SIZE: tl.constexpr
) -> Any:
    maximum, total = tl.full([1, 1], LOWEST, tl.float32), tl.zeros([1, 1], tl.float32)
    for start in range(0, CLASS_COUNT, CHUNK_SIZE):
        classes = start + tl.arange(0, CHUNK_SIZE)[:, None].to(tl.int64)
        logits = load_logits(row_ptr, class_stride, classes, CLASS_COUNT)
        maximum, total, _ = accumulate_softmax((logits,), maximum, total, False)
    return maximum, total


@triton.jit(debug=True, do_not_specialize=["sample_count", "batch_size"])  # without debug, Triton drops the assertion
def exchange_rows_kernel(
    ensemble_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    previous_rows_ptr: tl.tensor,
    old_weight: tl.tensor,
    new_weight: tl.tensor,
    ensemble_row_stride: tl.tensor,
    ensemble_class_stride: tl.tensor,
    logits_row_stride: tl.tensor,
    logits_class_stride: tl.tensor,
    indices_stride: tl.tensor,
    previous_row_stride: tl.tensor,
    previous_class_stride: tl.tensor,
    sample_count: tl.tensor,
    batch_size: tl.tensor,
    CLASS_COUNT: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    first_row = tl.program_id(0).to(tl.int64)
    index = tl.load(indices_ptr + first_row * indices_stride)
    is_in_range = (index >= 0) & (index < sample_count)
    tl.device_assert(is_in_range, "an index of TemporalEnsemble is out of range")
    first_occurrence = find_occurrence(indices_ptr, indices_stride, batch_size, index, first_row * 0, BLOCK_SIZE)
    if is_in_range & (first_occurrence == first_row):
        for start in range(0, CLASS_COUNT, CHUNK_SIZE):
            classes = start + tl.arange(0, CHUNK_SIZE)[:, None].to(tl.int64)
            mask = classes < CLASS_COUNT
            ensemble_ptrs = ensemble_ptr + index * ensemble_row_stride + classes * ensemble_class_stride
            previous = tl.load(ensemble_ptrs, mask)
            sums, valid_count = tl.zeros([CHUNK_SIZE, 1], tl.float32), tl.zeros([1, 1], tl.float32)
            row = first_row
            while row < batch_size:
                tl.store(
                    previous_rows_ptr + row * previous_row_stride + classes * previous_class_stride, previous, mask
                )
                row_ptr = logits_ptr + row * logits_row_stride
                maximum, total = compute_row_max_and_sum(row_ptr, logits_class_stride, CLASS_COUNT, CHUNK_SIZE)
                logits = load_logits(row_ptr, logits_class_stride, classes, CLASS_COUNT)
                is_valid = total > 0  # a NaN would stay in the ensemble permanently
                sums += tl.where(is_valid, compute_shifted_exp(logits, maximum) * invert_sum(total), 0.0)
                valid_count += tl.where(is_valid, 1.0, 0.0)
                row = find_occurrence(indices_ptr, indices_stride, batch_size, index, row + 1, BLOCK_SIZE)
            tl.debug_barrier()  # where threads hold copies of an element, all read it before one writes it
            updated = tl.fma(old_weight, previous, new_weight * sums / tl.maximum(valid_count, 1.0))
            tl.store(ensemble_ptrs, updated, mask & (valid_count > 0))


def _plan_exchange(tensors: Tensors) -> Plan:
    ensemble, logits, _, _ = tensors
    batch_size, class_count = logits.shape
    if batch_size == 0:
        return skip_launch
    return Launch(
        exchange_rows_kernel,
        batch_size,
        *(stride for tensor in tensors for stride in tensor.stride()),
        len(ensemble),
        batch_size,
        class_count,
        min(triton.next_power_of_2(class_count), MAX_CHUNK_SIZE),
        INDEX_BLOCK_SIZE,
        maxnreg=MAX_REGISTERS,
    )


_plans = PlanCache(_plan_exchange)


def temporal_ensemble(inputs: Tensors, outputs: Tensors, alpha: float) -> None:
    """(ensemble, logits, indices) -> (previous_rows,). Also updates `ensemble` in place."""
    tensors = (*inputs, *outputs)
    _plans.get_plan(tensors)(*tensors, float(alpha), 1.0 - alpha)
