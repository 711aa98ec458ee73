// Rows of one image in shared or global memory, and a thread's accesses down one of their columns.
#pragma once

#include "cuda/vector.cuh"

namespace pyccr {

// Half-open, and empty if end <= begin.
struct Range {
  int begin, end;

  PYCCR_DEVICE int get_size() const { return max_value(end - begin, 0); }
  PYCCR_DEVICE bool contains(int index) const { return index >= begin && index < end; }
  PYCCR_DEVICE Range intersect(Range other) const { return {max_value(begin, other.begin), min_value(end, other.end)}; }
  PYCCR_DEVICE Range get_chunk(int index, int chunk_size) const {
    const int first = begin + index * chunk_size;
    return {first, min_value(first + chunk_size, end)};
  }
  // Bit k is set if begin + k is in `other`. The size must be below 32.
  PYCCR_DEVICE uint32_t make_mask(Range other) const {
    const Range common = intersect(other);
    return common.end > common.begin ? (1u << (common.end - begin)) - (1u << (common.begin - begin)) : 0;
  }
};

// Maps row y to origin + step * y, with a step of 1 or -1.
struct RowMap {
  int origin, step;

  PYCCR_DEVICE int operator()(int y) const { return origin + step * y; }
  PYCCR_DEVICE Range operator()(Range rows) const {
    return step > 0 ? Range{origin + rows.begin, origin + rows.end}
                    : Range{origin + 1 - rows.end, origin + 1 - rows.begin};
  }
  PYCCR_DEVICE RowMap invert() const { return {-step * origin, step}; }
};

constexpr int kBatchRowCount = 4;  // a thread loads this many rows before it stores one

// kBatchRowCount pixels of a column, in kChannelCount adjacent channels.
template <int kChannelCount>
struct PixelBatch {
  float values[kBatchRowCount][kChannelCount];

  // x + -0.0f is x, so the compiler removes the first addition.
  PYCCR_DEVICE PixelBatch() {
    for_each_value([&](int row, int channel) { values[row][channel] = -0.0f; });
  }

  template <class Body>
  PYCCR_DEVICE static void for_each_value(Body body) {
#pragma unroll
    for (int row = 0; row < kBatchRowCount; ++row) {
#pragma unroll
      for (int channel = 0; channel < kChannelCount; ++channel) body(row, channel);
    }
  }
};

// Offset is int in shared memory, and int64_t in global memory. Strides are in bytes.
template <class T, class Offset>
struct ImageColumn {
  T* data;
  Offset row_stride, channel_stride;
  uint32_t row_mask;  // the rows that are accessed

  PYCCR_DEVICE bool has_row(int first_row, int row) const { return row_mask >> first_row & 1u << row; }

  template <int kChannelCount>
  PYCCR_DEVICE void add_to(PixelBatch<kChannelCount>& batch, int first_row, int first_channel) const {
    T loaded[kBatchRowCount][kChannelCount] = {};
    for_each_element<kChannelCount>(first_row, first_channel,
                                    [&](int row, int channel, T& element) { loaded[row][channel] = element; });
    batch.for_each_value([&](int row, int channel) { batch.values[row][channel] += to_float(loaded[row][channel]); });
  }

  template <int kChannelCount>
  PYCCR_DEVICE void store(const PixelBatch<kChannelCount>& batch, int first_row, int first_channel) const {
    for_each_element<kChannelCount>(first_row, first_channel, [&](int row, int channel, T& element) {
      element = from_float<T>(batch.values[row][channel]);
    });
  }

  template <int kChannelCount, class Body>
  PYCCR_DEVICE void for_each_element(int first_row, int first_channel, Body body) const {
    T* pixel = add_bytes(data, first_row * row_stride + first_channel * channel_stride);
#pragma unroll
    for (int row = 0; row < kBatchRowCount; ++row, pixel = add_bytes(pixel, row_stride)) {
      if (!has_row(first_row, row)) continue;
#pragma unroll
      for (int channel = 0; channel < kChannelCount; ++channel)
        body(row, channel, *add_bytes(pixel, channel * channel_stride));
    }
  }
};

template <class T, class Offset>
struct ImageTile {
  T* data;                              // the first pixel of the first row
  Offset stride_c, stride_y, stride_x;  // in bytes
  Range rows;

  // Column x from row y on, upwards if `step` is -1.
  PYCCR_DEVICE ImageColumn<T, Offset> get_column(int x, int y, int step, uint32_t row_mask) const {
    return {add_bytes(data, (y - rows.begin) * stride_y + x * stride_x), step * stride_y, stride_c, row_mask};
  }
};

}  // namespace pyccr
