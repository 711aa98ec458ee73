// Adds a perturbation of a given L2 norm to each sample. The tensors are dense and have the same layout.
#pragma once

#include "tensor.h"

namespace pyccr {

struct NormalizeAddParams {
  const Tensor& x;
  const Tensor& direction;  // in x's dtype or fp32
  const Tensor &perturbed, &perturbation;
  float radius;
};

void normalize_add(const NormalizeAddParams& params, LaunchOptions options);

}  // namespace pyccr
