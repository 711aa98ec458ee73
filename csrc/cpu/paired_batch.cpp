// Works on bands of source rows that stay in cache: color is a flat loop, and geometry moves whole rectangles.
#include <numeric>

#include "cpu/color.h"
#include "cpu/rectangles.h"
#include "cpu/runtime.h"

namespace pyccr {
namespace {

constexpr int64_t kBandElements = 4 * kTaskElements;  // fits in L2, and holds a whole image of 128 pixels

// A dense band: one plane a channel, or a single plane in channels_last.
template <class T>
struct Planes {
  T* data;
  int64_t stride;

  T* operator[](int plane) const { return data + plane * stride; }
  operator Planes<const T>() const { return {data, stride}; }
};

struct RowRange {
  int begin, count;
};

struct ScratchBuffers {
  ScratchBuffer input, values, output;
};

ScratchBuffers& get_scratch_buffers() {
  thread_local ScratchBuffers buffers;
  return buffers;
}

// The outputs' layout, and how to convert rows of any input into it.
struct BandLayout {
  const PairedBatchParams& params;
  int plane_count, pixel_size;
  int64_t row_size;
  int band_rows, band_count;

  explicit BandLayout(const PairedBatchParams& params)
      : params(params),
        plane_count(params.is_channels_last ? 1 : params.channel_count),
        pixel_size(params.channel_count / plane_count),
        row_size(int64_t{params.width} * pixel_size),
        band_rows(std::max<int64_t>(1, kBandElements / (row_size * plane_count))),
        band_count(ceil_div(params.height, band_rows)) {}

  RowRange get_band(int index) const {
    return {index * band_rows, std::min(band_rows, params.height - index * band_rows)};
  }

  template <class T>
  Planes<T> get_planes(const ImageBatch& images, int64_t sample, int y) const {
    return {images.get_row<T>(sample, y), images.stride_c};
  }

  template <class T>
  Planes<T> allocate_planes(ScratchBuffer& scratch, RowRange rows) const {
    return {scratch.reserve<T>(plane_count * rows.count * row_size), rows.count * row_size};
  }

  template <class From, class To>
  void convert_rows(Planes<From> input, Planes<To> output, RowRange rows) const {
    for (int p = 0; p < plane_count; ++p) convert(input[p], output[p], rows.count * row_size);
  }

  // Rows of a tensor of T as dense planes of U: in place if they are that already.
  template <class U, class T>
  Planes<const U> read_rows(const ImageBatch& images, int64_t sample, RowRange rows) const {
    const Planes<const T> first = get_planes<const T>(images, sample, rows.begin);
    const bool is_dense =
        images.stride_x == pixel_size && images.stride_y == row_size && (pixel_size == 1 || images.stride_c == 1);
    if constexpr (std::is_same_v<U, T>) {
      if (is_dense) return first;
    }
    const Planes<U> copy = allocate_planes<U>(get_scratch_buffers().input, rows);
    if (is_dense) {
      convert_rows(first, copy, rows);
      return copy;
    }
    const int64_t step = images.stride_x;
    const int width = params.width, spacing = pixel_size;
    for (int c = 0; c < params.channel_count; ++c) {
      for (int y = 0; y < rows.count; ++y) {
        const T* input = first[c] + y * images.stride_y;
        U* output = (pixel_size == 1 ? copy[c] : copy.data + c) + y * row_size;
        if (step == 0 && spacing == 1) {  // as in the gradient of a sum
          std::fill_n(output, width, convert<U>(*input));
        } else {
          for (int64_t x = 0; x < width; ++x) output[x * spacing] = convert<U>(input[x * step]);
        }
      }
    }
    return copy;
  }

  template <class T>
  float sum_rows(Planes<const T> values, RowRange rows) const {
    float total = 0;
    for (int p = 0; p < plane_count; ++p) {
      total += sum_each(rows.count * row_size, [input = values[p]](auto index) { return load(input, index); });
    }
    return total;
  }
};

// The transformed view of one sample.
template <class T>
class TransformedSample {
 public:
  TransformedSample(const BandLayout& layout, const SourceBatch& source, int64_t sample, int thread_count)
      : layout_(layout),
        transform_(layout.params.transform),
        source_(source),
        sample_(sample),
        thread_count_(thread_count),
        sample_transform_(layout.params, source.draw + sample * kDrawWidth),
        rows_(sample_transform_.y, true),
        whole_columns_(sample_transform_.x, false),
        cutout_columns_(sample_transform_.x, true) {}

