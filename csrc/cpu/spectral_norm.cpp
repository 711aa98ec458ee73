// Each pass covers all layers in one parallel region: by bands of rows, or for W^T u by strips of columns.
#include "spectral_norm.h"

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace pyccr {
namespace {

using Layer = SpectralNormLayer;

// Calls body(a column's index in the weight's memory, its index in v).
template <class Body>
void for_each_column(const Layer& layer, Body body) {
  const int column_count = layer.column_count, window_size = column_count / layer.channel_count;
  if (layer.channel_count == 1) {
    for (int column = 0; column < column_count; ++column) body(column, column);
    return;
  }
  for (int tap = 0, column = 0; tap < window_size; ++tap) {
    for (int v_index = tap; v_index < column_count; v_index += window_size) body(column++, v_index);
  }
}

template <class Term>
float sum_in_double(int count, Term compute_term) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int i = 0; i < count; ++i) total += compute_term(i);
  return total;
}

template <class A, class B>
float compute_dot(const A* a, const B* b, int count) {
  return sum_each(count, [=](auto index) { return load(a, index) * load(b, index); });
}

// A layer's rows or columns, split into tasks.
struct Partition {
  const Layer& layer;
  int size, task_size;

  int64_t count_tasks() const { return ceil_div(size, task_size); }
};

class WeightPasses {
 public:
  WeightPasses(const std::vector<Layer>& layers, LaunchOptions options) {
    constexpr int kStripWidth = 1024;  // a page of each row at a time, with the sums in L1
    int64_t element_count = 0;
    for (const Layer& layer : layers) {
      bands_.push_back({layer, layer.row_count, static_cast<int>(ceil_div(kTaskElements, layer.column_count))});
      strips_.push_back({layer, layer.column_count, kStripWidth});
      element_count += layer.get_element_count();
      advise_huge_pages(layer.output, layer.get_element_count(), layer.dtype);
    }
    thread_count_ = select_thread_count(options, element_count);
    writer = StreamingWriter(element_count);
  }

  // Calls body(layer, a value of its type, begin, end) on ranges of rows, or of columns.
  template <class Body>
  void for_each_range(bool by_rows, Body body) const {
    parallel_for_items(by_rows ? bands_ : strips_, thread_count_, [&](const Partition& partition, int64_t task) {
      const int begin = task * partition.task_size;
      const int end = std::min<int64_t>(partition.size, int64_t{begin} + partition.task_size);
      dispatch_float_type(partition.layer.dtype, [&](auto type) { body(partition.layer, type, begin, end); });
      writer.flush();
    });
  }

  // Calls body(layer, row, a function that returns that row of any weight-shaped tensor).
  template <class Body>
  void for_each_row(Body body) const {
    for_each_range(true, [&](const Layer& layer, auto type, int begin, int end) {
      for (int row = begin; row < end; ++row) {
        body(layer, row, [&](const void* data) {
          return static_cast<decltype(type)*>(const_cast<void*>(data)) + int64_t{row} * layer.column_count;
        });
      }
    });
  }

  StreamingWriter writer{0};

 private:
  std::vector<Partition> bands_, strips_;
  int thread_count_;
};

void load_initial_vectors(const Layer& layer) {
  dispatch_float_type(layer.u_dtype, [&](auto type) {
    convert(static_cast<const decltype(type)*>(layer.initial_u), layer.get_left_vector(), layer.row_count);
  });
  dispatch_float_type(layer.v_dtype, [&, right = layer.get_right_vector()](auto type) {
    const auto* const v = static_cast<const decltype(type)*>(layer.initial_v);
    for_each_column(layer, [=](int column, int v_index) { right[column] = to_float(v[v_index]); });
  });
}

template <class T>
void multiply_strip(const Layer& layer, int begin, int end) {
  const int64_t pitch = layer.column_count;
  float* const sums = layer.get_right_vector() + begin;
  std::fill(sums, sums + (end - begin), 0.0f);
  const auto add_rows = [&](int row, auto count) {
    const T* const weights = static_cast<const T*>(layer.weight) + row * pitch + begin;
    float factors[count()];
    std::copy_n(layer.get_left_vector() + row, count(), factors);
    for_each(end - begin, [&](auto index) {
      auto sum = factors[0] * load(weights, index);
      for (int k = 1; k < count(); ++k) sum += factors[k] * load(weights + k * pitch, index);
      store(sums, index, load(sums, index) + sum);
    });
  };
  int row = 0;
  for (; row + 4 <= layer.row_count; row += 4) add_rows(row, std::integral_constant<int, 4>{});
  for (; row < layer.row_count; ++row) add_rows(row, std::integral_constant<int, 1>{});
}

