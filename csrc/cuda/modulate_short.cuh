// Modulation of short windows, in either layout. A block stages a tile of filters in shared memory, and each thread
// processes whole filters there, in place.
#pragma once

#include "cuda/layer_table.cuh"
#include "cuda/staging.cuh"
#include "modulate.h"

namespace pyccr::short_windows {

constexpr int kMaxWindowSize = 64;
constexpr int kBlockSize = 128;
constexpr int kFiltersPerThread = 4;
constexpr int kMaxTileBytes = 18432;
constexpr int kReciprocalShift = 20;  // exact for a tile's filter indices

// A run is the filters whose taps are interleaved: one filter, or in channels_last one output channel. A tile is either
// whole runs, which are one plane, or a part of one run, with a plane for each tap.
struct TiledLayer : ModulateLayer {
  StagingLayout staging;
  int tile_size;       // in filters
  int tiles_per_run;   // 0 if a tile holds whole runs
  int run_reciprocal;  // 2^kReciprocalShift / tap_stride, or 0 if a tile is within one run
};

template <class T>
TiledLayer plan_tiles(const ModulateLayer& layer) {
  const int window_size = static_cast<int>(layer.window_size), run_size = layer.tap_stride;
  const int capacity = min_value<int>(kBlockSize * kFiltersPerThread, kMaxTileBytes / (window_size * sizeof(T)));
  const int max_tile_size = capacity & -(capacity < kBlockSize ? kWarpSize : kBlockSize);
  if (run_size > max_tile_size) {
    const int tile_size = round_up<int>(ceil_div(run_size, ceil_div(run_size, max_tile_size)), kWarpSize);
    return {layer, StagingLayout::from_planes<kBlockSize>(window_size, run_size * sizeof(T), tile_size * sizeof(T)),
            tile_size, static_cast<int>(ceil_div(run_size, tile_size)), 0};
  }
  const int tile_size = max_tile_size / run_size * run_size;
  return {layer, StagingLayout::from_planes<kBlockSize>(1, 0, tile_size * window_size * sizeof(T)), tile_size, 0,
          (1 << kReciprocalShift) / run_size + 1};
}

// A filter in shared memory. With a kStaticSize other than 0, its taps are loaded once, into registers.
template <bool kIsBackward, class T, int kStaticSize>
class SharedWindow {
 public:
  // Tap k is at (k ^ swizzle) * stride, in bytes.
  PYCCR_DEVICE SharedWindow(T* weights, const T* grad_outputs, int size, int stride, int swizzle)
      : weights_(weights), grad_outputs_(grad_outputs), size_(size), stride_(stride), swizzle_(swizzle) {
#pragma unroll
    for (int tap = 0; tap < kStaticSize; ++tap) {
      cached_weights_[tap] = to_float(get_tap(weights, tap));
      if constexpr (kIsBackward) cached_grad_outputs_[tap] = to_float(get_tap(grad_outputs, tap));
    }
  }

  PYCCR_DEVICE int get_size() const { return kStaticSize ? kStaticSize : size_; }
  PYCCR_DEVICE float get_first_tap() const { return load_weight(0); }
  PYCCR_DEVICE float load_weight(int tap) const {
    return kStaticSize ? cached_weights_[tap] : to_float(get_tap(weights_, tap));
  }
  PYCCR_DEVICE float load_grad_output(int tap) const {
    return kStaticSize ? cached_grad_outputs_[tap] : to_float(get_tap(grad_outputs_, tap));
  }
  PYCCR_DEVICE void store_output(int tap, float value) const { get_tap(weights_, tap) = from_float<T>(value); }

  template <class Body>
  PYCCR_DEVICE void for_each_tap(Body body, int first_tap = 0) const {
#pragma unroll(kStaticSize ? kStaticSize : 4)
    for (int tap = first_tap; tap < get_size(); ++tap) body(tap);
  }

  template <class... Term>
  PYCCR_DEVICE Sums<float, sizeof...(Term)> sum_terms(Term... term) const {
    Sums<float, sizeof...(Term)> totals{term(0)...};
    for_each_tap([&](int tap) { totals += {term(tap)...}; }, 1);
    return totals;
  }

 private:
  template <class Element>
  PYCCR_DEVICE Element& get_tap(Element* filter, int tap) const {
    return *add_bytes(filter, (tap ^ swizzle_) * stride_);
  }

