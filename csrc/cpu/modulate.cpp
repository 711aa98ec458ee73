// Short windows are processed in groups, with one filter's statistics in each SIMD lane, and long ones one at a time.
#include "cpu/runtime.h"
#include "cpu/transpose_3x3.h"
#include "cpu/transpose.h"
#include "cpu/windows.h"

namespace pyccr {
namespace {

using Layer = ModulateLayer;

constexpr int kMinLongWindowSize = 50;  // above 7x7, where RowWindows would round too coarsely

// As constants, the usual 3x3 and 4x4 windows unroll into registers.
using WindowSize9 = std::integral_constant<int, 9>;
using WindowSize16 = std::integral_constant<int, 16>;

template <bool kIsBackward, class T>
PYCCR_INLINE TapPointers<T> get_tap_pointers(const Layer& layer, int64_t offset) {
  return {static_cast<const T*>(layer.weight) + offset,
          kIsBackward ? static_cast<const T*>(layer.grad_output) + offset : nullptr,
          layer.output ? static_cast<T*>(layer.output) + offset : nullptr};
}

// Where a group of adjacent filters is in any weight-shaped tensor and in any style tensor.
template <class T, class WindowSize>
struct FilterGroup {
  const Layer& layer;
  int64_t filter, offset;
  int count;
  WindowSize window_size;

  static constexpr bool kUsesBlends = std::is_same_v<WindowSize, WindowSize9> && kLanes > 4;  // SSE2 has no blend

  PYCCR_INLINE int64_t get_tap_offset(int lane, int tap) const {
    return offset +
           (layer.tap_stride == 1 ? int64_t{lane} * window_size + tap : int64_t{tap} * layer.tap_stride + lane);
  }

  // Puts one filter in each lane. A whole group must be contiguous; `staging` has room for its windows in fp32.
  PYCCR_INLINE void load_transposed(const void* tensor, Vec* output, float* staging) const {
    const T* input = static_cast<const T*>(tensor);
    if (count < kLanes || window_size < 4) {
      for (int tap = 0; tap < window_size; ++tap) {
        Vec column{};
        for (int lane = 0; lane < count; ++lane) column[lane] = to_float(input[get_tap_offset(lane, tap)]);
        output[tap] = column;
      }
    } else if constexpr (kUsesBlends) {
      load_3x3_transposed(input + offset, output, std::make_integer_sequence<int, 9>{});
    } else if constexpr (std::is_same_v<T, float>) {
      rows_to_lanes(input + offset, window_size, output);
    } else {
      convert(input + offset, staging, kLanes * window_size);
      rows_to_lanes(staging, window_size, output);
    }
  }

  // One value at a time: only the filters that fill no group are transposed back.
  PYCCR_INLINE void store_transposed(const Vec* input, void* tensor) const {
    for (int tap = 0; tap < window_size; ++tap) {
      const Vec column = input[tap];
      for (int lane = 0; lane < count; ++lane)
        static_cast<T*>(tensor)[get_tap_offset(lane, tap)] = from_float<T>(column[lane]);
    }
  }

  PYCCR_INLINE Vec load_style(const void* tensor) const {
    if (count == kLanes) {
      return layer.style_dtype == DType::kFloat32 ? load(static_cast<const float*>(tensor), VectorIndex{filter})
                                                  : load(static_cast<const T*>(tensor), VectorIndex{filter});
    }
    Vec style{};
    for (int lane = 0; lane < count; ++lane) style[lane] = load_as_float(tensor, layer.style_dtype, filter + lane);
    return style;
  }

