// Each pass covers all layers in one launch: three forward for one iteration that starts with v, and two backward.
// Each block of a pass leaves one partial sum, and each block of the next pass adds up its layer's partial sums.
#include "spectral_norm.h"

#include "cuda/layer_table.cuh"
#include "cuda/thread_group.cuh"
#include "cuda/vector.cuh"

namespace pyccr {
namespace {

constexpr int kBlockSize = 256;
constexpr int kMinBlocksPerSm = 4;
constexpr int kMaxWidth = 4;  // for every dtype, so that the matching part of an fp32 vector is one access too
constexpr int kRowPrefetchDepth = 4;
constexpr int kColumnPrefetchDepth = 8;
constexpr int kVectorsPerLane = 8;
constexpr int kStripBytes = 128;
constexpr int kMaxRowBlockCount = 2048;  // bounds the partial sums that each block adds up
constexpr int kRowChunkSize = 2048;      // of the left vector, in shared memory
constexpr int kValuesPerVectorBlock = 4 * kBlockSize;

using Group = ThreadGroup<kBlockSize>;

struct TiledLayer : SpectralNormLayer {
  int row_block_count, strip_count;
  uint8_t row_lane_shift, strip_lane_shift;  // the threads along one row, in passes by rows and by strips of columns
  uint8_t width;
};

struct PassSettings {
  PowerIteration iteration;
  bool normalizes;   // whether the operand is the previous pass's product, and not an initial vector
  bool is_reversed;  // a pass that starts where the previous one ended finds its first rows in L2
};

using Table = LayerTable<TiledLayer, PassSettings>;

TiledLayer plan_tiles(const SpectralNormLayer& layer) {
  const int element_size = get_element_size(layer.dtype);
  const bool can_use_vectors = layer.column_count % kMaxWidth == 0 &&
                               are_aligned(kMaxWidth * element_size, layer.weight, layer.grad_output, layer.output);
  const int width = can_use_vectors ? kMaxWidth : 1, vector_count = layer.column_count / width;
  const auto clamp_shift = [](int shift, int min_shift) {
    return min_value(max_value(shift, min_shift), +Group::kMaxLaneShift);
  };
  const int strip_shift = ceil_log2(kStripBytes / (kMaxWidth * element_size));
  const int row_lane_shift =
      clamp_shift(ceil_log2(vector_count / (2 * kVectorsPerLane) + 1), min_value(ceil_log2(vector_count), strip_shift));
  // With few rows, a strip is wider, so that no thread is without a row.
  const int strip_lane_shift =
      clamp_shift(Group::kMaxLaneShift - ceil_log2(ceil_div(layer.row_count, kColumnPrefetchDepth)), strip_shift);
  return {
      layer,
      static_cast<int>(min_value<int64_t>(ceil_div(layer.row_count, kBlockSize >> row_lane_shift), kMaxRowBlockCount)),
      static_cast<int>(ceil_div(vector_count, 1 << strip_lane_shift)),
      static_cast<uint8_t>(row_lane_shift),
      static_cast<uint8_t>(strip_lane_shift),
      static_cast<uint8_t>(width)};
}

PYCCR_DEVICE const TiledLayer& find_layer(const Table& table, unsigned& block) {
  block = table.settings.is_reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  return table.find_layer(block);
}

// Calls body(a value of the weight's type, the vector width as a constant).
template <class Body>
PYCCR_DEVICE void dispatch_layer(const TiledLayer& layer, Body body) {
  dispatch_float_type(layer.dtype, [&](auto type) {
    layer.width == 1 ? body(type, std::integral_constant<int, 1>{})
                     : body(type, std::integral_constant<int, kMaxWidth>{});
  });
}

PYCCR_DEVICE float add_partial_sums(const float* partial_sums, int count) {
  float sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kBlockSize) sum += partial_sums[i];
  return Group().reduce_sum(sum);
}

PYCCR_DEVICE void store_partial_sum(float* address, float thread_sum) {
  const float sum = Group().reduce_sum(thread_sum);
  if (threadIdx.x == 0) *address = sum;
}

// Calls store(column, index in v, load(column, index in v)) on one block's part of the columns.
template <class Load, class Store>
PYCCR_DEVICE void map_columns(const TiledLayer& layer, unsigned vector_block, Load load, Store store) {
  const unsigned channel_count = layer.channel_count, window_size = layer.column_count / channel_count;
  const auto get_v_index = [=](unsigned column) {
    return column % channel_count * window_size + column / channel_count;
  };
  const int begin = vector_block * kValuesPerVectorBlock;
  for_each_prefetched<4>(
      begin + threadIdx.x, min_value(begin + kValuesPerVectorBlock, layer.column_count), kBlockSize,
      [&](int column) { return load(column, get_v_index(column)); },
      [&](int column, float value) { store(column, get_v_index(column), value); });
}

// Calls body(row, the columns' end, the group) for each row of this block. Past the last row, the end is 0.
template <class Body>
PYCCR_DEVICE void for_each_row(const TiledLayer& layer, unsigned block, Body body) {
  const Group group(layer.row_lane_shift);
#pragma unroll 1
  for (int first_row = block * group.count; first_row < layer.row_count;
       first_row += layer.row_block_count * group.count) {
    const int row = first_row + group.index;
    body(min_value(row, layer.row_count - 1), row < layer.row_count ? layer.column_count : 0, group);
  }
}

template <class T>
PYCCR_DEVICE T* get_row(const TiledLayer& layer, const void* tensor, int row) {
  return static_cast<T*>(const_cast<void*>(tensor)) + int64_t{row} * layer.column_count;
}

// This thread's part of the dot product.
template <int kWidth, class A, class B>
PYCCR_DEVICE float compute_partial_dot(const A* a, const B* b, int end, const Group& group) {
  float sum = 0;
  for_each_prefetched<kRowPrefetchDepth>(
      group.lane * kWidth, end, group.lane_count * kWidth,
      [=](int i) { return make_pair_of(Packed<A, kWidth>::load(a + i), Packed<B, kWidth>::load(b + i)); },
      [&](int, const auto& loaded) {
#pragma unroll
        for (int k = 0; k < kWidth; ++k) sum += loaded.first.get_float(k) * loaded.second.get_float(k);
      });
  return sum;
}

// output = factor * input - slope * right, or without the second term.
template <int kWidth, bool kHasSlope, class T>
PYCCR_DEVICE void scale_row(const T* input, const float* right, T* output, int end, const Group& group, float factor,
                            float slope) {
  using RightVector = Packed<float, kWidth>;
  for_each_prefetched<kHasSlope ? kRowPrefetchDepth : 2 * kRowPrefetchDepth>(
      group.lane * kWidth, end, group.lane_count * kWidth,
      [=](int i) {
        return make_pair_of(Packed<T, kWidth>::load(input + i),
                            kHasSlope ? RightVector::load(right + i) : RightVector{});
      },
      [=](int i, const auto& loaded) {
        float values[kWidth];
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
          values[k] = factor * loaded.first.get_float(k);
          if constexpr (kHasSlope) values[k] -= slope * loaded.second.get_float(k);
        }
        Packed<T, kWidth>::from_floats(values).store(output + i);
      });
}

