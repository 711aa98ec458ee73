// warp_affine for a matrix that maps each axis to an axis. Upsampling, sampling and downsampling along an axis are then
// one banded matrix, with a quarter of the multiplications.
#pragma once

#include <array>

#include "cpu/warp_pixels.h"

namespace pyccr::warping {

// Within this limit on the scale and on its reciprocal, the bands are narrow.
constexpr int kMaxSeparableScale = 4;

inline bool is_separable(const AffineMap& map) {
  const auto is_moderate = [](double scale) {
    return fabs(scale) <= kMaxSeparableScale && fabs(scale) * kMaxSeparableScale >= 1;
  };
  return (map.xy == 0 && map.yx == 0 && is_moderate(map.xx) && is_moderate(map.yy)) ||
         (map.xx == 0 && map.yy == 0 && is_moderate(map.xy) && is_moderate(map.yx));
}

// The weights between some pixels of an axis of the target and those of the matching axis of the extended source.
class AxisMatrix {
 public:
  // get_position(j) is the source position of fine index j. `buffers` holds two.
  template <class GetPosition>
  AxisMatrix(Span target, int source_size, GetPosition get_position, ScratchBuffer* buffers)
      : inputs{}, target_(target) {
    const Span fine = get_fine_support(target);
    const int target_size = target.get_size();
    auto* const filters = buffers[0].reserve<DirectFilter>(fine.get_size());
    for (int j = fine.begin; j < fine.end; ++j) filters[j - fine.begin] = DirectFilter(get_position(j), source_size);
    const auto get_band = [](const DirectFilter& a, const DirectFilter& b) {
      return Span{min_value(a.get_pixel(0), b.get_pixel(0)),
                  max_value(a.get_pixel(0), b.get_pixel(0)) + DirectFilter::kPixelCount};
    };
    inputs = source_ = get_band(filters[0], filters[fine.get_size() - 1]);
    output_stride_ = source_.get_size() + kLanes;
    const int64_t weight_count = round_up(target_size * output_stride_, 2);
    weights_ = buffers[1].reserve<float>(weight_count + 2 * (target_size + source_.get_size()));
    bands_ = reinterpret_cast<Span*>(weights_ + weight_count);
    for (int i = 0; i < target_size; ++i) {
      const DirectFilter* first = filters + 2 * i;
      const Span band = get_band(first[0], first[kTapCount - 1]);
      bands_[i] = {band.begin - source_.begin, band.end - source_.begin};
      for (int pixel = band.begin; pixel < band.end; pixel += kLanes) {
        Vec values[kTapCount];
        for (int k = 0; k < kTapCount; ++k) {
          values[k] = load_taps(first[k].first_tap, pixel) * first[k].first_weight +
                      load_taps(first[k].first_tap + 1, pixel) * first[k].second_weight;
        }
        store_bytes(weights_ + i * output_stride_ + (pixel - source_.begin), filter_down(values));
      }
    }
    outputs_ = target;
  }

  // Makes the source the output.
  void transpose() {
    Span* const columns = bands_ + target_.get_size();
    std::fill_n(columns, source_.get_size(), Span{});
    for (int i = 0; i < target_.get_size(); ++i) {
      for (int k = bands_[i].begin; k < bands_[i].end; ++k) columns[k] = {columns[k].end ? columns[k].begin : i, i + 1};
    }
    bands_ = columns, inputs = target_, outputs_ = source_;
    std::swap(output_stride_, input_stride_);
  }

  // Computes `count` pixels of the output line `output_index` from the lines `inputs`, and stores them `step` apart.
  void filter_lines(int output_index, const Quad* lines, int pitch, int count, Quad* result, int step) const {
    const int row = output_index - outputs_.begin;
    const Span band = outputs_.contains(output_index) ? bands_[row] : Span{};
    const float* weights = band.is_empty() ? nullptr : weights_ + row * output_stride_ + band.begin * input_stride_;
    filter_block<8>(weights, band.get_size(), lines + band.begin * pitch, pitch, count, result, step);
  }

  Span inputs;

 private:
  static constexpr int kTableCenter = 48;  // beyond the widest band and one vector

