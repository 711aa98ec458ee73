// Each task covers a fixed range of one pair's elements.
#include "l2_consistency.h"

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace pyccr {
namespace {

struct TensorPair {
  const Tensor &a, &b;
  size_t pair_index;
  int64_t first_task;

  int64_t count_tasks() const { return ceil_div(a.numel, kTaskElements); }

  // Calls body(a, b, position, count) on each dense span of a task.
  template <class Body>
  void for_each_span(int64_t task, Body body) const {
    const int64_t sample_size = a.numel / a.size[0];
    const int64_t span_size = a.stride[0] == sample_size && b.stride[0] == sample_size ? a.numel : sample_size;
    const int64_t begin = task * kTaskElements, end = std::min(a.numel, begin + kTaskElements);
    dispatch_float_type(a.dtype, [&](auto type) {
      using T = decltype(type);
      int64_t row = begin / span_size, column = begin % span_size;
      for (int64_t position = begin; position < end; ++row, column = 0) {
        const int64_t count = std::min(span_size - column, end - position);
        body(a.data_as<const T>() + row * a.stride[0] + column, b.data_as<const T>() + row * b.stride[0] + column,
             position, count);
        position += count;
      }
    });
  }
};

struct TensorPairs {
  std::vector<TensorPair> items;
  int64_t task_count = 0, element_count = 0;

  explicit TensorPairs(const L2Params& params) {
    for (size_t k = 0; k < params.weights.size(); ++k) {
      items.push_back({params.a_tensors[k], params.b_tensors[k], k, task_count});
      task_count += items.back().count_tasks();
      element_count += items.back().a.numel;
    }
  }
};

}  // namespace

void l2_consistency(const L2Params& params, float* total, float* means, LaunchOptions options) {
  const TensorPairs pairs(params);
  std::vector<double> sums(pairs.task_count);
  parallel_for_items(pairs.items, select_thread_count(options, pairs.element_count),
                     [&](const TensorPair& pair, int64_t task) {
                       double sum = 0;
                       pair.for_each_span(task, [&](auto* a, auto* b, int64_t, int64_t count) {
                         sum += sum_each(count, [=](auto index) {
                           const auto difference = load(a, index) - load(b, index);
                           return difference * difference;
                         });
                       });
                       sums[pair.first_task + task] = sum;
                     });
  double weighted_sum = 0;
  for (const TensorPair& pair : pairs.items) {
    double sum = 0;
    for (int64_t task = 0; task < pair.count_tasks(); ++task) sum += sums[pair.first_task + task];
    const double mean = sum / std::max<int64_t>(pair.a.numel, 1);
    if (means) means[pair.pair_index] = mean;
    weighted_sum += params.weights[pair.pair_index] * mean;
  }
  *total = weighted_sum;
}

void l2_consistency_backward(const L2Params& params, float grad_total, const OptionalTensors& a_gradients,
                             const OptionalTensors& b_gradients, LaunchOptions options) {
  const TensorPairs pairs(params);
  const StreamingWriter writer(pairs.element_count);
  for (const TensorPair& pair : pairs.items) {
    advise_huge_pages(a_gradients[pair.pair_index]);
    advise_huge_pages(b_gradients[pair.pair_index]);
  }
  parallel_for_items(pairs.items, select_thread_count(options, pairs.element_count),
                     [&](const TensorPair& pair, int64_t task) {
                       const float factor = 2.0 * grad_total * params.weights[pair.pair_index] / pair.a.numel;
                       pair.for_each_span(task, [&](auto* a, auto* b, int64_t position, int64_t count) {
                         using T = std::decay_t<decltype(*a)>;
                         T* const grad_a = static_cast<T*>(get_data_or_null(a_gradients[pair.pair_index]));
                         T* const grad_b = static_cast<T*>(get_data_or_null(b_gradients[pair.pair_index]));
                         for_each(count, [=](auto index) {
                           const auto gradient = factor * (load(a, index) - load(b, index));
                           if constexpr (std::is_same_v<T, BFloat16> && std::is_same_v<decltype(index), VectorIndex>) {
                             const auto halves = to_bfloat16_bits(gradient);  // rounded once for both sides
                             if (grad_a) store_bytes(grad_a + position + index.value, halves);
                             if (grad_b) store_bytes(grad_b + position + index.value, halves ^ 0x8000);
                           } else {
                             if (grad_a) writer.write(grad_a + position, index, gradient);
                             if (grad_b) writer.write(grad_b + position, index, -gradient);
                           }
                         });
                       });
                       writer.flush();
                     });
}

}  // namespace pyccr
