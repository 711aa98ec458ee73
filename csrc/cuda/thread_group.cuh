// A block split into equal groups of adjacent threads, and sums within a group.
#pragma once

#include "cuda/runtime.cuh"

namespace pyccr {

// log2 of the smallest power of two that is at least `count`.
constexpr int ceil_log2(int64_t count) {
  int shift = 0;
  while (int64_t{1} << shift < count) ++shift;
  return shift;
}

// Each of `lane_count` adjacent threads gets their sum. The whole warp must call it.
PYCCR_DEVICE float warp_reduce_sum(float value, int lane_count = kWarpSize) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lane_count) value += __shfl_xor_sync(0xffffffffu, value, distance);
  }
  return value;
}

template <int kBlockSize>
struct ThreadGroup {
  static constexpr int kMaxLaneShift = ceil_log2(kBlockSize);

  int lane, lane_count, index, count;

  // A group has 2^lane_shift threads.
  PYCCR_DEVICE explicit ThreadGroup(int lane_shift = kMaxLaneShift)
      : lane(threadIdx.x & ((1 << lane_shift) - 1)),
        lane_count(1 << lane_shift),
        index(lane_shift == kMaxLaneShift ? 0 : threadIdx.x >> lane_shift),
        count(kBlockSize >> lane_shift) {}

  // Each thread gets its group's sum. The whole block must call it.
  PYCCR_DEVICE float reduce_sum(float value) const {
    __shared__ float warp_sums[kBlockSize / kWarpSize];
    value = warp_reduce_sum(value, lane_count);
    if (lane_count <= kWarpSize) return value;
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    const int warp_count = lane_count / kWarpSize;
    return warp_reduce_sum(warp_sums[index * warp_count + (threadIdx.x & (warp_count - 1))], warp_count);
  }
};

}  // namespace pyccr
