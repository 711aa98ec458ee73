"""The cross-entropy against a confident prediction, on chunks in registers (see softmax_formulas.py).

The statistics of a set of classes are (a_max, a_sum, b_max, b_sum, first, second), each [1, rows]:
- For a one-hot target, `first` is the lowest class with the logit b_max, and `second` is its logit in a.
- For a soft target, `first` is the sum of w = exp((b - b_max) / temperature), and `second` that of w * shift_logits(a).

The forward saves a row's state for the backward. Its first field is the label: -1 if the row is not confident, else
its class, or 0 for a soft target. Long rows also have a_max, a_sum, b_max and `first`.
"""

from typing import Any

import triton
import triton.language as tl

from .softmax_formulas import (
    GAP_SCALE,
    INFINITY,
    LOG2_E,
    accumulate_softmax,
    compute_shifted_exp,
    invert_sum,
    shift_logits,
    sum_classes,
)


@triton.jit
def sharpen(b: tl.tensor, b_max: tl.tensor, inverse_temperature: tl.tensor) -> Any:
    return tl.exp2(shift_logits(b, b_max) * (inverse_temperature * (LOG2_E / GAP_SCALE)))


@triton.jit
def weigh_term(weight: tl.tensor, term: tl.tensor) -> Any:
    return tl.where(weight == 0, 0.0, weight * term)


@triton.jit
def rescale_soft_sums(subset: tl.tuple, a_max: tl.tensor, b_max: tl.tensor, inverse_temperature: tl.tensor) -> Any:
    """What a subset of the classes adds to `first` and `second` of a set with these maxima."""
    factor = sharpen(subset[2], b_max, inverse_temperature)
    return factor * subset[4], weigh_term(factor, tl.fma(subset[4], shift_logits(subset[0], a_max), subset[5]))


@triton.jit
def accumulate_statistics(
    a: tl.tuple,
    b: tl.tuple,
    classes: tl.tensor,
    previous: tl.tuple,
    inverse_temperature: tl.tensor,
    CHUNK_SIZE: tl.constexpr,
    IS_SOFT: tl.constexpr,
) -> Any:
    """Chunk i holds `classes` + i * CHUNK_SIZE. `previous` has the statistics of other classes, or is None."""
    if previous is None:
        a_max, a_sum, _ = accumulate_softmax(a, None, None, False)
        b_max, b_sum, _ = accumulate_softmax(b, None, None, False)
    else:
        a_max, a_sum, _ = accumulate_softmax(a, previous[0], previous[1], False)
        b_max, b_sum, _ = accumulate_softmax(b, previous[2], previous[3], False)
    if IS_SOFT:
        weights = [sharpen(chunk, b_max, inverse_temperature) for chunk in b]
        terms: tl.tuple = ()
        for index in tl.static_range(len(a)):
            terms += (weigh_term(weights[index], shift_logits(a[index], a_max)),)
        first, second = sum_classes(weights), sum_classes(terms)
        if previous is not None:
            old_first, old_second = rescale_soft_sums(previous, a_max, b_max, inverse_temperature)
            first, second = first + old_first, second + old_second
    else:
        offsets, label_logits = tl.full(a[0].shape, INFINITY, tl.float32), a[0]
        for index in tl.static_range(len(a) - 1, -1, -1):
            offsets = tl.where(b[index] == b_max, index * CHUNK_SIZE, offsets)
            label_logits = tl.where(b[index] == b_max, a[index], label_logits)
        first, second = select_first_label(offsets + classes.to(tl.float32), label_logits, 0)
        if previous is not None:
            keeps_label = (previous[2] == b_max) & (previous[4] < first)
            first, second = tl.where(keeps_label, previous[4], first), tl.where(keeps_label, previous[5], second)
    return a_max, a_sum, b_max, b_sum, first, second


