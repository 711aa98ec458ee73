"""Chooses the tiles for logits [N, K] or [N, K, M] with any strides."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton

from .alignment import POINTER_ALIGNMENT, get_max_vector
from .launcher import MAX_REGISTERS, WARP_SIZE, Tensors

# Short rows. Elements are counted for each thread and tensor.
SHORT_WARP_COUNT = 4
SHORT_ROW_ELEMENTS = 32  # the most, where classes are adjacent in memory
SHORT_PLANE_ELEMENTS = 48  # the most, where they are not
MAX_CHUNK_COUNT = 24  # compile time grows with the square of the number of loads and stores
PLANE_VECTOR_BYTES = 4  # the vector width that is worth splitting the classes across threads
PLANE_MIN_ROWS = 32  # a program gets more warps, up to PLANE_MAX_WARP_COUNT, to hold this many rows
PLANE_MAX_WARP_COUNT = 8
PACKED_MAX_CLASSES = 32  # up to here, rows that 16-byte accesses cannot read are loaded through shared memory
MIN_STORE_BYTES = 64  # chunks with narrower rows are concatenated before they are stored

# Long rows.
LONG_WARP_COUNT = 4
LONG_FORWARD_ELEMENTS = 32  # in each iteration
LONG_BACKWARD_ELEMENTS = 16
LONG_MAX_CHUNK_COUNT = 16
LONG_MIN_ITERATIONS = 4  # a row that gives a program fewer takes fewer warps
LONG_MAX_ITERATIONS = 128  # bounds the rounding error of a thread's running sums
LONG_MIN_PROGRAMS = 1024  # rows are split to reach this many programs
SPLIT_MIN_ITERATIONS = 2
MAX_SPLITS = 1024
LOSS_BLOCK_SIZE = 1024  # splits times rows; at least MAX_SPLITS
LOSS_WARP_COUNT = 8


@dataclass(frozen=True)
class Tile:
    """What a program holds at a time: `chunk_count` chunks of `chunk_size` classes of `block_rows` rows."""

    class_count: int
    chunk_size: int
    chunk_count: int
    block_rows: int
    class_vector: int = 1  # the adjacent classes in one memory access
    row_vector: int = 1  # the adjacent rows in one memory access
    has_adjacent_classes: bool = False
    is_packed: bool = False  # whether the rows have no gaps between them, and each thread takes one
    concatenated_count: int = 1  # if above 1, the chunks are padded to this many and stored as one


class Layout(NamedTuple):
    """The tensors of one launch."""

    row_count: int
    class_count: int
    position_count: int
    strides: list[tuple[int, ...]]  # (sample, class, position) of each tensor
    element_size: int  # the smallest
    max_vector: int  # the most elements in one access that every dtype and base pointer allow

    @property
    def has_adjacent_classes(self) -> bool:
        return all(class_stride == 1 for _, class_stride, _ in self.strides)


def get_layout(tensors: Tensors) -> Layout:
    """An absent tensor gets the strides of the first."""
    tensors = [tensors[0] if tensor is None else tensor for tensor in tensors]
    sample_count, class_count, position_count = (*tensors[0].shape, 1)[:3]
    row_count = sample_count * position_count
    strides = [(*tensor.stride(), 0)[:3] for tensor in tensors]
    if position_count == 1:
        strides = [(sample_stride, class_stride, 0) for sample_stride, class_stride, _ in strides]
    elif all(stride[1] == 1 and stride[0] == position_count * stride[2] for stride in strides):  # channels_last
        position_count, strides = 1, [(position_stride, 1, 0) for _, _, position_stride in strides]
    element_size = min(tensor.element_size() for tensor in tensors)
    return Layout(row_count, class_count, position_count, strides, element_size, get_max_vector(tensors))


def _count_threads_per_row(class_count: int, max_thread_classes: int) -> int:
    return triton.next_power_of_2(triton.cdiv(class_count, max_thread_classes))


def _choose_row_tile(layout: Layout) -> tuple[Tile, int]:
    """For adjacent classes. Few threads share a row, because they reduce through shuffles."""
    class_count = layout.class_count
    vector = math.gcd(layout.max_vector, class_count, *(strides[dim] for strides in layout.strides for dim in (0, 2)))
    threads_per_row = _count_threads_per_row(class_count, min(SHORT_ROW_ELEMENTS, MAX_CHUNK_COUNT * vector))
    is_packed = (
        class_count <= PACKED_MAX_CLASSES
        and vector * layout.element_size < POINTER_ALIGNMENT
        and layout.position_count == 1
        and all(strides[0] == class_count for strides in layout.strides)
    )
    if is_packed:
        vector = threads_per_row = 1
    chunk_size = vector * threads_per_row
    chunk_count = triton.cdiv(class_count, chunk_size)
    is_narrow = is_packed or chunk_size * layout.element_size < MIN_STORE_BYTES
    tile = Tile(
        class_count,
        chunk_size,
        chunk_count,
        block_rows=SHORT_WARP_COUNT * WARP_SIZE // threads_per_row,
        class_vector=vector,
        has_adjacent_classes=True,
        is_packed=is_packed,
        concatenated_count=triton.next_power_of_2(chunk_count) if is_narrow else 1,
    )
    return tile, SHORT_WARP_COUNT


def _choose_plane_tile(layout: Layout) -> tuple[Tile, int]:
    """For classes that are apart in memory. Adjacent threads take adjacent rows."""
    class_count, warp_count, vector = layout.class_count, SHORT_WARP_COUNT, 1
    if all(position_stride == 1 for _, _, position_stride in layout.strides):
        plane_strides = [strides[dim] for strides in layout.strides for dim in (0, 1)]
        vector = math.gcd(layout.max_vector, layout.position_count, *plane_strides)
    while vector * class_count > SHORT_PLANE_ELEMENTS and vector * layout.element_size > PLANE_VECTOR_BYTES:
        vector //= 2
    chunk_size = _count_threads_per_row(class_count, min(SHORT_PLANE_ELEMENTS // vector, MAX_CHUNK_COUNT))
    while warp_count < PLANE_MAX_WARP_COUNT and warp_count * WARP_SIZE * vector < PLANE_MIN_ROWS * chunk_size:
        warp_count *= 2
    chunk_count, block_rows = triton.cdiv(class_count, chunk_size), warp_count * WARP_SIZE * vector // chunk_size
    return Tile(class_count, chunk_size, chunk_count, block_rows, row_vector=vector), warp_count


def choose_short_tile(layout: Layout) -> tuple[Tile, int]:
    """The tile and the number of warps."""
    return _choose_row_tile(layout) if layout.has_adjacent_classes else _choose_plane_tile(layout)


def _choose_long_tile(layout: Layout, element_count: int, min_iterations: int) -> tuple[Tile, int]:
    """The tile and the number of warps, with `element_count` elements for each thread."""
    class_count, warp_count = layout.class_count, LONG_WARP_COUNT
    if not layout.has_adjacent_classes and layout.row_count >= WARP_SIZE:
        return Tile(class_count, 1, min(element_count, LONG_MAX_CHUNK_COUNT), warp_count * WARP_SIZE), warp_count
    vector = 1
    if layout.has_adjacent_classes:
        # Rows may be misaligned, but equally in all tensors.
        differences = [strides[dim] - layout.strides[0][dim] for strides in layout.strides for dim in (0, 2)]
        vector = math.gcd(layout.max_vector, *differences)
    element_count = min(element_count, LONG_MAX_CHUNK_COUNT * vector)
    while warp_count > 1 and warp_count * WARP_SIZE * element_count * min_iterations > class_count:
        warp_count //= 2
    return Tile(class_count, warp_count * WARP_SIZE * vector, element_count // vector, 1, vector), warp_count


def get_options(tile: Tile, warp_count: int) -> dict[str, int | None]:
    return {"num_warps": warp_count, "maxnreg": MAX_REGISTERS if tile.is_packed else None}


class RowSplit(NamedTuple):
    """The forward's division of long rows into ranges of classes, and the block that merges them."""

    tile: Tile
    warp_count: int
    program_count: int
    split_count: int
    split_size: int
    loss_block_splits: int
    loss_block_rows: int

    def get_arguments(self, layout: Layout) -> tuple[Any, ...]:
        return *layout.strides, layout.row_count, layout.position_count, self.split_count, self.split_size, self.tile


