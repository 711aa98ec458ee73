"""Losses on the softmax of logits [N, K] or [N, K, M] with any strides: their launches."""

import triton
from torch import Tensor

from .launcher import Launch, Plan, PlanCache, Tensors, skip_launch
from .reduction import sum_over_programs
from .softmax_long_rows import long_rows_backward_kernel, long_rows_loss_kernel, long_rows_statistics_kernel
from .softmax_plans import (
    LOSS_WARP_COUNT,
    Layout,
    choose_backward_tile,
    choose_short_tile,
    get_layout,
    get_options,
    split_long_rows,
)
from .softmax_short_rows import short_rows_backward_kernel, short_rows_forward_kernel


def _plan_short_forward(layout: Layout, scale: float, loss_kind: int) -> Plan:
    tile, warp_count = choose_short_tile(layout)
    program_count = triton.cdiv(layout.row_count, tile.block_rows)
    arguments = *layout.strides, layout.row_count, layout.position_count, scale, tile, loss_kind
    launch = Launch(short_rows_forward_kernel, program_count, *arguments, **get_options(tile, warp_count))
    launch_and_sum = sum_over_programs(launch, program_count)
    return lambda logits, target, loss, statistics: launch_and_sum(loss, logits, target)


def _plan_long_forward(layout: Layout, scale: float, loss_kind: int) -> Plan:
    split, row_count = split_long_rows(layout), layout.row_count
    arguments = *split.get_arguments(layout), loss_kind
    launch_statistics = Launch(long_rows_statistics_kernel, split.program_count, *arguments, num_warps=split.warp_count)
    program_count = triton.cdiv(row_count, split.loss_block_rows)
    loss_arguments = row_count, split.split_count, scale, split.loss_block_splits, split.loss_block_rows, loss_kind
    launch_loss = Launch(long_rows_loss_kernel, program_count, *loss_arguments, num_warps=LOSS_WARP_COUNT)
    launch_loss_and_sum = sum_over_programs(launch_loss, program_count)

    def run(logits: Tensor, target: Tensor, loss: Tensor, statistics: Tensor) -> None:
        split_statistics = (
            statistics if split.split_count == 1 else loss.new_empty(split.split_count * statistics.numel())
        )
        launch_statistics(split_statistics, logits, target)
        launch_loss_and_sum(loss, split_statistics, statistics)

    return run


def _plan_forward(tensors: Tensors, loss_kind: int, term_count: int) -> Plan:
    logits, target, _, statistics = tensors
    if logits.numel() == 0:
        return lambda logits, target, loss, statistics: loss.zero_()
    plan_rows = _plan_short_forward if statistics is None else _plan_long_forward
    return plan_rows(get_layout((logits, target)), 1 / term_count, loss_kind)


def _plan_backward(tensors: Tensors, loss_kind: int, term_count: int) -> Plan:
    logits, target, statistics, _, grad_logits, grad_target = tensors
    if logits.numel() == 0:
        return skip_launch
    layout, is_short = get_layout((logits, target, grad_logits, grad_target)), statistics is None
    tile, warp_count, program_count = choose_backward_tile(layout, is_short)
    return Launch(
        short_rows_backward_kernel if is_short else long_rows_backward_kernel,
        program_count,
        *layout.strides,
        layout.row_count,
        layout.position_count,
        1 / term_count,
        tile,
        loss_kind,
        **get_options(tile, warp_count),
    )


_forward_plans, _backward_plans = PlanCache(_plan_forward), PlanCache(_plan_backward)


def softmax_losses(inputs: Tensors, outputs: Tensors, loss_kind: int, term_count: int) -> None:
    """(logits, target or None) -> (loss, statistics). `statistics` is [fields, rows], or None for short rows."""
    logits, target = inputs
    tensors = logits, logits if target is None else target, *outputs
    _forward_plans.get_plan(tensors, loss_kind, term_count)(*tensors)


def softmax_losses_backward(inputs: Tensors, outputs: Tensors, loss_kind: int, term_count: int) -> None:
    """(logits, target or None, statistics or None, grad_loss) -> (grad_logits or None, grad_target or None)"""
    logits, target, statistics, grad_loss = inputs
    tensors = logits, logits if target is None else target, statistics, grad_loss, *outputs
    _backward_plans.get_plan(tensors, loss_kind, term_count)(*tensors)
