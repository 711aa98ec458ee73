// The geometry and the filters of warp_affine. pyccr/reference/warp_affine.py is the definition.
//
// On each axis, fine index j lies at pixel j / 2. Cell m is the fine indices 2m + 1 and 2m + 2, which both depend on
// pixels m - 2 to m + 3. Pixel i depends on the fine indices 2i - 5 to 2i + 6. The filters up and down are each other's
// adjoint, so both directions upsample their input, resample it, and downsample. "Source" and "target" name the two
// sides of the forward pass, also in the adjoint.
#pragma once

#include "tensor.h"

#ifdef __CUDA_ARCH__
#define PYCCR_TABLE __device__ constexpr
#define PYCCR_UNROLL _Pragma("unroll")
#define PYCCR_NO_UNROLL _Pragma("unroll 1")
#else
#define PYCCR_TABLE constexpr
#define PYCCR_UNROLL
#define PYCCR_NO_UNROLL
#endif

namespace pyccr {

struct WarpAffineParams {
  Tensor input, output;
  const float* inverse_matrices;  // [N, 2, 3]
  const float* color_matrices;    // [N, C, C + 1], or null
  int channel_count, height, width;
  bool is_adjoint, adds_bias;

  // The weight of an input channel in an output channel. Needs color_matrices.
  PYCCR_INLINE float get_gain(int64_t sample, int output_channel, int input_channel) const {
    const int row = is_adjoint ? input_channel : output_channel, column = is_adjoint ? output_channel : input_channel;
    return color_matrices[(sample * channel_count + row) * (channel_count + 1) + column];
  }

  PYCCR_INLINE float get_bias(int64_t sample, int channel) const {
    if (!color_matrices || !adds_bias) return 0;
    return color_matrices[(sample * channel_count + channel) * (channel_count + 1) + channel_count];
  }
};

void warp_affine(const WarpAffineParams& params, LaunchOptions options);

namespace warping {

constexpr int kTapCount = 12;
constexpr int kCellTapCount = kTapCount / 2;

// sym6, which sums to sqrt(2).
PYCCR_TABLE float kTaps[kTapCount] = {0.015404109327027373f, 0.0034907120842174702f, -0.11799011114819057f,
                                      -0.048311742585633f,   0.4910559419267466f,    0.787641141030194f,
                                      0.3379294217276218f,   -0.07263752278646252f,  -0.021060292512300564f,
                                      0.04472490177066578f,  0.0017677118642428036f, -0.007800708325034148f};

PYCCR_INLINE constexpr float get_tap(int index) { return 0 <= index && index < kTapCount ? kTaps[index] : 0; }

// The first (phase 0) or second fine value of the cell whose six pixels start at `pixels`.
template <class V>
PYCCR_INLINE V filter_up(const V* pixels, int phase) {
  V sum = pixels[0] * get_tap(10 + phase);
  PYCCR_UNROLL
  for (int k = 1; k < kCellTapCount; ++k) sum += pixels[k] * get_tap(10 + phase - 2 * k);
  return sum;
}

// The pixel whose twelve fine values start at `values`.
template <class V>
PYCCR_INLINE V filter_down(const V* values) {
  V sum = values[0] * get_tap(0);
  PYCCR_UNROLL
  for (int k = 1; k < kTapCount; ++k) sum += values[k] * get_tap(k);
  return sum;
}

// The integers from begin to end - 1.
struct Span {
  int begin, end;

  PYCCR_INLINE int get_size() const { return end - begin; }
  PYCCR_INLINE bool is_empty() const { return end <= begin; }
  PYCCR_INLINE bool contains(int index) const { return begin <= index && index < end; }
  PYCCR_INLINE Span intersect(Span other) const { return {max_value(begin, other.begin), min_value(end, other.end)}; }
  PYCCR_INLINE Span expand(int margin) const { return {begin - margin, end + margin}; }
  PYCCR_INLINE Span shift(int offset) const { return {begin + offset, end + offset}; }
};

struct Box {
  Span x, y;

  PYCCR_INLINE bool is_empty() const { return x.is_empty() || y.is_empty(); }
  PYCCR_INLINE Box intersect(Box other) const { return {x.intersect(other.x), y.intersect(other.y)}; }
};

PYCCR_INLINE Span get_fine_support(Span pixels) { return {2 * pixels.begin - 5, 2 * pixels.end + 5}; }
PYCCR_INLINE Span get_cells(Span fine) { return {(fine.begin - 1) >> 1, fine.end >> 1}; }

// The fine indices at which the upsampled source exists, and those at which the target is sampled.
PYCCR_INLINE Span get_source_domain(int size) { return {2 - 2 * size, 4 * size - 2}; }
PYCCR_INLINE Span get_target_domain(int size) { return get_fine_support({0, size}); }

// The pixel that `index` reads, or -1 for a zero. Only the source is extended by reflections.
PYCCR_INLINE int resolve_pixel(int index, int size, bool is_reflected) {
  if (is_reflected) index = index < 0 ? -index : index < size ? index : 2 * (size - 1) - index;
  return 0 <= index && index < size ? index : -1;
}

// One of the three copies of an axis in the extended source: the axis itself, or its reflection about an edge pixel.
struct Mirror {
  static constexpr int kCount = 3;

