// Modulation of long windows. A group of threads makes each pass over one filter in global memory; the cache serves all
// passes but the first.
#pragma once

#include "cuda/layer_table.cuh"
#include "cuda/thread_group.cuh"
#include "cuda/vector.cuh"
#include "modulate.h"

namespace pyccr::long_windows {

constexpr int kBlockSize = 256;
constexpr int kVectorsPerLane = 8;
constexpr int kPrefetchDepth = 4;

using Group = ThreadGroup<kBlockSize>;

struct GroupedLayer : ModulateLayer {
  int lane_shift;
};

// A visited tap: its loaded values, and the register for its output.
struct Tap {
  float weight, grad_output, *output;
};

// One thread's part of a filter. A thread past the last filter has no taps, but still joins the reductions.
template <bool kIsBackward, class T, int kWidth>
struct GlobalWindow {
  using Vector = Packed<T, kWidth>;

  const T *weights, *grad_outputs;
  T* outputs;
  int64_t size;
  int stride;
  Group group;
  bool is_active;

  PYCCR_DEVICE int64_t get_size() const { return size; }
  PYCCR_DEVICE float get_first_tap() const { return to_float(*weights); }
  PYCCR_DEVICE float load_weight(Tap tap) const { return tap.weight; }
  PYCCR_DEVICE float load_grad_output(Tap tap) const { return tap.grad_output; }
  PYCCR_DEVICE void store_output(Tap tap, float value) const { *tap.output = value; }

  template <class Body>
  PYCCR_DEVICE void for_each_tap(Body body) const {
    for_each_chunk([&](int64_t first_tap) { visit_chunk<true>(first_tap, body); });
  }

  template <class... Term>
  PYCCR_DEVICE Sums<float, sizeof...(Term)> sum_terms(Term... term) const {
    Sums<float, sizeof...(Term)> totals{};
    for_each_chunk([&](int64_t first_tap) {
      Sums<float, sizeof...(Term)> chunk_totals{};
      visit_chunk<false>(first_tap, [&](Tap tap) { chunk_totals += {term(tap)...}; });
      totals += chunk_totals;
    });
#pragma unroll
    for (float& total : totals.values) total = group.reduce_sum(total);
    return totals;
  }

  template <class Body>
  PYCCR_DEVICE void for_each_chunk(Body body) const {
#pragma unroll 1
    for (int64_t first_tap = 0; is_active && first_tap < size; first_tap += kSumChunkSize) body(first_tap);
  }

  template <bool kStores, class Body>
  PYCCR_DEVICE void visit_chunk(int64_t first_tap, Body body) const {
    const auto get_offset = [&](int tap) { return kWidth > 1 ? first_tap + tap : (first_tap + tap) * stride; };
    for_each_prefetched<kPrefetchDepth>(
        group.lane * kWidth, static_cast<int>(min_value(size - first_tap, int64_t{kSumChunkSize})),
        group.lane_count * kWidth,
        [&](int tap) {
          return make_pair_of(Vector::load(weights + get_offset(tap)),
                              kIsBackward ? Vector::load(grad_outputs + get_offset(tap)) : Vector{});
        },
        [&](int tap, const auto& loaded) {
          float values[kWidth];
#pragma unroll
          for (int k = 0; k < kWidth; ++k) body(Tap{loaded.first.get_float(k), loaded.second.get_float(k), &values[k]});
          if constexpr (kStores) Vector::from_floats(values).store(outputs + get_offset(tap));
        });
  }
};

template <bool kIsBackward, class T, int kWidth>
__global__ void __launch_bounds__(kBlockSize, 3)
    modulate_kernel(const __grid_constant__ LayerTable<GroupedLayer> table) {
  unsigned block = blockIdx.x;
  const GroupedLayer& layer = table.find_layer(block);
  const Group group(layer.lane_shift);
  const int64_t unclamped_filter = int64_t{block} * group.count + group.index;
  const int64_t filter = min_value(unclamped_filter, layer.filter_count - 1);
  const int64_t offset = kWidth > 1 ? filter * layer.window_size : layer.get_filter_offset(filter);
  const GlobalWindow<kIsBackward, T, kWidth> window{
      static_cast<const T*>(layer.weight) + offset,
      kIsBackward ? static_cast<const T*>(layer.grad_output) + offset : nullptr,
      layer.output ? static_cast<T*>(layer.output) + offset : nullptr,
      layer.window_size,
      layer.tap_stride,
      group,
      filter == unclamped_filter};
  const float scale = load_as_float(layer.scale, layer.style_dtype, filter);
  if constexpr (kIsBackward) {
    const auto gradient = differentiate_filter(window, scale, layer.output);
    if (window.is_active && group.lane == 0) {
      store_from_float(layer.grad_scale, layer.style_dtype, filter, gradient.scale);
      store_from_float(layer.grad_shift, layer.style_dtype, filter, gradient.shift);
    }
  } else {
    modulate_filter(window, scale, load_as_float(layer.shift, layer.style_dtype, filter));
  }
}

template <class T>
bool can_use_vectors(const ModulateLayer& layer) {
  return layer.tap_stride == 1 && layer.window_size % kVectorWidth<T> == 0 &&
         are_aligned(kVectorBytes, layer.weight, layer.grad_output, layer.output);
}

template <bool kIsBackward, class T, int kWidth>
void launch_layers(const std::vector<ModulateLayer>& layers, LaunchOptions options) {
  std::vector<GroupedLayer> grouped_layers;
  for (const ModulateLayer& layer : layers) {
    // In channels_last, adjacent threads take adjacent filters, so that their loads coalesce.
    const int lane_shift = ceil_log2(layer.window_size / (kVectorWidth<T> * kVectorsPerLane));
    const int min_lane_shift = layer.tap_stride > 1 ? 0 : kWidth > 1 ? 3 : 4;
    const int max_lane_shift = layer.tap_stride > 1 ? 2 : Group::kMaxLaneShift;
    grouped_layers.push_back({layer, min_value(max_value(lane_shift, min_lane_shift), max_lane_shift)});
  }
  launch_for_layers(modulate_kernel<kIsBackward, T, kWidth>, grouped_layers, options, [](const GroupedLayer& layer) {
    return LaunchShape{ceil_div(layer.filter_count, kBlockSize >> layer.lane_shift), kBlockSize, 0};
  });
}

}  // namespace pyccr::long_windows
