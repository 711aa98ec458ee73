"""The pseudo-label loss's kernels, on the tiles of the softmax losses. A one-hot target's backward reads no target."""

from typing import Any

import triton
import triton.language as tl

from .alignment import align_down
from .pseudo_label_formulas import accumulate_statistics, compute_gradients, finish_rows, merge_statistics, sharpen
from .reduction import add_partial_sums
from .softmax_formulas import ENTROPY, KL, LOWEST, accumulate_softmax, sum_classes
from .softmax_long_rows import (
    get_backward_tile,
    get_chunk_classes,
    load_fields,
    locate_classes,
    split_row,
    store_fields,
)
from .softmax_short_rows import load_rows, store_rows
from .softmax_tiles import get_rows, load_logits_and_target, store_chunks


@triton.jit
def get_short_rows(block_index: tl.tensor, row_count: tl.tensor, TILE: tl.constexpr) -> Any:
    rows, row_mask = get_rows(block_index, row_count, TILE.block_rows, TILE.row_vector)
    return rows + tl.arange(0, TILE.block_rows)[None, :] % TILE.row_vector, row_mask


@triton.jit(do_not_specialize=["row_count"])
def short_pseudo_label_forward_kernel(
    partial_sums_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    row_state_ptr: tl.tensor,
    threshold: tl.tensor,
    inverse_temperature: tl.tensor,
    logits_strides: tl.tuple,
    target_strides: tl.tuple,
    row_count: tl.tensor,
    position_count: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
    IS_SOFT: tl.constexpr,
) -> None:
    block_index = tl.program_id(0)
    rows, row_mask = get_short_rows(block_index, row_count, TILE)
    a, b = load_rows(
        logits_ptr, target_ptr, logits_strides, target_strides, block_index, row_count, position_count, TILE, KL
    )
    classes = tl.arange(0, TILE.chunk_size)[:, None]
    statistics = accumulate_statistics(a, b, classes, None, inverse_temperature, TILE.chunk_size, IS_SOFT)
    pointers = partial_sums_ptr, weights_ptr, mask_ptr, row_state_ptr
    finish_rows(pointers, statistics, rows, row_mask, threshold, scale, IS_SOFT)


@triton.jit(do_not_specialize=["row_count"])
def short_pseudo_label_backward_kernel(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    row_state_ptr: tl.tensor,
    grad_loss_ptr: tl.tensor,
    grad_logits_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    logits_strides: tl.tuple,
    target_strides: tl.tuple,
    grad_logits_strides: tl.tuple,
    row_count: tl.tensor,
    position_count: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
    IS_SOFT: tl.constexpr,
) -> None:
    block_index = tl.num_programs(0) - 1 - tl.program_id(0)  # the forward's last rows may still be in L2
    rows, _ = get_short_rows(block_index, row_count, TILE)
    gain = scale * tl.load(grad_loss_ptr)
    if weights_ptr is not None:
        gain *= tl.load(weights_ptr + rows)
    a, b = load_rows(
        logits_ptr, target_ptr, logits_strides, target_strides, block_index, row_count, position_count, TILE,
        KL if IS_SOFT else ENTROPY,
    )  # fmt: skip
    a_max, a_sum, _ = accumulate_softmax(a, None, None, False)
    b_max, sharpened_sum = a_max, a_sum  # unused for a one-hot target
    if IS_SOFT:
        b_max, _, _ = accumulate_softmax(b, None, None, False)
        sharpened_sum = sum_classes([sharpen(chunk, b_max, inverse_temperature) for chunk in b])
    row_state = tl.load(row_state_ptr + rows), a_max, a_sum, b_max, sharpened_sum
    classes = tl.arange(0, TILE.chunk_size)[:, None]
    gradients = compute_gradients(a, b, classes, row_state, gain, inverse_temperature, TILE.chunk_size, IS_SOFT)
    store_rows(grad_logits_ptr, grad_logits_strides, gradients, block_index, row_count, position_count, TILE)


