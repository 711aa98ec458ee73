// RandAugment's ops on one tile in shared memory: whole rows of an image, or a part of one row.
#pragma once

#include <cstddef>

#include "cuda/image_tile.cuh"
#include "cuda/staging.cuh"
#include "rand_augment.h"

namespace pyccr::image_ops {

constexpr int kBlockSize = 128;
constexpr int kPaddingBytes = 2 * kVectorBytes;
constexpr int kGatherDepth = 4;  // the pixels that a thread loads before it stores one

// What an op needs to know of the whole image. It starts as zeros, and tiles add to it in any order.
struct Statistics {
  uint32_t gray_sum_low, gray_sum_high;
  uint32_t max_keys[kMaxChannels], inverted_min_keys[kMaxChannels];
  uint32_t histograms[kMaxChannels][kLevelCount];
};

PYCCR_DEVICE void extend_range(int& low, int& high, int x) { low = min_value(low, x), high = max_value(high, x); }
PYCCR_DEVICE void extend_range(float& low, float& high, float x) { low = fminf(low, x), high = fmaxf(high, x); }

template <class T, int kChannels>
struct Pixel {
  T channels[kChannels];
};

// Consecutive pixels of a dense image. Offset is int in shared memory, and int64_t in global memory.
template <class T, int kChannels, bool kIsChannelsLast, class Offset>
struct PixelSpan {
  static constexpr int kPixelSize = kIsChannelsLast ? kChannels : 1, kPlaneCount = kChannels / kPixelSize;

  T* data;
  Offset plane_bytes;
  int first_pixel;  // the index in the image of the pixel at `data`

  PYCCR_DEVICE T& get_element(int index, int channel) const {
    T* const pixel = data + static_cast<Offset>(index) * kPixelSize;
    return kIsChannelsLast ? pixel[channel] : *add_bytes(pixel, channel * plane_bytes);
  }
  PYCCR_DEVICE Pixel<T, kChannels> load(int index) const {
    Pixel<T, kChannels> pixel;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) pixel.channels[c] = get_element(index, c);
    return pixel;
  }
  // Sets each channel c to compute(c).
  template <class Compute>
  PYCCR_DEVICE void store(int index, Compute compute) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) get_element(index, c) = compute(c);
  }
};

// The whole block must call each method. The caller separates them with barriers.
template <class T, int kChannels, bool kIsChannelsLast>
class TileOps {
 public:
  using Tile = PixelSpan<T, kChannels, kIsChannelsLast, int>;

  // 2^lane_shift threads share a row.
  PYCCR_DEVICE TileOps(const RandAugmentParams& params, Range rows, Range columns, int lane_shift)
      : params_(params),
        rows_(rows),
        columns_(columns),
        pixel_count_(rows.get_size() * columns.get_size()),
        lane_shift_(lane_shift) {}

  // Calls body(index) for the words of Statistics that `kind` uses.
  template <class Body>
  PYCCR_DEVICE static void for_each_word(OpKind kind, Body body) {
    constexpr int kFirstBin = offsetof(Statistics, histograms) / sizeof(uint32_t);
    if (kind == OpKind::kEqualize) {
#pragma unroll
      for (int i = 0; i < kChannels * kLevelCount; i += kBlockSize) body(kFirstBin + i + threadIdx.x);
    } else if (threadIdx.x < kFirstBin) {
      body(threadIdx.x);
    }
  }

  PYCCR_DEVICE void compute_statistics(OpKind kind, const Tile& tile, Statistics& statistics) const {
    for_each_word(kind, [&](int index) { reinterpret_cast<uint32_t*>(&statistics)[index] = 0; });
    __syncthreads();
    if (kind == OpKind::kEqualize) {
      for_each_pixel(tile, [&](int, const Values& values) {
        for_each_channel([&](int c) { atomicAdd(&statistics.histograms[c][to_level(values.channels[c])], 1u); });
      });
    } else if (kind == OpKind::kContrast) {
      uint32_t sum = 0;
      for_each_pixel(tile, [&](int, const Values& values) { sum += to_gray_term(get_gray(values)); });
      atomicAdd(&statistics.gray_sum_low, sum);
    } else {
      Values lows = to_values(tile.load(0)), highs = lows;
      for_each_pixel(tile, [&](int, const Values& values) {
        for_each_channel([&](int c) { extend_range(lows.channels[c], highs.channels[c], values.channels[c]); });
      });
      for_each_channel([&](int c) {
        atomicMax(&statistics.inverted_min_keys[c], ~to_ordered_key(lows.channels[c]));
        atomicMax(&statistics.max_keys[c], to_ordered_key(highs.channels[c]));
      });
    }
  }