  void run_forward() const {
    const bool has_noise = transform_.noise != 0 && sample_transform_.noise_log_scale != 0;
    // Noise goes on top of color in fp32, so that a half-precision image is rounded once.
    const bool keeps_float = !std::is_same_v<T, float> && transform_.has_color() && has_noise;
    std::vector<float> float_values(keeps_float ? layout_.params.get_sample_size() : 0);
    const ImageBatch& out = source_.transformed;
    const ImageBatch float_image{float_values.data(), 0, out.stride_c, out.stride_y, out.stride_x};
    if (transform_.has_color()) {
      const ColorMap color_map =
          compute_color_map([&](RowRange rows) { return layout_.sum_rows(read_source(rows), rows); });
      for_each_band([&](RowRange rows) {
        keeps_float ? apply_color_and_scatter<float>(rows, color_map, float_image)
                    : apply_color_and_scatter<T>(rows, color_map, out);
      });
    } else {
      for_each_band([&](RowRange rows) { scatter_band<T>(read_source_and_store_plain(rows), rows, out); });
    }
    if (!has_noise) return;
    for_each_band([&](RowRange rows) { keeps_float ? add_noise<float>(rows, float_image) : add_noise<T>(rows, out); });
  }

  void run_adjoint() const {
    const bool has_border_sums =
        transform_.border != Border::kZeros && (sample_transform_.y.shift != 0 || sample_transform_.x.shift != 0);
    has_border_sums ? run_adjoint_in<float>() : run_adjoint_in<T>();
  }

 private:
  template <class Body>
  void for_each_band(Body body) const {
    parallel_for(layout_.band_count, thread_count_, [&](int band) { body(layout_.get_band(band)); });
  }

  Planes<const T> read_source(RowRange rows) const { return layout_.read_rows<T, T>(source_.images, sample_, rows); }

  Planes<const T> read_source_and_store_plain(RowRange rows) const {
    const Planes<const T> input = read_source(rows);
    if (source_.plain.data)
      layout_.convert_rows(input, layout_.get_planes<T>(source_.plain, sample_, rows.begin), rows);
    return input;
  }

  // Contrast needs the sum over all bands.
  template <class SumBand>
  ColorMap compute_color_map(SumBand sum_band) const {
    if (transform_.contrast == 0) return sample_transform_.make_color_map(0);
    if (layout_.band_count == 1) return sample_transform_.make_color_map(sum_band(layout_.get_band(0)));
    std::vector<float> sums(layout_.band_count);
    for_each_band([&](RowRange rows) { sums[rows.begin / layout_.band_rows] = sum_band(rows); });
    return sample_transform_.make_color_map(std::accumulate(sums.begin(), sums.end(), 0.0));
  }

  template <class From, class To>
  void apply_color(Planes<const From> input, Planes<To> output, RowRange rows, ColorMap color_map) const {
    const PairedBatchParams& params = layout_.params;
    const int64_t pixels = int64_t{rows.count} * params.width;
    const auto apply_with_channels = [&](auto channels) {
      params.is_channels_last
          ? apply_color_to_pixels(input.data, output.data, pixels, channels, color_map)
          : apply_color_to_planes(input.data, input.stride, output.data, output.stride, pixels, channels, color_map);
    };
    if (transform_.saturation == 0) {
      for (int p = 0; p < layout_.plane_count; ++p) {
        for_each(pixels * layout_.pixel_size, [=](auto index) {
          store(output[p], index, color_map.pixel_scale * load(input[p], index) + color_map.offset);
        });
      }
    } else {
      params.channel_count == 3 ? apply_with_channels(std::integral_constant<int, 3>{})
                                : apply_with_channels(params.channel_count);
    }
  }

  template <class U>
  void apply_color_and_scatter(RowRange rows, ColorMap color_map, const ImageBatch& target) const {
    const Planes<U> colored = layout_.allocate_planes<U>(get_scratch_buffers().values, rows);
    apply_color(read_source_and_store_plain(rows), colored, rows, color_map);
    scatter_band<U>(colored, rows, target);
  }