// Divides the product by the norm of the vector that the weight was multiplied with.
void normalize_product(const Layer& layer, bool is_left, const PowerIteration& iteration) {
  float* const product = is_left ? layer.get_left_vector() : layer.get_right_vector();
  const float* const operand = is_left ? layer.get_right_vector() : layer.get_left_vector();
  const int operand_size = is_left ? layer.column_count : layer.row_count;
  const float factor = iteration.compute_inverse_norm(compute_dot(operand, operand, operand_size));
  for_each(is_left ? layer.row_count : layer.column_count,
           [=](auto index) { store(product, index, factor * load(product, index)); });
}

void store_state(const Layer& layer, const PowerIteration& iteration) {
  const float *const left = layer.get_left_vector(), *const right = layer.get_right_vector();
  float *const u = layer.get_u(), *const v = layer.get_v();
  VectorScales scales{1, 1};
  if (iteration.iteration_count == 0) {
    for (int row = 0; row < layer.row_count; ++row) u[row] = load_as_float(layer.initial_u, layer.u_dtype, row);
    scales.sigma = sum_in_double(layer.row_count, [=](int i) { return u[i] * left[i]; });
  } else {
    scales = VectorScales::from_square_sums(
        sum_in_double(layer.row_count, [=](int i) { return left[i] * left[i]; }),
        sum_in_double(layer.column_count, [=](int i) { return right[i] * right[i]; }), iteration);
    for (int row = 0; row < layer.row_count; ++row) u[row] = left[row] * scales.u_scale;
  }
  for_each_column(layer, [=](int column, int v_index) { v[v_index] = right[column] * scales.v_scale; });
  layer.get_sigma() = scales.sigma;
}

}  // namespace

void spectral_norm(const std::vector<Layer>& layers, PowerIteration iteration, LaunchOptions options) {
  const WeightPasses passes(layers, options);
  for (const Layer& layer : layers) load_initial_vectors(layer);
  iteration.for_each_pass([&](bool is_left, bool normalizes) {
    if (is_left) {
      passes.for_each_row([](const Layer& layer, int row, auto get_row) {
        layer.get_left_vector()[row] = compute_dot(get_row(layer.weight), layer.get_right_vector(), layer.column_count);
      });
    } else {
      passes.for_each_range(false, [](const Layer& layer, auto type, int begin, int end) {
        multiply_strip<decltype(type)>(layer, begin, end);
      });
    }
    for (const Layer& layer : layers) {
      if (normalizes) normalize_product(layer, is_left, iteration);
    }
  });
  for (const Layer& layer : layers) store_state(layer, iteration);
  passes.for_each_row([writer = passes.writer](const Layer& layer, int, auto get_row) {
    const float factor = 1 / layer.get_sigma();
    for_each(layer.column_count, [=, outputs = get_row(layer.output), weights = get_row(layer.weight)](auto index) {
      writer.write(outputs, index, factor * load(weights, index));
    });
  });
}

// The left vector holds each row's part of sum(grad_output * weight), and the right vector slope * v.
void spectral_norm_backward(const std::vector<Layer>& layers, LaunchOptions options) {
  const WeightPasses passes(layers, options);
  passes.for_each_row([](const Layer& layer, int row, auto get_row) {
    layer.get_left_vector()[row] = compute_dot(get_row(layer.weight), get_row(layer.grad_output), layer.column_count);
  });
  for (const Layer& layer : layers) {
    const float product_sum =
        sum_in_double(layer.row_count, [left = layer.get_left_vector()](int i) { return left[i]; });
    const float slope = compute_gradient_slope(product_sum, layer.get_sigma());
    for_each_column(layer, [=, right = layer.get_right_vector(), v = layer.get_v()](int column, int v_index) {
      right[column] = slope * v[v_index];
    });
  }
  passes.for_each_row([writer = passes.writer](const Layer& layer, int row, auto get_row) {
    const float u = layer.get_u()[row], factor = 1 / layer.get_sigma();
    const float* const right = layer.get_right_vector();
    for_each(layer.column_count, [=, outputs = get_row(layer.output), grads = get_row(layer.grad_output)](auto index) {
      writer.write(outputs, index, factor * load(grads, index) - u * load(right, index));
    });
  });
}

}  // namespace pyccr
