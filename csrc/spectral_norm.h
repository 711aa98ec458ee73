// Spectral norm of many weights: the parameters, the order of the passes, and the formulas, for the CPU and CUDA.
#pragma once

#include "tensor.h"

namespace pyccr {

// A weight as a matrix with dense rows.
struct SpectralNormLayer {
  const void* weight;
  const void *initial_u, *initial_v;  // in the forward
  const void* grad_output;            // in the backward, with the weight's layout
  void* output;                       // forward: the normalized weight; backward: the weight's gradient
  float* state;                       // u, v and sigma, which the forward writes and the backward reads
  float* workspace;
  int row_count, column_count;
  int channel_count;  // 1 if contiguous; in channels_last, the input channel count
  DType dtype, u_dtype, v_dtype;

  static SpectralNormLayer from_tensors(const Tensor& weight, const Tensor& output, float* state, float* workspace) {
    SpectralNormLayer layer{weight.data};
    layer.output = output.data;
    layer.state = state;
    layer.workspace = workspace;
    layer.row_count = static_cast<int>(weight.size[0]);
    layer.column_count = static_cast<int>(weight.numel / weight.size[0]);
    layer.channel_count = weight.ndim > 2 && weight.stride[1] == 1 ? static_cast<int>(weight.size[1]) : 1;
    layer.dtype = weight.dtype;
    return layer;
  }

  int64_t get_element_count() const { return int64_t{row_count} * column_count; }

  int64_t get_state_size() const { return int64_t{row_count} + column_count + 1; }
  PYCCR_INLINE float* get_u() const { return state; }
  PYCCR_INLINE float* get_v() const { return state + row_count; }
  PYCCR_INLINE float& get_sigma() const { return get_v()[column_count]; }

  // A multiple of 4, so that each layer's right vector is aligned to 16 bytes.
  int64_t get_workspace_size() const { return round_up<int64_t>(2 * (int64_t{row_count} + column_count), 4); }
  // The unnormalized iterates of v, with its columns in the order of the weight's memory, and of u.
  PYCCR_INLINE float* get_right_vector() const { return workspace; }
  PYCCR_INLINE float* get_left_vector() const { return workspace + column_count; }
  // For a GPU: one value for each block that writes a part of the left or right vector.
  PYCCR_INLINE float* get_left_partial_sums() const { return get_left_vector() + row_count; }
  PYCCR_INLINE float* get_right_partial_sums() const { return get_left_partial_sums() + row_count; }
};

struct PowerIteration {
  int iteration_count;
  bool u_first;
  float eps;

  // Calls multiply(whether the product is the left vector, whether to normalize the other vector) for each pass over
  // the weights. Without an iteration, one pass computes W v for sigma.
  template <class Multiply>
  void for_each_pass(Multiply multiply) const {
    if (iteration_count == 0) multiply(true, false);
    for (int64_t pass = 0; pass < 2 * int64_t{iteration_count}; ++pass) multiply((pass % 2 == 0) == u_first, pass > 0);
  }

  PYCCR_INLINE float compute_inverse_norm(float square_sum) const { return 1 / max_value(sqrtf(square_sum), eps); }
};

// The factors that turn the left and right vectors into u and v after at least one iteration. The last product is W v
// or W^T u already, so sigma = u^T W v needs no further pass.
struct VectorScales {
  float u_scale, v_scale, sigma;

  PYCCR_INLINE static VectorScales from_square_sums(float left_sum, float right_sum, const PowerIteration& iteration) {
    const float u_scale = iteration.compute_inverse_norm(left_sum), v_scale = iteration.compute_inverse_norm(right_sum);
    return {u_scale, v_scale, iteration.u_first ? right_sum * v_scale : left_sum * u_scale};
  }
};

// The weight's gradient is grad_output / sigma - slope * u v^T, where `product_sum` is sum(grad_output * weight).
PYCCR_INLINE float compute_gradient_slope(float product_sum, float sigma) { return product_sum / sigma / sigma; }

void spectral_norm(const std::vector<SpectralNormLayer>& layers, PowerIteration iteration, LaunchOptions options);
void spectral_norm_backward(const std::vector<SpectralNormLayer>& layers, LaunchOptions options);

}  // namespace pyccr
