// The sum over an image, which contrast needs before any pixel.
//
// A large image is summed in parts, by blocks that start a few images earlier than those that transform it, so that the
// second read hits L2. Blocks are numbered in the order in which they start, and wait only for lower numbers.
#pragma once

#include "cuda/image_tile.cuh"
#include "cuda/thread_group.cuh"
#include "cuda/vector.cuh"
#include "paired_batch.h"

namespace pyccr {

constexpr int kSumPrefetchDepth = 8;
constexpr uint32_t kPendingSum = 0xffffffffu;  // a NaN that is never published

// An image as planes of rows. A pixel is `pixel_size` consecutive elements of a row.
struct SumLayout {
  int plane_count, pixel_size;
  int lane_shift;  // 2^lane_shift threads sum one row
  bool uses_vectors;
};

// This thread's part of the sum of `tile`. The adjoint leaves out the targets that the forward sets to zero.
template <bool kIsAdjoint, int kBlockSize, int kWidth, class T>
PYCCR_DEVICE float sum_tile(const ImageTile<T, int64_t>& tile, int width, const SumLayout& layout,
                            const SampleTransform& transform) {
  using Vector = Packed<T, kWidth>;
  const auto get_visible_range = [](const Axis& axis) {
    const int shift = axis.border == Border::kZeros ? axis.shift : 0;
    return Range{0, axis.size}.intersect({shift, axis.size + shift});
  };
  const ThreadGroup<kBlockSize> group(layout.lane_shift);
  const Range rows = kIsAdjoint ? tile.rows.intersect(get_visible_range(transform.y)) : tile.rows;
  const int64_t element_stride = layout.pixel_size > 1 || kWidth > 1 ? sizeof(T) : tile.stride_x;
  float total = 0;
#pragma unroll 1
  for (int first = group.lane * kWidth; first < width * layout.pixel_size; first += group.lane_count * kWidth) {
    Vector visible_mask{}, cutout_row_mask{};  // all ones in the elements that count
    Range cutout_rows{};
    if constexpr (kIsAdjoint) {
      const auto make_element_mask = [&](Range columns) {
        return Range{first, first + kWidth}.make_mask(
            {columns.begin * layout.pixel_size, columns.end * layout.pixel_size});
      };
      const uint32_t visible = make_element_mask(get_visible_range(transform.x));
      visible_mask = Vector::from_element_mask(visible);
      cutout_row_mask =
          Vector::from_element_mask(visible & ~make_element_mask({transform.x.cutout_begin, transform.x.cutout_end}));
      cutout_rows = {transform.y.cutout_begin, transform.y.cutout_end};
    }
#pragma unroll 1
    for (int plane = 0; plane < layout.plane_count; ++plane) {
      const T* const column =
          add_bytes(tile.data, plane * tile.stride_c + first * element_stride - tile.rows.begin * tile.stride_y);
      float column_sum = 0;
      for_each_prefetched<kSumPrefetchDepth>(
          rows.begin + group.index, rows.end, group.count,
          [&](int y) { return Vector::load(add_bytes(column, y * tile.stride_y)); },
          [&](int y, Vector loaded) {
#pragma unroll
            for (int k = 0; kIsAdjoint && k < Vector::kWordCount; ++k) {
              loaded.words[k] &= cutout_rows.contains(y) ? cutout_row_mask.words[k] : visible_mask.words[k];
            }
            float vector_sum = -0.0f;
#pragma unroll
            for (int k = 0; k < kWidth; ++k) vector_sum += loaded.get_float(k);
            column_sum += vector_sum;
          });
      total += column_sum;
    }
  }
  return total;
}

// `counter` starts at kPendingSum, which is -1. The whole block must call it.
PYCCR_DEVICE unsigned take_block_number(unsigned* counter) {
  __shared__ unsigned number;
  if (threadIdx.x == 0) number = atomicAdd(counter, 1u) + 1;
  __syncthreads();
  return number;
}

// The value is its own ready flag, so no fence is needed.
PYCCR_DEVICE void publish_partial_sum(float* address, float sum) {
  *reinterpret_cast<volatile uint32_t*>(address) = sum != sum ? 0x7fffffffu : bit_cast<uint32_t>(sum);
}

// The whole warp must call it.
PYCCR_DEVICE float wait_for_image_sum(const float* partial_sums, int part_count) {
  float sum = 0;
#pragma unroll 1
  for (int part = threadIdx.x % kWarpSize; part < part_count; part += kWarpSize) {
    uint32_t bits;
    do {
      bits = reinterpret_cast<const volatile uint32_t*>(partial_sums)[part];
    } while (bits == kPendingSum);
    sum += bit_cast<float>(bits);
  }
  return warp_reduce_sum(sum);
}

}  // namespace pyccr