  PYCCR_INLINE void store_style(Vec style, void* tensor) const {
    if (count < kLanes) {
      for (int lane = 0; lane < count; ++lane) store_from_float(tensor, layer.style_dtype, filter + lane, style[lane]);
    } else if (layer.style_dtype == DType::kFloat32) {
      store(static_cast<float*>(tensor), VectorIndex{filter}, style);
    } else {
      store(static_cast<T*>(tensor), VectorIndex{filter}, style);
    }
  }
};

template <bool kIsBackward, class Filters, class Windows>
PYCCR_INLINE void run_windows(const Filters& group, const Windows& windows) {
  const Layer& layer = group.layer;
  if constexpr (kIsBackward) {
    const auto gradient =
        differentiate_filter(windows, layer.output ? group.load_style(layer.scale) : Vec{}, layer.output);
    group.store_style(gradient.scale, layer.grad_scale);
    group.store_style(gradient.shift, layer.grad_shift);
  } else {
    modulate_filter(windows, group.load_style(layer.scale), group.load_style(layer.shift));
  }
}

// The group's copy in `memory`, which has room for three vectors a tap. Outputs overwrite the weights.
template <class T, class WindowSize>
PYCCR_INLINE LaneWindows<float, WindowSize> get_copy_windows(const FilterGroup<T, WindowSize>& group, Vec* memory) {
  float* const weights = reinterpret_cast<float*>(memory);
  return {{weights, weights + group.window_size * kLanes, weights}, group.window_size, kLanes};
}

template <bool kIsBackward, class T, class WindowSize>
PYCCR_INLINE void copy_transposed(const FilterGroup<T, WindowSize>& group, Vec* memory) {
  float* const staging = reinterpret_cast<float*>(memory + 2 * group.window_size);
  group.load_transposed(group.layer.weight, memory, staging);
  if constexpr (kIsBackward) group.load_transposed(group.layer.grad_output, memory + group.window_size, staging);
}

// A group's arithmetic fills the processor's reorder buffer, which would keep the loads of later groups from starting.
template <bool kIsBackward, class T, class WindowSize>
PYCCR_INLINE void prefetch_group(const FilterGroup<T, WindowSize>& group, int64_t bytes_ahead) {
  constexpr size_t kCacheLineBytes = 64;
  const auto get_address = [&](const void* tensor) {
    return reinterpret_cast<uintptr_t>(tensor) + group.filter * group.window_size * sizeof(T) + bytes_ahead;
  };
  const uintptr_t first = get_address(group.layer.weight),
                  second = get_address(kIsBackward ? group.layer.grad_output : group.layer.output);
  for (size_t byte_offset = 0; byte_offset < kLanes * group.window_size * sizeof(T); byte_offset += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<void*>(first + byte_offset));
    __builtin_prefetch(reinterpret_cast<void*>(second + byte_offset));
  }
}

// Runs the whole groups among `filter_count` adjacent filters. Each group gets prepare(group) before its statistics are
// taken.
template <bool kIsBackward, class T, class WindowSize, class Prepare, class GetWindows>
PYCCR_INLINE void run_groups(const Layer& layer, int64_t first, int64_t filter_count, WindowSize window_size,
                             Prepare prepare, GetWindows get_windows) {
  const int64_t group_count = filter_count / kLanes, step = layer.tap_stride > 1 ? kLanes : kLanes * window_size;
  const auto get_group = [&](int64_t k) {
    return FilterGroup<T, WindowSize>{layer, first + k * kLanes, first * window_size + k * step, kLanes, window_size};
  };
  if constexpr (kIsBackward) {
    for (int64_t k = 0; k < group_count; ++k) {
      prepare(get_group(k));
      run_windows<true>(get_group(k), get_windows(get_group(k)));
    }
  } else {
    // A few groups' statistics come first. Writes that wait for a square root would stall the next group's reads.
    // Nine vectors that need no transposing are better kept in registers.
    constexpr int kGroupBatchSize =
        std::is_same_v<decltype(get_windows(get_group(0))), LaneWindows<T, WindowSize9>> ? 1 : 4;
    for (int64_t begin = 0; begin < group_count; begin += kGroupBatchSize) {
      const int count = std::min<int64_t>(kGroupBatchSize, group_count - begin);
      decltype(compute_modulation(get_windows(get_group(0)), Vec{}, Vec{})) modulations[kGroupBatchSize];
#pragma GCC unroll 1
      for (int k = 0; k < count; ++k) {
        const auto group = get_group(begin + k);
        prepare(group);
        modulations[k] =
            compute_modulation(get_windows(group), group.load_style(layer.scale), group.load_style(layer.shift));
      }
#pragma GCC unroll 1
      for (int k = 0; k < count; ++k) modulations[k].apply_to(get_windows(get_group(begin + k)));
    }
  }
}

// The whole groups of each run of filters that are adjacent in memory.
template <bool kIsBackward, class T, class WindowSize>
PYCCR_INLINE void run_whole_groups(const Layer layer, int64_t begin, int64_t end, WindowSize window_size, Vec* memory) {
  using Filters = FilterGroup<T, WindowSize>;
  const auto get_pointers = [&](const Filters& group) { return get_tap_pointers<kIsBackward, T>(layer, group.offset); };
  if (layer.tap_stride > 1) {
    for (int64_t first = begin; first < end; first += layer.tap_stride) {
      run_groups<kIsBackward, T>(
          layer, first, layer.tap_stride, window_size,
          [&](const Filters& group) { prefetch_group<kIsBackward>(group, layer.tap_stride * sizeof(T) * window_size); },
          [&](const Filters& group) {
            return LaneWindows<T, WindowSize>{get_pointers(group), window_size, layer.tap_stride};
          });
    }
  } else if (!Filters::kUsesBlends && window_size >= kLanes) {
    run_groups<kIsBackward, T>(
        layer, begin, end - begin, window_size, [&](const Filters& group) { prefetch_group<kIsBackward>(group, 4096); },
        [&](const Filters& group) {
          return RowWindows<T, WindowSize>{get_pointers(group), window_size};
        });
  } else {
    const auto prepare = [&](const Filters& group) {
      prefetch_group<kIsBackward>(group, 4096);
      copy_transposed<kIsBackward>(group, memory);
    };
    run_groups<kIsBackward, T>(layer, begin, end - begin, window_size, prepare, [&](const Filters& group) {
      return ShortWindows<T, WindowSize>{get_copy_windows(group, memory), get_pointers(group)};
    });
  }
}

// The filters that are left over at the end of each run.
template <bool kIsBackward, class T>
void run_remainders(const Layer& layer, int64_t begin, int64_t end, Vec* memory) {
  const int64_t run_size = layer.tap_stride > 1 ? layer.tap_stride : end - begin;
  const int count = run_size % kLanes;
  for (int64_t filter = begin + run_size - count; count && filter < end; filter += run_size) {
    const FilterGroup<T, int> group{layer, filter, layer.get_filter_offset(filter), count,
                                    static_cast<int>(layer.window_size)};
    copy_transposed<kIsBackward>(group, memory);
    run_windows<kIsBackward>(group, get_copy_windows(group, memory));
    if (layer.output) group.store_transposed(memory, layer.output);
  }
}

template <bool kIsBackward, class T, class Size>
void run_long_windows(const Layer layer, int64_t begin, int64_t end) {
  for (int64_t filter = begin; filter < end; ++filter) {
    const LongWindow<T, Size> window{get_tap_pointers<kIsBackward, T>(layer, filter * layer.window_size),
                                     static_cast<Size>(layer.window_size)};
    const float scale = load_as_float(layer.scale, layer.style_dtype, filter);
    if constexpr (kIsBackward) {
      const auto gradient = differentiate_filter(window, scale, layer.output);
      store_from_float(layer.grad_scale, layer.style_dtype, filter, gradient.scale);
      store_from_float(layer.grad_shift, layer.style_dtype, filter, gradient.shift);
    } else {
      modulate_filter(window, scale, load_as_float(layer.shift, layer.style_dtype, filter));
    }
  }
}

struct LayerTasks {
  Layer layer;

