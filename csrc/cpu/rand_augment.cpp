// A task is one image, which stays in cache from op to op. Ops work on planes, in loops that the compiler vectorizes.
#include "rand_augment.h"

#include "cpu/runtime.h"

namespace pyccr {
namespace {

using namespace image_ops;

constexpr int kCacheLineBytes = 64, kPrefetchRowCount = 4;

// Runs body(i) for i in [0, count). The iterations must be independent.
template <class Body>
PYCCR_INLINE void for_each_vectorized(int64_t count, Body body) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) body(i);
}

template <class T, class Map>
void map_values(const T* input, T* output, int64_t count, Map map) {
  for_each_vectorized(count, [=](int64_t i) { output[i] = from_value<T>(map(to_value(input[i]))); });
}

// The ops on one planar image. `input` and `output` do not overlap.
template <class T, int kChannels>
class PlanarOps {
 public:
  PlanarOps(const RandAugmentParams& params, const T* input, T* output)
      : height_(params.height), width_(params.width), plane_size_(height_ * width_), input_(input), output_(output) {}

  void apply(const Op& op) const {
    const auto map_image = [this](auto map) { map_values(input_, output_, kChannels * plane_size_, map); };
    const auto for_each_plane = [this](auto body) {
      for (int c = 0; c < kChannels; ++c) body(input_ + c * plane_size_, output_ + c * plane_size_);
    };
    switch (op.kind) {
      case OpKind::kAutoContrast:
        return for_each_plane([&](const T* input, T* output) { stretch_plane(input, output); });
      case OpKind::kEqualize:
        return for_each_plane([&](const T* input, T* output) { equalize_plane(input, output); });
      case OpKind::kBrightness:
        return map_image(BlendMap<V>{0, op.magnitude});
      case OpKind::kColor:
        return blend_with_gray(op.magnitude);
      case OpKind::kContrast:
        return map_image(BlendMap<V>::from_gray_sum(sum_gray(), plane_size_, op.magnitude));
      case OpKind::kSharpness:
        return for_each_plane([&](const T* input, T* output) { blend_with_blur(input, output, op.magnitude); });
      case OpKind::kPosterize:
        return map_image(PosterizeMap{op.magnitude});
      case OpKind::kSolarize:
        return map_image(SolarizeMap<V>{from_level<V>(op.magnitude)});
      default:
        return op.shifts_rows() ? shift_rows(op) : warp(op);
    }
  }

 private:
  using V = Value<T>;

  PYCCR_INLINE static V load_gray(const T* pixel, int64_t plane_size) {
    if constexpr (kChannels == 1) return to_value(*pixel);
    return compute_gray(to_value(*pixel), to_value(pixel[plane_size]), to_value(pixel[2 * plane_size]));
  }

  void stretch_plane(const T* input, T* output) const {
    using Key = std::conditional_t<std::is_same_v<T, uint8_t>, uint8_t, uint32_t>;
    Key min_key = static_cast<Key>(~0u), max_key = 0;
    for (int64_t i = 0; i < plane_size_; ++i) {
      const Key key = to_ordered_key(to_value(input[i]));
      min_key = min_value(min_key, key);
      max_key = max_value(max_key, key);
    }
    map_values(input, output, plane_size_, StretchMap<V>::from_keys(min_key, max_key));
  }

  void equalize_plane(const T* input, T* output) const {
    // Neighbors often have one level. With a histogram each, their increments do not wait for one another.
    constexpr int kCopyCount = 4;
    uint32_t histograms[kCopyCount][kLevelCount] = {};
    const int64_t count = plane_size_;
    thread_local ScratchBuffer scratch;
    const uint8_t* levels = reinterpret_cast<const uint8_t*>(input);
    if constexpr (!std::is_same_v<T, uint8_t>) {
      uint8_t* const converted = scratch.reserve<uint8_t>(count);
      for_each_vectorized(count, [=](int64_t i) { converted[i] = to_level(to_value(input[i])); });
      levels = converted;
    }
    int64_t i = 0;
    for (; i + kCopyCount <= count; i += kCopyCount) {
      for (int k = 0; k < kCopyCount; ++k) ++histograms[k][levels[i + k]];
    }
    for (; i < count; ++i) ++histograms[0][levels[i]];

    uint32_t lower_counts[kLevelCount], total = 0, non_max_count = 0;
    for (int level = 0; level < kLevelCount; ++level) {
      lower_counts[level] = total;
      if (total < count) non_max_count = total;
      for (const auto& histogram : histograms) total += histogram[level];
    }
    T table[kLevelCount];
    for (int level = 0; level < kLevelCount; ++level)
      table[level] = equalize_level<T>(level, lower_counts[level], non_max_count);
#pragma GCC unroll 4
    for (i = 0; i < count; ++i) output[i] = table[levels[i]];
  }