  T* weights_;
  const T* grad_outputs_;
  int size_, stride_, swizzle_;
  float cached_weights_[kStaticSize + 1], cached_grad_outputs_[kStaticSize + 1];
};

// Calls body(a value of the style's type), which is T or float.
template <class T, class Body>
PYCCR_DEVICE void dispatch_style_type(const ModulateLayer& layer, Body body) {
  std::is_same_v<T, float> || layer.style_dtype == DType::kFloat32 ? body(float{}) : body(T{});
}

template <bool kIsBackward, class T, int kStaticSize>
__global__ void __launch_bounds__(kBlockSize, 4) modulate_kernel(const __grid_constant__ LayerTable<TiledLayer> table) {
  unsigned tile = blockIdx.x;
  const TiledLayer& layer = table.find_layer(tile);
  const int window_size = kStaticSize ? kStaticSize : static_cast<int>(layer.window_size);
  int64_t first_filter, offset;
  int filter_count, span_size, tap_bytes;
  if (layer.tiles_per_run) {
    const int64_t run_start = int64_t{tile / layer.tiles_per_run} * layer.tap_stride;
    const int first_channel = tile % layer.tiles_per_run * layer.tile_size;
    first_filter = run_start + first_channel;
    offset = run_start * window_size + first_channel;
    span_size = filter_count = min_value(layer.tile_size, layer.tap_stride - first_channel);
    tap_bytes = layer.staging.shared_plane_bytes;
  } else {
    first_filter = int64_t{tile} * layer.tile_size;
    offset = first_filter * window_size;
    filter_count = static_cast<int>(min_value<int64_t>(layer.tile_size, layer.filter_count - first_filter));
    span_size = filter_count * window_size;
    tap_bytes = layer.tap_stride * sizeof(T);
  }

  const auto stage_tile = [&](const void* tensor, int buffer_offset) {
    T* const global = static_cast<T*>(const_cast<void*>(tensor)) + offset;
    T* const shared = align_like(get_dynamic_shared_memory() + buffer_offset, global);
    copy_tile<true, kBlockSize>(layer.staging, shared, global, span_size * sizeof(T));
    return shared;
  };
  T* const weights = stage_tile(layer.weight, 0);
  const T* const grad_outputs = kIsBackward ? stage_tile(layer.grad_output, layer.staging.get_buffer_bytes()) : weights;

  const auto for_each_filter = [&](auto body) {
#pragma unroll
    for (int k = 0; k < kFiltersPerThread; ++k) {
      if (const int filter = k * kBlockSize + threadIdx.x; filter < filter_count) body(k, filter);
    }
  };
  const bool has_output = !kIsBackward || layer.output;
  float scales[kFiltersPerThread] = {}, shifts[kFiltersPerThread] = {};  // in the backward, then their gradients
  if (has_output) {
    dispatch_style_type<T>(layer, [&](auto type) {
      using Style = decltype(type);
      Style raw_scales[kFiltersPerThread] = {}, raw_shifts[kFiltersPerThread] = {};
      for_each_filter([&](int k, int filter) {
        raw_scales[k] = (static_cast<const Style*>(layer.scale) + first_filter)[filter];
        if constexpr (!kIsBackward) raw_shifts[k] = (static_cast<const Style*>(layer.shift) + first_filter)[filter];
      });
#pragma unroll
      for (int k = 0; k < kFiltersPerThread; ++k) {
        scales[k] = to_float(raw_scales[k]);
        shifts[k] = to_float(raw_shifts[k]);
      }
    });
  }
  wait_for_staged_tiles();

  // Contiguous windows of an even size start in the same banks, so the lanes visit their taps in different orders.
  const int power_of_two = min_value(window_size & -window_size, kWarpSize);
  const int swizzle = layer.tap_stride == 1 ? threadIdx.x % kWarpSize * power_of_two / kWarpSize : 0;
  const int run_padding = layer.tap_stride * (window_size - 1);
  for_each_filter([&](int k, int filter) {
    const int start = filter + (filter * layer.run_reciprocal >> kReciprocalShift) * run_padding;
    const SharedWindow<kIsBackward, T, kStaticSize> window(weights + start, grad_outputs + start, window_size,
                                                           tap_bytes, swizzle);
    if constexpr (kIsBackward) {
      const auto gradient = differentiate_filter(window, scales[k], has_output);
      scales[k] = gradient.scale;
      shifts[k] = gradient.shift;
    } else {
      modulate_filter(window, scales[k], shifts[k]);
    }
  });

  if constexpr (kIsBackward) {
    dispatch_style_type<T>(layer, [&](auto type) {
      using Style = decltype(type);
      for_each_filter([&](int k, int filter) {
        (static_cast<Style*>(layer.grad_scale) + first_filter)[filter] = from_float<Style>(scales[k]);
        (static_cast<Style*>(layer.grad_shift) + first_filter)[filter] = from_float<Style>(shifts[k]);
      });
    });
  }
  if (!has_output) return;
  __syncthreads();
  copy_tile<false, kBlockSize>(layer.staging, weights, static_cast<T*>(layer.output) + offset, span_size * sizeof(T));
}

template <bool kIsBackward, class T, int kStaticSize>
void launch_layers(const std::vector<ModulateLayer>& layers, LaunchOptions options) {
  std::vector<TiledLayer> tiled_layers;
  for (const ModulateLayer& layer : layers) tiled_layers.push_back(plan_tiles<T>(layer));
  launch_for_layers(modulate_kernel<kIsBackward, T, kStaticSize>, tiled_layers, options, [](const TiledLayer& layer) {
    const int64_t tile_count = layer.tiles_per_run ? layer.filter_count / layer.tap_stride * layer.tiles_per_run
                                                   : ceil_div(layer.filter_count, layer.tile_size);
    return LaunchShape{tile_count, kBlockSize, (1 + kIsBackward) * layer.staging.get_buffer_bytes()};
  });
}

}  // namespace pyccr::short_windows
