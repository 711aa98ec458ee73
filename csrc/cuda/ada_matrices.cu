#include "ada_matrices.h"

#include "cuda/runtime.cuh"

namespace pyccr {
namespace {

// The time is that of one thread's chain of loads and functions, so each of the two matrices has its own warp.
__global__ void __launch_bounds__(2 * kWarpSize) ada_matrices_kernel(const __grid_constant__ AdaMatricesParams params) {
  const int64_t sample = int64_t{blockIdx.x} * kWarpSize + threadIdx.x % kWarpSize;
  if (sample >= params.draw.size[0]) return;
  threadIdx.x < kWarpSize ? ada::write_inverse_matrix(params, sample) : ada::write_color_matrix(params, sample);
}

}  // namespace

void ada_matrices(const AdaMatricesParams& params, LaunchOptions options) {
  launch_kernel(ada_matrices_kernel, {ceil_div(params.draw.size[0], kWarpSize), 2 * kWarpSize, 0}, options, params);
}

}  // namespace pyccr