#define PYCCR_PASS_KERNEL(name) \
  __global__ void __launch_bounds__(kBlockSize, kMinBlocksPerSm) name(const __grid_constant__ Table table)

// right = the initial v. Only a forward whose first pass is by rows needs it.
PYCCR_PASS_KERNEL(spectral_norm_load_v_kernel) {
  unsigned block;
  const TiledLayer& layer = find_layer(table, block);
  map_columns(
      layer, block, [&](int, int v_index) { return load_as_float(layer.initial_v, layer.v_dtype, v_index); },
      [&](int column, int, float value) { layer.get_right_vector()[column] = value; });
}

// left = W right. The partial sums are of its squares or, without an iteration, of its products with u.
PYCCR_PASS_KERNEL(spectral_norm_multiply_rows_kernel) {
  unsigned block;
  const TiledLayer& layer = find_layer(table, block);
  const PowerIteration& iteration = table.settings.iteration;
  float scale = 1, thread_sum = 0;
  if (table.settings.normalizes) {
    scale = iteration.compute_inverse_norm(add_partial_sums(layer.get_right_partial_sums(), layer.strip_count));
  }
  for_each_row(layer, block, [&](int row, int end, const Group& group) {
    float product;
    dispatch_layer(layer, [&](auto type, auto width) {
      const auto* const weights = get_row<decltype(type)>(layer, layer.weight, row);
      product = compute_partial_dot<decltype(width)::value>(weights, layer.get_right_vector(), end, group);
    });
    product = group.reduce_sum(product) * scale;
    if (group.lane > 0 || end == 0) return;
    layer.get_left_vector()[row] = product;
    thread_sum += product * (iteration.iteration_count ? product : load_as_float(layer.initial_u, layer.u_dtype, row));
  });
  store_partial_sum(layer.get_left_partial_sums() + block, thread_sum);
}