  template <class U>
  void run_adjoint_in() const {
    if (layout_.band_count == 1) {  // short rows add up faster once they are gathered
      const Planes<const U> gradient = gather_band<U>(layout_.get_band(0));
      const ColorMap color_map = compute_color_map([&](RowRange rows) { return layout_.sum_rows(gradient, rows); });
      return finish_adjoint(gradient, layout_.get_band(0), color_map);
    }
    const ColorMap color_map = compute_color_map([&](RowRange rows) { return sum_at_targets(rows); });
    for_each_band([&](RowRange rows) { finish_adjoint(gather_band<U>(rows), rows, color_map); });
  }

  template <class U>
  void finish_adjoint(Planes<const U> gradient, RowRange rows, ColorMap color_map) const {
    const Planes<T> output = layout_.get_planes<T>(source_.images, sample_, rows.begin);
    if (!source_.plain.data) {
      return transform_.has_color() ? apply_color(gradient, output, rows, color_map)
                                    : layout_.convert_rows(gradient, output, rows);
    }
    const Planes<const T> plain = layout_.read_rows<T, T>(source_.plain, sample_, rows);
    const auto add_plain = [&](auto input) {
      for (int p = 0; p < layout_.plane_count; ++p) {
        for_each(rows.count * layout_.row_size,
                 [=](auto index) { store(output[p], index, load(input[p], index) + load(plain[p], index)); });
      }
    };
    if (!transform_.has_color()) return add_plain(gradient);
    const Planes<float> colored = layout_.allocate_planes<float>(get_scratch_buffers().output, rows);
    apply_color(gradient, colored, rows, color_map);
    add_plain(colored);
  }

  const Runs& get_column_runs(const Run& rows) const { return rows.in_cutout ? cutout_columns_ : whole_columns_; }

  // Writes every target of the band's source rows, and the zero border in the rows of the same number.
  template <class U>
  void scatter_band(Planes<const U> input, RowRange band, const ImageBatch& target) const {
    const int64_t row_size = layout_.row_size, pixel_size = layout_.pixel_size;
    for (const Run& row_run : rows_) {
      const Run y = row_run.intersect(band.begin, band.begin + band.count);
      if (y.length <= 0) continue;
      const Planes<U> output = layout_.get_planes<U>(target, sample_, y.target);
      for (int p = 0; p < layout_.plane_count; ++p) {
        if (y.source < 0) {
          fill_zeros(output[p], 0, 1, y.length * row_size);
          continue;
        }
        for (const Run& x : get_column_runs(y)) {
          if (x.source < 0 || x.in_cutout) {
            fill_zeros(output[p] + x.target * pixel_size, row_size, y.length, x.length * pixel_size);
          } else {
            copy_rectangle<U>({output[p] + x.target * pixel_size, row_size,
                               input[p] + (y.source - band.begin) * row_size + x.get_lowest_source() * pixel_size,
                               y.step * row_size, y.length, x.length, layout_.pixel_size, x.step < 0});
          }
        }
      }
    }
  }

  // Calls body(y, x, plane, its first value as a U) on each rectangle of the transformed view that shows the band.
  template <class U, class Body>
  void for_each_target(RowRange band, Body body) const {
    for (const Run& row_run : rows_) {
      const Run y = row_run.intersect(band.begin, band.begin + band.count);
      if (y.length <= 0 || y.source < 0) continue;
      const Planes<const U> input = layout_.read_rows<U, T>(source_.transformed, sample_, {y.target, y.length});
      for (const Run& x : get_column_runs(y)) {
        if (x.source < 0 || x.in_cutout) continue;
        for (int p = 0; p < layout_.plane_count; ++p) body(y, x, p, input[p] + int64_t{x.target} * layout_.pixel_size);
      }
    }
  }

  float sum_at_targets(RowRange band) const {
    double total = 0;
    for_each_target<T>(band, [&](const Run& y, const Run& x, int, const T* input) {
      for (int row = 0; row < y.length; ++row) {
        total += sum_each(int64_t{x.length} * layout_.pixel_size,
                          [&](auto index) { return load(input + row * layout_.row_size, index); });
      }
    });
    return total;
  }

