"""The softmax losses and their gradients, on values in registers.

`a` holds the prediction's logits and `b` the target's; q and p are their probabilities. The entropy has b = a, and
MSE_TO_WEIGHTS has non-negative weights in b. Each is a tuple of float32 chunks [classes, rows].

The statistics of a set of classes are (a_max, a_sum, b_max, b_sum, moments), each [1, rows]:
- The sums are of exp(logit - max). For weights, b_max is 0 and b_sum is their sum.
- For KL and the entropy, the one moment is the sum of exp(b - b_max) * gap (see `compute_gap`).
- For the MSE, with d = q - p normalized within the set, they are the sums of d * d, d * q, d * p, q * q and p * p.
  Expanding d * d instead would cancel where q is close to p.
Statistics of disjoint sets merge, so that a row of any length is read once.
"""

from typing import Any

import triton
import triton.language as tl

# In the order of the losses in pyccr/reference/softmax_losses.py.
ENTROPY, KL, MSE, MSE_TO_WEIGHTS = (tl.constexpr(kind) for kind in range(4))

INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-(2 - 2.0**-23) * 2.0**127)  # the lower bound of a maximum, so that -inf - max is not NaN
SMALLEST_NORMAL = tl.constexpr(2.0**-126)
LOG2_E = tl.constexpr(1.4426950408889634)
FMA_GROUP_SIZE = tl.constexpr(4)  # products accumulate sequentially in groups of this size
GAP_SCALE = tl.constexpr(2.0**-32)  # keeps a sum of 2^30 gaps between finite logits finite


@triton.jit
def shift_logits(logits: tl.tensor, maximum: tl.tensor) -> Any:
    """GAP_SCALE * (logits - maximum), which unlike the difference cannot overflow."""
    return tl.fma(logits, GAP_SCALE, -GAP_SCALE * maximum)


@triton.jit
def compute_shifted_exp(logits: tl.tensor, maximum: tl.tensor) -> Any:
    return tl.exp2(shift_logits(logits, maximum) * (LOG2_E / GAP_SCALE))


@triton.jit
def invert_sum(total: tl.tensor) -> Any:
    """Finite for a sum of 0, so that the probabilities of a set of masked classes are 0."""
    return 1 / tl.where(total < SMALLEST_NORMAL, SMALLEST_NORMAL, total)


@triton.jit
def compute_gap(a: tl.tensor, a_max: tl.tensor, b: tl.tensor, b_max: tl.tensor, KIND: tl.constexpr) -> Any:
    """GAP_SCALE times (b - b_max) - (a - a_max) for KL, and times -(a - a_max) for the entropy.

    It is finite where b is -inf, and +inf where only a is.
    """
    gap = (shift_logits(b, b_max) if KIND == KL else 0.0) - shift_logits(a, a_max)
    return tl.where(b == -INFINITY, 0.0, gap)


