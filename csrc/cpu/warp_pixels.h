// warp_affine computes on pixels of four floats, so that one load fetches a bilinear tap in four channels. This file
// converts between such pixels and the tensors.
#pragma once

#include "cpu/runtime.h"
#include "cpu/transpose.h"
#include "warp_affine.h"

namespace pyccr::warping {

constexpr int kPixelChannels = 4, kPixelsPerVec = kLanes / kPixelChannels;
// Loops over pixels take whole vectors, so each line of pixels has room for this many more.
constexpr int kLinePadding = 2 * kLanes;

PYCCR_INLINE Vec load_pixels(const Quad* pixels) { return load_bytes<Vec>(pixels); }
PYCCR_INLINE float* get_floats(Quad* pixels) { return reinterpret_cast<float*>(pixels); }

// An odd number of cache lines, so that the pixels of a column do not compete for one cache set.
PYCCR_INLINE int get_line_pitch(int pixel_count) { return round_up(pixel_count + kLinePadding, 8) + 4; }

// Up to four channels of one sample. The color map commutes with the warp, so its gains apply to the input.
class ChannelGroup {
 public:
  ChannelGroup(const WarpAffineParams& params, int64_t sample, int first_channel)
      : params(params),
        channel_count_(min_value(kPixelChannels, params.channel_count - first_channel)),
        term_count_(params.color_matrices ? params.channel_count : channel_count_),
        input_offset_(sample * params.input.stride[0] +
                      (params.color_matrices ? 0 : first_channel * params.input.stride[1])),
        output_offset_(sample * params.output.stride[0] + first_channel * params.output.stride[1]) {
    if (!params.color_matrices) return;
    thread_local ScratchBuffer gains;
    gains_ = gains.reserve<Quad>(term_count_);
    std::fill_n(gains_, term_count_, Quad{});
    for (int c = 0; c < channel_count_; ++c) {
      bias_[c] = params.get_bias(sample, first_channel + c);
      for (int k = 0; k < term_count_; ++k) gains_[k][c] = params.get_gain(sample, first_channel + c, k);
    }
  }

  Quad load_pixel(int x, int y) const {
    Quad pixel;
    load_run(x, y, 1, &pixel, 1);
    return pixel;
  }

  // Reads `columns` of row y of the extended input.
  void load_row(Span columns, int y, Quad* pixels) const {
    const int width = params.width, row = resolve_pixel(y, params.height, !params.is_adjoint);
    const Span extent = row < 0 ? Span{} : params.is_adjoint ? Span{0, width} : Span{1 - width, 2 * width - 1};
    if (columns.intersect(extent).get_size() < columns.get_size()) std::fill_n(pixels, columns.get_size(), Quad{});
    for (int kind = 0; kind < Mirror::kCount; ++kind) {
      const Mirror mirror{kind, width};
      const Span run = columns.intersect(extent).intersect(mirror.reflect(mirror.get_pixels()));
      if (run.is_empty()) continue;
      Quad* first = pixels + ((kind ? run.end - 1 : run.begin) - columns.begin);
      load_run(mirror.reflect(run).begin, row, run.get_size(), first, kind ? -1 : 1);
    }
  }

  void store_row(Span columns, int y, const Quad* pixels) const {
    const Tensor& output = params.output;
    const int64_t channel_stride = output.stride[1], pixel_stride = output.stride[3];
    const int count = columns.get_size(), channel_count = channel_count_;
    const Quad bias = bias_;
    dispatch_float_type(output.dtype, [=](auto type) {
      using T = decltype(type);
      T* data = output.data_as<T>() + output_offset_ + y * output.stride[2] + columns.begin * pixel_stride;
      if (pixel_stride == 1 && count >= kLanes) {
        for (int next = 0; next < count; next += kLanes) {
          const int x = min_value(next, count - kLanes);  // the last step overlaps the one before
          Vec planes[kPixelChannels];
          rows_to_lanes(reinterpret_cast<const float*>(pixels + x), kPixelChannels, planes);
          for (int c = 0; c < kPixelChannels; ++c) {
            if (c < channel_count) store(data + c * channel_stride, VectorIndex{x}, planes[c] + bias[c]);
          }
        }
      } else if (channel_stride == 1 && pixel_stride == channel_count) {
        store_interleaved(pixels, count, data);
      } else {
        for (int x = 0; x < count; ++x) {
          const Quad pixel = pixels[x] + bias;
          for (int c = 0; c < channel_count; ++c) data[x * pixel_stride + c * channel_stride] = from_float<T>(pixel[c]);
        }
      }
    });
  }

