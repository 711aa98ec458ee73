// Normalize-and-modulate: the parameters, and the formulas of one filter, for the CPU and CUDA.
//
// A Window holds the taps of one filter (or of one filter a SIMD lane). It has get_size() and get_first_tap();
// sum_terms(terms...) and for_each_tap(body), which visit the taps; and load_weight(index), load_grad_output(index) and
// store_output(index, value) for a visited tap.
#pragma once

#include <type_traits>

#include "tensor.h"

namespace pyccr {

constexpr float kVarianceFloor = 1e-24f;  // DEVIATION_FLOOR in pyccr/reference/modulate.py, squared
constexpr int kMaxOnePassWindowSize = 25;
constexpr int64_t kSumChunkSize = 1 << 20;  // longer windows are summed in chunks, to bound the rounding error

struct ModulateLayer {
  const void *weight, *scale;
  const void* shift;        // in the forward
  const void* grad_output;  // in the backward, with the weight's layout
  void* output;             // forward: the modulated weight; backward: the weight's gradient, or null
  void *grad_scale, *grad_shift;
  int64_t filter_count, window_size;
  int tap_stride;  // 1 if each window is contiguous; in channels_last, the input channel count
  DType dtype, style_dtype;

  static ModulateLayer from_tensors(const Tensor& weight, const Tensor& scale) {
    ModulateLayer layer{weight.data, scale.data};
    layer.filter_count = scale.numel;
    layer.window_size = weight.numel / scale.numel;
    layer.tap_stride = scale.ndim == 2 && weight.stride[1] == 1 ? static_cast<int>(weight.size[1]) : 1;
    layer.dtype = weight.dtype;
    layer.style_dtype = scale.dtype;
    return layer;
  }

  PYCCR_INLINE int64_t get_filter_offset(int64_t filter) const {
    if (tap_stride == 1) return filter * window_size;
    return filter / tap_stride * tap_stride * window_size + filter % tap_stride;
  }
};

void modulate(const std::vector<ModulateLayer>& layers, LaunchOptions options);
void modulate_backward(const std::vector<ModulateLayer>& layers, LaunchOptions options);

// The value that belongs to a tap's filter. Windows that hold the taps of one filter in several lanes have an overload.
template <class V, class Index>
PYCCR_INLINE V select_for_tap(V values, Index) {
  return values;
}

// Statistics take one pass, over the taps' distances from an origin. From the first tap, a constant filter is exactly
// zero, and the variance's rounding error grows by at most the window's size. A longer window moves the origin to its
// mean first, unless it has its own origin type and sums its taps as a tree.
template <class V, class Window>
PYCCR_INLINE auto compute_origin(const Window& window) {
  auto origin = window.get_first_tap();
  if constexpr (std::is_same_v<decltype(origin), V>) {
    if (window.get_size() > kMaxOnePassWindowSize) {
      const auto sums = window.sum_terms([&](auto index) { return window.load_weight(index) - origin; });
      origin += sums.values[0] * (1.0f / window.get_size());
    }
  }
  return origin;
}

template <class Window, class Origin>
PYCCR_INLINE auto make_distance_loader(const Window& window, const Origin& origin) {
  return [&](auto index) { return window.load_weight(index) - select_for_tap(origin, index); };
}

template <class V>
struct FilterStatistics {
  V mean, variance, inverse_deviation;

  template <class Size>
  PYCCR_INLINE FilterStatistics(V sum, V square_sum, Size size)
      : mean(sum * (1.0f / size)),
        variance((square_sum - sum * mean) * (1.0f / (size - 1))),
        inverse_deviation(inverse_sqrt(variance < kVarianceFloor ? kVarianceFloor : variance)) {}
};

template <class V, class Origin>
struct Modulation {
  Origin origin;
  V gain, offset;

  template <class Window>
  PYCCR_INLINE void apply_to(const Window& window) const {
    const auto load_distance = make_distance_loader(window, origin);
    window.for_each_tap([&](auto index) {
      window.store_output(index, load_distance(index) * select_for_tap(gain, index) + select_for_tap(offset, index));
    });
  }
};

template <class V, class Window>
PYCCR_INLINE auto compute_modulation(const Window& window, V scale, V shift) {
  auto origin = compute_origin<V>(window);
  const auto load_distance = make_distance_loader(window, origin);
  const auto sums =
      window.sum_terms(load_distance, [&](auto index) { return load_distance(index) * load_distance(index); });
  const FilterStatistics<V> statistics(sums.values[0], sums.values[1], window.get_size());
  const V gain = scale * statistics.inverse_deviation;
  return Modulation<V, decltype(origin)>{origin, gain, shift - statistics.mean * gain};
}

template <class V, class Window>
PYCCR_INLINE void modulate_filter(const Window& window, V scale, V shift) {
  compute_modulation(window, scale, shift).apply_to(window);
}

template <class V>
struct StyleGradient {
  V scale, shift;
};

// With `needs_weight_grad`, also stores the weight's gradient.
template <class V, class Window>
PYCCR_INLINE StyleGradient<V> differentiate_filter(const Window& window, V scale, bool needs_weight_grad) {
  const auto origin = compute_origin<V>(window);
  const auto load_distance = make_distance_loader(window, origin);
  const auto sums = window.sum_terms(
      load_distance, [&](auto index) { return load_distance(index) * load_distance(index); },
      [&](auto index) { return window.load_grad_output(index); },
      [&](auto index) { return window.load_grad_output(index) * load_distance(index); });
  const auto size = window.get_size();
  const FilterStatistics<V> statistics(sums.values[0], sums.values[1], size);
  const V inverse_deviation = statistics.inverse_deviation, grad_shift = sums.values[2];
  const V grad_scale = (sums.values[3] - statistics.mean * grad_shift) * inverse_deviation;
  if (needs_weight_grad) {
    const V slope = statistics.variance < kVarianceFloor ? 0.0f : grad_scale * inverse_deviation * (1.0f / (size - 1));
    const V gain = scale * inverse_deviation, center = grad_shift * (1.0f / size) - statistics.mean * slope;
    window.for_each_tap([&](auto index) {
      const auto residual = window.load_grad_output(index) - select_for_tap(center, index) -
                            load_distance(index) * select_for_tap(slope, index);
      window.store_output(index, residual * select_for_tap(gain, index));
    });
  }
  return {grad_scale, grad_shift};
}

}  // namespace pyccr