@triton.jit
def select_first_label(labels: tl.tensor, label_logits: tl.tensor, AXIS: tl.constexpr) -> Any:
    label = tl.min(labels, AXIS, keep_dims=True)
    return label, tl.max(tl.where(labels == label, label_logits, -INFINITY), AXIS, keep_dims=True)


@triton.jit
def merge_statistics(
    subsets: tl.tuple, inverse_temperature: tl.tensor, AXIS: tl.constexpr, IS_SOFT: tl.constexpr
) -> Any:
    """The statistics of the union of the subsets along AXIS."""
    a_max, b_max = tl.max(subsets[0], AXIS, keep_dims=True), tl.max(subsets[2], AXIS, keep_dims=True)
    a_sum = tl.sum(subsets[1] * compute_shifted_exp(subsets[0], a_max), AXIS, keep_dims=True)
    b_sum = tl.sum(subsets[3] * compute_shifted_exp(subsets[2], b_max), AXIS, keep_dims=True)
    if IS_SOFT:
        first, second = rescale_soft_sums(subsets, a_max, b_max, inverse_temperature)
        first, second = tl.sum(first, AXIS, keep_dims=True), tl.sum(second, AXIS, keep_dims=True)
    else:
        first, second = select_first_label(tl.where(subsets[2] == b_max, subsets[4], INFINITY), subsets[5], AXIS)
    return a_max, a_sum, b_max, b_sum, first, second


@triton.jit
def finish_rows(
    pointers: tl.tuple,
    statistics: tl.tuple,
    rows: tl.tensor,
    row_mask: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    IS_SOFT: tl.constexpr,
) -> None:
    """Stores each row's mask and label, and this program's sums of the losses and the mask, times `scale`.

    `pointers` are those of the partial sums [2, programs], the weights (or None), the mask and the labels.
    """
    a_max, a_sum, _, b_sum, first, second = statistics
    is_confident = (b_sum > 0) & (tl.div_rn(tl.full(b_sum.shape, 1, tl.float32), b_sum) >= threshold) & row_mask
    tl.store(pointers[2] + rows, is_confident.to(tl.uint8), row_mask)
    tl.store(pointers[3] + rows, tl.where(is_confident, 0.0 if IS_SOFT else first, -1.0), row_mask)
    mean_gap = second * invert_sum(first) if IS_SOFT else shift_logits(second, a_max)
    losses = tl.fma(mean_gap, -scale * (1 / GAP_SCALE), tl.log(a_sum) * scale)
    if pointers[1] is not None:
        losses *= tl.load(pointers[1] + rows, row_mask)
    partial_sums_ptr = pointers[0] + tl.program_id(0)
    tl.store(partial_sums_ptr, tl.sum(tl.sum(tl.where(is_confident, losses, 0.0), 1), 0))
    tl.store(partial_sums_ptr + tl.num_programs(0), tl.sum(tl.sum(is_confident.to(tl.float32), 1), 0))


@triton.jit
def compute_gradients(
    a: tl.tuple,
    b: tl.tuple,
    classes: tl.tensor,
    row_state: tl.tuple,
    gain: tl.tensor,
    inverse_temperature: tl.tensor,
    CHUNK_SIZE: tl.constexpr,
    IS_SOFT: tl.constexpr,
) -> Any:
    label, a_max, a_sum, b_max, sharpened_sum = row_state
    q_gain = tl.where(a_sum > 0, gain / a_sum, float("nan"))
    label_offset = label - classes.to(tl.float32)
    gradients: tl.tuple = ()
    for index in tl.static_range(len(a)):
        if IS_SOFT:
            target_term = sharpen(b[index], b_max, inverse_temperature) * (gain * invert_sum(sharpened_sum))
        else:
            target_term = tl.where(label_offset == index * CHUNK_SIZE, gain, 0.0)
        gradient = tl.fma(compute_shifted_exp(a[index], a_max), q_gain, -target_term)
        gradients += (tl.where(label < 0, 0.0, gradient),)
    return gradients
