// A float vector as wide as the instruction set of this build, and loops over it.
#pragma once

#include <algorithm>
#include <utility>

#include "scalar.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

#ifndef PYCCR_LANES
#if defined(__AVX512F__)
#define PYCCR_LANES 16
#elif defined(__AVX2__)
#define PYCCR_LANES 8
#else
#define PYCCR_LANES 4
#endif
#endif

namespace pyccr {

constexpr int kLanes = PYCCR_LANES;

template <class T, int N>
struct VectorType {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes>
using Vector = typename VectorType<T, N>::type;
using Vec = Vector<float>;

template <class V>
PYCCR_INLINE V load_bytes(const void* input) {
  V value;
  memcpy(&value, input, sizeof value);
  return value;
}

template <class V>
PYCCR_INLINE void store_bytes(void* output, V value) {
  memcpy(output, &value, sizeof value);
}

// Lane i of the result is lane Pattern::get_source_lane(i) of a followed by b.
template <class Pattern, class V, size_t... I>
PYCCR_INLINE V shuffle(V a, V b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::get_source_lane(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::get_source_lane(I)...});
#endif
}

template <class Pattern, class V>
PYCCR_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_index_sequence<sizeof(V) / sizeof(a[0])>{});
}

PYCCR_INLINE Vec inverse_sqrt(Vec x) {
#if defined(__AVX512F__)
  return 1.0f / _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return 1.0f / _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = sqrtf(x[lane]);
  return 1.0f / x;
#endif
}

PYCCR_INLINE Vector<int32_t> get_lane_indices() {
  Vector<int32_t> lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// Lane i of the result is lane source_lanes[i] of x.
PYCCR_INLINE Vec permute(Vec x, Vector<int32_t> input) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, bit_cast<__m512i>(input), x);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(x, bit_cast<__m256i>(input));
#else
  Vec moved;
  for (int lane = 0; lane < kLanes; ++lane) moved[lane] = x[input[lane]];
  return moved;
#endif
}

template <int Distance>
struct XorPattern {
  static constexpr int get_source_lane(int lane) { return lane ^ Distance; }
};

template <int Distance = kLanes / 2>
PYCCR_INLINE float sum_lanes(Vec x) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return sum_lanes<Distance / 2>(x + shuffle<XorPattern<Distance>>(x, x));
  }
}

// Positions in an array. A loop body that takes `auto index` serves both the vector steps and the scalar tail.
struct VectorIndex {
  int64_t value;
};
struct ScalarIndex {
  int64_t value;
};

template <class T>
PYCCR_INLINE float load(const T* data, ScalarIndex index) {
  return to_float(data[index.value]);
}

template <class T>
PYCCR_INLINE void store(T* data, ScalarIndex index, float value) {
  data[index.value] = from_float<T>(value);
}

template <class T>
PYCCR_INLINE Vec load(const T* data, VectorIndex index) {
  Vec value;
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = to_float(data[index.value + lane]);
  return value;
}

template <class T>
PYCCR_INLINE void store(T* data, VectorIndex index, Vec value) {
  for (int lane = 0; lane < kLanes; ++lane) data[index.value + lane] = from_float<T>(value[lane]);
}

PYCCR_INLINE Vec load(const float* data, VectorIndex index) { return load_bytes<Vec>(data + index.value); }
PYCCR_INLINE void store(float* data, VectorIndex index, Vec value) { store_bytes(data + index.value, value); }

PYCCR_INLINE Vec load(const BFloat16* data, VectorIndex index) {
  const auto halves = load_bytes<Vector<uint16_t>>(data + index.value);
#if defined(__AVX512F__)
  const auto words = bit_cast<Vector<uint32_t>>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(halves)));
#elif defined(__AVX2__)
  const auto words = bit_cast<Vector<uint32_t>>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(halves)));
#else
  const auto words = __builtin_convertvector(halves, Vector<uint32_t>);
