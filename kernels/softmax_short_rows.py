"""Softmax losses on rows that fit in registers. The backward recomputes the statistics, which costs no traffic."""

from typing import Any

import triton
import triton.language as tl

from .alignment import align_down
from .softmax_formulas import ENTROPY, accumulate_statistics, compute_gradients, compute_loss
from .softmax_tiles import (
    concatenate_chunks,
    get_row_offsets,
    get_rows,
    load_logits_and_target,
    split_chunk,
    store_chunks,
)


@triton.jit
def locate_tile(
    base_ptr: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    classes: tl.tensor,
    position_count: tl.tensor,
    TILE: tl.constexpr,
) -> Any:
    """The pointers of the first chunk, and the class stride."""
    class_stride = align_down(strides[1], TILE.row_vector)
    row_offsets = align_down(get_row_offsets(rows, position_count, strides), TILE.class_vector * TILE.row_vector)
    offsets = row_offsets + classes.to(tl.int64) * class_stride
    if TILE.row_vector > 1:
        offsets += tl.arange(0, TILE.block_rows)[None, :] % TILE.row_vector
    elif not TILE.has_adjacent_classes:
        # One register layout for all tensors, so that equal logits are summed in the same order.
        offsets = tl.max_contiguous(offsets, [1, 1])
    return base_ptr + offsets, class_stride


@triton.jit
def load_packed_rows(base_ptr: tl.tensor, block_index: tl.tensor, row_count: tl.tensor, TILE: tl.constexpr) -> Any:
    """Reads the block as one span of memory. The gather, through shared memory, then gives each thread a row."""
    SPAN_SIZE: tl.constexpr = TILE.block_rows * TILE.class_count
    first_row = block_index.to(tl.int64) * TILE.block_rows
    offsets = tl.arange(0, TILE.block_rows * TILE.concatenated_count)
    pointers = base_ptr + first_row * TILE.class_count + offsets
    if first_row + TILE.block_rows <= row_count:  # a constant mask allows vector loads
        span = tl.load(pointers, offsets < SPAN_SIZE)
    else:
        span = tl.load(pointers, offsets < (row_count - first_row).to(tl.int32) * TILE.class_count)
    indices = offsets % TILE.block_rows * TILE.class_count + offsets // TILE.block_rows
    chunks = split_chunk(tl.gather(span, indices, 0).reshape(TILE.concatenated_count, TILE.block_rows))
    return [chunk.to(tl.float32) for chunk in chunks[: TILE.class_count]]


@triton.jit
def load_rows(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    logits_strides: tl.tuple,
    target_strides: tl.tuple,
    block_index: tl.tensor,
    row_count: tl.tensor,
    position_count: tl.tensor,
    TILE: tl.constexpr,
    KIND: tl.constexpr,
) -> Any:
    if TILE.is_packed:
        a = load_packed_rows(logits_ptr, block_index, row_count, TILE)
        b = a if KIND == ENTROPY else load_packed_rows(target_ptr, block_index, row_count, TILE)
    else:
        rows, _ = get_rows(block_index, row_count, TILE.block_rows, TILE.row_vector)
        classes = tl.arange(0, TILE.chunk_size)[:, None]
        logits = locate_tile(logits_ptr, logits_strides, rows, classes, position_count, TILE)
        target = locate_tile(target_ptr, target_strides, rows, classes, position_count, TILE)
        FULL_COUNT: tl.constexpr = TILE.class_count // TILE.chunk_size
        a, b = load_logits_and_target(
            logits, target, classes, TILE.class_count, TILE.chunk_size, TILE.chunk_count, FULL_COUNT, KIND
        )
    return a, b


@triton.jit
def store_rows(
    base_ptr: tl.tensor,
    strides: tl.tuple,
    chunks: tl.tuple,
    block_index: tl.tensor,
    row_count: tl.tensor,
    position_count: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    if TILE.concatenated_count > 1:
        # The compiler transposes the wide chunk through shared memory, and its stores fill whole sectors.
        chunks = [chunk.to(base_ptr.dtype.element_ty) for chunk in chunks]
        chunks = (concatenate_chunks(chunks, 0, TILE.concatenated_count),)
    classes = tl.arange(0, chunks[0].shape[0])[:, None]
    rows, row_mask = get_rows(block_index, row_count, TILE.block_rows, TILE.row_vector)
    if TILE.is_packed:  # constant offsets
        base_ptr += block_index.to(tl.int64) * (TILE.block_rows * TILE.class_count)
        destination = base_ptr + (tl.arange(0, TILE.block_rows)[None, :] * TILE.class_count + classes), 1
    else:
        destination = locate_tile(base_ptr, strides, rows, classes, position_count, TILE)
    store_chunks(destination, chunks, classes, TILE.class_count, row_mask, chunks[0].shape[0])


@triton.jit(do_not_specialize=["row_count"])
def short_rows_forward_kernel(
    partial_losses_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    logits_strides: tl.tuple,
    target_strides: tl.tuple,
    row_count: tl.tensor,
    position_count: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    block_index = tl.program_id(0)
    _, row_mask = get_rows(block_index, row_count, TILE.block_rows, TILE.row_vector)
    a, b = load_rows(
        logits_ptr, target_ptr, logits_strides, target_strides, block_index, row_count, position_count, TILE, KIND
    )
    losses = compute_loss(accumulate_statistics(a, b, None, KIND), scale, KIND)
    tl.store(partial_losses_ptr + block_index, tl.sum(tl.sum(tl.where(row_mask, losses, 0.0), 1), 0))


@triton.jit(do_not_specialize=["row_count"])
def short_rows_backward_kernel(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    statistics_ptr: tl.tensor,  # None
    grad_loss_ptr: tl.tensor,
    grad_logits_ptr: tl.tensor,
    grad_target_ptr: tl.tensor,
    logits_strides: tl.tuple,
    target_strides: tl.tuple,
    grad_logits_strides: tl.tuple,
    grad_target_strides: tl.tuple,
    row_count: tl.tensor,
    position_count: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    block_index = tl.num_programs(0) - 1 - tl.program_id(0)  # the forward's last rows may still be in L2
    scale *= tl.load(grad_loss_ptr)
    a, b = load_rows(
        logits_ptr, target_ptr, logits_strides, target_strides, block_index, row_count, position_count, TILE, KIND
    )
    grad_a, grad_b = compute_gradients(a, b, accumulate_statistics(a, b, None, KIND), scale, KIND)
    if grad_logits_ptr is not None:
        store_rows(grad_logits_ptr, grad_logits_strides, grad_a, block_index, row_count, position_count, TILE)
    if grad_target_ptr is not None:
        store_rows(grad_target_ptr, grad_target_strides, grad_b, block_index, row_count, position_count, TILE)
