// RandAugment: the parameters, the decoding of a draw, and the per-pixel formulas, for the CPU and CUDA.
// pyccr/reference/rand_augment.py defines the ops and the fixed-point formats.
#pragma once

#include "paired_batch.h"

namespace pyccr {

// All images are dense and have one layout.
struct RandAugmentParams {
  const void* input;
  void* output;
  const float* draw;
  int64_t sample_count;
  int channel_count, height, width;  // 1 or 3 channels
  bool is_channels_last;
  DType dtype;
  int op_count, cutout_height, cutout_width;
  // A GPU's workspace for large images, or null.
  void* intermediate;
  void* workspace;
  int64_t workspace_bytes;

  PYCCR_INLINE int get_pixel_count() const { return height * width; }
  PYCCR_INLINE int64_t get_sample_size() const { return int64_t{channel_count} * get_pixel_count(); }
  PYCCR_INLINE const float* get_draw(int64_t sample) const { return draw + sample * (2 * int64_t{op_count} + 2); }
};

void rand_augment(const RandAugmentParams& params, LaunchOptions options);

namespace image_ops {

enum class OpKind : int {
  kIdentity,
  kAutoContrast,
  kEqualize,
  kBrightness,
  kColor,
  kContrast,
  kSharpness,
  kPosterize,
  kSolarize,
  kRotate,
  kShearX,
  kShearY,
  kTranslateX,
  kTranslateY,
  kCount
};

constexpr int kLevelCount = 256, kMaxChannels = 3, kCutoutLevel = 127;
constexpr int kFactorOne = 1 << 16, kMinFactor = 3277;
constexpr int64_t kCoordinateOne = int64_t{1} << 32;

PYCCR_INLINE OpKind decode_kind(const float* draw, int step) {
  return static_cast<OpKind>(uniform_to_index(draw[2 * step], static_cast<int>(OpKind::kCount)));
}

PYCCR_INLINE bool is_warp(OpKind kind) { return kind >= OpKind::kRotate; }
PYCCR_INLINE bool reads_other_pixels(OpKind kind) { return is_warp(kind) || kind == OpKind::kSharpness; }
PYCCR_INLINE bool needs_statistics(OpKind kind) {
  return kind == OpKind::kAutoContrast || kind == OpKind::kEqualize || kind == OpKind::kContrast;
}

// One coordinate of the source as a function of the target pixel, with 32 fraction bits.
struct SourceCoordinate {
  int64_t origin, per_x, per_y;

  PYCCR_INLINE int64_t operator()(int x, int y) const { return origin + per_x * x + per_y * y; }
};

PYCCR_INLINE int to_pixel_index(int64_t coordinate) { return static_cast<int>(coordinate >> 32); }

// One step of 1 - square / divisor * (...), the Taylor series of the sine and the cosine, with 30 fraction bits.
PYCCR_INLINE int64_t extend_series(int64_t square, int64_t tail, unsigned divisor) {
  return (1 << 30) - static_cast<unsigned>(square * tail >> 30) / divisor;
}

// One step of one sample, decoded from its two columns of the draw.
struct Op {
  OpKind kind;
  int magnitude;  // a blend factor, the bits that posterize drops, or solarize's threshold
  SourceCoordinate source_x, source_y;

  Op() = default;
  PYCCR_INLINE Op(const RandAugmentParams& params, const float* draw, int step) : kind(decode_kind(draw, step)) {
    const float uniform = draw[2 * step + 1];
    magnitude = kind == OpKind::kPosterize  ? 4 - uniform_to_index(uniform, 5)
                : kind == OpKind::kSolarize ? uniform_to_index(uniform, kLevelCount + 1)
                                            : kMinFactor + uniform_to_index(uniform, kFactorOne - 2 * kMinFactor + 1);
    source_x = {kCoordinateOne / 2, kCoordinateOne, 0};
    source_y = {kCoordinateOne / 2, 0, kCoordinateOne};
    if (is_warp(kind)) decode_warp(uniform_to_index(uniform, 1 << 24) - (1 << 23), params.height, params.width);
  }

