// Applies a ColorMap from one dense array into another. Channels is an int, or a constant that lets the compiler
// unroll.
#pragma once

#include "cpu/simd.h"
#include "paired_batch.h"

namespace pyccr {

template <class From, class To, class Channels>
void apply_color_to_planes(const From* input, int64_t from_stride, To* output, int64_t to_stride, int64_t pixel_count,
                           Channels channels, ColorMap color_map) {
  for_each(pixel_count, [=](auto index) {
    auto sum = load(input, index);
    for (int c = 1; c < channels; ++c) sum += load(input + c * from_stride, index);
    for (int c = 0; c < channels; ++c)
      store(output + c * to_stride, index, color_map(load(input + c * from_stride, index), sum));
  });
}

// A step takes the whole pixels that fit in a vector. The next step overwrites the remaining lanes.
template <class From, class To, class Channels>
void apply_color_to_pixels(const From* input, To* output, int64_t pixel_count, Channels channels, ColorMap color_map) {
  const int64_t count = pixel_count * channels;
  const int step = kLanes / channels * channels;
  const Vector<int32_t> first_lanes =
      get_lane_indices() < step ? get_lane_indices() / int{channels} * int{channels} : 0;
  int64_t i = 0;
  for (; step && i + kLanes <= count; i += step) {
    const Vec x = load(input, VectorIndex{i});
    Vec sum = permute(x, first_lanes);
    for (int c = 1; c < channels; ++c) sum += permute(x, first_lanes + c);
    store(output, VectorIndex{i}, color_map(x, sum));
  }
  for (; i < count; i += channels) {
    float sum = 0;
    for (int c = 0; c < channels; ++c) sum += to_float(input[i + c]);
    for (int c = 0; c < channels; ++c) output[i + c] = from_float<To>(color_map(to_float(input[i + c]), sum));
  }
}

}  // namespace pyccr
