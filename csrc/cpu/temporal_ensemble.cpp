// One task for each distinct index.
#include "temporal_ensemble.h"

#include "cpu/softmax.h"

namespace pyccr {

void temporal_ensemble(const TemporalEnsembleParams& params, LaunchOptions options) {
  const Tensor &ensemble = params.ensemble, &logits = params.logits, &indices = params.indices;
  const int64_t batch_size = indices.numel, class_count = ensemble.size[1];
  const float alpha = params.alpha, prediction_weight = 1 - params.alpha;

  // Sorted by (index, batch row), the repeats of an index are adjacent, and the first of them does the work of all.
  std::vector<std::pair<int64_t, int64_t>> visits(batch_size);
  for (int64_t n = 0; n < batch_size; ++n) {
    visits[n] = {indices.data_as<const int64_t>()[n * indices.stride[0]], n};
    __builtin_prefetch(ensemble.data_as<float>() + visits[n].first * ensemble.stride[0]);
  }
  std::sort(visits.begin(), visits.end());

  parallel_for(batch_size, select_thread_count(options, logits.numel), [&](int64_t first) {
    const int64_t index = visits[first].first;
    if (first > 0 && visits[first - 1].first == index) return;
    static thread_local ScratchBuffer scratch;
    RowGroup row{0, 0, 1, class_count, true};
    const int64_t vector_count = row.count_vectors();
    Vec *const previous = scratch.reserve<Vec>(3 * vector_count), *const sum = previous + vector_count;
    const RowGroup ensemble_row{index, 0, 1, class_count, true};
    ensemble_row.load_rows(ensemble, previous);
    std::fill_n(sum, vector_count, Vec{});
    int64_t valid_count = 0;
    for (int64_t visit = first; visit < batch_size && visits[visit].first == index; ++visit) {
      row.sample = visits[visit].second;
      row.store_rows(params.previous_rows, previous);
      if (!row.is_in_place(logits)) row.load_rows(logits, sum + vector_count);
      Softmax prediction(row, logits, sum + vector_count, sum + vector_count);
      prediction.compute_weights(row, true, [](int64_t) {});
      if (std::isnan(prediction.total[0])) continue;  // a NaN would stay in the row permanently
      for (int64_t v = 0; v < vector_count; ++v) sum[v] += prediction.get_probability(v);
      ++valid_count;
    }
    if (valid_count == 0 || prediction_weight == 0) return;
    for (int64_t v = 0; v < vector_count; ++v)
      sum[v] = previous[v] * alpha + sum[v] * (prediction_weight / valid_count);
    ensemble_row.store_rows(ensemble, sum);
  });
}

}  // namespace pyccr
