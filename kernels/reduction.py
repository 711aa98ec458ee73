"""Deterministic sums across programs: each stores a partial sum, and a second launch adds them in a fixed order."""

from typing import Any

import triton
import triton.language as tl

from .launcher import Launch

SUM_WARP_COUNT = 16
SUM_BLOCK_SIZE = tl.constexpr(8192)


@triton.jit
def add_partial_sums(partial_sums_ptr: tl.tensor, partial_count: tl.tensor) -> Any:
    sums = tl.zeros([SUM_BLOCK_SIZE], tl.float32)
    start = tl.zeros([], tl.int32)
    while start < partial_count:
        offsets = start + tl.arange(0, SUM_BLOCK_SIZE)
        sums += tl.load(partial_sums_ptr + offsets, offsets < partial_count, other=0.0)
        start += SUM_BLOCK_SIZE
    return tl.sum(sums)


@triton.jit(do_not_specialize=["partial_count"])
def sum_kernel(partial_sums_ptr: tl.tensor, total_ptr: tl.tensor, partial_count: tl.tensor) -> None:
    tl.store(total_ptr, add_partial_sums(partial_sums_ptr, partial_count))


def sum_over_programs(launch: Launch, program_count: int) -> Any:
    """Returns run(total, *arguments) for a kernel whose first argument receives one float32 for each program."""
    if program_count == 1:
        return launch
    launch_sum = Launch(sum_kernel, 1, program_count, num_warps=SUM_WARP_COUNT)

    def run(total: Any, *arguments: Any) -> None:
        partial_sums = total.new_empty(program_count)
        launch(partial_sums, *arguments)
        launch_sum(partial_sums, total)

    return run
