"""The pseudo-label loss on logits [N, K] or [N, K, M] with any strides: its launches."""

import triton
from torch import Tensor

from . import pseudo_label_rows as kernels
from .launcher import Launch, Plan, PlanCache, Tensors, skip_launch
from .reduction import SUM_WARP_COUNT
from .softmax_plans import (
    LOSS_WARP_COUNT,
    Layout,
    choose_backward_tile,
    choose_short_tile,
    get_layout,
    get_options,
    split_long_rows,
)


def _plan_short_rows(layout: Layout, is_soft: bool) -> tuple[Plan, int]:
    tile, warp_count = choose_short_tile(layout)
    program_count = triton.cdiv(layout.row_count, tile.block_rows)
    arguments = *layout.strides, layout.row_count, layout.position_count, 1 / layout.row_count, tile, is_soft
    options = get_options(tile, warp_count)
    return Launch(kernels.short_pseudo_label_forward_kernel, program_count, *arguments, **options), program_count


def _plan_long_rows(layout: Layout, is_soft: bool) -> tuple[Plan, int]:
    split, row_count = split_long_rows(layout), layout.row_count
    launch_statistics = Launch(
        kernels.long_pseudo_label_statistics_kernel,
        split.program_count,
        *split.get_arguments(layout),
        is_soft,
        num_warps=split.warp_count,
    )
    program_count = triton.cdiv(row_count, split.loss_block_rows)
    arguments = row_count, split.split_count, 1 / row_count, split.loss_block_splits, split.loss_block_rows, is_soft
    launch_loss = Launch(kernels.long_pseudo_label_loss_kernel, program_count, *arguments, num_warps=LOSS_WARP_COUNT)

    def run(partial_sums: Tensor, logits: Tensor, target: Tensor, *loss_arguments: Tensor | float | None) -> None:
        statistics = partial_sums.new_empty(split.split_count * 6 * row_count)
        launch_statistics(statistics, logits, target, loss_arguments[-1])
        launch_loss(partial_sums, statistics, *loss_arguments)

    return run, program_count


def _plan_forward(tensors: Tensors, is_soft: bool) -> Plan:
    logits, target, *_, row_state = tensors
    if logits.numel() == 0:
        return lambda loss, mask_rate, *arguments: (loss.zero_(), mask_rate.zero_())  # type: ignore[return-value]
    layout = get_layout((logits, target))
    launch_rows, program_count = (_plan_short_rows if len(row_state) == 1 else _plan_long_rows)(layout, is_soft)
    launch_sum = Launch(
        kernels.pseudo_label_sum_kernel, 1, program_count, 1 / layout.row_count, num_warps=SUM_WARP_COUNT
    )

    def run(loss: Tensor, mask_rate: Tensor, *arguments: Tensor | float | None) -> None:
        partial_sums = loss.new_empty(2 * program_count)
        launch_rows(partial_sums, *arguments)
        launch_sum(partial_sums, loss, mask_rate)

    return run


def _plan_backward(tensors: Tensors, is_soft: bool) -> Plan:
    logits, target, _, row_state, _, grad_logits = tensors
    if logits.numel() == 0:
        return skip_launch
    layout, is_short = get_layout((logits, target, grad_logits)), len(row_state) == 1
    tile, warp_count, program_count = choose_backward_tile(layout, is_short)
    kernel = kernels.short_pseudo_label_backward_kernel if is_short else kernels.long_pseudo_label_backward_kernel
    arguments = *layout.strides, layout.row_count, layout.position_count, 1 / layout.row_count, tile, is_soft
    return Launch(kernel, program_count, *arguments, **get_options(tile, warp_count))


_forward_plans, _backward_plans = PlanCache(_plan_forward), PlanCache(_plan_backward)


def pseudo_label_loss(inputs: Tensors, outputs: Tensors, threshold: float, temperature: float) -> None:
    """(logits, target, weights or None) -> (loss, mask, mask_rate, row_state)"""
    loss, mask, mask_rate, row_state = outputs
    plan = _forward_plans.get_plan((*inputs, *outputs), temperature > 0)
    plan(loss, mask_rate, *inputs, mask, row_state, float(threshold), 1 / (temperature or 1))


def pseudo_label_loss_backward(inputs: Tensors, outputs: Tensors, temperature: float) -> None:
    """(logits, target, weights or None, row_state, grad_loss) -> (grad_logits,)"""
    _backward_plans.get_plan((*inputs, *outputs), temperature > 0)(*inputs, *outputs, 1 / (temperature or 1))