  // The adjoint of scatter_band: for each pixel of the band, the sum of the gradients at its targets. Sums need U =
  // float.
  template <class U>
  Planes<const U> gather_band(RowRange band) const {
    const int64_t row_size = layout_.row_size, pixel_size = layout_.pixel_size;
    const Planes<U> output = layout_.allocate_planes<U>(get_scratch_buffers().values, band);
    memset(output.data, 0, layout_.plane_count * output.stride * sizeof(U));
    for_each_target<U>(band, [&](const Run& y, const Run& x, int p, const U* input) {
      const Rectangle<U> rectangle{output[p] + (y.source - band.begin) * row_size + x.get_lowest_source() * pixel_size,
                                   y.step * row_size,
                                   input,
                                   row_size,
                                   y.length,
                                   x.length,
                                   layout_.pixel_size,
                                   x.step < 0};
      if constexpr (std::is_same_v<U, float>) {
        if (y.in_border || x.in_border) return add_rectangle(rectangle);
      }
      copy_rectangle(rectangle);
    });
    return output;
  }

  template <class U>
  void add_noise(RowRange rows, const ImageBatch& clean) const {
    const int64_t count = rows.count * layout_.row_size;
    const uint32_t plane_count = layout_.plane_count;
    const SampleTransform sample_transform = sample_transform_;
    const float deviation = transform_.noise;
    float* const noise = get_scratch_buffers().values.template reserve<float>(count);
    for (uint32_t p = 0; p < plane_count; ++p) {
      const uint32_t first = rows.begin * layout_.row_size * plane_count + p;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i)
        noise[i] = sample_transform.generate_noise(first + static_cast<uint32_t>(i) * plane_count);
      T* const output = layout_.get_planes<T>(source_.transformed, sample_, rows.begin)[p];
      const U* const input = layout_.get_planes<U>(clean, sample_, rows.begin)[p];
      for_each(count, [=](auto index) { store(output, index, load(input, index) + deviation * load(noise, index)); });
    }
  }

  const BandLayout& layout_;
  const Transform& transform_;
  const SourceBatch& source_;
  const int64_t sample_;
  const int thread_count_;
  const SampleTransform sample_transform_;
  const Runs rows_, whole_columns_, cutout_columns_;
};

template <bool kIsAdjoint, class T>
void run_sample(const BandLayout& layout, int64_t sample, int thread_count) {
  const SourceBatch& source = layout.params.find_source(sample);
  if (source.transformed.data) {
    const TransformedSample<T> transformed(layout, source, sample, thread_count);
    return kIsAdjoint ? transformed.run_adjoint() : transformed.run_forward();
  }
  const ImageBatch &input = kIsAdjoint ? source.plain : source.images,
                   &output = kIsAdjoint ? source.images : source.plain;
  parallel_for(layout.band_count, thread_count, [&](int band) {
    const RowRange rows = layout.get_band(band);
    layout.convert_rows(layout.read_rows<T, T>(input, sample, rows), layout.get_planes<T>(output, sample, rows.begin),
                        rows);
  });
}

template <bool kIsAdjoint>
void run_batch(const PairedBatchParams& params, LaunchOptions options) {
  const BandLayout layout(params);
  const int thread_count = select_thread_count(options, params.sample_count * params.get_sample_size());
  const bool few_large_samples = params.sample_count < 4 * thread_count && layout.band_count >= thread_count;
  if (!kIsAdjoint) advise_huge_pages(params.batch_data, params.row_count * params.get_sample_size(), params.dtype);
  for (int k = 0; kIsAdjoint && k < params.source_count; ++k) {
    const SourceBatch& source = params.sources[k];
    advise_huge_pages(source.images.data, source.sample_count * params.get_sample_size(), params.dtype);
  }
  dispatch_image_type(params.dtype, [&](auto type) {
    parallel_for(params.sample_count, few_large_samples ? 1 : thread_count, [&](int64_t sample) {
      run_sample<kIsAdjoint, decltype(type)>(layout, sample, few_large_samples ? thread_count : 1);
    });
  });
}

}  // namespace

void paired_batch(const PairedBatchParams& params, LaunchOptions options) { run_batch<false>(params, options); }

void paired_batch_adjoint(const PairedBatchParams& params, LaunchOptions options) { run_batch<true>(params, options); }

}  // namespace pyccr
