// Asynchronous copies to shared memory. Each takes effect when its thread waits, so a missing wait gives wrong values.
#pragma once

#include <cstdint>

#include "cuda_runtime.h"

namespace cuda_on_host {

struct PendingCopy {
  void* destination;
  const void* source;
  size_t byte_count;
};

inline std::vector<PendingCopy> pending_copies[kMaxThreads];

}  // namespace cuda_on_host

inline void __pipeline_memcpy_async(void* destination, const void* source, size_t byte_count) {
  if ((reinterpret_cast<uintptr_t>(destination) | reinterpret_cast<uintptr_t>(source)) % byte_count) {
    fputs("an asynchronous copy is misaligned\n", stderr);
    abort();
  }
  cuda_on_host::pending_copies[threadIdx.x].push_back({destination, source, byte_count});
}

inline void __pipeline_commit() {}

inline void __pipeline_wait_prior(size_t) {
  auto& copies = cuda_on_host::pending_copies[threadIdx.x];
  for (const auto& copy : copies) memcpy(copy.destination, copy.source, copy.byte_count);
  copies.clear();
}