def split_long_rows(layout: Layout) -> RowSplit:
    tile, warp_count = _choose_long_tile(layout, LONG_FORWARD_ELEMENTS, LONG_MIN_ITERATIONS)
    block_count, tile_size = triton.cdiv(layout.row_count, tile.block_rows), tile.chunk_size * tile.chunk_count
    tile_count = triton.cdiv(layout.class_count, tile_size)
    iteration_count = min(triton.cdiv(tile_count, triton.cdiv(LONG_MIN_PROGRAMS, block_count)), LONG_MAX_ITERATIONS)
    iteration_count = max(iteration_count, triton.cdiv(tile_count, MAX_SPLITS), SPLIT_MIN_ITERATIONS)
    count, size = triton.cdiv(tile_count, iteration_count), iteration_count * tile_size
    block_splits = triton.next_power_of_2(count)
    return RowSplit(tile, warp_count, block_count * count, count, size, block_splits, LOSS_BLOCK_SIZE // block_splits)


def choose_backward_tile(layout: Layout, is_short: bool) -> tuple[Tile, int, int]:
    """The tile, the number of warps and the number of programs."""
    tile, warp_count = choose_short_tile(layout) if is_short else _choose_long_tile(layout, LONG_BACKWARD_ELEMENTS, 1)
    tile_count = triton.cdiv(layout.class_count, tile.chunk_size * tile.chunk_count)
    return tile, warp_count, triton.cdiv(layout.row_count, tile.block_rows) * tile_count
