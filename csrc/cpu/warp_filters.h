// warp_affine's upsampling and downsampling, one line at a time, with the lines in between held in small rings.
#pragma once

#include "cpu/warp_pixels.h"

namespace pyccr::warping {

// Half kHalf of the pixels a0, b0, a1, b1, ...
template <int kHalf>
struct InterleavePixels {
  static constexpr int get_source_lane(int lane) {
    const int pixel = lane / 4 + kHalf * kPixelsPerVec;
    return pixel % 2 * kLanes + pixel / 2 * 4 + lane % 4;
  }
};

// The even (kParity 0) or odd pixels of a followed by b.
template <int kParity>
struct DeinterleavePixels {
  static constexpr int get_source_lane(int lane) { return (lane / 4 * 2 + kParity) * 4 + lane % 4; }
};

// Upsamples the extended input within a box of cells, top to bottom.
class Upsampler {
 public:
  // `spans` has the cells that each row of `cells` needs. It must outlive this object.
  Upsampler(const ChannelGroup& group, Box cells, const Span* spans)
      : group_(group), cells_(cells), spans_(spans), pitch_(get_line_pitch(cells.x.get_size() + kCellTapCount)) {
    thread_local ScratchBuffer buffer;
    lines_ = buffer.reserve<Quad>(int64_t{kRingSize + 2} * pitch_);
  }

  // Writes the two fine rows of cell row `index`, which must rise from call to call. Element 0 of each is the first
  // fine index of the box.
  void upsample_row(int index, Quad* first_row, Quad* second_row) {
    if (spans_[index].is_empty()) return;
    for (next_line_ = max_value(next_line_, index); next_line_ < index + kCellTapCount; ++next_line_) load_line(index);
    const int begin = spans_[index].begin - cells_.x.begin, end = spans_[index].end - cells_.x.begin;
    const Quad* rows[kCellTapCount];
    for (int k = 0; k < kCellTapCount; ++k) rows[k] = get_line(index + k);
    Quad *const first = lines_ + int64_t{kRingSize} * pitch_, *const second = first + pitch_;
    for (int x = begin / kPixelsPerVec * kPixelsPerVec; x < end + kCellTapCount - 1; x += kPixelsPerVec) {
      Vec pixels[kCellTapCount];
      for (int k = 0; k < kCellTapCount; ++k) pixels[k] = load_pixels(rows[k] + x);
      store_bytes(first + x, filter_up(pixels, 0));
      store_bytes(second + x, filter_up(pixels, 1));
    }
    upsample_line(first, begin, end, first_row);
    upsample_line(second, begin, end, second_row);
  }

 private:
  static constexpr int kRingSize = kCellTapCount;

  Quad* get_line(int line) const { return lines_ + int64_t{line % kRingSize} * pitch_; }

  // Loads the part of the next line that cell rows from `first_index` on will read.
  void load_line(int first_index) {
    Span cells = spans_[first_index];
    for (int index = first_index + 1; index <= next_line_ && index < cells_.y.get_size(); ++index) {
      const Span other = spans_[index];
      if (!other.is_empty()) cells = {min_value(cells.begin, other.begin), max_value(cells.end, other.end)};
    }
    group_.load_row({cells.begin - 2, cells.end + 3}, cells_.y.begin - 2 + next_line_,
                    get_line(next_line_) + (cells.begin - cells_.x.begin));
  }

  static void upsample_line(const Quad* line, int begin, int end, Quad* fine) {
    for (int x = begin; x < end; x += kPixelsPerVec) {
      Vec pixels[kCellTapCount];
      for (int k = 0; k < kCellTapCount; ++k) pixels[k] = load_pixels(line + x + k);
      const Vec first = filter_up(pixels, 0), second = filter_up(pixels, 1);
      store_bytes(fine + 2 * x, shuffle<InterleavePixels<0>>(first, second));
      store_bytes(fine + 2 * x + kPixelsPerVec, shuffle<InterleavePixels<1>>(first, second));
    }
  }

  const ChannelGroup& group_;
  Box cells_;
  const Span* spans_;
  int pitch_, next_line_ = 0;
  Quad* lines_;
};

// Downsamples the fine support of a box of pixels, top to bottom.
class Downsampler {
 public:
  explicit Downsampler(int width) : width_(width), pitch_(get_line_pitch(width)) {
    thread_local ScratchBuffer buffer;
    lines_ = buffer.reserve<Quad>((kTapCount + 1) * pitch_);
  }

  // Takes the next fine row. Returns the row of pixels that it completes, or null.
  const Quad* push_row(const Quad* fine) {
    downsample_line(fine, width_, lines_ + row_count_++ % kTapCount * pitch_);
    if (row_count_ < kTapCount || row_count_ % 2) return nullptr;
    const Quad* rows[kTapCount];
    for (int k = 0; k < kTapCount; ++k) rows[k] = lines_ + (row_count_ + k) % kTapCount * pitch_;
    Quad* const result = lines_ + kTapCount * pitch_;
    for (int x = 0, width = width_; x < width; x += kPixelsPerVec) {
      Vec values[kTapCount];
      for (int k = 0; k < kTapCount; ++k) values[k] = load_pixels(rows[k] + x);
      store_bytes(result + x, filter_down(values));
    }
    return result;
  }

 private:
  // Taps kFirstTap and kFirstTap + 1 in alternate pixels, from pixel kFirstPixel on.
  template <int kFirstTap, int kFirstPixel, size_t... kLane>
  PYCCR_INLINE static Vec get_tap_pairs(std::index_sequence<kLane...>) {
    return Vec{get_tap(kFirstTap + (kFirstPixel + kLane / 4) % 2)...};
  }

  template <int kFirstPixel, int kFirstTap = kTapCount - 2>
  PYCCR_INLINE static Vec sum_tap_pairs(const Quad* fine) {
    const Vec term = load_pixels(fine + kFirstPixel + kFirstTap) *
                     get_tap_pairs<kFirstTap, kFirstPixel>(std::make_index_sequence<kLanes>{});
    if constexpr (kFirstTap == 0) {
      return term;
    } else {
      return term + sum_tap_pairs<kFirstPixel, kFirstTap - 2>(fine);
    }
  }

  static void downsample_line(const Quad* fine, int width, Quad* line) {
    for (int x = 0; x < width; x += kPixelsPerVec) {
      const Vec a = sum_tap_pairs<0>(fine + 2 * x), b = sum_tap_pairs<kPixelsPerVec>(fine + 2 * x);
      store_bytes(line + x, shuffle<DeinterleavePixels<0>>(a, b) + shuffle<DeinterleavePixels<1>>(a, b));
    }
  }

  int width_, pitch_, row_count_ = 0;
  Quad* lines_;
};

}  // namespace pyccr::warping
