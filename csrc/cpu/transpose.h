// Moves between kLanes rows of `width` floats in memory and `width` vectors with one row in each lane.
// Works four columns at a time, because shuffles are cheap only within 128 bits. Needs width >= 4.
#pragma once

#include "cpu/simd.h"

namespace pyccr {

using Quad = Vector<float, 4>;

// Quad q of the vector is at data + q * pitch.
PYCCR_INLINE Vec load_quads(const float* data, int64_t pitch) {
#if defined(__AVX512F__)
  __m512 value = _mm512_zextps128_ps512(_mm_loadu_ps(data));
  value = _mm512_insertf32x4(value, _mm_loadu_ps(data + pitch), 1);
  value = _mm512_insertf32x4(value, _mm_loadu_ps(data + 2 * pitch), 2);
  return _mm512_insertf32x4(value, _mm_loadu_ps(data + 3 * pitch), 3);
#elif defined(__AVX2__)
  return _mm256_loadu2_m128(data + pitch, data);
#else
  Quad quads[kLanes / 4];
  for (int q = 0; q < kLanes / 4; ++q) quads[q] = load_bytes<Quad>(data + q * pitch);
  return load_bytes<Vec>(quads);
#endif
}

PYCCR_INLINE void store_quads(float* data, int64_t pitch, Vec value) {
#if defined(__AVX512F__)
  _mm_storeu_ps(data, _mm512_maskz_extractf32x4_ps(0xf, value, 0));
  _mm_storeu_ps(data + pitch, _mm512_maskz_extractf32x4_ps(0xf, value, 1));
  _mm_storeu_ps(data + 2 * pitch, _mm512_maskz_extractf32x4_ps(0xf, value, 2));
  _mm_storeu_ps(data + 3 * pitch, _mm512_maskz_extractf32x4_ps(0xf, value, 3));
#elif defined(__AVX2__)
  _mm256_storeu2_m128(data + pitch, data, value);
#else
  for (int q = 0; q < kLanes / 4; ++q) {
    store_bytes(data + q * pitch, Quad{value[4 * q], value[4 * q + 1], value[4 * q + 2], value[4 * q + 3]});
  }
#endif
}

// In every quad, the even (Parity 0) or odd lanes of a, then those of b.
template <int Parity>
struct Deinterleave {
  static constexpr int get_source_lane(int lane) {
    return lane / 4 * 4 + lane % 2 * 2 + Parity + lane % 4 / 2 * kLanes;
  }
};

PYCCR_INLINE void transpose_quads(Vec (&v)[4]) {
  const Vec even01 = shuffle<Deinterleave<0>>(v[0], v[1]), even23 = shuffle<Deinterleave<0>>(v[2], v[3]);
  const Vec odd01 = shuffle<Deinterleave<1>>(v[0], v[1]), odd23 = shuffle<Deinterleave<1>>(v[2], v[3]);
  v[0] = shuffle<Deinterleave<0>>(even01, even23);
  v[1] = shuffle<Deinterleave<0>>(odd01, odd23);
  v[2] = shuffle<Deinterleave<1>>(even01, even23);
  v[3] = shuffle<Deinterleave<1>>(odd01, odd23);
}

template <class Width>
PYCCR_INLINE void rows_to_lanes(const float* rows, Width width, Vec* columns) {
  for (int next = 0; next < width; next += 4) {
    const int first = std::min<int>(next, width - 4);  // the last block overlaps the one before
    Vec block[4];
    for (int r = 0; r < 4; ++r) block[r] = load_quads(rows + r * width + first, 4 * width);
    transpose_quads(block);
    for (int c = 0; c < 4; ++c) {
      if (first + c >= next) columns[first + c] = block[c];
    }
  }
}

template <class Width>
PYCCR_INLINE void lanes_to_rows(const Vec* columns, Width width, float* rows) {
  for (int next = 0; next < width; next += 4) {
    const int first = std::min<int>(next, width - 4);
    Vec block[4] = {columns[first], columns[first + 1], columns[first + 2], columns[first + 3]};
    transpose_quads(block);
    for (int r = 0; r < 4; ++r) store_quads(rows + r * width + first, 4 * width, block[r]);
  }
}

}  // namespace pyccr