// right = W^T left, and the partial sums of its squares. A block's groups split the rows of one strip of columns.
PYCCR_PASS_KERNEL(spectral_norm_multiply_columns_kernel) {
  __shared__ float factors[kRowChunkSize], group_sums[kBlockSize * kMaxWidth];
  unsigned strip;
  const TiledLayer& layer = find_layer(table, strip);
  const Group group(layer.strip_lane_shift);
  const bool normalizes = table.settings.normalizes;
  const void* const left = normalizes ? layer.get_left_vector() : layer.initial_u;
  const int strip_width = group.lane_count * layer.width, first_column = strip * strip_width;
  const int column = min_value(first_column + group.lane * layer.width, layer.column_count - layer.width);
  float sums[kMaxWidth] = {};
#pragma unroll 1
  for (int first_row = 0; first_row < layer.row_count; first_row += kRowChunkSize) {
    const int row_count = min_value(layer.row_count - first_row, +kRowChunkSize);
    __syncthreads();
    dispatch_float_type(normalizes ? DType::kFloat32 : layer.u_dtype, [&](auto type) {
      for_each_prefetched<4>(
          threadIdx.x, row_count, kBlockSize,
          [&](int row) { return static_cast<const decltype(type)*>(left)[first_row + row]; },
          [&](int row, auto value) { factors[row] = to_float(value); });
    });
    __syncthreads();
    dispatch_layer(layer, [&](auto type, auto width) {
      using T = decltype(type);
      constexpr int kWidth = decltype(width)::value;
      const T* const weights = get_row<T>(layer, layer.weight, first_row) + column;
      float chunk_sums[kWidth] = {};
      for_each_prefetched<kColumnPrefetchDepth>(
          group.index, row_count, group.count,
          [=, pitch = layer.column_count](int row) { return Packed<T, kWidth>::load(weights + int64_t{row} * pitch); },
          [&](int row, const auto& loaded) {
#pragma unroll
            for (int k = 0; k < kWidth; ++k) chunk_sums[k] += factors[row] * loaded.get_float(k);
          });
#pragma unroll
      for (int k = 0; k < kWidth; ++k) sums[k] += chunk_sums[k];
    });
  }
#pragma unroll
  for (int k = 0; k < kMaxWidth; ++k) {
    if (k < layer.width) group_sums[threadIdx.x * layer.width + k] = sums[k];
  }
  float scale = 1, thread_sum = 0;
  if (normalizes) {
    scale = table.settings.iteration.compute_inverse_norm(
        add_partial_sums(layer.get_left_partial_sums(), layer.row_block_count));
  }
  __syncthreads();
  for (int i = threadIdx.x; i < min_value(strip_width, layer.column_count - first_column); i += kBlockSize) {
    float product = 0;
    for (int k = 0; k < group.count; ++k) product += group_sums[k * strip_width + i];
    product *= scale;
    layer.get_right_vector()[first_column + i] = product;
    thread_sum += product * product;
  }
  store_partial_sum(layer.get_right_partial_sums() + strip, thread_sum);
}

// Stores W / sigma, u and sigma. The blocks after a layer's row blocks store v.
PYCCR_PASS_KERNEL(spectral_norm_divide_kernel) {
  unsigned block;
  const TiledLayer& layer = find_layer(table, block);
  const PowerIteration& iteration = table.settings.iteration;
  const float left_sum = add_partial_sums(layer.get_left_partial_sums(), layer.row_block_count);
  VectorScales scales{1, 1, left_sum};
  if (iteration.iteration_count > 0) {
    const float right_sum = add_partial_sums(layer.get_right_partial_sums(), layer.strip_count);
    scales = VectorScales::from_square_sums(left_sum, right_sum, iteration);
  }
  if (block >= static_cast<unsigned>(layer.row_block_count)) {
    return map_columns(
        layer, block - layer.row_block_count, [&](int column, int) { return layer.get_right_vector()[column]; },
        [&](int, int v_index, float value) { layer.get_v()[v_index] = value * scales.v_scale; });
  }
  if (block == 0 && threadIdx.x == 0) layer.get_sigma() = scales.sigma;
  for_each_row(layer, block, [&](int row, int end, const Group& group) {
    dispatch_layer(layer, [&](auto type, auto width) {
      using T = decltype(type);
      scale_row<decltype(width)::value, false>(get_row<T>(layer, layer.weight, row), nullptr,
                                               get_row<T>(layer, layer.output, row), end, group, 1 / scales.sigma, 0);
    });
    if (group.lane > 0 || end == 0) return;
    layer.get_u()[row] = iteration.iteration_count ? layer.get_left_vector()[row] * scales.u_scale
                                                   : load_as_float(layer.initial_u, layer.u_dtype, row);
  });
}

