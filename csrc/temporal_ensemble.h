// Temporal Ensembling's read and update by index.
#pragma once

#include "tensor.h"

namespace pyccr {

struct TemporalEnsembleParams {
  const Tensor& ensemble;       // fp32 [S, K], updated in place
  const Tensor& logits;         // [N, K]
  const Tensor& indices;        // int64 [N], validated to be in range
  const Tensor& previous_rows;  // [N, K]: the indexed rows before the update
  double alpha;
};

void temporal_ensemble(const TemporalEnsembleParams& params, LaunchOptions options);

}  // namespace pyccr