  void blend_with_gray(int factor) const {
    for_each_vectorized(plane_size_, [input = input_, output = output_, stride = plane_size_, factor](int64_t i) {
      const V gray = load_gray(input + i, stride);
#pragma GCC unroll 3
      for (int c = 0; c < kChannels; ++c)
        output[i + c * stride] = from_value<T>(blend(to_value(input[i + c * stride]), gray, factor));
    });
  }

  uint64_t sum_gray() const {
    uint64_t total = 0;
    for (int64_t begin = 0; begin < plane_size_; begin += kTaskElements) {
      uint32_t sum = 0;
      for (int64_t i = begin, end = std::min(begin + kTaskElements, plane_size_); i < end; ++i)
        sum += to_gray_term(load_gray(input_ + i, plane_size_));
      total += sum;
    }
    return total;
  }

  // One flat loop covers the interior, and with it the left and right borders, which are restored afterwards.
  void blend_with_blur(const T* input, T* output, int factor) const {
    const int64_t width = width_, margin = std::min(width + 1, plane_size_);
    for_each_vectorized(plane_size_ - 2 * margin, [=](int64_t i) {
      const T* const center = input + margin + i;
      const auto sum_row = [](const T* row) { return to_value(row[-1]) + to_value(row[0]) + to_value(row[1]); };
      const V blur =
          compute_blur(to_value(*center), sum_row(center - width) + sum_row(center) + sum_row(center + width));
      output[margin + i] = from_value<T>(blend(to_value(*center), blur, factor));
    });
    const auto restore = [=](int64_t first, int64_t count) {
      map_values(input + first, output + first, count, [](V x) { return clamp_value(x); });
    };
    restore(0, margin);
    restore(plane_size_ - margin, margin);
    for (int64_t y = 2; y < height_ - 1; ++y) restore(y * width - 1, 2);
  }

  void shift_rows(const Op& op) const {
    for (int c = 0; c < kChannels; ++c) {
      for (int y = 0; y < height_; ++y) {
        const int64_t source_y = to_pixel_index(op.source_y(0, y)), offset = to_pixel_index(op.source_x(0, y));
        const int64_t count = source_y < 0 || source_y >= height_ ? 0 : std::max<int64_t>(width_ - std::abs(offset), 0);
        T* const row = output_ + c * plane_size_ + y * width_;
        memset(offset < 0 ? row : row + count, 0, (width_ - count) * sizeof(T));
        if (count == 0) continue;
        const T* const source = input_ + c * plane_size_ + source_y * width_;
        memcpy(offset < 0 ? row - offset : row, offset < 0 ? source : source + offset, count * sizeof(T));
      }
    }
  }

  void warp(const Op& op) const {
    const int64_t height = height_, width = width_, stride = plane_size_;
    const SourceCoordinate map_x = op.source_x, map_y = op.source_y;
    const T* const input = input_;
    // Hardware prefetching does not follow a slanted line, so rows are requested ahead of the line's lower end.
    const int64_t lookahead = std::max<int64_t>(map_y.per_x * width, 0) + kPrefetchRowCount * kCoordinateOne;
    int64_t prefetched_count = 0;
    for (int y = 0; y < height; ++y) {
      const int64_t needed_count = std::min<int64_t>(to_pixel_index(map_y(0, y) + lookahead), height) * width;
      for (; prefetched_count < needed_count; prefetched_count += kCacheLineBytes / sizeof(T)) {
        for (int c = 0; c < kChannels; ++c) __builtin_prefetch(input + c * stride + prefetched_count);
      }
      const auto is_inside = [&](int x) {
        return static_cast<uint64_t>(map_x(x, y) >> 32) < static_cast<uint64_t>(width) &&
               static_cast<uint64_t>(map_y(x, y) >> 32) < static_cast<uint64_t>(height);
      };
      // A line crosses the image once, so the pixels with a source are adjacent.
      int begin = 0, end = width;
      while (begin < end && !is_inside(begin)) ++begin;
      while (begin < end && !is_inside(end - 1)) --end;
      T* const row = output_ + y * width;
      for (int c = 0; c < kChannels; ++c) std::fill_n(row + c * stride, width, T{});
      int64_t source_x = map_x(begin, y), source_y = map_y(begin, y);
      for (int64_t x = begin; x < end; ++x, source_x += map_x.per_x, source_y += map_y.per_x) {
        const T* const source = input + (source_y >> 32) * width + (source_x >> 32);
        for (int c = 0; c < kChannels; ++c) row[x + c * stride] = source[c * stride];
      }
    }
  }