@triton.jit
def sum_classes(chunks: tl.tuple) -> Any:
    """Pairwise, because each addition to a dominant term rounds, and the MSE's gradient amplifies that error."""
    if len(chunks) == 1:
        total = tl.sum(chunks[0], 0, keep_dims=True)
    else:
        pair_sums = chunks[len(chunks) // 2 * 2 :]
        for index in tl.static_range(len(chunks) // 2):
            pair_sums += (chunks[2 * index] + chunks[2 * index + 1],)
        total = sum_classes(pair_sums)
    return total


@triton.jit
def sum_products(x: tl.tuple, y: tl.tuple) -> Any:
    group_sums: tl.tuple = ()
    for index in tl.static_range(len(x)):
        if index % FMA_GROUP_SIZE.value == 0:
            group_sums = (x[index] * y[index],) + group_sums  # noqa: RUF005 (Triton has no starred expressions)
        else:
            group_sums = (tl.fma(x[index], y[index], group_sums[0]),) + group_sums[1:]  # noqa: RUF005
    return sum_classes(group_sums)


@triton.jit
def accumulate_softmax(chunks: tl.tuple, old_max: tl.tensor, old_sum: tl.tensor, ARE_WEIGHTS: tl.constexpr) -> Any:
    """The maximum and the sum of the chunks and any earlier classes, and the chunks' unnormalized probabilities."""
    if ARE_WEIGHTS:
        maximum = tl.zeros([1, chunks[0].shape[1]], tl.float32)
        weights = chunks
    else:
        maximum = chunks[0]
        for index in tl.static_range(1, len(chunks)):
            maximum = tl.maximum(maximum, chunks[index])
        maximum = tl.maximum(tl.max(maximum, 0, keep_dims=True), LOWEST if old_max is None else old_max)
        weights = [compute_shifted_exp(chunk, maximum) for chunk in chunks]
    total = sum_classes(weights)
    if old_sum is not None:
        total = tl.fma(old_sum, compute_shifted_exp(old_max, maximum), total)
    return maximum, total, weights


@triton.jit
def compute_mass_fraction(old_max: tl.tensor, old_sum: tl.tensor, maximum: tl.tensor, total: tl.tensor) -> Any:
    """The probability of a subset of the classes. Exactly 1 if it holds all the mass, so that no error accumulates."""
    mass = old_sum * compute_shifted_exp(old_max, maximum)
    return tl.where(mass == total, 1.0, mass * invert_sum(total))


@triton.jit
def rescale_moments(
    subset: tl.tuple, a_max: tl.tensor, a_sum: tl.tensor, b_max: tl.tensor, b_sum: tl.tensor, KIND: tl.constexpr
) -> Any:
    """The terms that a subset of the classes adds to the moments of a set with these maxima and sums."""
    old_a_max, old_a_sum, old_b_max, old_b_sum, old_moments = subset
    if KIND <= KL:
        gap_sum = tl.fma(old_b_sum, compute_gap(old_a_max, a_max, old_b_max, b_max, KIND), old_moments[0])
        moments = (gap_sum * compute_shifted_exp(old_b_max, b_max),)
    else:
        # The new d is shared * d + q_excess * q - p_excess * p, where one excess is 0.
        q_mass = compute_mass_fraction(old_a_max, old_a_sum, a_max, a_sum)
        p_mass = compute_mass_fraction(old_b_max, old_b_sum, b_max, b_sum)
        shared = tl.minimum(q_mass, p_mass)
        q_excess, p_excess = q_mass - shared, p_mass - shared
        dd, dq, dp, qq, pp = old_moments
        qp = tl.where(qq < pp, qq - dq, pp + dp)
        new_d_old_d = tl.fma(shared, dd, q_excess * dq - p_excess * dp)
        new_d_old_q = tl.fma(shared, dq, q_excess * qq - p_excess * qp)
        new_d_old_p = tl.fma(shared, dp, q_excess * qp - p_excess * pp)
        moments = (  # type: ignore[assignment]
            tl.fma(shared, new_d_old_d, q_excess * new_d_old_q - p_excess * new_d_old_p),
            q_mass * new_d_old_q,
            p_mass * new_d_old_p,
            q_mass * q_mass * qq,
            p_mass * p_mass * pp,
        )
    return moments


@triton.jit
def accumulate_statistics(a: tl.tuple, b: tl.tuple, previous: tl.tuple, KIND: tl.constexpr) -> Any:
    """The statistics of the classes in a and b, together with those of `previous` unless that is None."""
    if previous is None:
        a_max, a_sum, a_weights = accumulate_softmax(a, None, None, False)
    else:
        a_max, a_sum, a_weights = accumulate_softmax(a, previous[0], previous[1], False)
    if KIND == ENTROPY:
        b_max, b_sum, b_weights = a_max, a_sum, a_weights
    elif previous is None:
        b_max, b_sum, b_weights = accumulate_softmax(b, None, None, KIND == MSE_TO_WEIGHTS)
    else:
        b_max, b_sum, b_weights = accumulate_softmax(b, previous[2], previous[3], KIND == MSE_TO_WEIGHTS)
    moments: tl.tuple = ()
    if KIND <= KL:
        gaps: tl.tuple = ()
        for index in tl.static_range(len(a)):
            gaps += (compute_gap(a[index], a_max, b[index], b_max, KIND),)
        moments = (sum_products(b_weights, gaps),)
    else:
        a_scale, b_scale = invert_sum(a_sum), invert_sum(b_sum)
        q, p = [weight * a_scale for weight in a_weights], [weight * b_scale for weight in b_weights]
        d: tl.tuple = ()
        for index in tl.static_range(len(a)):
            d += (q[index] - p[index],)
        moments = sum_products(d, d), sum_products(d, q), sum_products(d, p), sum_products(q, q), sum_products(p, p)
    if previous is not None:
        old_moments = rescale_moments(previous, a_max, a_sum, b_max, b_sum, KIND)
        new_moments, moments = moments, ()
        for index in tl.static_range(len(old_moments)):
            moments += (old_moments[index] + new_moments[index],)
    return a_max, a_sum, b_max, b_sum, moments


@triton.jit
def merge_statistics(subsets: tl.tuple, AXIS: tl.constexpr, KIND: tl.constexpr) -> Any:
    """The statistics of the union of the subsets along AXIS."""
    a_max, b_max = tl.max(subsets[0], AXIS, keep_dims=True), tl.max(subsets[2], AXIS, keep_dims=True)
    a_sum = tl.sum(subsets[1] * compute_shifted_exp(subsets[0], a_max), AXIS, keep_dims=True)
    b_sum = tl.sum(subsets[3] * compute_shifted_exp(subsets[2], b_max), AXIS, keep_dims=True)
    terms = rescale_moments(subsets, a_max, a_sum, b_max, b_sum, KIND)
    return a_max, a_sum, b_max, b_sum, [tl.sum(term, AXIS, keep_dims=True) for term in terms]


@triton.jit
def compute_row_scale(statistics: tl.tuple, scale: tl.tensor, KIND: tl.constexpr) -> Any:
    """`scale`, or NaN for a row with NaN, +inf or no finite logit, or 0 for a row whose weights are all 0."""
    _, a_sum, _, b_sum, _ = statistics
    if KIND == MSE_TO_WEIGHTS:
        row_scale = tl.where(a_sum > 0, tl.where(b_sum == 0, 0.0, scale), float("nan"))
    else:
        row_scale = tl.where((a_sum > 0) & (b_sum > 0), scale, float("nan"))
    return row_scale


@triton.jit
def compute_mean_gap(statistics: tl.tuple) -> Any:
    """Under p. In a valid row, the moment is NaN only if an infinite gap met a weight that underflowed to 0."""
    gap_sum = statistics[4][0]
    return tl.where(gap_sum == gap_sum, gap_sum * invert_sum(statistics[3]), INFINITY)


@triton.jit
def compute_loss(statistics: tl.tuple, scale: tl.tensor, KIND: tl.constexpr) -> Any:
    """Each row's loss times `scale`, which applies first because only the mean over the rows may be finite."""
    _, a_sum, _, b_sum, moments = statistics
    row_scale = compute_row_scale(statistics, scale, KIND)
    if KIND <= KL:
        log_ratio = tl.log(a_sum)
        if KIND == KL:
            log_ratio -= tl.log(b_sum)
        loss = tl.fma(compute_mean_gap(statistics), row_scale * (1 / GAP_SCALE), log_ratio * row_scale)
    else:
        loss = moments[0] * row_scale
    return loss


@triton.jit
def compute_gradients(a: tl.tuple, b: tl.tuple, statistics: tl.tuple, scale: tl.tensor, KIND: tl.constexpr) -> Any:
    """The gradients of `compute_loss` for a and b. The compiler drops the one that is not stored."""
    a_max, a_sum, b_max, b_sum, moments = statistics
    a_scale, b_scale = invert_sum(a_sum), invert_sum(b_sum)
    row_scale = compute_row_scale(statistics, scale, KIND)
    mean_gap = compute_mean_gap(statistics) if KIND <= KL else None
    grad_a: tl.tuple = ()
    grad_b: tl.tuple = ()
    for index in tl.static_range(len(a)):
        q = compute_shifted_exp(a[index], a_max) * a_scale
        p = q  # for the entropy; saved statistics would hide the equality from the compiler
        if KIND != ENTROPY:
            p = (b[index] if KIND == MSE_TO_WEIGHTS else compute_shifted_exp(b[index], b_max)) * b_scale
        if KIND <= KL:
            centered_gap = compute_gap(a[index], a_max, b[index], b_max, KIND) - mean_gap
            grad_b += (p * centered_gap * (row_scale * (1 / GAP_SCALE)),)
            grad_a += (grad_b[index] if KIND == ENTROPY else (q - p) * row_scale,)
        else:
            grad_a += (q * (q - p - moments[1]) * (2 * row_scale),)
            grad_b += (p * (q - p - moments[2]) * (-2 * row_scale),)
    return grad_a, grad_b
