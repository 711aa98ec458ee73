// Comparisons, the exponential and the logarithm on float vectors.
#pragma once

#include <limits>

#include "cpu/simd.h"

namespace pyccr {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

PYCCR_INLINE Vec broadcast(float x) { return x - Vec{}; }

// Gives a if either is NaN.
PYCCR_INLINE Vec max_lanes(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, b, a);
#elif defined(__AVX2__)
  return _mm256_max_ps(b, a);
#else
  return b > a ? b : a;
#endif
}

// Gives a if either is NaN.
PYCCR_INLINE Vec min_lanes(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, b, a);
#elif defined(__AVX2__)
  return _mm256_min_ps(b, a);
#else
  return b < a ? b : a;
#endif
}

template <int Distance = kLanes / 2, class Combine>
PYCCR_INLINE Vec fold_lanes(Vec x, Combine combine) {
  if constexpr (Distance == 0) {
    return x;
  } else {
    return fold_lanes<Distance / 2>(combine(x, shuffle<XorPattern<Distance>>(x, x)), combine);
  }
}

// 2^x for |x| <= 1/2: the polynomial with the least relative error, 1e-7.
PYCCR_INLINE Vec compute_exp2(Vec x) {
  return ((((x * 0.0013264713f + 0.00967152644f) * x + 0.0555073391f) * x + 0.240222419f) * x + 0.693146977f) * x + 1;
}

// e^x for x <= 0, and 0 where that would be subnormal. Keeps NaN.
PYCCR_INLINE Vec compute_exp_of_negative(Vec x) {
  constexpr float kLog2E = 1.44269504f;
#if defined(__AVX512F__)
  const Vec power = x * kLog2E, whole = _mm512_maskz_roundscale_ps(0xffff, power, _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, broadcast(-87), _CMP_NLT_UQ), compute_exp2(power - whole), whole);
#else
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the low bits
  const Vec rounded = x * kLog2E + kRound, scale = bit_cast<Vec>(bit_cast<Vector<uint32_t>>(rounded) << 23);
  return x < -87 ? 0 : compute_exp2(x * kLog2E - (rounded - kRound)) * scale;
#endif
}

// log(x) for a positive, normal x. Keeps NaN.
PYCCR_INLINE Vec compute_log(Vec x) {
  const auto bits = bit_cast<Vector<int32_t>>(x);
  const auto exponent = (bits - 0x3f3504f3) >> 23;  // leaves a mantissa between sqrt(1/2) and sqrt(2)
  const Vec mantissa = bit_cast<Vec>(bits - exponent * (1 << 23));
  const Vec s = (mantissa - 1) / (mantissa + 1), square = s * s;
  const Vec series = (((square * (2.f / 9) + 2.f / 7) * square + 2.f / 5) * square + 2.f / 3) * square + 2;
  return x != x ? x : __builtin_convertvector(exponent, Vec) * 0.693147181f + s * series;
}

}  // namespace pyccr
