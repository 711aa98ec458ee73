// Weighted means of squared differences. In a pair, the samples (slices of dim 0) are dense and have the same layout.
#pragma once

#include "tensor.h"

namespace pyccr {

struct L2Params {
  const Tensors &a_tensors, &b_tensors;
  const std::vector<double>& weights;
};

// `total` is the weighted sum. `means`, if not null, gets the mean of each pair.
void l2_consistency(const L2Params& params, float* total, float* means, LaunchOptions options);

// The gradients are dense.
void l2_consistency_backward(const L2Params& params, float grad_total, const OptionalTensors& a_gradients,
                             const OptionalTensors& b_gradients, LaunchOptions options);

}  // namespace pyccr