  PYCCR_DEVICE static void merge_statistics(OpKind kind, const Statistics& part, Statistics& total) {
    for_each_word(kind, [&](int index) {
      const uint32_t word = reinterpret_cast<const uint32_t*>(&part)[index];
      uint32_t* const target = reinterpret_cast<uint32_t*>(&total) + index;
      if (word == 0) return;
      if (kind == OpKind::kAutoContrast) {
        atomicMax(target, word);
      } else if (kind == OpKind::kEqualize) {
        atomicAdd(target, word);
      } else if (atomicAdd(target, word) + word < word) {
        atomicAdd(&total.gray_sum_high, 1u);
      }
    });
  }

  // For the ops that read no other pixels. Equalize overwrites `statistics`.
  PYCCR_DEVICE void apply_in_place(OpKind kind, int magnitude, const Tile& tile, Statistics& statistics) const {
    if (kind == OpKind::kBrightness) {
      map_values(tile, BlendMap<V>{0, magnitude});
    } else if (kind == OpKind::kContrast) {
      const uint64_t sum = uint64_t{statistics.gray_sum_high} << 32 | statistics.gray_sum_low;
      map_values(tile, BlendMap<V>::from_gray_sum(sum, params_.get_pixel_count(), magnitude));
    } else if (kind == OpKind::kPosterize) {
      map_values(tile, PosterizeMap{magnitude});
    } else if (kind == OpKind::kSolarize) {
      map_values(tile, SolarizeMap<V>{from_level<V>(magnitude)});
    } else if (kind == OpKind::kColor) {
      for_each_pixel(tile, [&](int index, const Values& values) {
        const V gray = get_gray(values);
        tile.store(index, [&](int c) { return from_value<T>(blend(values.channels[c], gray, magnitude)); });
      });
    } else if (kind == OpKind::kAutoContrast) {
      StretchMap<V> maps[kChannels];
      for_each_channel(
          [&](int c) { maps[c] = StretchMap<V>::from_keys(~statistics.inverted_min_keys[c], statistics.max_keys[c]); });
      for_each_pixel(tile, [&](int index, const Values& values) {
        tile.store(index, [&](int c) { return from_value<T>(maps[c](values.channels[c])); });
      });
    } else if (kind == OpKind::kEqualize) {
      if (threadIdx.x < kChannels * kWarpSize) convert_to_table(statistics.histograms[threadIdx.x / kWarpSize]);
      __syncthreads();
      for_each_pixel(tile, [&](int index, const Values& values) {
        tile.store(index, [&](int c) {
          return bit_cast<T>(static_cast<Bits<T>>(statistics.histograms[c][to_level(values.channels[c])]));
        });
      });
    }
  }

  // For the ops that read other pixels. `source` must hold all that the tile needs.
  template <class Source>
  PYCCR_DEVICE void gather(const Op& op, const Source& source, const Tile& tile) const {
    op.kind == OpKind::kSharpness ? blend_with_blur(op.magnitude, source, tile) : warp(op, source, tile);
  }

  // A translation of whole rows moves all bytes by one distance. Each plane needs kPaddingBytes around it.
  PYCCR_DEVICE void translate(const Op& op, const Tile& source, const Tile& tile) const {
    const int x_offset = to_pixel_index(op.source_x.origin), y_offset = to_pixel_index(op.source_y.origin);
    const int height = params_.height, width = params_.width;
    const Range rows = rows_.intersect({-y_offset, height - y_offset});
    const Range columns = columns_.intersect({-x_offset, width - x_offset});
    const int begin = get_index(tile, columns.begin, rows.begin), end = get_index(tile, columns.end, rows.end - 1);
    const int source_begin = get_index(source, columns.begin + x_offset, rows.begin + y_offset);
#pragma unroll 1
    for (int plane = 0; plane < Tile::kPlaneCount && begin < end; ++plane) {
      copy_unaligned(&source.get_element(source_begin, plane), &tile.get_element(begin, plane),
                     (end - begin) * Tile::kPixelSize * sizeof(T));
    }
    __syncthreads();
    const auto get_exposed = [](int offset, int size) {
      return offset < 0 ? Range{0, -offset} : Range{size - offset, size};
    };
    fill_rectangle(x_offset ? rows_ : get_exposed(y_offset, height), x_offset ? get_exposed(x_offset, width) : columns_,
                   T{}, tile);
  }