// The partial sums of grad_output * weight. The blocks after a layer's row blocks copy v into the right vector.
PYCCR_PASS_KERNEL(spectral_norm_dot_kernel) {
  unsigned block;
  const TiledLayer& layer = find_layer(table, block);
  if (block >= static_cast<unsigned>(layer.row_block_count)) {
    return map_columns(
        layer, block - layer.row_block_count, [&](int, int v_index) { return layer.get_v()[v_index]; },
        [&](int column, int, float value) { layer.get_right_vector()[column] = value; });
  }
  float thread_sum = 0;
  for_each_row(layer, block, [&](int row, int end, const Group& group) {
    dispatch_layer(layer, [&](auto type, auto width) {
      using T = decltype(type);
      thread_sum += compute_partial_dot<decltype(width)::value>(get_row<T>(layer, layer.weight, row),
                                                                get_row<T>(layer, layer.grad_output, row), end, group);
    });
  });
  store_partial_sum(layer.get_left_partial_sums() + block, thread_sum);
}

PYCCR_PASS_KERNEL(spectral_norm_gradient_kernel) {
  unsigned block;
  const TiledLayer& layer = find_layer(table, block);
  const float sigma = layer.get_sigma();
  const float slope =
      compute_gradient_slope(add_partial_sums(layer.get_left_partial_sums(), layer.row_block_count), sigma);
  for_each_row(layer, block, [&](int row, int end, const Group& group) {
    dispatch_layer(layer, [&](auto type, auto width) {
      using T = decltype(type);
      scale_row<decltype(width)::value, true>(get_row<T>(layer, layer.grad_output, row), layer.get_right_vector(),
                                              get_row<T>(layer, layer.output, row), end, group, 1 / sigma,
                                              slope * layer.get_u()[row]);
    });
  });
}

int64_t count_row_blocks(const TiledLayer& layer) { return layer.row_block_count; }
int64_t count_strips(const TiledLayer& layer) { return layer.strip_count; }
int64_t count_vector_blocks(const TiledLayer& layer) { return ceil_div(layer.column_count, kValuesPerVectorBlock); }
int64_t count_all_blocks(const TiledLayer& layer) { return count_row_blocks(layer) + count_vector_blocks(layer); }

// Launches passes in alternating directions.
class PassLauncher {
 public:
  PassLauncher(const std::vector<SpectralNormLayer>& layers, PowerIteration iteration, LaunchOptions options)
      : settings_{iteration}, options_(options) {
    for (const SpectralNormLayer& layer : layers) layers_.push_back(plan_tiles(layer));
  }

  void launch_pass(void (*kernel)(Table), int64_t (*count_blocks)(const TiledLayer&), bool normalizes = false) {
    settings_.normalizes = normalizes;
    const auto get_shape = [=](const TiledLayer& layer) { return LaunchShape{count_blocks(layer), kBlockSize, 0}; };
    launch_for_layers(kernel, layers_, options_, get_shape, settings_);
    settings_.is_reversed = !settings_.is_reversed;
  }

 private:
  std::vector<TiledLayer> layers_;
  PassSettings settings_;
  LaunchOptions options_;
};

}  // namespace

void spectral_norm(const std::vector<SpectralNormLayer>& layers, PowerIteration iteration, LaunchOptions options) {
  PassLauncher launcher(layers, iteration, options);
  iteration.for_each_pass([&](bool is_left, bool normalizes) {
    if (!is_left) return launcher.launch_pass(spectral_norm_multiply_columns_kernel, count_strips, normalizes);
    if (!normalizes) launcher.launch_pass(spectral_norm_load_v_kernel, count_vector_blocks);
    launcher.launch_pass(spectral_norm_multiply_rows_kernel, count_row_blocks, normalizes);
  });
  launcher.launch_pass(spectral_norm_divide_kernel, count_all_blocks);
}

void spectral_norm_backward(const std::vector<SpectralNormLayer>& layers, LaunchOptions options) {
  PassLauncher launcher(layers, {}, options);
  launcher.launch_pass(spectral_norm_dot_kernel, count_all_blocks);
  launcher.launch_pass(spectral_norm_gradient_kernel, count_row_blocks);
}

}  // namespace pyccr