@triton.jit(do_not_specialize=["row_count", "split_count", "split_size"])
def long_pseudo_label_statistics_kernel(
    statistics_ptr: tl.tensor,  # [splits, 6, rows]
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    logits_strides: tl.tuple,
    target_strides: tl.tuple,
    row_count: tl.tensor,
    position_count: tl.tensor,
    split_count: tl.tensor,
    split_size: tl.tensor,
    TILE: tl.constexpr,
    IS_SOFT: tl.constexpr,
) -> None:
    VECTOR: tl.constexpr = TILE.class_vector
    split_index = tl.program_id(0) % split_count
    rows, row_mask = get_rows(tl.program_id(0) // split_count, row_count, TILE.block_rows, 1)
    body_start, body_size, edge_classes = split_row(rows, position_count, logits_strides, TILE)
    zero = tl.zeros([1, TILE.block_rows * TILE.chunk_size // VECTOR], tl.float32)
    statistics = zero + LOWEST, zero, zero + LOWEST, zero, zero, zero
    classes = get_chunk_classes(TILE)
    start = align_down(split_index * split_size, VECTOR)
    end = tl.minimum(start + split_size, TILE.class_count)
    while start < end:
        logits = locate_classes(logits_ptr, logits_strides, rows, position_count, body_start, start + classes, VECTOR)
        target = locate_classes(target_ptr, target_strides, rows, position_count, body_start, start + classes, VECTOR)
        a, b = load_logits_and_target(
            logits, target, classes, body_size - start, TILE.chunk_size, TILE.chunk_count, 0, KL
        )
        statistics = accumulate_statistics(
            a, b, body_start + start + classes, statistics, inverse_temperature, TILE.chunk_size, IS_SOFT
        )
        start += TILE.chunk_size * TILE.chunk_count
    if VECTOR > 1:
        logits = locate_classes(logits_ptr, logits_strides, rows, position_count, 0, edge_classes, 1)
        target = locate_classes(target_ptr, target_strides, rows, position_count, 0, edge_classes, 1)
        edge_limit = tl.where(split_index == 0, TILE.class_count, 0)
        a, b = load_logits_and_target(logits, target, edge_classes, edge_limit, 0, 1, 0, KL)
        statistics = accumulate_statistics(a, b, edge_classes, statistics, inverse_temperature, 0, IS_SOFT)
    if TILE.block_rows == 1:
        statistics = merge_statistics(statistics, inverse_temperature, 1, IS_SOFT)
    store_fields(statistics_ptr + split_index.to(tl.int64) * 6 * row_count + rows, statistics, row_count, row_mask)


@triton.jit(do_not_specialize=["row_count", "split_count"])
def long_pseudo_label_loss_kernel(
    partial_sums_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    row_state_ptr: tl.tensor,
    threshold: tl.tensor,
    inverse_temperature: tl.tensor,
    row_count: tl.tensor,
    split_count: tl.tensor,
    scale: tl.tensor,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    IS_SOFT: tl.constexpr,
) -> None:
    rows, row_mask = get_rows(tl.program_id(0), row_count, BLOCK_ROWS, 1)
    splits = tl.arange(0, BLOCK_SPLITS)[:, None]
    split_offsets = tl.minimum(splits, split_count - 1).to(tl.int64) * 6 * row_count
    a_max, a_sum, b_max, b_sum, first, second = load_fields(statistics_ptr + split_offsets + rows, row_count, 6)
    split_mask = splits < split_count  # padding repeats the last split, with no mass
    if IS_SOFT:
        first, second = tl.where(split_mask, first, 0.0), tl.where(split_mask, second, 0.0)
    subsets = a_max, tl.where(split_mask, a_sum, 0.0), b_max, tl.where(split_mask, b_sum, 0.0), first, second
    statistics = merge_statistics(subsets, inverse_temperature, 0, IS_SOFT)
    pointers = partial_sums_ptr, weights_ptr, mask_ptr, row_state_ptr
    finish_rows(pointers, statistics, rows, row_mask, threshold, scale, IS_SOFT)
    saved_fields = statistics[0], statistics[1], statistics[2], statistics[4]
    store_fields(row_state_ptr + row_count + rows, saved_fields, row_count, row_mask)


@triton.jit
def differentiate_classes(
    base_ptrs: tl.tuple,
    strides: tl.tuple,
    rows: tl.tensor,
    row_mask: tl.tensor,
    position_count: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    class_limit: tl.tensor,
    row_state: tl.tuple,
    gain: tl.tensor,
    inverse_temperature: tl.tensor,
    ALIGNMENT: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    IS_SOFT: tl.constexpr,
) -> None:
    """`base_ptrs` and `strides` are those of the logits, the target and the gradient."""
    logits = locate_classes(base_ptrs[0], strides[0], rows, position_count, first_class, classes, ALIGNMENT)
    target = locate_classes(base_ptrs[1], strides[1], rows, position_count, first_class, classes, ALIGNMENT)
    load_limit = tl.where(row_state[0] < 0, 0, class_limit)  # a row that is not confident is not read
    KIND: tl.constexpr = KL if IS_SOFT else ENTROPY
    a, b = load_logits_and_target(logits, target, classes, load_limit, CHUNK_SIZE, CHUNK_COUNT, 0, KIND)
    gradients = compute_gradients(
        a, b, first_class + classes, row_state, gain, inverse_temperature, CHUNK_SIZE, IS_SOFT
    )
    destination = locate_classes(base_ptrs[2], strides[2], rows, position_count, first_class, classes, ALIGNMENT)
    store_chunks(destination, gradients, classes, class_limit, row_mask, CHUNK_SIZE)


@triton.jit(do_not_specialize=["row_count"])
def long_pseudo_label_backward_kernel(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    row_state_ptr: tl.tensor,
    grad_loss_ptr: tl.tensor,
    grad_logits_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    logits_strides: tl.tuple,
    target_strides: tl.tuple,
    grad_logits_strides: tl.tuple,
    row_count: tl.tensor,
    position_count: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
    IS_SOFT: tl.constexpr,
) -> None:
    rows, row_mask, start = get_backward_tile(row_count, TILE)
    body_start, body_size, edge_classes = split_row(rows, position_count, logits_strides, TILE)
    row_state = load_fields(row_state_ptr + rows, row_count, 5)
    gain = scale * tl.load(grad_loss_ptr)
    if weights_ptr is not None:
        gain *= tl.load(weights_ptr + rows)
    base_ptrs, strides = (
        (logits_ptr, target_ptr, grad_logits_ptr),
        (logits_strides, target_strides, grad_logits_strides),
    )
    differentiate_classes(
        base_ptrs, strides, rows, row_mask, position_count, body_start, start + get_chunk_classes(TILE), body_size,
        row_state, gain, inverse_temperature, TILE.class_vector, TILE.chunk_size, TILE.chunk_count, IS_SOFT,
    )  # fmt: skip
    if TILE.class_vector > 1:  # noqa: SIM102 (decided at compile time)
        if start == 0:
            differentiate_classes(
                base_ptrs, strides, rows, row_mask, position_count, 0, edge_classes, TILE.class_count,
                row_state, gain, inverse_temperature, 1, 0, 1, IS_SOFT,
            )  # fmt: skip


@triton.jit(do_not_specialize=["partial_count"])
def pseudo_label_sum_kernel(
    partial_sums_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    mask_rate_ptr: tl.tensor,
    partial_count: tl.tensor,
    scale: tl.tensor,
) -> None:
    tl.store(loss_ptr, add_partial_sums(partial_sums_ptr, partial_count))
    tl.store(mask_rate_ptr, tl.minimum(add_partial_sums(partial_sums_ptr + partial_count, partial_count) * scale, 1.0))