  int kind, size;  // kind 1 reflects about pixel 0, and kind 2 about pixel size - 1

  // Maps a pixel to its index in the extended source, and back.
  PYCCR_INLINE int reflect(int pixel) const { return kind == 0 ? pixel : (kind - 1) * 2 * (size - 1) - pixel; }
  PYCCR_INLINE Span reflect(Span pixels) const {
    return kind == 0 ? pixels : Span{reflect(pixels.end - 1), reflect(pixels.begin) + 1};
  }
  // A reflection does not repeat its edge pixel.
  PYCCR_INLINE Span get_pixels() const { return {kind == 1, size - (kind == 2)}; }
};

struct Interval {
  double low, high;
};

// The range of constant + a * x + b * y.
PYCCR_INLINE Interval compute_range(double constant, double a, Interval x, double b, Interval y) {
  return {(a * (a < 0 ? x.high : x.low) + b * (b < 0 ? y.high : y.low)) + constant,
          (a * (a < 0 ? x.low : x.high) + b * (b < 0 ? y.low : y.high)) + constant};
}

// The integers of `limits` within `interval`, which may be infinite. A margin covers the rounding of its bounds.
PYCCR_INLINE Span find_integers(Interval interval, Span limits) {
  constexpr double kMargin = 1e-4;
  const double begin = limits.begin, end = limits.end;
  return {static_cast<int>(min_value(max_value(begin, ceil(interval.low - kMargin)), end)),
          static_cast<int>(max_value(min_value(end, floor(interval.high + kMargin) + 1), begin))};
}

// The reciprocal of zero is a number so large that any interval without zero scales to beyond every index.
PYCCR_INLINE double compute_reciprocal(double value) { return value == 0 ? 1e200 : 1 / value; }

PYCCR_INLINE Interval scale_interval(Interval interval, double factor, double offset) {
  const double a = interval.low * factor + offset, b = interval.high * factor + offset;
  return {min_value(a, b), max_value(a, b)};
}

// Maps a fine index of the target to a position in the fine indices of the source. In float64 each product of a matrix
// entry and an index is exact, so the positions equal the reference's for every matrix.
struct AffineMap {
  double xx, xy, yx, yy, offset_x, offset_y;
  int center_x, center_y;

  PYCCR_INLINE static AffineMap from_sample(const WarpAffineParams& params, int64_t sample) {
    const float* m = params.inverse_matrices + 6 * sample;
    const int center_x = params.width - 1, center_y = params.height - 1;
    return {m[0], m[1], m[3], m[4], 2.0 * m[2] + center_x, 2.0 * m[5] + center_y, center_x, center_y};
  }

  PYCCR_INLINE double map_x(int x, int y) const { return (xx * (x - center_x) + xy * (y - center_y)) + offset_x; }
  PYCCR_INLINE double map_y(int x, int y) const { return (yx * (x - center_x) + yy * (y - center_y)) + offset_y; }

  PYCCR_INLINE bool is_finite() const { return fabs(xx + xy + yx + yy + offset_x + offset_y) < 1e300; }
  PYCCR_INLINE double get_determinant() const { return xx * yy - xy * yx; }
  // The most that a square's side grows along an axis of the source.
  PYCCR_INLINE double get_stretch() const { return max_value(fabs(xx) + fabs(xy), fabs(yx) + fabs(yy)); }

  // sym6 is orthogonal, so a shift by whole pixels copies them, while the filters stay within the source's domain.
  // It is asymmetric, so a flip or a quarter turn does not.
  PYCCR_INLINE bool is_pixel_shift() const {
    const double x = (offset_x - center_x) / 2, y = (offset_y - center_y) / 2;
    return xx == 1 && xy == 0 && yx == 0 && yy == 1 && x == floor(x) && y == floor(y) && fabs(x) <= center_x - 3 &&
           fabs(y) <= center_y - 3;
  }
  PYCCR_INLINE int get_shift_x() const { return (static_cast<int>(offset_x) - center_x) / 2; }
  PYCCR_INLINE int get_shift_y() const { return (static_cast<int>(offset_y) - center_y) / 2; }

  // The part of `source` that has the bilinear taps of the fine indices `target`.
  PYCCR_INLINE Box find_image(Box target, Box source) const {
    const Interval x{double(target.x.begin - center_x), double(target.x.end - 1 - center_x)};
    const Interval y{double(target.y.begin - center_y), double(target.y.end - 1 - center_y)};
    const Interval u = compute_range(offset_x, xx, x, xy, y), v = compute_range(offset_y, yx, x, yy, y);
    return {find_integers({u.low - 1, u.high + 1}, source.x), find_integers({v.low - 1, v.high + 1}, source.y)};
  }

