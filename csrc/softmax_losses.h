// Losses on the softmax of logits [N, K] or [N, K, M] with any strides.
#pragma once

#include "tensor.h"

namespace pyccr {

// In the order of the losses in pyccr/reference/softmax_losses.py.
enum class LossKind : int { kEntropy, kKL, kMSE, kMSEToWeights };

struct SoftmaxLossParams {
  const Tensor& logits;
  const OptionalTensor& target;  // absent for the entropy
  LossKind loss_kind;
  int64_t term_count;  // the divisor of the sum
};

void softmax_losses(const SoftmaxLossParams& params, float* loss, LaunchOptions options);

void softmax_losses_backward(const SoftmaxLossParams& params, float grad_loss, const OptionalTensor& grad_logits,
                             const OptionalTensor& grad_target, LaunchOptions options);

}  // namespace pyccr
