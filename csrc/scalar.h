// Element types and scalar helpers for host and device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define PYCCR_INLINE __host__ __device__ __forceinline__
#else
#define PYCCR_INLINE inline __attribute__((always_inline))
#endif

namespace pyccr {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16, kUInt8, kInt64 };

inline int get_element_size(DType dtype) {
  return dtype == DType::kInt64 ? 8 : dtype == DType::kFloat32 ? 4 : dtype == DType::kUInt8 ? 1 : 2;
}

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;

template <class To, class From>
PYCCR_INLINE To bit_cast(From input) {
  static_assert(sizeof(To) == sizeof(From));
  To output;
  memcpy(&output, &input, sizeof output);
  return output;
}

template <class T>
PYCCR_INLINE T min_value(T a, T b) {
  return b < a ? b : a;
}

template <class T>
PYCCR_INLINE T max_value(T a, T b) {
  return a < b ? b : a;
}

PYCCR_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
PYCCR_INLINE T round_up(T value, T multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

PYCCR_INLINE float inverse_sqrt(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1 / sqrtf(x);
#endif
}

// Several sums that are accumulated in one pass.
template <class V, size_t N>
struct Sums {
  V values[N];

  PYCCR_INLINE Sums& operator+=(const Sums& other) {
    for (size_t k = 0; k < N; ++k) values[k] += other.values[k];
    return *this;
  }
  PYCCR_INLINE Sums operator+(const Sums& other) const { return Sums(*this) += other; }
};

PYCCR_INLINE float to_float(float x) { return x; }
PYCCR_INLINE float to_float(uint8_t x) { return x; }

PYCCR_INLINE float to_float(BFloat16 x) {
#ifdef __CUDA_ARCH__
  return __bfloat162float(__ushort_as_bfloat16(x.bits));
#else
  return bit_cast<float>(uint32_t{x.bits} << 16);
#endif
}

PYCCR_INLINE float to_float(Float16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t magnitude = x.bits & 0x7fffu;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00u ? 224u << 23 : 112u << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<int>(magnitude) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400u ? subnormal : normal) | (x.bits & 0x8000u) << 16);
#endif
}

// Rounds to nearest, ties to even.
template <class T>
PYCCR_INLINE T from_float(float x) {
  return static_cast<T>(x);
}

template <>
PYCCR_INLINE BFloat16 from_float<BFloat16>(float x) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  return {static_cast<uint16_t>(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
PYCCR_INLINE Float16 from_float<Float16>(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x), magnitude = bits & 0x7fffffffu;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, as half's subnormals are, so this sum does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(fabsf(x) + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t rounded = x != x ? 0x7e00u : fabsf(x) < 0x1p-14f ? subnormal : min_value(normal, 0x7c00u);
  return {static_cast<uint16_t>(rounded | (bits >> 16 & 0x8000u))};
#endif
}

template <class To, class From>
PYCCR_INLINE To convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else {
    return from_float<To>(to_float(x));
  }
}

// Calls body with a value of the floating-point type that dtype names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
PYCCR_INLINE void dispatch_float_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) {
    body(float{});
  } else if (dtype == DType::kBFloat16) {
    body(BFloat16{});
  } else {
    body(Float16{});
  }
}

PYCCR_INLINE float load_as_float(const void* data, DType dtype, int64_t index) {
  float value = 0;
  dispatch_float_type(dtype, [&](auto type) { value = to_float(static_cast<const decltype(type)*>(data)[index]); });
  return value;
}

PYCCR_INLINE void store_from_float(void* data, DType dtype, int64_t index, float value) {
  dispatch_float_type(
      dtype, [&](auto type) { static_cast<decltype(type)*>(data)[index] = from_float<decltype(type)>(value); });
}

}  // namespace pyccr