  // Whether each row is a shifted copy of one source row.
  PYCCR_INLINE bool shifts_rows() const { return source_x.per_x == kCoordinateOne && source_y.per_x == 0; }

 private:
  PYCCR_INLINE void decode_warp(int64_t signed_magnitude, int height, int width) {
    constexpr int64_t kMaxAngle = 562209904, kMaxSlope = 322122547;  // pi / 6 and 0.3, with 30 fraction bits
    const int64_t slope = 4 * (signed_magnitude * kMaxSlope >> 23);
    if (kind == OpKind::kShearX) source_x = {(kCoordinateOne + slope) / 2, kCoordinateOne, slope};
    if (kind == OpKind::kShearY) source_y = {(kCoordinateOne + slope) / 2, slope, kCoordinateOne};
    if (kind == OpKind::kTranslateX) source_x.origin -= slope * width;
    if (kind == OpKind::kTranslateY) source_y.origin -= slope * height;
    if (kind != OpKind::kRotate) return;
    const int64_t angle = signed_magnitude * kMaxAngle >> 23, square = angle * angle >> 30;
    int64_t sine = 1 << 30, cosine = 1 << 30;
    for (unsigned power = 8; power > 0; power -= 2) {
      sine = extend_series(square, sine, power * (power + 1));
      cosine = extend_series(square, cosine, power * (power - 1));
    }
    const int64_t half_sine = 2 * (angle * sine >> 30), half_cosine = 2 * cosine;
    source_x = {kCoordinateOne / 2 * width + half_cosine * (1 - width) - half_sine * (1 - height), 2 * half_cosine,
                -2 * half_sine};
    source_y = {kCoordinateOne / 2 * height + half_sine * (1 - width) + half_cosine * (1 - height), 2 * half_sine,
                2 * half_cosine};
  }
};

struct Cutout {
  int top, bottom, left, right;

  Cutout() = default;
  PYCCR_INLINE Cutout(const RandAugmentParams& params, const float* draw) {
    const float* const center = draw + 2 * params.op_count;
    const Axis y(params.height, false, Border::kZeros, 0, 0, params.cutout_height, center[0]);
    const Axis x(params.width, false, Border::kZeros, 0, 0, params.cutout_width, center[1]);
    top = y.cutout_begin, bottom = y.cutout_end, left = x.cutout_begin, right = x.cutout_end;
  }
};

// Formulas compute on integers 0..255 for uint8, and on floats 0..1 for the other element types.
template <class T>
using Value = std::conditional_t<std::is_same_v<T, uint8_t>, int, float>;

template <class T>
PYCCR_INLINE Value<T> to_value(T element) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    return element;
  } else {
    return to_float(element);
  }
}

template <class T>
PYCCR_INLINE T from_value(Value<T> value) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    return static_cast<uint8_t>(value);
  } else {
    return from_float<T>(value);
  }
}

template <class V>
PYCCR_INLINE V from_level(int level) {
  return std::is_same_v<V, int> ? level : static_cast<V>(level) / 255;
}

// A NaN becomes 0.
PYCCR_INLINE float clamp_value(float x) {
#ifdef __CUDA_ARCH__
  return __saturatef(x);
#else
  return min_value(x > 0 ? x : 0.0f, 1.0f);
#endif
}
PYCCR_INLINE int clamp_value(int x) { return x; }

PYCCR_INLINE int to_level(int x) { return x; }
PYCCR_INLINE int to_level(float x) { return static_cast<int>(clamp_value(x) * 255.999f); }

PYCCR_INLINE int blend(int x, int other, int factor) { return (x * factor + other * (kFactorOne - factor)) >> 16; }
PYCCR_INLINE float blend(float x, float other, int factor) {
  return clamp_value(other + (x - other) * (factor * (1.0f / kFactorOne)));
}