  const WarpAffineParams& params;

 private:
  static constexpr int kChunkSize = 64;  // pixels of a channels_last row that are converted at a time

  template <class T>
  void store_interleaved(const Quad* pixels, int count, T* data) const {
    const int channel_count = channel_count_;
    const Quad bias = bias_;
    for (int first = 0; first < count; first += kChunkSize) {
      const int size = min_value(kChunkSize, count - first);
      float values[kChunkSize * kPixelChannels];
      for (int x = 0; x < size; ++x) store_bytes(values + x * channel_count, pixels[first + x] + bias);
      convert(values, data + first * channel_count, size * channel_count);
    }
  }

  // Writes `count` pixels from (x, y) on to pixels[0], pixels[step], ...
  void load_run(int x, int y, int count, Quad* pixels, int step) const {
    const Tensor& input = params.input;
    const int64_t channel_stride = input.stride[1], pixel_stride = input.stride[3];
    dispatch_float_type(input.dtype, [=](auto type) {
      using T = decltype(type);
      const T* data = input.data_as<const T>() + input_offset_ + y * input.stride[2] + x * pixel_stride;
      if (pixel_stride == 1 && count >= kLanes) return load_planes(data, channel_stride, count, pixels, step);
      if (std::is_same_v<T, float> || channel_stride != 1 || pixel_stride != term_count_ ||
          term_count_ > kPixelChannels) {
        return load_strided(data, channel_stride, pixel_stride, count, pixels, step);
      }
      for (int first = 0; first < count; first += kChunkSize) {
        const int size = min_value(kChunkSize, count - first);
        float values[kChunkSize * kPixelChannels];
        convert(data + first * pixel_stride, values, size * pixel_stride);
        load_strided(values, 1, pixel_stride, size, pixels + first * step, step);
      }
    });
  }

  template <class T>
  void load_planes(const T* data, int64_t channel_stride, int count, Quad* pixels, int step) const {
    const int term_count = term_count_;
    const float* gains = get_floats(gains_);
    for (int next = 0; next < count; next += kLanes) {
      const int x = min_value(next, count - kLanes);
      Vec planes[kPixelChannels] = {};
      const auto add_terms = [&](int count, int channel_count) {
        for (int k = 0; k < count; ++k) {
          const Vec value = load(data + k * channel_stride, VectorIndex{x});
          for (int c = 0; c < channel_count; ++c) planes[c] += value * gains[k * kPixelChannels + c];
        }
      };
      if (gains && term_count == 3) {
        add_terms(3, 3);
      } else if (gains) {
        add_terms(term_count, kPixelChannels);
      } else {
        for (int c = 0; c < kPixelChannels; ++c) {
          if (c < term_count) planes[c] = load(data + c * channel_stride, VectorIndex{x});
        }
      }
      transpose_quads(planes);
      for (int k = 0; k < 4; ++k)
        store_quads(get_floats(pixels + (x + k) * step), 4 * kPixelChannels * step, planes[k]);
    }
  }

  template <class T>
  void load_strided(const T* data, int64_t channel_stride, int64_t pixel_stride, int count, Quad* pixels,
                    int step) const {
    const int term_count = term_count_;
    const Quad* gains = gains_;
    for (int x = 0; x < count; ++x, data += pixel_stride) {
      const auto load_channel = [=](int c) { return c < term_count ? to_float(data[c * channel_stride]) : 0; };
      Quad pixel{};
      if (!gains) {
        pixel = Quad{load_channel(0), load_channel(1), load_channel(2), load_channel(3)};
      } else if (term_count == 3) {
        for (int k = 0; k < 3; ++k) pixel += gains[k] * load_channel(k);
      } else {
        for (int k = 0; k < term_count; ++k) pixel += gains[k] * load_channel(k);
      }
      pixels[x * step] = pixel;
    }
  }

  int channel_count_, term_count_;
  int64_t input_offset_, output_offset_;
  Quad* gains_ = nullptr;  // for each input channel; null without a color map
  Quad bias_{};
};

}  // namespace pyccr::warping
