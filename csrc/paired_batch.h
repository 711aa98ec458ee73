// The random image transform: the parameters, the decoding of a draw, and the per-pixel formulas, for the CPU and CUDA.
#pragma once

#include "tensor.h"

namespace pyccr {

// These enums follow pyccr/reference/paired_batch.py.
enum class Border : int { kReflect, kZeros, kSymmetric };
enum DrawColumn {
  kFlip,
  kShiftY,
  kShiftX,
  kCutoutY,
  kCutoutX,
  kBrightness,
  kSaturation,
  kContrast,
  kNoiseKey0,
  kNoiseKey1,
  kDrawWidth
};

struct Transform {
  Border border;
  int shift_y, shift_x, cutout_height, cutout_width;
  float flip, brightness, saturation, contrast, noise;
  float probability;  // of each transform but the flip

  PYCCR_INLINE bool has_color() const { return brightness != 0 || saturation != 0 || contrast != 0; }
};

struct ImageBatch {
  void* data;  // null for a view that the source does not have
  int64_t stride_n, stride_c, stride_y, stride_x;

  // Rows first_row, first_row + row_step, ... of `tensor`. A negative first_row means no view.
  static ImageBatch from_rows(const Tensor& tensor, int64_t first_row, int64_t row_step) {
    const int64_t row_bytes = tensor.stride[0] * get_element_size(tensor.dtype);
    return {first_row < 0 ? nullptr : tensor.data_as<char>() + first_row * row_bytes, tensor.stride[0] * row_step,
            tensor.stride[1], tensor.stride[2], tensor.stride[3]};
  }

  template <class T>
  PYCCR_INLINE T* get_row(int64_t sample, int64_t y) const {
    return static_cast<T*>(data) + sample * stride_n + y * stride_y;
  }
};

// A source batch and its views in the paired batch. The forward reads `images`; the adjoint writes them.
struct SourceBatch {
  ImageBatch images, plain, transformed;
  const float* draw;
  int64_t sample_count;
};

struct PairedBatchParams {
  static constexpr int kMaxSources = 8;

  SourceBatch sources[kMaxSources];
  int64_t sample_count;  // over all sources
  void* batch_data;      // the paired batch, which holds all plain and transformed views
  int64_t row_count;
  int source_count, channel_count, height, width;
  bool is_channels_last;  // the layout of the outputs
  DType dtype;
  Transform transform;
  float* partial_sums;  // a GPU's workspace for contrast: [sample_count + 1, max_part_count], or null for small images
  int max_part_count;

  // Turns `sample` from an index over all sources into one within the returned source.
  template <class Index>
  PYCCR_INLINE const SourceBatch& find_source(Index& sample) const {
    const SourceBatch* source = sources;
    for (; sample >= source->sample_count; ++source) sample -= source->sample_count;
    return *source;
  }
  PYCCR_INLINE int64_t get_sample_size() const { return int64_t{channel_count} * height * width; }
};

void paired_batch(const PairedBatchParams& params, LaunchOptions options);
void paired_batch_adjoint(const PairedBatchParams& params, LaunchOptions options);

template <class Body>
void dispatch_image_type(DType dtype, Body body) {
  dtype == DType::kUInt8 ? body(uint8_t{}) : dispatch_float_type(dtype, body);
}

// One of 0 .. index_count - 1 for any `uniform`: a draw from the user must not index outside the image.
PYCCR_INLINE int uniform_to_index(float uniform, int index_count) {
  return uniform > 0 ? min_value(static_cast<int>(min_value(uniform, 1.0f) * index_count), index_count - 1) : 0;
}

// Flip, shift and cutout along one axis. A target is a position in the transformed image; -1 means none.
struct Axis {
  int size, shift, cutout_begin, cutout_end;
  bool is_flipped;
  Border border;

  Axis() = default;
  PYCCR_INLINE Axis(int size, bool is_flipped, Border border, int max_shift, float shift_uniform, int cutout_size,
                    float cutout_uniform)
      : size(size),
        shift(uniform_to_index(shift_uniform, 2 * max_shift + 1) - max_shift),
        is_flipped(is_flipped),
        border(border) {
    // An even cutout is centered between pixels.
    const int start = uniform_to_index(cutout_uniform, size + 1 - cutout_size % 2) - cutout_size / 2;
    cutout_begin = max_value(start, 0);
    cutout_end = min_value(start + cutout_size, size);
  }