  const int64_t height_, width_, plane_size_;
  const T* const input_;
  T* const output_;
};

template <class T>
void split_channels(const T* pixels, T* planes, int64_t pixel_count) {
  const auto* const input = reinterpret_cast<const Bits<T>*>(pixels);
  auto* const output = reinterpret_cast<Bits<T>*>(planes);
  for_each_vectorized(pixel_count, [=](int64_t i) {
#pragma GCC unroll 3
    for (int c = 0; c < kMaxChannels; ++c) output[c * pixel_count + i] = input[kMaxChannels * i + c];
  });
}

template <class T>
void merge_channels(const T* planes, T* pixels, int64_t pixel_count) {
  const auto* const input = reinterpret_cast<const Bits<T>*>(planes);
  auto* const output = reinterpret_cast<Bits<T>*>(pixels);
  for_each_vectorized(pixel_count, [=](int64_t i) {
#pragma GCC unroll 3
    for (int c = 0; c < kMaxChannels; ++c) output[kMaxChannels * i + c] = input[c * pixel_count + i];
  });
}

template <class T>
void fill_cutout(const RandAugmentParams& params, const Cutout& cutout, T* image) {
  const int64_t pixel_size = params.is_channels_last ? params.channel_count : 1;
  const T gray = from_value<T>(from_level<Value<T>>(kCutoutLevel));
  for (int64_t plane = 0; plane < params.channel_count / pixel_size; ++plane) {
    for (int y = cutout.top; y < cutout.bottom; ++y) {
      std::fill_n(image + ((plane * params.height + y) * params.width + cutout.left) * pixel_size,
                  (cutout.right - cutout.left) * pixel_size, gray);
    }
  }
}

template <class T, int kChannels>
void transform_image(const RandAugmentParams& params, int64_t sample) {
  const int64_t size = params.get_sample_size();
  const float* const draw = params.get_draw(sample);
  const T* current = static_cast<const T*>(params.input) + sample * size;
  T* const output = static_cast<T*>(params.output) + sample * size;
  int pass_count = 0;
  for (int step = 0; step < params.op_count; ++step) pass_count += decode_kind(draw, step) != OpKind::kIdentity;
  if (pass_count == 0) std::copy_n(current, size, output);
  const bool converts_layout = params.is_channels_last && pass_count > 0;
  if (converts_layout) pass_count += 2;

  // Passes alternate between the scratch image and the output, and end in the output.
  thread_local ScratchBuffer scratch;
  const auto run_pass = [&](auto pass) {
    T* const target = --pass_count % 2 ? scratch.reserve<T>(size) : output;
    pass(current, target);
    current = target;
  };
  if (converts_layout) run_pass([&](const T* from, T* to) { split_channels(from, to, params.get_pixel_count()); });
  for (int step = 0; step < params.op_count; ++step) {
    const Op op(params, draw, step);
    if (op.kind != OpKind::kIdentity)
      run_pass([&](const T* from, T* to) { PlanarOps<T, kChannels>(params, from, to).apply(op); });
  }
  if (converts_layout) run_pass([&](const T* from, T* to) { merge_channels(from, to, params.get_pixel_count()); });
  fill_cutout(params, Cutout(params, draw), output);
}

}  // namespace

void rand_augment(const RandAugmentParams& params, LaunchOptions options) {
  const int64_t element_count = params.sample_count * params.get_sample_size();
  advise_huge_pages(params.output, element_count, params.dtype);
  dispatch_image_type(params.dtype, [&](auto type) {
    using T = decltype(type);
    const auto transform = params.channel_count == 1 ? transform_image<T, 1> : transform_image<T, kMaxChannels>;
    parallel_for(params.sample_count, select_thread_count(options, element_count),
                 [&](int64_t sample) { transform(params, sample); });
  });
}

}  // namespace pyccr
