// The cross-entropy against confident predictions, on logits [N, K] or [N, K, M] with any strides.
#pragma once

#include "tensor.h"

namespace pyccr {

struct PseudoLabelParams {
  const Tensor& logits;
  const Tensor& target;
  const float* weights;  // one for each row, or null
  float* labels;         // one for each row: -1 if it is not confident, else its class, or 0 for a soft target
  float temperature;     // 0 for a one-hot target
};

struct PseudoLabelOutputs {
  float* loss;
  uint8_t* mask;
  float* mask_rate;
};

void pseudo_label_loss(const PseudoLabelParams& params, float threshold, const PseudoLabelOutputs& outputs,
                       LaunchOptions options);

void pseudo_label_loss_backward(const PseudoLabelParams& params, float grad_loss, const Tensor& grad_logits,
                                LaunchOptions options);

}  // namespace pyccr
