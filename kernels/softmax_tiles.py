"""Addresses, loads and stores of tiles of logits.

Logits [N, K, M] have N * M rows of K classes, and `strides` is (sample, class, position). A tile is a tuple of chunks
[classes, rows], so that its number of classes need not be a power of two.
"""

from typing import Any

import triton
import triton.language as tl

from .alignment import align_down
from .softmax_formulas import ENTROPY, INFINITY, MSE_TO_WEIGHTS


@triton.jit
def get_rows(block_index: tl.tensor, row_count: tl.tensor, BLOCK_ROWS: tl.constexpr, ROW_VECTOR: tl.constexpr) -> Any:
    """Row indices [1, BLOCK_ROWS], rounded down to ROW_VECTOR, and their mask.

    Masked rows repeat the block's first, so that loads need no mask.
    """
    first_row = block_index.to(tl.int64) * BLOCK_ROWS
    steps = align_down(tl.arange(0, BLOCK_ROWS)[None, :], ROW_VECTOR)
    row_mask = steps < tl.minimum(row_count - first_row, BLOCK_ROWS).to(tl.int32)
    return first_row + tl.where(row_mask, steps, 0), row_mask


@triton.jit
def get_row_offsets(rows: tl.tensor, position_count: tl.tensor, strides: tl.tuple) -> Any:
    """The offset of each row's first class."""
    return rows // position_count * strides[0] + rows % position_count * strides[2]


@triton.jit
def load_chunks(
    pointers: tl.tensor,
    class_stride: tl.tensor,
    classes: tl.tensor,
    class_limit: tl.tensor,
    CHUNK_SIZE: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    UNMASKED_COUNT: tl.constexpr,
    FILL: tl.constexpr,
) -> Any:
    """Chunk i holds `classes` + i * CHUNK_SIZE. After UNMASKED_COUNT chunks, those from `class_limit` on are FILL."""
    chunks: tl.tuple = ()
    for index in tl.static_range(CHUNK_COUNT):
        if index < UNMASKED_COUNT:
            chunk = tl.load(pointers)
        else:
            chunk = tl.load(pointers, classes < class_limit - index * CHUNK_SIZE, other=FILL)
        chunks += (chunk.to(tl.float32),)
        pointers += tl.cast(class_stride, tl.int64) * CHUNK_SIZE
    return chunks


@triton.jit
def load_logits_and_target(
    logits: tl.tuple,
    target: tl.tuple,
    classes: tl.tensor,
    class_limit: tl.tensor,
    CHUNK_SIZE: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    UNMASKED_COUNT: tl.constexpr,
    KIND: tl.constexpr,
) -> Any:
    """`logits` and `target` are (the first chunk's pointers, the class stride). Padding has no probability."""
    a = load_chunks(logits[0], logits[1], classes, class_limit, CHUNK_SIZE, CHUNK_COUNT, UNMASKED_COUNT, -INFINITY)
    b = a
    if KIND != ENTROPY:
        FILL: tl.constexpr = 0.0 if KIND == MSE_TO_WEIGHTS else -INFINITY
        b = load_chunks(target[0], target[1], classes, class_limit, CHUNK_SIZE, CHUNK_COUNT, UNMASKED_COUNT, FILL)
    return a, b


@triton.jit
def store_chunks(
    destination: tl.tuple,
    chunks: tl.tuple,
    classes: tl.tensor,
    class_limit: tl.tensor,
    row_mask: tl.tensor,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    pointers, class_stride = destination
    for index in tl.static_range(len(chunks)):
        tl.store(pointers, chunks[index], row_mask & (classes < class_limit - index * CHUNK_SIZE))
        pointers += tl.cast(class_stride, tl.int64) * CHUNK_SIZE


@triton.jit
def concatenate_chunks(chunks: tl.tuple, START: tl.constexpr, COUNT: tl.constexpr) -> Any:
    """COUNT chunks from START as one. COUNT is a power of two; the last chunk is repeated as padding."""
    if COUNT == 1:
        result = chunks[START if len(chunks) > START else len(chunks) - 1]
    else:
        low = concatenate_chunks(chunks, START, COUNT // 2)
        high = concatenate_chunks(chunks, START + COUNT // 2, COUNT // 2)
        result = tl.join(low, high).permute(2, 0, 1).reshape(2 * low.shape[0], low.shape[1])
    return result


@triton.jit
def split_chunk(chunk: tl.tensor) -> Any:
    """A tuple with a chunk [1, rows] for each class."""
    if chunk.shape[0] == 1:
        chunks = (chunk,)
    else:
        low, high = chunk.reshape(2, chunk.shape[0] // 2, chunk.shape[1]).permute(1, 2, 0).split()
        chunks = split_chunk(low) + split_chunk(high)
    return chunks
