#include "cuda/runtime.cuh"

namespace pyccr {

static __global__ void empty_kernel() {}

// Throws if the driver is too old for this build, or the build has no code for the current device.
void check_device() {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, empty_kernel));
}

}  // namespace pyccr