  bool has_long_windows() const { return layer.tap_stride == 1 && layer.window_size >= kMinLongWindowSize; }
  int64_t get_filters_per_task() const {
    const int64_t unit = has_long_windows() ? 1 : layer.tap_stride > 1 ? layer.tap_stride : kLanes;
    return ceil_div(kTaskElements, unit * layer.window_size) * unit;
  }
  int64_t count_tasks() const { return ceil_div(layer.filter_count, get_filters_per_task()); }
};

template <bool kIsBackward, class T>
__attribute__((flatten)) void run_task(const LayerTasks& layer_tasks, int64_t task) {
  const Layer& layer = layer_tasks.layer;
  const int64_t begin = task * layer_tasks.get_filters_per_task(),
                end = std::min(layer.filter_count, begin + layer_tasks.get_filters_per_task());
  if (layer_tasks.has_long_windows()) return run_long_windows<kIsBackward, T, int>(layer, begin, end);
  thread_local ScratchBuffer scratch;
  Vec* const memory = scratch.reserve<Vec>(3 * layer.window_size);
  if (layer.window_size == 9) {
    Vec registers[3 * 9];
    run_whole_groups<kIsBackward, T>(layer, begin, end, WindowSize9{}, registers);
  } else if (layer.window_size == 16) {
    run_whole_groups<kIsBackward, T>(layer, begin, end, WindowSize16{}, memory);
  } else {
    run_whole_groups<kIsBackward, T>(layer, begin, end, static_cast<int>(layer.window_size), memory);
  }
  run_remainders<kIsBackward, T>(layer, begin, end, memory);
}

template <bool kIsBackward>
void run_layers(const std::vector<Layer>& layers, LaunchOptions options) {
  std::vector<LayerTasks> all_tasks;
  int64_t element_count = 0;
  for (const Layer& layer : layers) {
    all_tasks.push_back({layer});
    element_count += layer.filter_count * layer.window_size;
    advise_huge_pages(layer.output, layer.filter_count * layer.window_size, layer.dtype);
  }
  parallel_for_items(
      all_tasks, select_thread_count(options, element_count), [](const LayerTasks& layer_tasks, int64_t task) {
        dispatch_float_type(layer_tasks.layer.dtype, [&](auto type) {
          // A task holds one such filter.
          if (layer_tasks.layer.window_size > kSumChunkSize)
            return run_long_windows<kIsBackward, decltype(type), int64_t>(layer_tasks.layer, task, task + 1);
          run_task<kIsBackward, decltype(type)>(layer_tasks, task);
        });
      });
}

}  // namespace

void modulate(const std::vector<Layer>& layers, LaunchOptions options) { run_layers<false>(layers, options); }

void modulate_backward(const std::vector<Layer>& layers, LaunchOptions options) { run_layers<true>(layers, options); }

}  // namespace pyccr
