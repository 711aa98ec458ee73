// What every kernel receives from Python, which has validated the arguments and allocated the outputs.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "scalar.h"

namespace pyccr {

struct Tensor {
  static constexpr int kMaxDims = 4;  // later dims count only in numel

  void* data;
  DType dtype;
  int ndim;
  int64_t numel;
  int64_t size[kMaxDims];
  int64_t stride[kMaxDims];

  template <class T>
  T* data_as() const {
    return static_cast<T*>(data);
  }
};

using Tensors = std::vector<Tensor>;
using OptionalTensor = std::optional<Tensor>;
using OptionalTensors = std::vector<OptionalTensor>;

inline void* get_data_or_null(const OptionalTensor& tensor) { return tensor ? tensor->data : nullptr; }

struct LaunchOptions {
  int thread_count;  // of a CPU kernel
  void* stream;      // of a CUDA kernel
};

}  // namespace pyccr