#endif
  return bit_cast<Vec>(words << 16);
}

PYCCR_INLINE Vector<uint16_t> to_bfloat16_bits(Vec value) {
  const auto bits = bit_cast<Vector<uint32_t>>(value);
  const Vector<uint32_t> rounded = value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
#if defined(__AVX512F__)
  return bit_cast<Vector<uint16_t>>(_mm512_maskz_cvtepi32_epi16(0xffff, bit_cast<__m512i>(rounded)));
#elif defined(__AVX2__)
  const auto words = bit_cast<__m256i>(rounded);
  return bit_cast<Vector<uint16_t>>(
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#else
  return __builtin_convertvector(rounded, Vector<uint16_t>);
#endif
}

PYCCR_INLINE void store(BFloat16* data, VectorIndex index, Vec value) {
  store_bytes(data + index.value, to_bfloat16_bits(value));
}

#if defined(__AVX512F__)
PYCCR_INLINE Vec load(const Float16* data, VectorIndex index) {
  return _mm512_maskz_cvtph_ps(0xffff, load_bytes<__m256i>(data + index.value));
}
PYCCR_INLINE void store(Float16* data, VectorIndex index, Vec value) {
  store_bytes(data + index.value, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__)
PYCCR_INLINE Vec load(const Float16* data, VectorIndex index) {
  return _mm256_cvtph_ps(load_bytes<__m128i>(data + index.value));
}
PYCCR_INLINE void store(Float16* data, VectorIndex index, Vec value) {
  store_bytes(data + index.value, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
#endif

// Writes a large fp32 output past the cache, which saves reading each line first. End each task with flush().
class StreamingWriter {
 public:
  // Above this many elements, a kernel's inputs and outputs together outgrow a last-level cache.
  explicit StreamingWriter(int64_t element_count) : is_streaming_(element_count > (2 << 20)) {}

  template <class T, class Index, class V>
  PYCCR_INLINE void write(T* data, Index index, V value) const {
#ifdef __AVX2__
    if constexpr (std::is_same_v<T, float> && std::is_same_v<Index, VectorIndex>) {
      if (is_streaming_ && reinterpret_cast<uintptr_t>(data) % sizeof(Vec) == 0) {
#ifdef __AVX512F__
        return _mm512_stream_ps(data + index.value, value);
#else
        return _mm256_stream_ps(data + index.value, value);
#endif
      }
    }
#endif
    store(data, index, value);
  }

  void flush() const {
#ifdef __AVX2__
    if (is_streaming_) _mm_sfence();
#endif
  }

 private:
  bool is_streaming_;
};

template <class Body>
PYCCR_INLINE void for_each(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(VectorIndex{i});
  for (; i < count; ++i) body(ScalarIndex{i});
}

// Sums term(index) in an order that depends on count alone.
template <class Term>
PYCCR_INLINE auto sum_each(int64_t count, Term term) {
  constexpr int kStep = 4 * kLanes, kBlock = 32 * kStep;  // short chains of additions keep rounding small
  decltype(term(VectorIndex{})) lanes{};
  int64_t i = 0;
  while (i + kStep <= count) {
    decltype(lanes) sums[4] = {};
    for (const int64_t end = std::min(count, i + kBlock); i + kStep <= end; i += kStep) {
      for (int k = 0; k < 4; ++k) sums[k] += term(VectorIndex{i + k * kLanes});
    }
    lanes += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  for (; i + kLanes <= count; i += kLanes) lanes += term(VectorIndex{i});
  auto total = sum_lanes(lanes);
  for (; i < count; ++i) total += term(ScalarIndex{i});
  return total;
}

template <class From, class To>
PYCCR_INLINE void convert(const From* input, To* output, int64_t count) {
  if constexpr (std::is_same_v<From, To>) {
    memcpy(output, input, count * sizeof(To));
  } else {
    for_each(count, [=](auto index) { store(output, index, load(input, index)); });
  }
}

}  // namespace pyccr
