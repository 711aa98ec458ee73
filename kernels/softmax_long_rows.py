"""Softmax losses on rows that do not fit in registers. The forward saves statistics, and the backward is elementwise.

A program takes a range of the classes of `block_rows` rows. Either each thread has its own row, or all threads share
one row. In the second case, each keeps its own statistics until the end, and the row has a body that is aligned for
vector accesses, between edges of fewer than `class_vector` classes each.

Statistics are stored as [splits, fields, rows].
"""

from typing import Any

import triton
import triton.language as tl

from .alignment import align_down, split_span
from .softmax_formulas import (
    KL,
    LOWEST,
    accumulate_statistics,
    compute_gradients,
    compute_loss,
    merge_statistics,
)
from .softmax_tiles import get_row_offsets, get_rows, load_logits_and_target, store_chunks


@triton.jit
def create_empty_statistics(COLUMN_COUNT: tl.constexpr, KIND: tl.constexpr) -> Any:
    lowest, zero = tl.full([1, COLUMN_COUNT], LOWEST, tl.float32), tl.zeros([1, COLUMN_COUNT], tl.float32)
    return lowest, zero, lowest, zero, (zero,) if KIND <= KL else (zero, zero, zero, zero, zero)


@triton.jit
def store_fields(pointers: tl.tensor, fields: tl.tuple, row_count: tl.tensor, mask: tl.tensor) -> None:
    for index in tl.static_range(len(fields)):
        tl.store(pointers, fields[index], mask)
        pointers += row_count


@triton.jit
def load_fields(pointers: tl.tensor, row_count: tl.tensor, COUNT: tl.constexpr) -> Any:
    fields: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        fields += (tl.load(pointers),)
        pointers += row_count
    return fields


@triton.jit
def store_statistics(pointers: tl.tensor, statistics: tl.tuple, row_count: tl.tensor, mask: tl.tensor) -> None:
    store_fields(pointers, statistics[:4], row_count, mask)
    store_fields(pointers + 4 * tl.cast(row_count, tl.int64), statistics[4], row_count, mask)


@triton.jit
def load_statistics(pointers: tl.tensor, row_count: tl.tensor, KIND: tl.constexpr) -> Any:
    fields = load_fields(pointers, row_count, 5 if KIND <= KL else 9)
    return fields[0], fields[1], fields[2], fields[3], fields[4:]


