// Turns one sample's uniform random numbers into its matrices. pyccr/reference/ada_matrices.py is the definition.
#pragma once

#include "tensor.h"

namespace pyccr {

struct AdaMatricesParams {
  // The order of MATRIX_STEPS.
  enum Step {
    kFlip,
    kQuarterTurns,
    kIntegerShift,
    kScale,
    kFirstRotation,
    kAspect,
    kSecondRotation,
    kFractionalShift,
    kBrightness,
    kContrast,
    kLumaFlip,
    kHue,
    kSaturation,
    kStepCount
  };
  static constexpr int kStepColumnCount = 3;

  Tensor draw;
  const float* p;
  float *inverse_matrices, *color_matrices;
  int channel_count, height, width;
  float multipliers[kStepCount];
};

void ada_matrices(const AdaMatricesParams& params, LaunchOptions options);

namespace ada {

struct Point {
  float x, y;

  PYCCR_INLINE Point operator*(float factor) const { return {x * factor, y * factor}; }
  PYCCR_INLINE Point operator+(Point other) const { return {x + other.x, y + other.y}; }
};

// The cosine and the sine of pi * half_turns.
PYCCR_INLINE Point compute_direction(float half_turns) {
#ifdef __CUDA_ARCH__
  Point direction;
  sincospif(half_turns, &direction.y, &direction.x);
  return direction;
#else
  return {cosf(3.14159265f * half_turns), sinf(3.14159265f * half_turns)};
#endif
}

// The value of each step for one sample. It is zero where the step does not apply.
class StepValues {
 public:
  using Step = AdaMatricesParams::Step;

  PYCCR_INLINE StepValues(const AdaMatricesParams& params, int64_t sample)
      : params_(params), row_(static_cast<const float*>(params.draw.data) + sample * params.draw.stride[0]) {}

  // Uniform on 0 to choice_count - 1.
  PYCCR_INLINE float get_choice(Step step, int choice_count) const {
    return is_applied(step) ? floorf(choice_count * get_uniform(step, 1)) : 0;
  }

  // Two numbers that are uniform on [-1, 1).
  PYCCR_INLINE Point get_signed_uniforms(Step step) const {
    return is_applied(step) ? Point{2 * get_uniform(step, 1) - 1, 2 * get_uniform(step, 2) - 1} : Point{};
  }

  // Two standard normal numbers.
  PYCCR_INLINE Point get_normals(Step step) const {
    if (!is_applied(step)) return {};
    const float radius = sqrtf(-2 * logf(max_value(1 - get_uniform(step, 1), 0x1p-24f)));
    return compute_direction(2 * get_uniform(step, 2)) * radius;
  }

 private:
  PYCCR_INLINE float get_uniform(Step step, int column) const {
    return row_[(step * AdaMatricesParams::kStepColumnCount + column) * params_.draw.stride[1]];
  }

  PYCCR_INLINE bool is_applied(Step step) const {
    const float probability = *params_.p * params_.multipliers[step];
    const bool is_rotation = step == Step::kFirstRotation || step == Step::kSecondRotation;
    return get_uniform(step, 0) < (is_rotation ? 1 - sqrtf(max_value(1 - probability, 0.f)) : probability);
  }

  const AdaMatricesParams& params_;
  const float* row_;
};

PYCCR_INLINE void write_inverse_matrix(const AdaMatricesParams& params, int64_t sample) {
  using Step = AdaMatricesParams::Step;
  const StepValues values(params, sample);
  Point x_axis{1 - 2 * values.get_choice(Step::kFlip, 2), 0}, y_axis{0, 1};
  const auto rotate_axes = [&](Point direction) {
    const Point rotated_x_axis = x_axis * direction.x + y_axis * direction.y;
    y_axis = y_axis * direction.x + x_axis * -direction.y;
    x_axis = rotated_x_axis;
  };
  const float shift_unit_x = params.width / 8.f, shift_unit_y = params.height / 8.f;

  const Point quarter_turns = compute_direction(values.get_choice(Step::kQuarterTurns, 4) / 2);
  rotate_axes({rintf(quarter_turns.x), rintf(quarter_turns.y)});
  const Point integer_shift = values.get_signed_uniforms(Step::kIntegerShift);
  Point shift = x_axis * rintf(integer_shift.x * shift_unit_x) + y_axis * rintf(integer_shift.y * shift_unit_y);
  const float scale = exp2f(0.2f * values.get_normals(Step::kScale).x);
  rotate_axes(compute_direction(values.get_signed_uniforms(Step::kFirstRotation).x) * scale);
  const float aspect = exp2f(0.2f * values.get_normals(Step::kAspect).x);
  x_axis = x_axis * aspect, y_axis = y_axis * (1 / aspect);
  rotate_axes(compute_direction(values.get_signed_uniforms(Step::kSecondRotation).x));
  const Point fractional_shift = values.get_normals(Step::kFractionalShift);
  shift = shift + x_axis * (fractional_shift.x * shift_unit_x) + y_axis * (fractional_shift.y * shift_unit_y);

  float* matrix = params.inverse_matrices + 6 * sample;
  matrix[0] = x_axis.x, matrix[1] = y_axis.x, matrix[2] = shift.x;
  matrix[3] = x_axis.y, matrix[4] = y_axis.y, matrix[5] = shift.y;
}

PYCCR_INLINE void write_color_matrix(const AdaMatricesParams& params, int64_t sample) {
  using Step = AdaMatricesParams::Step;
  const StepValues values(params, sample);
  const float contrast = exp2f(0.5f * values.get_normals(Step::kContrast).x);
  const float gray_gain = contrast * (1 - 2 * values.get_choice(Step::kLumaFlip, 2));
  const float bias = gray_gain * 0.2f * values.get_normals(Step::kBrightness).x;
  float* matrix = params.color_matrices + params.channel_count * (params.channel_count + 1) * sample;
  if (params.channel_count == 1) {
    matrix[0] = gray_gain, matrix[1] = bias;
    return;
  }
  const float chroma_gain = contrast * exp2f(values.get_normals(Step::kSaturation).x);
  const Point hue = compute_direction(values.get_signed_uniforms(Step::kHue).x) * chroma_gain;
  const float mean = (gray_gain - hue.x) / 3, skew = hue.y * 0.577350269f;  // 1 / sqrt(3)
  for (int row = 0; row < 3; ++row) {
    matrix[4 * row + row] = mean + hue.x;
    matrix[4 * row + (row + 1) % 3] = mean - skew;
    matrix[4 * row + (row + 2) % 3] = mean + skew;
    matrix[4 * row + 3] = bias;
  }
}

}  // namespace ada
}  // namespace pyccr
