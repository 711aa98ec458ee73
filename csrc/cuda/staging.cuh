// Copies tiles between global and shared memory with 16-byte accesses.
//
// A tile is a number of equally spaced, contiguous planes. In shared memory each plane has the misalignment that it has
// in global memory, so any size and address take vector accesses, between a scalar head and tail.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/thread_group.cuh"
#include "cuda/vector.cuh"

namespace pyccr {

PYCCR_DEVICE int get_misalignment(const void* pointer) {
  return static_cast<unsigned>(reinterpret_cast<uintptr_t>(pointer)) % kVectorBytes;
}

// Where a tile that starts at `global` starts within the shared `buffer`.
template <class T>
PYCCR_DEVICE T* align_like(char* buffer, const T* global) {
  return reinterpret_cast<T*>(buffer + get_misalignment(global));
}

struct StagingLayout {
  int64_t global_plane_bytes;  // from one plane to the next
  int shared_plane_bytes, plane_count;
  int lane_shift;  // 2^lane_shift threads copy one plane

  template <int kBlockSize>
  static StagingLayout from_planes(int plane_count, int64_t global_plane_bytes, int max_span_bytes) {
    int lane_shift = ThreadGroup<kBlockSize>::kMaxLaneShift;
    while (lane_shift > 3 && 2 * kVectorBytes << lane_shift > max_span_bytes &&
           2 * kBlockSize >> lane_shift <= plane_count) {
      --lane_shift;
    }
    const int padding = (global_plane_bytes - max_span_bytes) & (kVectorBytes - 1);
    return {global_plane_bytes, max_span_bytes + padding, plane_count, lane_shift};
  }

  PYCCR_INLINE int get_buffer_bytes() const {
    return (plane_count * shared_plane_bytes + 2 * kVectorBytes - 1) & -kVectorBytes;
  }
};

// Copies `span_bytes` of each plane. A copy to shared memory is complete after wait_for_staged_tiles().
template <bool kToShared, int kBlockSize, class T>
PYCCR_DEVICE void copy_tile(const StagingLayout& layout, T* shared, T* global, int span_bytes) {
  constexpr int kWidth = kVectorWidth<T>;
  const ThreadGroup<kBlockSize> group(layout.lane_shift);
  const auto for_each_plane = [&](auto body) {
#pragma unroll 1
    for (int plane = group.index; plane < layout.plane_count; plane += group.count) {
      body(add_bytes(shared, plane * layout.shared_plane_bytes), add_bytes(global, plane * layout.global_plane_bytes));
    }
  };
  const auto copy_vectors = [&](T* shared_plane, T* global_plane, unsigned begin, unsigned end) {
#pragma unroll 1
    for (unsigned i = begin + group.lane * kVectorBytes; i < end; i += group.lane_count * kVectorBytes) {
      if constexpr (kToShared) {
        __pipeline_memcpy_async(add_bytes(shared_plane, i), add_bytes(global_plane, i), kVectorBytes);
      } else {
        Packed<T, kWidth>::load(add_bytes(shared_plane, i)).store(add_bytes(global_plane, i));
      }
    }
  };
  const int misalignment = get_misalignment(global);
  if (!kToShared && get_misalignment(shared) != misalignment) {  // staged for another address
    return for_each_plane([&](T* shared_plane, T* global_plane) {
      for (unsigned i = group.lane; i < span_bytes / sizeof(T); i += group.lane_count)
        global_plane[i] = shared_plane[i];
    });
  }
  if (((misalignment | span_bytes | layout.shared_plane_bytes) & (kVectorBytes - 1)) == 0) {
    return for_each_plane(
        [&](T* shared_plane, T* global_plane) { copy_vectors(shared_plane, global_plane, 0, span_bytes); });
  }
  const auto get_vector_range = [&](const T* global_plane) {
    const int begin = min_value(span_bytes, -get_misalignment(global_plane) & (kVectorBytes - 1));
    return make_pair_of(begin, begin + ((span_bytes - begin) & -kVectorBytes));
  };
  for_each_plane([&](T* shared_plane, T* global_plane) {
    const auto [begin, end] = get_vector_range(global_plane);
    copy_vectors(shared_plane, global_plane, begin, end);
  });
  // All heads and tails come last, because each of these loads stalls its thread.
  for (unsigned edge = threadIdx.x; edge < 2u * kWidth * layout.plane_count; edge += kBlockSize) {
    const int plane = edge / (2 * kWidth);
    T* const global_plane = add_bytes(global, plane * layout.global_plane_bytes);
    const auto [begin, end] = get_vector_range(global_plane);
    const bool is_tail = edge & kWidth;
    const int i = (is_tail ? end : 0) + edge % kWidth * sizeof(T);
    if (i >= (is_tail ? span_bytes : begin)) continue;
    T &in_shared = *add_bytes(shared, plane * layout.shared_plane_bytes + i), &in_global = *add_bytes(global_plane, i);
    kToShared ? in_shared = in_global : in_global = in_shared;
  }
}

// The whole block must call it.
PYCCR_DEVICE void wait_for_staged_tiles() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

}  // namespace pyccr
