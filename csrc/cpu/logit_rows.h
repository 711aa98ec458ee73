// Rows of logits, held as vectors: one long row along the lanes, or one short row in each lane.
#pragma once

#include "cpu/runtime.h"
#include "cpu/transpose.h"
#include "cpu/vector_math.h"

namespace pyccr {

// The lower (Half 0) or upper lanes of a and b, in turn.
template <int Half>
struct Interleave {
  static constexpr int get_source_lane(int lane) { return lane / 2 + Half * kLanes / 2 + lane % 2 * kLanes; }
};

template <int Width = kLanes>
PYCCR_INLINE void transpose_square(Vec (&block)[kLanes]) {
  if constexpr (Width > 1) {
    Vec zipped[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = shuffle<Interleave<0>>(block[i], block[i + kLanes / 2]);
      zipped[2 * i + 1] = shuffle<Interleave<1>>(block[i], block[i + kLanes / 2]);
    }
    transpose_square<Width / 2>(zipped);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) block[i] = zipped[i];
  }
}

template <bool kIsLoad, class T, class Index>
PYCCR_INLINE void move_value(T* data, float* floats, Index offset) {
  kIsLoad ? store(floats, offset, load(data, offset)) : store(data, offset, load(floats, offset));
}

// Vectors to read, in a tensor or in scratch memory. The last is separate, because it may need padding.
struct VectorReader {
  const float* data;
  int64_t last;
  const Vec* tail;

  PYCCR_INLINE Vec operator[](int64_t v) const {
    return load_bytes<Vec>(v < last ? static_cast<const void*>(data + v * kLanes) : tail);
  }
};

// Vectors to write. The last one's padding overlaps the one before, so store the last first.
struct VectorWriter {
  float* data;
  int64_t last_offset;

  PYCCR_INLINE void store_vector(int64_t v, Vec value) const {
    store(data, VectorIndex{std::min(v * kLanes, last_offset)}, value);
  }
};

// The rows that are processed together, out of a tensor [N, K] or [N, K, M] with K classes.
struct RowGroup {
  int64_t sample, spatial_index;  // the first row's n and m
  int count;
  int64_t class_count;
  bool is_along_lanes;  // one row, its last vector padded in front; else up to kLanes rows, and a vector a class

  int64_t count_vectors() const { return is_along_lanes ? ceil_div(class_count, kLanes) : class_count; }

  // Advances by `row_count` rows, in a tensor with M = spatial_size. Dividing would take as long as a short row.
  PYCCR_INLINE void advance_rows(int row_count, int64_t spatial_size) {
    if (spatial_size == 1) return void(sample += row_count);
    for (spatial_index += row_count; spatial_index >= spatial_size; spatial_index -= spatial_size) ++sample;
  }

