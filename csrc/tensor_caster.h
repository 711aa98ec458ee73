// Converts a torch.Tensor argument to a pyccr::Tensor through DLPack.
#pragma once

#include <pybind11/pybind11.h>

#include "dlpack.h"
#include "tensor.h"

namespace pyccr {

inline const dlpack::ExchangeApi* exchange_api = nullptr;

inline void load_exchange_api() {
  const auto capsule =
      pybind11::module_::import("torch").attr("Tensor").attr("__dlpack_c_exchange_api__").cast<pybind11::object>();
  exchange_api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!exchange_api) throw pybind11::error_already_set();
  if (exchange_api->major_version != 1 || !exchange_api->describe_tensor) {
    throw pybind11::import_error("this torch does not offer DLPack 1.x");
  }
}

inline DType convert_dtype(const dlpack::TensorDescription& tensor) {
  const auto has_type = [&](dlpack::TypeCode code, int bits) { return tensor.code == code && tensor.bits == bits; };
  if (has_type(dlpack::kFloat, 32)) return DType::kFloat32;
  if (has_type(dlpack::kBFloat, 16)) return DType::kBFloat16;
  if (has_type(dlpack::kFloat, 16)) return DType::kFloat16;
  if (has_type(dlpack::kUInt, 8)) return DType::kUInt8;
  if (has_type(dlpack::kInt, 64)) return DType::kInt64;
  throw pybind11::type_error("no kernel takes this dtype");
}

}  // namespace pyccr

template <>
struct pybind11::detail::type_caster<pyccr::Tensor> {
  PYBIND11_TYPE_CASTER(pyccr::Tensor, const_name("torch.Tensor"));

  bool load(handle object, bool) {
    pyccr::dlpack::TensorDescription source;
    if (pyccr::exchange_api->describe_tensor(object.ptr(), &source) != 0) throw error_already_set();
    void* const data = static_cast<char*>(source.data) + source.byte_offset;
    value = {data, pyccr::convert_dtype(source), source.ndim, 1, {1, 1, 1, 1}, {1, 1, 1, 1}};
    for (int dim = 0; dim < source.ndim; ++dim) {
      value.numel *= source.shape[dim];
      if (dim < pyccr::Tensor::kMaxDims) {
        value.size[dim] = source.shape[dim];
        value.stride[dim] = source.strides[dim];
      }
    }
    return true;
  }
};