  PYCCR_DEVICE void fill_cutout(const Cutout& cutout, const Tile& tile) const {
    fill_rectangle({cutout.top, cutout.bottom}, {cutout.left, cutout.right}, from_value<T>(from_level<V>(kCutoutLevel)),
                   tile);
  }

 private:
  using V = Value<T>;
  using Elements = Pixel<T, kChannels>;
  using Values = Pixel<V, kChannels>;

  template <class Body>
  PYCCR_DEVICE static void for_each_channel(Body body) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) body(c);
  }

  PYCCR_DEVICE static Values to_values(const Elements& elements) {
    Values values;
    for_each_channel([&](int c) { values.channels[c] = to_value(elements.channels[c]); });
    return values;
  }

  PYCCR_DEVICE static V get_gray(const Values& values) {
    if constexpr (kChannels == 1) {
      return values.channels[0];
    } else {
      return compute_gray(values.channels[0], values.channels[1], values.channels[2]);
    }
  }

  template <class Span>
  PYCCR_DEVICE int get_index(const Span& span, int x, int y) const {
    return y * params_.width + (x - span.first_pixel);
  }

  // Calls body(index, values) for this thread's pixels of the tile.
  template <class Body>
  PYCCR_DEVICE void for_each_pixel(const Tile& tile, Body body) const {
    for_each_prefetched<kGatherDepth>(
        threadIdx.x, pixel_count_, kBlockSize, [&](int index) { return tile.load(index); },
        [&](int index, const Elements& elements) { body(index, to_values(elements)); });
  }

  // Calls body(x, rows) for this thread's parts of a rectangle.
  template <class Body>
  PYCCR_DEVICE void for_each_column(Range rows, Range columns, Body body) const {
    const ThreadGroup<kBlockSize> group(lane_shift_);
    const int group_shift = ThreadGroup<kBlockSize>::kMaxLaneShift - lane_shift_;
    const Range thread_rows = rows.get_chunk(group.index, (rows.end - rows.begin + group.count - 1) >> group_shift);
    if (thread_rows.end <= thread_rows.begin) return;
#pragma unroll 1
    for (int x = columns.begin + group.lane; x < columns.end; x += group.lane_count) body(x, thread_rows);
  }

  PYCCR_DEVICE void fill_rectangle(Range rows, Range columns, T element, const Tile& tile) const {
    rows = rows_.intersect(rows);
    if (rows.end <= rows.begin) return;
    for_each_column(rows, columns_.intersect(columns), [&](int x, Range thread_rows) {
#pragma unroll 1
      for (int y = thread_rows.begin; y < thread_rows.end; ++y)
        tile.store(get_index(tile, x, y), [=](int) { return element; });
    });
  }

  // Writes every vector that holds one of the target's bytes.
  PYCCR_DEVICE static void copy_unaligned(const T* source, T* target, int byte_count) {
    const int target_misalignment = get_misalignment(target);
    const int skew = (get_misalignment(source) - target_misalignment) & 3;
    const auto* const words = reinterpret_cast<const uint32_t*>(add_bytes(source, -target_misalignment - skew));
    uint4* const vectors = reinterpret_cast<uint4*>(add_bytes(target, -target_misalignment));
#pragma unroll 1
    for (int i = threadIdx.x * kVectorBytes; i < target_misalignment + byte_count; i += kBlockSize * kVectorBytes) {
      const uint32_t* const first = add_bytes(words, i);
      const auto get_word = [=](int k) {
        return sizeof(T) == 4 ? first[k] : static_cast<uint32_t>((uint64_t{first[k + 1]} << 32 | first[k]) >> 8 * skew);
      };
      *add_bytes(vectors, i) = {get_word(0), get_word(1), get_word(2), get_word(3)};
    }
  }

  // Maps whole vectors, and with them the padding around and between the planes.
  template <class Map>
  PYCCR_DEVICE void map_values(const Tile& tile, Map map) const {
    const int misalignment = get_misalignment(tile.data);
    uint4* const vectors = reinterpret_cast<uint4*>(add_bytes(tile.data, -misalignment));
    const int byte_count = misalignment + (Tile::kPlaneCount - 1) * tile.plane_bytes +
                           pixel_count_ * Tile::kPixelSize * static_cast<int>(sizeof(T));
#pragma unroll 1
    for (int i = threadIdx.x * kVectorBytes; i < byte_count; i += kBlockSize * kVectorBytes) {
      auto vector = bit_cast<Pixel<T, kVectorWidth<T>>>(*add_bytes(vectors, i));
#pragma unroll
      for (T& element : vector.channels) element = from_value<T>(map(to_value(element)));
      *add_bytes(vectors, i) = bit_cast<uint4>(vector);
    }
  }

  // One warp replaces each bin of a histogram with the bits of that level's equalized element.
  PYCCR_DEVICE void convert_to_table(uint32_t* histogram) const {
    constexpr int kBinCount = kLevelCount / kWarpSize;
    const auto exchange = [](uint32_t value, int distance) {
      return bit_cast<uint32_t>(__shfl_xor_sync(0xffffffffu, bit_cast<float>(value), distance));
    };
    const int lane = threadIdx.x % kWarpSize, first_level = lane * kBinCount;
    uint32_t lower_counts[kBinCount], total = 0, lane_offset = 0, non_max_count = 0;
#pragma unroll
    for (int k = 0; k < kBinCount; ++k) lower_counts[k] = total, total += histogram[first_level + k];
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32_t other = exchange(total, distance);
      total += other, lane_offset += lane & distance ? other : 0;
    }
