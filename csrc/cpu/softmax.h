// The softmax of a group of rows.
#pragma once

#include "cpu/logit_rows.h"

namespace pyccr {

// A row's probabilities are weights[v] * scale, after compute_weights.
struct Softmax {
  VectorReader logits;
  Vec* weights;
  Vec row_max, total{}, scale{};

  // `memory` holds the logits, unless they are read in place. The weights may overwrite it.
  PYCCR_INLINE Softmax(const RowGroup& rows, const Tensor& tensor, Vec* memory, Vec* weights)
      : logits(rows.make_reader(tensor, memory)), weights(weights), row_max(rows.find_max(logits)) {}

  // Without `exponentiate` the tensor held the weights themselves. Calls prefetch(v) for each vector.
  template <class Prefetch>
  PYCCR_INLINE void compute_weights(const RowGroup& rows, bool exponentiate, Prefetch prefetch) {
    const auto compute_exp = [input = logits, output = weights, shift = row_max, prefetch](int64_t v) {
      prefetch(v);
      return output[v] = compute_exp_of_negative(input[v] - shift);
    };
    const auto clamp_padding = [input = logits, output = weights](int64_t v) {
      return output[v] = max_lanes(input[v], Vec{});
    };
    total = exponentiate ? rows.sum_terms(compute_exp) : rows.sum_terms(clamp_padding);
    scale = total == 0 ? 0 : 1 / total;
  }

  // The comparison keeps the product out of a fused subtraction, so that equal rows differ by exactly 0.
  PYCCR_INLINE Vec get_probability(int64_t v) const { return max_lanes(weights[v] * scale, Vec{}); }

  // (logit - row_max) / 2, which unlike the full difference cannot overflow.
  PYCCR_INLINE Vec get_half_shifted_logit(int64_t v) const { return logits[v] * 0.5f - row_max * 0.5f; }
};

}  // namespace pyccr
