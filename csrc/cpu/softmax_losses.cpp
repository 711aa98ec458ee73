// Each task loads a stripe of rows, and evaluates a loss on one group of rows at a time.
#include "softmax_losses.h"

#include "cpu/softmax.h"

namespace pyccr {
namespace {

// Each loss has compute_half_loss() of a row, and store_gradients(), which stores `factor` times them in grad_logits
// and, if it has data, grad_target. Those may overwrite the logits.
// q is the prediction and p the target.

struct Entropy {
  const RowGroup& rows;
  const Softmax q;
  const Vec mean_shifted_logit =
      rows.sum_terms([&](int64_t v) { return q.weights[v] * get_shifted_logit(v); }) * q.scale;

  PYCCR_INLINE Vec get_shifted_logit(int64_t v) const {
    return max_lanes(q.logits[v] - q.row_max, broadcast(kLowest));
  }  // 0 log 0 = 0

  PYCCR_INLINE Vec compute_half_loss() const { return (compute_log(q.total) - mean_shifted_logit) * 0.5f; }

  PYCCR_INLINE void store_gradients(float factor, VectorWriter grad_logits, VectorWriter) const {
    const Vec gain = q.scale * factor;
    rows.for_each_last_first([&](int64_t v) {
      grad_logits.store_vector(v, q.weights[v] * (mean_shifted_logit - get_shifted_logit(v)) * gain);
    });
  }
};

struct KL {
  const RowGroup& rows;
  const Softmax q, p;

  // Half of p log(p / q), less the normalizers' share and `center`. Infinite where q alone masks a class.
  PYCCR_INLINE Vec compute_term(int64_t v, Vec center) const {
    const Vec finite = p.get_probability(v) * (p.get_half_shifted_logit(v) - q.get_half_shifted_logit(v) - center);
    return p.logits[v] == -kInfinity ? 0 : q.logits[v] == -kInfinity ? kInfinity : finite;
  }

  PYCCR_INLINE Vec compute_mean_term() const {
    return rows.sum_terms([&](int64_t v) { return compute_term(v, Vec{}); });
  }

  PYCCR_INLINE Vec compute_half_loss() const { return compute_mean_term() + compute_log(q.total / p.total) * 0.5f; }

  PYCCR_INLINE void store_gradients(float factor, VectorWriter grad_logits, VectorWriter grad_target) const {
    const Vec center = grad_target.data ? compute_mean_term() : Vec{};
    const Vec nan_or_zero =
        (q.total - q.total) + (p.total - p.total) + (center - center);  // NaN unless the loss is finite
    rows.for_each_last_first([&](int64_t v) {
      if (grad_target.data) grad_target.store_vector(v, compute_term(v, center) * (2 * factor) + nan_or_zero);
      grad_logits.store_vector(v, (q.get_probability(v) - p.get_probability(v)) * factor);
    });
  }
};

struct MSE {
  const RowGroup& rows;
  const Softmax q, p;
  const Vec is_counted = p.total == 0 ? 0 : broadcast(1);  // a target without any weight adds no loss
  const Vec ratio = p.total == 0 ? 0 : q.total / p.total;  // exactly 1 for equal rows

  // q - p, over q.scale.
  PYCCR_INLINE Vec compute_difference(int64_t v) const { return q.weights[v] - p.weights[v] * ratio; }

  PYCCR_INLINE Vec compute_half_loss() const {
    return rows.sum_terms([&](int64_t v) { return compute_difference(v) * compute_difference(v); }) *
           (q.scale * q.scale * is_counted * 0.5f);
  }

  PYCCR_INLINE Vec compute_mean_difference(const Softmax& side) const {
    return rows.sum_terms([&](int64_t v) { return side.weights[v] * compute_difference(v); }) * side.scale;
  }

  PYCCR_INLINE void store_gradients(float factor, VectorWriter grad_logits, VectorWriter grad_target) const {
    const Vec expectation_q = compute_mean_difference(q),
              expectation_p = grad_target.data ? compute_mean_difference(p) : Vec{};
    const Vec common_gain = is_counted * q.scale * (2 * factor), q_gain = common_gain * q.scale,
              p_gain = common_gain * p.scale;
    rows.for_each_last_first([&](int64_t v) {
      const Vec d = compute_difference(v);
      if (grad_target.data) grad_target.store_vector(v, p.weights[v] * (expectation_p - d) * p_gain);
      grad_logits.store_vector(v, q.weights[v] * (d - expectation_q) * q_gain);
    });
  }
};

struct LossTasks : RowTasks {
  const SoftmaxLossParams& params;
  const LaunchOptions options;