  PYCCR_INLINE bool is_in_bounds(int index) const { return static_cast<unsigned>(index) < static_cast<unsigned>(size); }
  PYCCR_INLINE bool is_in_cutout(int target) const { return target >= cutout_begin && target < cutout_end; }
  PYCCR_INLINE int flip_index(int index) const { return is_flipped ? size - 1 - index : index; }
  // Reflects about the edge that the shift exposes.
  PYCCR_INLINE int mirror_index(int index) const {
    const int repeats_edge = border == Border::kSymmetric;
    return shift > 0 ? -index - repeats_edge : 2 * (size - 1) + repeats_edge - index;
  }
  PYCCR_INLINE int get_source(int target) const {
    const int index = target - shift;
    return is_in_bounds(index) ? flip_index(index) : border == Border::kZeros ? -1 : flip_index(mirror_index(index));
  }
  // A source has at most two targets: a direct one, and one in the border.
  PYCCR_INLINE int get_target(int source, bool in_border) const {
    const int index = in_border ? mirror_index(flip_index(source)) : flip_index(source);
    if (in_border && (border == Border::kZeros || is_in_bounds(index))) return -1;
    return is_in_bounds(index + shift) ? index + shift : -1;
  }
};

PYCCR_INLINE uint32_t hash_uint32(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Box-Muller on hashed counters, in branch-free arithmetic so that the compiler vectorizes it. `log_scale` is -2 times
// the variance.
PYCCR_INLINE float generate_normal(uint32_t index, uint32_t key0, uint32_t key1, float log_scale) {
  const uint32_t first = hash_uint32(hash_uint32(index + key0) ^ key1), second = hash_uint32(first + key0);
  // u = m * 2^e with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
  const int32_t u = bit_cast<int32_t>((static_cast<int32_t>(first >> 9) + 0.5f) * 0x1p-23f);
  const int32_t e = (u - 0x3f3504f3) >> 23;
  const float m = bit_cast<float>(u - e * (1 << 23)), s = (m - 1) / (m + 1), s2 = s * s;
  const float log_u =
      e * 0.69314718f + 2 * s * (1 + s2 * (1.0f / 3 + s2 * (1.0f / 5 + s2 * (1.0f / 7 + s2 * (1.0f / 9)))));
  // Half a turn gives the sine its whole distribution.
  const float t = ((static_cast<int32_t>(second >> 9) + 0.5f) * 0x1p-23f - 0.5f) * 3.14159265f, t2 = t * t;
  const float sine =
      t *
      (1 + t2 * (-1.0f / 6 + t2 * (1.0f / 120 + t2 * (-1.0f / 5040 + t2 * (1.0f / 362880 + t2 * (-1.0f / 39916800))))));
  return sqrtf(log_scale * log_u) * sine;
}

// Brightness, saturation and contrast as one affine map. Its linear part is symmetric, so the adjoint reuses it.
struct ColorMap {
  float pixel_scale, channel_sum_scale, offset;

  template <class V>
  PYCCR_INLINE V operator()(V value, V channel_sum) const {
    return pixel_scale * value + (channel_sum_scale * channel_sum + offset);
  }
};

// One sample's row of the draw. A transform applies if its first column is below the probability, and that column
// divided by the probability is uniform again. Otherwise its columns become 0.5, which is neutral for a shift or a
// color.
struct GatedDraw {
  float values[kDrawWidth];
  bool has_cutout = true, has_noise = true;

  PYCCR_INLINE GatedDraw(const float* draw, float probability) {
    for (int column = 0; column < kDrawWidth; ++column) values[column] = draw[column];
    if (probability == 1) return;
    const auto apply_gate = [probability](float& value) {
      const bool applies = value < probability;
      value = applies ? value / probability : 0.5f;
      return applies;
    };
    if (!apply_gate(values[kShiftY])) values[kShiftX] = 0.5f;
    has_cutout = apply_gate(values[kCutoutY]);
    apply_gate(values[kBrightness]);
    apply_gate(values[kSaturation]);
    apply_gate(values[kContrast]);
    has_noise = apply_gate(values[kNoiseKey0]);
  }
};

// One sample's transform, decoded from its row of the draw.
struct SampleTransform {
  Axis y, x;
  float pixel_scale, channel_sum_scale, image_sum_scale, brightness;
  uint32_t noise_key0, noise_key1;
  float noise_log_scale;  // 0 for a sample without noise

  SampleTransform() = default;
  PYCCR_INLINE SampleTransform(const PairedBatchParams& params, const float* draw_row) {
    const Transform& transform = params.transform;
    const GatedDraw gated(draw_row, transform.probability);
    const float* const draw = gated.values;
    const int cutout_height = gated.has_cutout ? transform.cutout_height : 0;
    const int cutout_width = gated.has_cutout ? transform.cutout_width : 0;
    y = {params.height, false, transform.border, transform.shift_y, draw[kShiftY], cutout_height, draw[kCutoutY]};
    x = {params.width,  draw[kFlip] < transform.flip, transform.border, transform.shift_x, draw[kShiftX], cutout_width,
         draw[kCutoutX]};
    // A disabled transform ignores its column of the draw, which may hold anything.
    const float desaturation = transform.saturation == 0 ? 0 : transform.saturation * (1 - 2 * draw[kSaturation]);
    const float contrast_loss = transform.contrast == 0 ? 0 : transform.contrast * (0.5f - draw[kContrast]);
    pixel_scale = (1 - contrast_loss) * (1 - desaturation);
    channel_sum_scale = (1 - contrast_loss) * desaturation / params.channel_count;
    image_sum_scale = contrast_loss / params.get_sample_size();
    brightness = transform.brightness == 0 ? 0 : transform.brightness * (draw[kBrightness] - 0.5f);
    noise_key0 = hash_uint32(uniform_to_index(draw[kNoiseKey0], 1 << 24));
    noise_key1 = hash_uint32(uniform_to_index(draw[kNoiseKey1], 1 << 24));
    noise_log_scale = gated.has_noise ? -2 : 0;
  }

  // Without contrast, `image_sum` must be 0.
  PYCCR_INLINE ColorMap make_color_map(float image_sum) const {
    return {pixel_scale, channel_sum_scale, brightness + image_sum_scale * image_sum};
  }

  // `index` counts elements in channels_last order.
  PYCCR_INLINE float generate_noise(uint32_t index) const {
    return generate_normal(index, noise_key0, noise_key1, noise_log_scale);
  }
};

}  // namespace pyccr
