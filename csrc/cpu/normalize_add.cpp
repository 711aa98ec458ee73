// Each task measures or perturbs a fixed range of one sample.
#include "normalize_add.h"

#include "cpu/runtime.h"
#include "cpu/vector_math.h"

namespace pyccr {
namespace {

template <class T>
float find_max_magnitude(const T* data, int64_t count) {
  Vec lanes{};
  float tail = 0;
  for_each(count, [&](auto index) {
    const auto value = load(data, index);
    if constexpr (std::is_same_v<decltype(index), VectorIndex>) {
      lanes = max_lanes(lanes, max_lanes(value, -value));
    } else {
      tail = max_value(tail, fabsf(value));
    }
  });
  return max_value(tail, fold_lanes(lanes, [](Vec a, Vec b) { return max_lanes(a, b); })[0]);
}

// The norm of a part of the direction is sqrt(square_sum) / scale. Scaled by its largest magnitude first, no square
// overflows and not all of them vanish.
struct ScaledNorm {
  float scale, square_sum;

  template <class T>
  static ScaledNorm from_values(const T* data, int64_t count) {
    const float scale = 1 / std::clamp(find_max_magnitude(data, count), 0x1p-126f, 0x1p126f);
    return {scale, sum_each(count, [=](auto index) {
              const auto scaled = load(data, index) * scale;
              return scaled * scaled;
            })};
  }

  static ScaledNorm from_parts(const ScaledNorm* parts, int64_t count) {
    float scale = parts[0].scale;
    for (int64_t k = 1; k < count; ++k) scale = std::min(scale, parts[k].scale);
    double square_sum = 0;
    for (int64_t k = 0; k < count; ++k) {
      const double ratio = double{scale} / parts[k].scale;
      square_sum += parts[k].square_sum * ratio * ratio;
    }
    return {scale, static_cast<float>(square_sum)};
  }
};

}  // namespace

void normalize_add(const NormalizeAddParams& params, LaunchOptions options) {
  const Tensor &x = params.x, &direction = params.direction;
  const int64_t sample_size = x.numel / x.size[0];
  const float radius = params.radius;
  advise_huge_pages(params.perturbed);
  advise_huge_pages(params.perturbation);
  const int64_t sample_count = x.size[0], part_count = ceil_div(sample_size, kTaskElements);
  const int thread_count = select_thread_count(options, x.numel);
  const StreamingWriter writer(x.numel);
  std::vector<ScaledNorm> norms(sample_count * part_count);
  const auto run_typed = [&](auto type, auto direction_type) {
    using T = decltype(type);
    const auto* const directions = direction.data_as<const decltype(direction_type)>();
    const auto get_offset = [&](int64_t task) {
      return task / part_count * sample_size + task % part_count * kTaskElements;
    };
    const auto get_size = [&](int64_t task) {
      return std::min(kTaskElements, sample_size - task % part_count * kTaskElements);
    };
    const auto measure_part = [&](int64_t task) {
      norms[task] = ScaledNorm::from_values(directions + get_offset(task), get_size(task));
    };
    const auto perturb_part = [&](int64_t task, ScaledNorm norm) {
      const int64_t start = get_offset(task);
      const float scale = norm.scale, square_sum = norm.square_sum;
      const float factor =
          square_sum == 0 ? 0
                          : radius / sqrtf(square_sum) + (square_sum - square_sum);  // NaN if the direction has an inf
      T *const sum = params.perturbed.data_as<T>() + start, *const perturbation =
                                                                params.perturbation.data_as<T>() + start;
      for_each(get_size(task),
               [=, direction_part = directions + start, x_part = x.data_as<const T>() + start](auto index) {
                 const auto step = load(direction_part, index) * scale * factor;
                 writer.write(perturbation, index, step);
                 writer.write(sum, index, load(x_part, index) + step);
               });
      writer.flush();
    };
    // Both schedules give the same bits. A whole sample for each thread stays in its cache between the passes.
    const int64_t whole_sample_count =
        part_count < thread_count ? sample_count : sample_count / thread_count * thread_count;
    parallel_for(whole_sample_count, thread_count, [&](int64_t sample) {
      for (int64_t k = 0; k < part_count; ++k) measure_part(sample * part_count + k);
      const ScaledNorm norm = ScaledNorm::from_parts(&norms[sample * part_count], part_count);
      for (int64_t k = 0; k < part_count; ++k) perturb_part(sample * part_count + k, norm);
    });
    for (int64_t first = whole_sample_count * part_count; first < sample_count * part_count; first += part_count) {
      parallel_for(part_count, thread_count, [&](int64_t k) { measure_part(first + k); });
      const ScaledNorm norm = ScaledNorm::from_parts(&norms[first], part_count);
      parallel_for(part_count, thread_count, [&](int64_t k) { perturb_part(first + k, norm); });
    }
  };
  dispatch_float_type(
      x.dtype, [&](auto type) { direction.dtype == x.dtype ? run_typed(type, type) : run_typed(type, float{}); });
}

}  // namespace pyccr
