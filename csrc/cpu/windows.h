// The ways in which the taps of filters are laid out in vectors. Each is a Window as modulate.h describes it.
#pragma once

#include <iterator>

#include "cpu/simd.h"
// After simd.h, whose inverse_sqrt it uses.
#include "modulate.h"

namespace pyccr {

template <class T>
struct TapPointers {
  const T* weights;
  const T* grad_outputs;
  T* outputs;

  template <class Index>
  PYCCR_INLINE auto load_weight(Index index) const {
    return load(weights, index);
  }
  template <class Index>
  PYCCR_INLINE auto load_grad_output(Index index) const {
    return load(grad_outputs, index);
  }
  template <class Index, class V>
  PYCCR_INLINE void store_output(Index index, V value) const {
    store(outputs, index, value);
  }
};

template <size_t N>
PYCCR_INLINE Sums<float, N> sum_lanes(const Sums<Vec, N>& lanes) {
  Sums<float, N> totals;
  for (size_t k = 0; k < N; ++k) totals.values[k] = sum_lanes(lanes.values[k]);
  return totals;
}

// One contiguous filter, along the lanes. Size is int for at most kSumChunkSize taps, and otherwise int64_t.
template <class T, class Size>
struct LongWindow : TapPointers<T> {
  Size window_size;

  Size get_size() const { return window_size; }
  float get_first_tap() const { return to_float(this->weights[0]); }
  template <class... Term>
  PYCCR_INLINE Sums<float, sizeof...(Term)> sum_terms(Term... term) const {
    const auto sum_range = [&](int64_t begin, int64_t count) {
      return sum_each(count, [&](auto index) {
        index.value += begin;
        return Sums<decltype(this->load_weight(index)), sizeof...(Term)>{term(index)...};
      });
    };
    if constexpr (std::is_same_v<Size, int>) return sum_range(0, window_size);
    Sums<float, sizeof...(Term)> totals{};
    for (int64_t begin = 0; begin < window_size; begin += kSumChunkSize)
      totals += sum_range(begin, std::min(kSumChunkSize, window_size - begin));
    return totals;
  }
  template <class Body>
  PYCCR_INLINE void for_each_tap(Body body) const {
    for_each(window_size, body);
  }
};

// kLanes filters, one a lane, with `pitch` elements from tap to tap. WindowSize is an int, or a constant.
template <class T, class WindowSize>
struct LaneWindows : TapPointers<T> {
  WindowSize window_size;
  int64_t pitch;

  int get_size() const { return window_size; }
  PYCCR_INLINE Vec get_first_tap() const { return this->load_weight(VectorIndex{0}); }
  template <class... Term>
  PYCCR_INLINE Sums<Vec, sizeof...(Term)> sum_terms(Term... term) const {
    Sums<Vec, sizeof...(Term)> even{term(VectorIndex{0})...}, odd{term(VectorIndex{pitch})...};
    for (int k = 3; k < window_size; k += 2) {
      even += {term(VectorIndex{(k - 1) * pitch})...};
      odd += {term(VectorIndex{k * pitch})...};
    }
    if (window_size % 2) even += {term(VectorIndex{(window_size - 1) * pitch})...};
    return even + odd;
  }
  template <class Body>
  PYCCR_INLINE void for_each_tap(Body body) const {
    for (int k = 0; k < window_size; ++k) body(VectorIndex{k * pitch});
  }
};

// kLanes taps of adjacent filters, and each lane's filter in the group.
struct MixedFilterIndex : VectorIndex {
  Vector<int32_t> filters;
};

PYCCR_INLINE Vec select_for_tap(Vec values, MixedFilterIndex index) { return permute(values, index.filters); }

// kLanes short, contiguous filters. Statistics come from a copy with one filter a lane. Outputs are computed in the
// taps' own layout, because broadcasting the statistics takes fewer shuffles than transposing back.
template <class T, class WindowSize>
struct ShortWindows : LaneWindows<float, WindowSize> {
  TapPointers<T> pointers;