#pragma unroll
    for (uint32_t& count : lower_counts) count += lane_offset, non_max_count = count < total ? count : non_max_count;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      non_max_count = max_value(non_max_count, exchange(non_max_count, distance));
#pragma unroll
    for (int k = 0; k < kBinCount; ++k) {
      histogram[first_level + k] =
          bit_cast<Bits<T>>(equalize_level<T>(first_level + k, lower_counts[k], non_max_count));
    }
  }

  template <class Source>
  PYCCR_DEVICE void warp(const Op& op, const Source& source, const Tile& tile) const {
    const SourceCoordinate source_x = op.source_x, source_y = op.source_y;
    const unsigned height = params_.height, width = params_.width;
    for_each_column(rows_, columns_, [&](int x, Range rows) {
      int64_t next_x = source_x(x, rows.begin), next_y = source_y(x, rows.begin);
      const auto load_next = [&] {
        const unsigned column = to_pixel_index(next_x), row = to_pixel_index(next_y);
        next_x += source_x.per_y, next_y += source_y.per_y;
        return column < width && row < height ? source.load(get_index(source, column, row)) : Elements{};
      };
      int index = get_index(tile, x, rows.begin);
      const auto store_next = [&](const Elements& elements) {
        tile.store(index, [&](int c) { return elements.channels[c]; });
        index += width;
      };
      int count = rows.end - rows.begin;
#pragma unroll 1
      for (; count >= kGatherDepth; count -= kGatherDepth) {
        Elements batch[kGatherDepth];
#pragma unroll
        for (Elements& elements : batch) elements = load_next();
#pragma unroll
        for (const Elements& elements : batch) store_next(elements);
      }
#pragma unroll 1
      for (; count > 0; --count) store_next(load_next());
    });
  }

  // A thread moves down a column, and keeps the sums of the last rows' three pixels.
  template <class Source>
  PYCCR_DEVICE void blend_with_blur(int factor, const Source& source, const Tile& tile) const {
    const int last_row = params_.height - 1;
    for_each_column(rows_, columns_, [&](int x, Range rows) {
      const int distance = x > 0 && x < params_.width - 1;  // 0 on the border, where the sums are not used
      Values centers, sums, previous_sums, next_centers, next_sums;
      const auto load_row = [&](int y, Values& row_centers, Values& row_sums) {
        const int index = get_index(source, x, y);
        const Values left = to_values(source.load(index - distance)), right = to_values(source.load(index + distance));
        row_centers = to_values(source.load(index));
        for_each_channel(
            [&](int c) { row_sums.channels[c] = left.channels[c] + row_centers.channels[c] + right.channels[c]; });
      };
      load_row(max_value(rows.begin - 1, 0), centers, previous_sums);
      load_row(rows.begin, centers, sums);
#pragma unroll 3
      for (int y = rows.begin; y < rows.end; ++y) {
        load_row(min_value(y + 1, last_row), next_centers, next_sums);
        const bool is_interior = distance && y > 0 && y < last_row;
        tile.store(get_index(tile, x, y), [&](int c) {
          const V center = centers.channels[c];
          const V blur = compute_blur(center, previous_sums.channels[c] + sums.channels[c] + next_sums.channels[c]);
          return from_value<T>(blend(center, is_interior ? blur : center, factor));
        });
        previous_sums = sums, sums = next_sums, centers = next_centers;
      }
    });
  }

  const RandAugmentParams& params_;
  const Range rows_, columns_;
  const int pixel_count_, lane_shift_;
};

}  // namespace pyccr::image_ops