  // The row's sum of term(v) over its vectors, in each of its lanes.
  template <class Term>
  PYCCR_INLINE Vec sum_terms(Term term) const {
    const int64_t end = count_vectors();
    Vec total{};
    int64_t v = 0;
    while (v + 4 <= end) {
      Vec parts[4] = {};  // short chains of additions keep rounding small
      for (const int64_t stop = std::min(end, v + 128); v + 4 <= stop; v += 4) {
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k) parts[k] += term(v + k);
      }
      total += (parts[0] + parts[1]) + (parts[2] + parts[3]);
    }
    for (; v < end; ++v) total += term(v);
    return is_along_lanes ? fold_lanes(total, [](Vec a, Vec b) { return a + b; }) : total;
  }

  template <class Body>
  PYCCR_INLINE void for_each_last_first(Body body) const {
    body(count_vectors() - 1);
    for (int64_t v = 0, last = count_vectors() - 1; v < last; ++v) body(v);
  }

  PYCCR_INLINE Vec find_max(VectorReader values) const {
    const int64_t last = values.last;
    Vec maxima[4] = {values[last], values[last], values[last], values[last]};
    int64_t v = 0;
    for (; v + 4 <= last; v += 4) {
      for (int k = 0; k < 4; ++k) maxima[k] = max_lanes(maxima[k], load(values.data, VectorIndex{(v + k) * kLanes}));
    }
    for (; v < last; ++v) maxima[0] = max_lanes(maxima[0], values[v]);
    const Vec row_max = max_lanes(max_lanes(maxima[0], maxima[1]), max_lanes(maxima[2], maxima[3]));
    return is_along_lanes ? fold_lanes(row_max, [](Vec a, Vec b) { return max_lanes(a, b); }) : row_max;
  }

  // Padding becomes -inf, which has no probability.
  void load_rows(const Tensor& tensor, Vec* values) const {
    if (!is_along_lanes && count < kLanes) std::fill_n(values, class_count, Vec{});
    transfer_rows<true>(tensor, values);
    if (is_along_lanes) values[count_vectors() - 1] = mask_padding(values[count_vectors() - 1]);
  }

  void store_rows(const Tensor& tensor, Vec* values) const { transfer_rows<false>(tensor, values); }

  // Whether the tensor's rows can be processed without a copy.
  PYCCR_INLINE bool is_in_place(const Tensor& tensor) const {
    return is_along_lanes && class_count >= kLanes && tensor.dtype == DType::kFloat32 && tensor.stride[1] == 1;
  }

  // The rows in place, or their copy in `memory`.
  PYCCR_INLINE VectorReader make_reader(const Tensor& tensor, Vec* memory) const {
    const int64_t last = count_vectors() - 1;
    const VectorWriter in_place = make_writer(&tensor, memory);
    if (is_in_place(tensor)) memory[last] = mask_padding(load(in_place.data, VectorIndex{in_place.last_offset}));
    return {in_place.data, last, memory + last};
  }

  PYCCR_INLINE VectorWriter make_writer(const Tensor* tensor, Vec* memory) const {
    if (tensor && is_in_place(*tensor)) return {tensor->data_as<float>() + get_offset(*tensor), class_count - kLanes};
    return {reinterpret_cast<float*>(memory), (count_vectors() - 1) * kLanes};
  }

  // A function of v that fetches vector v's share of the rows `ahead`, to overlap memory access with arithmetic.
  PYCCR_INLINE auto make_prefetcher(const Tensor& tensor, int64_t ahead) const {
    const int64_t bytes = tensor.dtype == DType::kFloat32 ? 4 : 2;
    const uintptr_t next =
        reinterpret_cast<uintptr_t>(tensor.data) + (get_offset(tensor) + ahead * get_row_pitch(tensor)) * bytes;
    const int64_t step = (tensor.stride[1] == 1 ? kLanes : tensor.stride[1]) * bytes;
    return [=](int64_t v) { __builtin_prefetch(reinterpret_cast<const void*>(next + v * step), 0, 1); };  // not into L1
  }

  PYCCR_INLINE int64_t get_offset(const Tensor& tensor) const {
    return sample * tensor.stride[0] + spatial_index * tensor.stride[2];
  }

  // From row to row, within a sample if it has several.
  PYCCR_INLINE static int64_t get_row_pitch(const Tensor& tensor) { return tensor.stride[tensor.size[2] == 1 ? 0 : 2]; }

  // The same, if this many rows from the first fill whole vectors and lie evenly spaced; else 0.
  PYCCR_INLINE int64_t get_uniform_pitch(const Tensor& tensor, int64_t rows) const {
    return rows % kLanes == 0 && (tensor.size[2] == 1 || spatial_index + rows <= tensor.size[2]) ? get_row_pitch(tensor)
                                                                                                 : 0;
  }

 private:
  PYCCR_INLINE int count_padding() const { return count_vectors() * kLanes - class_count; }
  PYCCR_INLINE Vec mask_padding(Vec last) const { return get_lane_indices() < count_padding() ? -kInfinity : last; }

  template <bool kIsLoad, class T>
  PYCCR_INLINE static void transfer_square(T* data, int64_t pitch, Vec* values) {
    Vec block[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) block[i] = kIsLoad ? load(data, VectorIndex{i * pitch}) : values[i];
    transpose_square(block);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i)
      kIsLoad ? void(values[i] = block[i]) : store(data, VectorIndex{i * pitch}, block[i]);
  }

  template <bool kIsLoad, class T>
  PYCCR_INLINE static void transfer_narrow(T* data, int width, Vec* values) {
    if constexpr (std::is_same_v<T, float>) {
      kIsLoad ? rows_to_lanes(data, width, values) : lanes_to_rows(values, width, data);
    } else {
      float staging[kLanes * kLanes];
      if (kIsLoad) convert(data, staging, kLanes * width);
      transfer_narrow<kIsLoad>(staging, width, values);
      if (!kIsLoad) convert(staging, data, kLanes * width);
    }
  }

  template <bool kIsLoad>
  PYCCR_INLINE void transfer_rows(const Tensor& tensor, Vec* values) const {
    const int64_t step = tensor.stride[1], width = class_count, pitch = get_uniform_pitch(tensor, count);
    const auto move_one = [](auto* data, float* floats, auto offset) { move_value<kIsLoad>(data, floats, offset); };
    float* const floats = reinterpret_cast<float*>(values);
    dispatch_float_type(tensor.dtype, [&](auto type) {
      auto* const data = tensor.data_as<decltype(type)>();
      auto* const start = data + get_offset(tensor);
      const int64_t last = width - kLanes;  // the last vector overlaps the one before
      const int64_t last_vector_offset = (count_vectors() - 1) * kLanes;
      if (step == 1 && last >= 0 && is_along_lanes) {
        move_one(start + last, floats + last_vector_offset, VectorIndex{0});
        for (int64_t k = 0; k < last_vector_offset; k += kLanes) move_one(start, floats, VectorIndex{k});
      } else if (is_along_lanes) {
        for (int64_t k = 0; k < width; ++k)
          move_one(start + k * step, floats + (k < last_vector_offset ? k : k + count_padding()), ScalarIndex{0});
      } else if (step == 1 && last >= 0 && pitch) {
        for (int64_t k = 0; k < width; k += kLanes) {
          transfer_square<kIsLoad>(start + std::min(k, last), pitch, values + std::min(k, last));
        }
      } else if (step == 1 && pitch == width && width >= 4 && width < kLanes) {
        transfer_narrow<kIsLoad>(start, width, values);
      } else if (pitch == 1) {
        for (int64_t k = 0; k < width; ++k) move_one(start + k * step, floats + k * kLanes, VectorIndex{0});
      } else {
        RowGroup single_row = *this;
        for (int lane = 0; lane < count; ++lane, single_row.advance_rows(1, tensor.size[2])) {
          auto* const row = data + single_row.get_offset(tensor);
          for (int64_t k = 0; k < width; ++k) move_one(row + k * step, floats + k * kLanes + lane, ScalarIndex{0});
        }
      }
    });
  }
};

