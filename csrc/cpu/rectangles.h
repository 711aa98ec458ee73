// A flip, shift and cutout splits an image into a few rectangles, each zeroed or copied, perhaps in reverse.
#pragma once

#include "cpu/simd.h"
#include "paired_batch.h"

namespace pyccr {

// Targets target .. target + length - 1 show source, source + step, ...; a source of -1 means zeros.
struct Run {
  int target, source, step, length;
  bool in_border, in_cutout;

  int get_lowest_source() const { return step > 0 ? source : source - length + 1; }

  // The part whose sources (or targets, for zeros) lie in [begin, end). Its length may be negative.
  Run intersect(int begin, int end) const {
    const int first = source < 0 ? target : source;
    const bool is_ascending = source < 0 || step > 0;
    const int skipped = std::max(0, is_ascending ? begin - first : first - end + 1);
    const int kept = std::min(length, is_ascending ? end - first : first - begin + 1) - skipped;
    return {target + skipped, source < 0 ? -1 : source + step * skipped, step, kept, in_border, in_cutout};
  }
};

// Direct runs come first, so that the adjoint can assign those and add the border's.
class Runs {
 public:
  Runs(const Axis& axis, bool split_at_cutout) {
    const int direct_begin = std::clamp(axis.shift, 0, axis.size);
    const int direct_end = std::clamp(axis.size + axis.shift, 0, axis.size);
    const auto add = [&](int begin, int end, bool in_border) {
      const bool split = split_at_cutout && axis.cutout_begin < axis.cutout_end;
      const int edges[] = {begin, split ? std::clamp(axis.cutout_begin, begin, end) : end,
                           split ? std::clamp(axis.cutout_end, begin, end) : end, end};
      for (int k = 0; k < 3; ++k) {
        if (edges[k] == edges[k + 1]) continue;
        runs_[count_++] = {edges[k],
                           axis.get_source(edges[k]),
                           axis.is_flipped != in_border ? -1 : 1,
                           edges[k + 1] - edges[k],
                           in_border,
                           k == 1};
      }
    };
    add(direct_begin, direct_end, false);
    axis.shift > 0 ? add(0, direct_begin, true) : add(direct_end, axis.size, true);
  }

  const Run* begin() const { return runs_; }
  const Run* end() const { return runs_ + count_; }

 private:
  Run runs_[6];
  int count_ = 0;
};

// Rows of `length` pixels, each of `pixel_size` elements.
template <class T>
struct Rectangle {
  T* output;
  int64_t to_pitch;
  const T* input;
  int64_t from_pitch;
  int rows, length, pixel_size;
  bool is_reversed;
};

template <int N>
struct Reverse {
  static constexpr int get_source_lane(int lane) { return N - 1 - lane; }
};

// Calls process_rows(N, for_each_chunk), with the largest N that fits. The chunks cover [0, count); the last one may
// overlap the one before.
template <int N, class ProcessRows>
PYCCR_INLINE void dispatch_chunk_size(int64_t count, ProcessRows process_rows) {
  if constexpr (N > 1) {
    if (count < N) return dispatch_chunk_size<N / 2>(count, process_rows);
  }
  process_rows(std::integral_constant<int, N>{}, [count](auto body) {
    for (int64_t i = 0; i + N < count; i += N) {
      body(i);
      asm("");  // keeps a short row from becoming a call to memcpy or memset
    }
    body(count - N);
  });
}

template <class T>
void fill_zeros(T* output, int64_t pitch, int rows, int64_t count) {
  dispatch_chunk_size<sizeof(Vec) / sizeof(T)>(count, [=](auto chunk_size, auto for_each_chunk) {
    for (int y = 0; y < rows; ++y)
      for_each_chunk([&](int64_t i) { store_bytes(output + y * pitch + i, Vector<Bits<T>, chunk_size()>{}); });
  });
}

template <class T, class Row>
PYCCR_INLINE void for_each_row(const Rectangle<T> rectangle, Row row) {
  for (int y = 0; y < rectangle.rows; ++y)
    row(rectangle.output + y * rectangle.to_pitch, rectangle.input + y * rectangle.from_pitch);
}

template <class T>
void copy_rectangle(const Rectangle<T> rectangle) {
  const int64_t count = int64_t{rectangle.length} * rectangle.pixel_size;
  const bool by_pixel = rectangle.is_reversed && rectangle.pixel_size > 1;
  dispatch_chunk_size<sizeof(Vec) / sizeof(T)>(
      by_pixel ? rectangle.pixel_size : count, [=](auto chunk_size, auto for_each_chunk) {
        using Chunk = Vector<Bits<T>, chunk_size()>;
        const auto copy_chunks = [=](T* output, const T* input) {
          for_each_chunk([=](int64_t i) { store_bytes(output + i, load_bytes<Chunk>(input + i)); });
        };
        if (!rectangle.is_reversed) {
          for_each_row(rectangle, copy_chunks);
        } else if (by_pixel) {
          for_each_row(rectangle, [=](T* output, const T* input) {
            for (int64_t i = 0; i < count; i += rectangle.pixel_size)
              copy_chunks(output + i, input + count - rectangle.pixel_size - i);
          });
        } else {
          for_each_row(rectangle, [=](T* output, const T* input) {
            for_each_chunk([=](int64_t i) {
              const Chunk chunk = load_bytes<Chunk>(input + count - chunk_size() - i);
              store_bytes(output + i, shuffle<Reverse<chunk_size()>>(chunk, chunk));
            });
          });
        }
      });
}

inline void add_rectangle(const Rectangle<float> rectangle) {
  const int64_t count = int64_t{rectangle.length} * rectangle.pixel_size;
  for_each_row(rectangle, [=](float* output, const float* input) {
    if (!rectangle.is_reversed)
      return for_each(count, [=](auto index) { store(output, index, load(output, index) + load(input, index)); });
    for (int c = 0; c < rectangle.pixel_size; ++c) {
      for (int64_t i = 0; i < count; i += rectangle.pixel_size)
        output[i + c] += input[count - rectangle.pixel_size - i + c];
    }
  });
}

}  // namespace pyccr
