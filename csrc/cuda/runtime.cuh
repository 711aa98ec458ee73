// Kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "tensor.h"

#define PYCCR_DEVICE __device__ __forceinline__

namespace pyccr {

constexpr int kWarpSize = 32;
// What a block may use by default, and after an opt-in on every supported GPU, less some room for static variables.
constexpr int kDefaultSharedBytes = 47 << 10, kMaxDynamicSharedBytes = 63 << 10;

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later call does not report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

struct LaunchShape {
  int64_t block_count;
  int block_size, shared_bytes;
};

// Python has made the tensors' device the current one.
template <class Arguments>
void launch_kernel(void (*kernel)(Arguments), LaunchShape shape, LaunchOptions options, const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096, "older drivers take 4 KB of kernel arguments");
  if (shape.block_count == 0) return;
  if (shape.block_count > INT32_MAX) throw std::invalid_argument("the input needs more blocks than one CUDA grid has");
  if (shape.shared_bytes > kDefaultSharedBytes) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxDynamicSharedBytes));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.block_count));
  config.blockDim = dim3(shape.block_size);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(options.stream);
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments));
}

#ifdef __CUDACC__  // the tests' host build has its own
PYCCR_DEVICE char* get_dynamic_shared_memory() {
  extern __shared__ __align__(16) char dynamic_shared_memory[];
  return dynamic_shared_memory;
}
#endif

}  // namespace pyccr