@triton.jit
def get_chunk_classes(TILE: tl.constexpr) -> Any:
    """The classes of a row's first chunk, with a column for each thread that shares the row."""
    threads = tl.arange(0, TILE.chunk_size // TILE.class_vector)
    return tl.arange(0, TILE.class_vector)[:, None] + threads[None, :] * TILE.class_vector


@triton.jit
def split_row(rows: tl.tensor, position_count: tl.tensor, strides: tl.tuple, TILE: tl.constexpr) -> Any:
    """The body's first class and size, and the edges' classes. All tensors have the same misalignment."""
    if TILE.class_vector == 1:
        body_start, body_size, edge_classes = 0, TILE.class_count, 0
    else:
        threads = tl.arange(0, TILE.chunk_size // TILE.class_vector)[None, :]
        row_offset = get_row_offsets(rows, position_count, strides)
        body_start, body_size, edge_classes = split_span(row_offset, TILE.class_count, threads, TILE.class_vector)
    return body_start, body_size, edge_classes


@triton.jit
def locate_classes(
    base_ptr: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    position_count: tl.tensor,
    first_class: tl.tensor,
    classes: tl.tensor,
    ALIGNMENT: tl.constexpr,
) -> Any:
    """The pointers of `first_class` + `classes`, and the class stride."""
    start = get_row_offsets(rows, position_count, strides) + tl.cast(first_class, tl.int64) * strides[1]
    return base_ptr + align_down(start, ALIGNMENT) + classes.to(tl.int64) * strides[1], strides[1]


@triton.jit(do_not_specialize=["row_count", "split_count", "split_size"])
def long_rows_statistics_kernel(
    statistics_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    logits_strides: tl.tuple,
    target_strides: tl.tuple,
    row_count: tl.tensor,
    position_count: tl.tensor,
    split_count: tl.tensor,
    split_size: tl.tensor,
    TILE: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    VECTOR: tl.constexpr = TILE.class_vector
    split_index = tl.program_id(0) % split_count
    rows, row_mask = get_rows(tl.program_id(0) // split_count, row_count, TILE.block_rows, 1)
    body_start, body_size, edge_classes = split_row(rows, position_count, logits_strides, TILE)
    statistics = create_empty_statistics(TILE.block_rows * TILE.chunk_size // VECTOR, KIND)
    classes = get_chunk_classes(TILE)
    start = align_down(split_index * split_size, VECTOR)
    end = tl.minimum(start + split_size, TILE.class_count)
    while start < end:
        logits = locate_classes(logits_ptr, logits_strides, rows, position_count, body_start, start + classes, VECTOR)
        target = locate_classes(target_ptr, target_strides, rows, position_count, body_start, start + classes, VECTOR)
        a, b = load_logits_and_target(
            logits, target, classes, body_size - start, TILE.chunk_size, TILE.chunk_count, 0, KIND
        )
        statistics = accumulate_statistics(a, b, statistics, KIND)
        start += TILE.chunk_size * TILE.chunk_count
    if VECTOR > 1:
        logits = locate_classes(logits_ptr, logits_strides, rows, position_count, 0, edge_classes, 1)
        target = locate_classes(target_ptr, target_strides, rows, position_count, 0, edge_classes, 1)
        edge_limit = tl.where(split_index == 0, TILE.class_count, 0)
        a, b = load_logits_and_target(logits, target, edge_classes, edge_limit, 0, 1, 0, KIND)
        statistics = accumulate_statistics(a, b, statistics, KIND)
    if TILE.block_rows == 1:
        statistics = merge_statistics(statistics, 1, KIND)
    split_offset = split_index.to(tl.int64) * (4 + len(statistics[4])) * row_count
    store_statistics(statistics_ptr + split_offset + rows, statistics, row_count, row_mask)


@triton.jit(do_not_specialize=["row_count", "split_count"])
def long_rows_loss_kernel(
    partial_losses_ptr: tl.tensor,
    split_statistics_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    row_count: tl.tensor,
    split_count: tl.tensor,
    scale: tl.tensor,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """Merges the splits of each row into `statistics_ptr` if there are several, and sums the rows' losses."""
    rows, row_mask = get_rows(tl.program_id(0), row_count, BLOCK_ROWS, 1)
    splits = tl.arange(0, BLOCK_SPLITS)[:, None]
    split_offsets = tl.minimum(splits, split_count - 1).to(tl.int64) * (5 if KIND <= KL else 9) * row_count
    statistics = load_statistics(split_statistics_ptr + split_offsets + rows, row_count, KIND)
    if BLOCK_SPLITS > 1:
        # Padding repeats the last split, with no mass.
        a_max, a_sum, b_max, b_sum, moments = statistics
        split_mask = splits < split_count
        a_sum, b_sum = tl.where(split_mask, a_sum, 0.0), tl.where(split_mask, b_sum, 0.0)
        moments = [tl.where(split_mask, moment, 0.0) for moment in moments]
        statistics = merge_statistics((a_max, a_sum, b_max, b_sum, moments), 0, KIND)
        store_statistics(statistics_ptr + rows, statistics, row_count, row_mask)
    losses = tl.where(row_mask, compute_loss(statistics, scale, KIND), 0.0)
    tl.store(partial_losses_ptr + tl.program_id(0), tl.sum(tl.sum(losses, 1), 0))


@triton.jit
def get_backward_tile(row_count: tl.tensor, TILE: tl.constexpr) -> Any:
    """This program's rows, their mask, and its first class within their bodies."""
    TILE_SIZE: tl.constexpr = TILE.chunk_size * TILE.chunk_count
    TILE_COUNT: tl.constexpr = (TILE.class_count + TILE_SIZE - 1) // TILE_SIZE
    program_index = tl.num_programs(0) - 1 - tl.program_id(0)  # the forward's last rows may still be in L2
    if TILE.block_rows == 1:  # scalars, so that each thread loads the statistics once
        rows, row_mask = (program_index // TILE_COUNT).to(tl.int64), tl.full([1, 1], True, tl.int1)
    else:
        rows, row_mask = get_rows(program_index // TILE_COUNT, row_count, TILE.block_rows, 1)
    return rows, row_mask, program_index % TILE_COUNT * TILE_SIZE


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
    statistics: tl.tuple,
    scale: tl.tensor,
    ALIGNMENT: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    KIND: tl.constexpr,
    grad_logits_ptr: tl.tensor,
    grad_target_ptr: tl.tensor,
) -> None:
    """`strides` are those of the logits, the target and their gradients; `base_ptrs` are those of the first two."""
    logits = locate_classes(base_ptrs[0], strides[0], rows, position_count, first_class, classes, ALIGNMENT)
    target = locate_classes(base_ptrs[1], strides[1], rows, position_count, first_class, classes, ALIGNMENT)
    a, b = load_logits_and_target(logits, target, classes, class_limit, CHUNK_SIZE, CHUNK_COUNT, 0, KIND)
    grad_a, grad_b = compute_gradients(a, b, statistics, scale, KIND)
    if grad_logits_ptr is not None:
        destination = locate_classes(grad_logits_ptr, strides[2], rows, position_count, first_class, classes, ALIGNMENT)
        store_chunks(destination, grad_a, classes, class_limit, row_mask, CHUNK_SIZE)
    if grad_target_ptr is not None:
        destination = locate_classes(grad_target_ptr, strides[3], rows, position_count, first_class, classes, ALIGNMENT)
        store_chunks(destination, grad_b, classes, class_limit, row_mask, CHUNK_SIZE)


@triton.jit(do_not_specialize=["row_count"])
def long_rows_backward_kernel(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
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
    rows, row_mask, start = get_backward_tile(row_count, TILE)
    body_start, body_size, edge_classes = split_row(rows, position_count, logits_strides, TILE)
    statistics = load_statistics(statistics_ptr + rows, row_count, KIND)
    scale *= tl.load(grad_loss_ptr)
    base_ptrs = logits_ptr, target_ptr
    strides = logits_strides, target_strides, grad_logits_strides, grad_target_strides
    differentiate_classes(
        base_ptrs, strides, rows, row_mask, position_count, body_start, start + get_chunk_classes(TILE), body_size,
        statistics, scale, TILE.class_vector, TILE.chunk_size, TILE.chunk_count, KIND, grad_logits_ptr, grad_target_ptr,
    )  # fmt: skip
    if TILE.class_vector > 1:  # noqa: SIM102 (decided at compile time)
        if start == 0:
            differentiate_classes(
                base_ptrs, strides, rows, row_mask, position_count, 0, edge_classes, TILE.class_count,
                statistics, scale, 1, 0, 1, KIND, grad_logits_ptr, grad_target_ptr,
            )  # fmt: skip
