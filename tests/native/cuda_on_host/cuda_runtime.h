// Just enough of CUDA to run the kernels' own source on the host. Blocks run one after another.
//
// Each thread of a block is a fiber that runs until it waits at a barrier or shuffle. Threads take turns in rising order
// in even blocks and in falling order in odd ones, so that a missing barrier gives wrong values.
#pragma once

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

template <class T>
void __stwb(T* address, T value) {
  *address = value;
}

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace cuda_on_host {

constexpr unsigned kWarp = 32, kMaxThreads = 1024, kStackBytes = 64 << 10;

struct Barrier {
  unsigned waiting = 0, generation = 0;
};

struct Block {
  std::function<void()> kernel;
  ucontext_t scheduler, fibers[kMaxThreads];
  bool finished[kMaxThreads];
  float lanes[kMaxThreads];
  Barrier all, warps[kMaxThreads / kWarp];
  unsigned long progress;
  std::vector<char> dynamic_shared_memory;
};

inline Block block;

inline void wait_at(Barrier& barrier, unsigned threads) {
  const unsigned generation = barrier.generation;
  ++block.progress;
  if (++barrier.waiting == threads) barrier = {0, generation + 1};
  while (barrier.generation == generation) swapcontext(&block.fibers[threadIdx.x], &block.scheduler);
}

inline void run_fiber() {
  block.kernel();
  block.finished[threadIdx.x] = true;
  ++block.progress;
}

inline void run_block() {
  static std::vector<char> stacks(size_t{kMaxThreads} * kStackBytes);
  for (unsigned t = 0; t < blockDim.x; ++t) {
    getcontext(&block.fibers[t]);
    block.fibers[t].uc_stack = {&stacks[size_t{t} * kStackBytes], 0, kStackBytes};
    block.fibers[t].uc_link = &block.scheduler;
    makecontext(&block.fibers[t], run_fiber, 0);
    block.fibers[t].uc_stack = {};  // or AddressSanitizer wipes the stack's shadow at every switch
    block.finished[t] = false;
  }
  for (bool running = true; running;) {
    const unsigned long before = block.progress;
    running = false;
    for (unsigned turn = 0; turn < blockDim.x; ++turn) {
      threadIdx.x = blockIdx.x % 2 ? blockDim.x - 1 - turn : turn;
      if (!block.finished[threadIdx.x]) swapcontext(&block.scheduler, &block.fibers[threadIdx.x]);
      running |= !block.finished[threadIdx.x];
    }
    if (running && block.progress == before) {
      fputs("some threads wait at a barrier or shuffle that others never reach\n", stderr);
      abort();
    }
  }
}

}  // namespace cuda_on_host

inline char* get_dynamic_shared_memory() { return cuda_on_host::block.dynamic_shared_memory.data(); }

inline unsigned atomicAdd(unsigned* address, unsigned value) { return std::exchange(*address, *address + value); }

inline unsigned atomicMax(unsigned* address, unsigned value) {
  return std::exchange(*address, *address < value ? value : *address);
}

inline void __threadfence() {}

inline void __syncthreads() { cuda_on_host::wait_at(cuda_on_host::block.all, blockDim.x); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  using namespace cuda_on_host;
  Barrier& warp = block.warps[threadIdx.x / kWarp];
  block.lanes[threadIdx.x] = value;
  wait_at(warp, kWarp);
  const float other = block.lanes[threadIdx.x ^ distance];
  wait_at(warp, kWarp);
  return other;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int) {
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* address, int byte, size_t byte_count, cudaStream_t) {
  memset(address, byte, byte_count);
  return cudaSuccess;
}

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments), const Arguments& arguments) {
  gridDim = config->gridDim;
  blockDim = config->blockDim;
  if (gridDim.x == 0 || blockDim.x > cuda_on_host::kMaxThreads || config->dynamicSmemBytes > 63 << 10) {
    return cudaErrorInvalidConfiguration;
  }
  cuda_on_host::block.kernel = [&] { kernel(arguments); };
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    // A new allocation of the exact size, so that AddressSanitizer checks it, and filled with NaN.
    cuda_on_host::block.dynamic_shared_memory = std::vector<char>(config->dynamicSmemBytes, -1);
    cuda_on_host::run_block();
  }
  return cudaSuccess;
}
