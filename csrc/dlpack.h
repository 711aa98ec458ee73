// The part of DLPack 1.x's binary interface that describes a tensor. Through it torch passes a tensor's address,
// shape and strides in nanoseconds, and nothing links libtorch.
#pragma once

#include <cstdint>

namespace pyccr::dlpack {

enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4 };

struct TensorDescription {
  void* data;
  int32_t device_type, device_index;
  int32_t ndim;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

// What the capsule Tensor.__dlpack_c_exchange_api__ points to.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  const void* unused[4];  // the previous version's table, and three functions that transfer ownership
  int (*describe_tensor)(void* python_tensor, TensorDescription* description);  // 0, or -1 with a Python error set
};

}  // namespace pyccr::dlpack