  using LaneWindows<float, WindowSize>::load_weight;
  using LaneWindows<float, WindowSize>::load_grad_output;
  PYCCR_INLINE Vec load_weight(MixedFilterIndex index) const { return pointers.load_weight(VectorIndex{index.value}); }
  PYCCR_INLINE Vec load_grad_output(MixedFilterIndex index) const {
    return pointers.load_grad_output(VectorIndex{index.value});
  }
  PYCCR_INLINE void store_output(MixedFilterIndex index, Vec value) const {
    pointers.store_output(VectorIndex{index.value}, value);
  }

  template <class Body>
  PYCCR_INLINE void for_each_tap(Body body) const {
    const int window_size = this->window_size, inverse = 65536 / window_size + 1;  // exact for a group's few positions
#pragma GCC unroll 9
    for (int k = 0; k < window_size; ++k)
      body(MixedFilterIndex{{k * kLanes}, (get_lane_indices() + k * kLanes) * inverse >> 16});
  }
};

// kLanes taps of one filter in a group.
struct SingleFilterIndex : VectorIndex {
  int filter;
};

template <class T>
struct FirstTaps {
  const T* weights;
  int window_size;
};

PYCCR_INLINE float select_for_tap(const Vec& values, SingleFilterIndex index) { return values[index.filter]; }

template <class T>
PYCCR_INLINE float select_for_tap(FirstTaps<T> firsts, SingleFilterIndex index) {
  return to_float(firsts.weights[index.filter * firsts.window_size]);
}

// The even (Parity 0) or odd blocks of Width lanes of a, each followed by that of b.
template <int Width, int Parity>
struct InterleaveBlocks {
  static constexpr int get_source_lane(int lane) {
    return (lane & ~Width) + Parity * Width + (lane & Width ? kLanes : 0);
  }
};

// Lane i of each result is the sum of all lanes of get_row(i).
template <int Width = kLanes / 2, class GetRow>
PYCCR_INLINE auto reduce_rows_to_lanes(GetRow get_row, int first = 0) {
  if constexpr (Width == 0) {
    return get_row(first);
  } else {
    auto a = reduce_rows_to_lanes<Width / 2>(get_row, first),
         b = reduce_rows_to_lanes<Width / 2>(get_row, first + Width);
    for (size_t k = 0; k < std::size(a.values); ++k) {
      a.values[k] = shuffle<InterleaveBlocks<Width, 0>>(a.values[k], b.values[k]) +
                    shuffle<InterleaveBlocks<Width, 1>>(a.values[k], b.values[k]);
    }
    return a;
  }
}

// kLanes contiguous filters of at least kLanes taps. The taps stay along the lanes, so nothing is transposed, while
// each statistic has one filter a lane. A filter's last vector overlaps the one before.
template <class T, class WindowSize>
struct RowWindows : TapPointers<T> {
  WindowSize window_size;

  int get_size() const { return window_size; }
  FirstTaps<T> get_first_tap() const { return {this->weights, window_size}; }
  PYCCR_INLINE Vec load_weight(VectorIndex index) const { return TapPointers<T>::load_weight(index); }
  PYCCR_INLINE Vec load_grad_output(VectorIndex index) const { return TapPointers<T>::load_grad_output(index); }
  PYCCR_INLINE void store_output(VectorIndex index, Vec value) const { TapPointers<T>::store_output(index, value); }
  PYCCR_INLINE SingleFilterIndex make_index(int filter, int tap) const {
    return {{filter * window_size + tap}, filter};
  }

  template <class... Term>
  PYCCR_INLINE Sums<Vec, sizeof...(Term)> sum_terms(Term... term) const {
    const auto is_unvisited = get_lane_indices() >= (kLanes - window_size % kLanes) % kLanes;
    return reduce_rows_to_lanes([&](int filter) {
      Sums<Vec, sizeof...(Term)> row{(is_unvisited ? term(make_index(filter, window_size - kLanes)) : 0)...};
      for (int tap = 0; tap < window_size - kLanes; tap += kLanes) row += {term(make_index(filter, tap))...};
      return row;
    });
  }

  template <class Body>
  PYCCR_INLINE void for_each_tap(Body body) const {
    for (int next = 0; next < window_size; next += kLanes) {
      const int tap = std::min<int>(next, window_size - kLanes);
      for (int filter = 0; filter < kLanes; ++filter) body(make_index(filter, tap));
    }
  }
};

}  // namespace pyccr