// The rows of one task. Those that are not processed in place are copied together, group after group.
struct RowStripe {
  RowGroup first;
  int64_t count, spatial_size;

  int64_t get_group_size() const { return first.is_along_lanes ? 1 : kLanes; }
  int64_t count_vectors() const { return ceil_div(count, get_group_size()) * first.count_vectors(); }

  // Calls body(rows, where their copy starts among the stripe's vectors).
  template <class Body>
  PYCCR_INLINE void for_each_group(Body body) const {
    RowGroup rows = first;
    for (int64_t remaining = count, offset = 0; remaining > 0; remaining -= get_group_size(),
                 offset += rows.count_vectors(), rows.advance_rows(get_group_size(), spatial_size)) {
      rows.count = std::min(get_group_size(), remaining);
      body(rows, offset);
    }
  }

  template <bool kIsLoad>
  void transfer_rows(const Tensor& tensor, Vec* memory) const {
    if (first.is_in_place(tensor)) return;
    if (first.is_along_lanes || first.get_uniform_pitch(tensor, count) != 1) {
      return for_each_group([&](const RowGroup& rows, int64_t offset) {
        kIsLoad ? rows.load_rows(tensor, memory + offset) : rows.store_rows(tensor, memory + offset);
      });
    }
    // Class by class, because planes that lie a power of two apart share a cache set.
    dispatch_float_type(
        tensor.dtype, [&, class_count = first.class_count, count = count, step = tensor.stride[1]](auto type) {
          auto* const start = tensor.data_as<decltype(type)>() + first.get_offset(tensor);
          for (int64_t k = 0; k < class_count; ++k) {
            for (int64_t row = 0; row < count; row += kLanes) {
              move_value<kIsLoad>(start + k * step + row, reinterpret_cast<float*>(memory + k) + row * class_count,
                                  VectorIndex{0});
            }
          }
        });
  }
};

// Splits the rows into tasks that depend on the shape and strides alone.
struct RowTasks {
  static constexpr int64_t kMaxShortRowSize = 128;  // above this, a row along the lanes is faster than a transposition

  const Tensor& logits;
  const int64_t class_count = logits.size[1], row_count = logits.size[0] * logits.size[2];
  const bool is_along_lanes = class_count > kMaxShortRowSize && (logits.stride[1] == 1 || row_count < kLanes);
  const int64_t step = is_along_lanes ? 1 : kLanes;
  // Tasks are small, because exponentials are slow. Planes give up to 128 rows, as their copy's size allows.
  const int64_t min_row_count =
      logits.stride[1] == 1 || is_along_lanes ? 1 : std::min<int64_t>(128, 4 * kTaskElements / class_count);
  const int64_t rows_per_task =
      ceil_div(std::max(min_row_count, ceil_div(kTaskElements / 8, class_count)), step) * step;
  const int64_t count = ceil_div(row_count, rows_per_task);

  RowStripe get_stripe(int64_t task) const {
    const int64_t spatial_size = logits.size[2], first = task * rows_per_task;
    const RowGroup start{first / spatial_size, first % spatial_size, 0, class_count, is_along_lanes};
    return {start, std::min(row_count - first, rows_per_task), spatial_size};
  }
};

}  // namespace pyccr