  // Calls body(task, loss, grad_logits, grad_target) on each group of rows, and writes what it stores there to the
  // gradients, if any.
  template <class Body>
  void for_each_row_group(const Tensor* q_gradient, const Tensor* p_gradient, Body body) const {
    parallel_for(count, select_thread_count(options, 4 * logits.numel), [&](int64_t task) {
      static thread_local ScratchBuffer scratch;
      const LossKind loss_kind = params.loss_kind;
      const RowStripe stripe = get_stripe(task);
      Vec* const q_memory = scratch.reserve<Vec>(2 * stripe.count_vectors() + 2 * stripe.first.count_vectors());
      Vec *const p_memory = q_memory + stripe.count_vectors(), *const weights = p_memory + stripe.count_vectors();
      stripe.transfer_rows<true>(logits, q_memory);
      if (loss_kind != LossKind::kEntropy) stripe.transfer_rows<true>(*params.target, p_memory);
      stripe.for_each_group([&](const RowGroup& group, int64_t offset) {
        const auto prefetch_logits = group.make_prefetcher(logits, stripe.count);
        const auto prefetch_gradient =
            group.make_prefetcher(q_gradient ? *q_gradient : logits, group.is_in_place(logits) ? 1 : 0);
        const auto prefetch_both = [=](int64_t v) {
          prefetch_logits(v);
          if (q_gradient) prefetch_gradient(v);
        };
        const VectorWriter grad_logits = group.make_writer(q_gradient, q_memory + offset);
        const VectorWriter grad_target = p_gradient ? group.make_writer(p_gradient, p_memory + offset) : VectorWriter{};
        const bool overwrites =
            loss_kind >= LossKind::kMSE && !group.is_in_place(logits);  // saves cache; MSE needs no logits
        Softmax q(group, logits, q_memory + offset, overwrites ? q_memory + offset : weights);
        if (loss_kind == LossKind::kEntropy) {
          q.compute_weights(group, true, prefetch_both);
          return body(task, Entropy{group, q}, grad_logits, grad_target);
        }
        // Both maxima come before any exponential, so that one side's arithmetic hides the other's latencies.
        Softmax p(group, *params.target, p_memory + offset,
                  overwrites ? p_memory + offset : weights + group.count_vectors());
        q.compute_weights(group, true, prefetch_both);
        p.compute_weights(group, loss_kind != LossKind::kMSEToWeights,
                          group.make_prefetcher(*params.target, stripe.count));
        loss_kind == LossKind::kKL ? body(task, KL{group, q, p}, grad_logits, grad_target)
                                   : body(task, MSE{group, q, p}, grad_logits, grad_target);
      });
      if (q_gradient) stripe.transfer_rows<false>(*q_gradient, q_memory);
      if (p_gradient) stripe.transfer_rows<false>(*p_gradient, p_memory);
    });
  }
};

}  // namespace

void softmax_losses(const SoftmaxLossParams& params, float* mean_loss, LaunchOptions options) {
  const LossTasks tasks{{params.logits}, params, options};
  struct alignas(64) Sum {  // a cache line each, so that threads share none
    double half_loss = 0;
  };
  std::vector<Sum> sums(tasks.count);
  tasks.for_each_row_group(nullptr, nullptr, [&](int64_t task, const auto& loss, VectorWriter, VectorWriter) {
    const Vec half_losses = loss.compute_half_loss();
    double sum = 0;
    for (int lane = 0; lane < loss.rows.count; ++lane) sum += half_losses[lane];
    sums[task].half_loss += sum;
  });
  double half_loss = 0;
  for (const Sum& sum : sums) half_loss += sum.half_loss;
  *mean_loss = 2 * half_loss / std::max<int64_t>(params.term_count, 1);
}

void softmax_losses_backward(const SoftmaxLossParams& params, float grad_loss, const OptionalTensor& logits_gradient,
                             const OptionalTensor& target_gradient, LaunchOptions options) {
  const float factor = grad_loss / std::max<double>(params.term_count, 1);
  advise_huge_pages(logits_gradient);
  advise_huge_pages(target_gradient);
  LossTasks{{params.logits}, params, options}.for_each_row_group(
      logits_gradient ? &*logits_gradient : nullptr, target_gradient ? &*target_gradient : nullptr,
      [&](int64_t, const auto& loss, VectorWriter grad_logits, VectorWriter grad_target) {
        loss.store_gradients(factor, grad_logits, grad_target);
      });
}

}  // namespace pyccr