  // The part of `target` that has bilinear taps in `source`. With the adjugate, it also holds for a singular matrix.
  PYCCR_INLINE Box find_preimage(Box source, Box target) const {
    source = find_image(target, source);
    if (source.is_empty()) return {};
    const Interval u{source.x.begin - 1 - offset_x, source.x.end - offset_x};
    const Interval v{source.y.begin - 1 - offset_y, source.y.end - offset_y};
    const double reciprocal = compute_reciprocal(get_determinant());
    const auto solve_axis = [=](double a, double b, int center, Span limits) {
      if (a == 0 && b == 0) return limits;
      return find_integers(scale_interval(compute_range(0, a, u, b, v), reciprocal, center), limits);
    };
    return {solve_axis(yy, -xy, center_x, target.x), solve_axis(-yx, xx, center_y, target.y)};
  }
};

// Finds, one row at a time, the fine indices of the target that have bilinear taps in a box of the source.
struct RowScanner {
  double reciprocal_xx, reciprocal_yx;

  PYCCR_INLINE static RowScanner from_map(const AffineMap& map) {
    return {compute_reciprocal(map.xx), compute_reciprocal(map.yx)};
  }

  PYCCR_INLINE Span find_columns(const AffineMap& map, int row, Box source, Span limits) const {
    const double u = map.map_x(map.center_x, row), v = map.map_y(map.center_x, row);
    const Interval a = scale_interval({source.x.begin - 1 - u, source.x.end - u}, reciprocal_xx, map.center_x);
    const Interval b = scale_interval({source.y.begin - 1 - v, source.y.end - v}, reciprocal_yx, map.center_x);
    return find_integers({max_value(a.low, b.low), min_value(a.high, b.high)}, limits);
  }
};

// Upsampling and bilinear sampling along one axis, as the weights of seven pixels.
struct DirectFilter {
  static constexpr int kPixelCount = kCellTapCount + 1;

  int first_tap;
  float first_weight, second_weight;

  PYCCR_INLINE DirectFilter(double position, int size) {
    const Span domain = get_source_domain(size);
    position = min_value<double>(max_value<double>(domain.begin - 2, position), domain.end);
    first_tap = static_cast<int>(floor(position));
    const float fraction = static_cast<float>(position - first_tap);
    first_weight = domain.contains(first_tap) ? 1 - fraction : 0;
    second_weight = domain.contains(first_tap + 1) ? fraction : 0;
  }

  PYCCR_INLINE bool is_zero() const { return first_weight == 0 && second_weight == 0; }
  PYCCR_INLINE int get_pixel(int index) const { return ((first_tap - 1) >> 1) - 2 + index; }
  PYCCR_INLINE float get_weight(int index) const {
    const int tap = first_tap + 5 - 2 * get_pixel(index);
    return first_weight * get_tap(tap) + second_weight * get_tap(tap + 1);
  }
};

// Calls add_pixel(column, row, weight) for each input pixel in the sample at fine index (x, y) of the target. It
// needs no upsampled image, so it serves the matrices that spread a tile's samples too far apart to share one.
template <class AddPixel>
PYCCR_INLINE void sample_directly(const WarpAffineParams& params, const AffineMap& map, int x, int y,
                                  AddPixel add_pixel) {
  const DirectFilter filter_x(map.map_x(x, y), params.width), filter_y(map.map_y(x, y), params.height);
  if (filter_x.is_zero() || filter_y.is_zero()) return;
  PYCCR_NO_UNROLL
  for (int i = 0; i < DirectFilter::kPixelCount; ++i) {
    const int row = resolve_pixel(filter_y.get_pixel(i), params.height, true);
    const float row_weight = filter_y.get_weight(i);
    PYCCR_NO_UNROLL
    for (int k = 0; k < DirectFilter::kPixelCount; ++k) {
      const int column = resolve_pixel(filter_x.get_pixel(k), params.width, true);
      if (row >= 0 && column >= 0) add_pixel(column, row, row_weight * filter_x.get_weight(k));
    }
  }
}

// Calls add_pixel(column, row) for each input pixel in output pixel (x, y), for a map that is a pixel shift.
template <class AddPixel>
PYCCR_INLINE void gather_shifted(const WarpAffineParams& params, int shift_x, int shift_y, int x, int y,
                                 AddPixel add_pixel) {
  if (!params.is_adjoint) {
    return add_pixel(resolve_pixel(x + shift_x, params.width, true), resolve_pixel(y + shift_y, params.height, true));
  }
  // A shift uncovers only the reflection on the side that it comes from.
  const Mirror mirror_x{shift_x < 0 ? 1 : 2, params.width}, mirror_y{shift_y < 0 ? 1 : 2, params.height};
  const auto find_target = [](Mirror mirror, bool is_reflected, int pixel, int shift) {
    if (is_reflected && !mirror.get_pixels().contains(pixel)) return -1;
    return resolve_pixel((is_reflected ? mirror.reflect(pixel) : pixel) - shift, mirror.size, false);
  };
  for (int k = 0; k < 4; ++k) {
    const int column = find_target(mirror_x, k % 2, x, shift_x), row = find_target(mirror_y, k / 2, y, shift_y);
    if (column >= 0 && row >= 0) add_pixel(column, row);
  }
}

}  // namespace warping
}  // namespace pyccr