PYCCR_INLINE int compute_gray(int red, int green, int blue) {
  return (313524 * red + 615514 * green + 119538 * blue) >> 20;
}
PYCCR_INLINE float compute_gray(float red, float green, float blue) {
  return 313524 * 0x1p-20f * red + 615514 * 0x1p-20f * green + 119538 * 0x1p-20f * blue;
}

// `window_sum` is over the 3x3 pixels around `center`. 5042 / 2^16 divides these sums by 13 exactly.
PYCCR_INLINE int compute_blur(int center, int window_sum) { return (window_sum + 4 * center + 6) * 5042 >> 16; }
PYCCR_INLINE float compute_blur(float center, float window_sum) { return (window_sum + 4 * center) * (1.0f / 13); }

// Gray values are summed as integers, so that the order does not matter. 32 bits hold the sum of 2^15 of them.
PYCCR_INLINE uint32_t to_gray_term(int gray) { return gray; }
PYCCR_INLINE uint32_t to_gray_term(float gray) { return static_cast<int>(clamp_value(gray) * kFactorOne + 0.5f); }

// Unsigned integers in the order of the values.
PYCCR_INLINE uint32_t to_ordered_key(int x) { return x; }
PYCCR_INLINE uint32_t to_ordered_key(float x) {
  return bit_cast<uint32_t>(x) ^ (static_cast<uint32_t>(bit_cast<int32_t>(x) >> 31) | 0x80000000u);
}

template <class V>
PYCCR_INLINE V from_ordered_key(uint32_t key) {
  return std::is_same_v<V, int> ? bit_cast<V>(key) : bit_cast<V>(key >> 31 ? key ^ 0x80000000u : ~key);
}

// The ops that map each value on its own.

template <class V>
struct BlendMap {
  V other;
  int factor;

  // Contrast blends with the mean of the gray values.
  PYCCR_INLINE static BlendMap from_gray_sum(uint64_t sum, int pixel_count, int factor) {
    if constexpr (std::is_same_v<V, int>) {
      return {static_cast<int>((sum + pixel_count / 2) / pixel_count), factor};
    } else {
      return {static_cast<float>(sum) / pixel_count * (1.0f / kFactorOne), factor};
    }
  }
  PYCCR_INLINE V operator()(V x) const { return blend(x, other, factor); }
};

struct PosterizeMap {
  int dropped_bits;

  PYCCR_INLINE int operator()(int x) const { return x & -(1 << dropped_bits); }
  PYCCR_INLINE float operator()(float x) const {
    return (*this)(min_value(static_cast<int>(clamp_value(x) * kLevelCount), kLevelCount - 1)) * (1.0f / kLevelCount);
  }
};

template <class V>
struct SolarizeMap {
  V threshold;

  PYCCR_INLINE V operator()(V x) const { return x >= threshold ? from_level<V>(255) - x : x; }
};

// AutoContrast of one channel. For integers, the scale is rounded up, which makes the quotient exact.
template <class V>
struct StretchMap {
  V low, scale;

  PYCCR_INLINE static StretchMap from_keys(uint32_t min_key, uint32_t max_key) {
    const V low = from_ordered_key<V>(min_key), span = from_ordered_key<V>(max_key) - low;
    if constexpr (std::is_same_v<V, int>) {
      return span > 0 ? StretchMap{low, (255 * kFactorOne + span - 1) / span} : StretchMap{0, kFactorOne};
    } else {
      return span > 0 ? StretchMap{low, 1 / span} : StretchMap{0, 1};
    }
  }
  PYCCR_INLINE V operator()(V x) const {
    if constexpr (std::is_same_v<V, int>) {
      return (x - low) * scale >> 16;
    } else {
      return clamp_value((x - low) * scale);
    }
  }
};

// `lower_count` pixels are below `level`, and `non_max_count` below the channel's highest level.
template <class T>
PYCCR_INLINE T equalize_level(int level, uint32_t lower_count, uint32_t non_max_count) {
  const uint32_t step = non_max_count / 255;
  return from_value<T>(from_level<Value<T>>(step ? min_value((lower_count + step / 2) / step, 255u) : level));
}

}  // namespace image_ops
}  // namespace pyccr