  // The weights of fine index `tap` in the pixels from `first_pixel` on.
  PYCCR_INLINE static Vec load_taps(int tap, int first_pixel) {
    static constexpr auto kTable = [] {
      std::array<float, 4 * kTableCenter> table{};
      for (int parity = 0; parity < 2; ++parity) {
        for (int k = -kTableCenter; k < kTableCenter; ++k) {
          table[(2 * parity + 1) * kTableCenter + k] = get_tap(parity + 5 - 2 * k);
        }
      }
      return table;
    }();
    return load_bytes<Vec>(kTable.data() + ((2 * (tap & 1) + 1) * kTableCenter + first_pixel - (tap >> 1)));
  }

  template <int kVecCount>
  PYCCR_INLINE void filter_block(const float* weights, int tap_count, const Quad* lines, int pitch, int count,
                                 Quad* result, int step) const {
    constexpr int kBlockSize = kVecCount * kPixelsPerVec;
    const int input_stride = input_stride_;
    for (; count > kBlockSize - kPixelsPerVec; count -= kBlockSize, lines += kBlockSize, result += kBlockSize * step) {
      Vec sums[kVecCount] = {};
      for (int k = 0; k < tap_count; ++k) {
        const float weight = weights[k * input_stride];
        for (int v = 0; v < kVecCount; ++v) sums[v] += load_pixels(lines + k * pitch + v * kPixelsPerVec) * weight;
      }
      for (int v = 0; v < kVecCount; ++v) {
        store_quads(get_floats(result + v * kPixelsPerVec * step), kPixelChannels * step, sums[v]);
      }
    }
    if constexpr (kVecCount > 1) {
      if (count > 0) filter_block<kVecCount / 2>(weights, tap_count, lines, pitch, count, result, step);
    }
  }

  Span target_, source_, outputs_;
  int output_stride_, input_stride_ = 1;
  float* weights_;
  Span* bands_;  // for each output, its inputs, counted from the first
};

// Calls emit_row(y, pixels) for the rows of the box `output`. `target` is that box, or in the adjoint its inputs.
template <class EmitRow>
void filter_separably(const ChannelGroup& group, const AffineMap& map, Box output, Box target, EmitRow emit_row) {
  thread_local ScratchBuffer buffers[6];
  const WarpAffineParams& params = group.params;
  const bool swaps_axes = map.xx == 0;
  const auto get_x = [&](int j) { return map.map_x(j, j); };
  const auto get_y = [&](int j) { return map.map_y(j, j); };
  AxisMatrix source_x(swaps_axes ? target.y : target.x, params.width, get_x, buffers);
  AxisMatrix source_y(swaps_axes ? target.x : target.y, params.height, get_y, buffers + 2);
  if (params.is_adjoint) source_x.transpose(), source_y.transpose();
  const AxisMatrix& vertical = params.is_adjoint && swaps_axes ? source_x : source_y;  // along the input's axes
  const AxisMatrix& horizontal = params.is_adjoint && swaps_axes ? source_y : source_x;
  const Span first_outputs = swaps_axes ? output.x : output.y, second_outputs = swaps_axes ? output.y : output.x;

  const Box input{horizontal.inputs, vertical.inputs};
  const int input_pitch = get_line_pitch(input.x.get_size()), output_pitch = get_line_pitch(output.x.get_size());
  const int middle_pitch = get_line_pitch(first_outputs.get_size());
  Quad* const rows = buffers[4].reserve<Quad>(
      max_value(input.y.get_size() * input_pitch, (output.y.get_size() + kPixelsPerVec) * output_pitch));
  Quad* const columns = buffers[5].reserve<Quad>((input.x.get_size() + kPixelsPerVec) * middle_pitch);
  for (int y = 0; y < input.y.get_size(); ++y) group.load_row(input.x, input.y.begin + y, rows + y * input_pitch);
  // Each pass filters across lines and transposes its result. The second does not, if the map swaps the axes.
  for (int k = 0; k < first_outputs.get_size(); ++k) {
    vertical.filter_lines(first_outputs.begin + k, rows, input_pitch, input.x.get_size(), columns + k, middle_pitch);
  }
  for (int k = 0; k < second_outputs.get_size(); ++k) {
    horizontal.filter_lines(second_outputs.begin + k, columns, middle_pitch, first_outputs.get_size(),
                            rows + k * (swaps_axes ? output_pitch : 1), swaps_axes ? 1 : output_pitch);
  }
  for (int y = 0; y < output.y.get_size(); ++y) emit_row(output.y.begin + y, rows + y * output_pitch);
}

}  // namespace pyccr::warping
