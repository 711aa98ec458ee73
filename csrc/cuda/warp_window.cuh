// The part of warp_affine's upsampled input that a block holds in shared memory, and the block's view of that input.
#pragma once

#include "cuda/vector.cuh"
#include "warp_affine.h"

namespace pyccr::warping {

constexpr int kTileSize = 16, kBlockSize = kTileSize * kTileSize;
constexpr int kWindowCellCount = 32, kWindowSize = 2 * kWindowCellCount;

// The kChannels channels of one sample that a block warps. The color map commutes with the warp, so a block with all
// three channels of an image applies it to its output, and a block with one channel applies it as it loads.
template <int kChannels>
struct ChannelGroup {
  const WarpAffineParams& params;
  int64_t sample;
  int first_channel;

  // Calls add_term(offset, gain) for each run of kChannels input channels in the group's weighted sum.
  template <class AddTerm>
  PYCCR_DEVICE void for_each_term(AddTerm add_term) const {
    const int64_t offset = sample * params.input.stride[0];
    if constexpr (kChannels > 1) {
      add_term(offset, 1.f);
    } else {
      const bool is_mixed = params.color_matrices;
      const Span channels = is_mixed ? Span{0, params.channel_count} : Span{first_channel, first_channel + 1};
#pragma unroll 1
      for (int c = channels.begin; c < channels.end; ++c) {
        add_term(offset + c * params.input.stride[1], is_mixed ? params.get_gain(sample, first_channel, c) : 1.f);
      }
    }
  }

  PYCCR_DEVICE void add_pixel(float (&sums)[kChannels], int x, int y, float weight) const {
    const Tensor& input = params.input;
    for_each_term([&](int64_t offset, float gain) {
      offset += y * input.stride[2] + x * input.stride[3];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        sums[c] += weight * gain * load_as_float(input.data, input.dtype, offset + c * input.stride[1]);
      }
    });
  }

  // Entry (row, column) of the map from the warped channels and a constant 1 to the output's channels.
  PYCCR_DEVICE float get_output_weight(int row, int column) const {
    if (column == kChannels) return params.get_bias(sample, first_channel + row);
    return kChannels > 1 && params.color_matrices ? params.get_gain(sample, row, column) : row == column;
  }

  PYCCR_DEVICE void store_pixel(const float (&values)[kChannels], const float (&weights)[kChannels][kChannels + 1],
                                int x, int y) const {
    const Tensor& output = params.output;
    float results[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      results[c] = weights[c][kChannels];
#pragma unroll
      for (int k = 0; k < kChannels; ++k) results[c] += weights[c][k] * values[k];
      if (!params.color_matrices) results[c] = values[c];  // a zero weight would let NaN into other channels
    }
    const int64_t offset =
        sample * output.stride[0] + first_channel * output.stride[1] + y * output.stride[2] + x * output.stride[3];
    dispatch_float_type(output.dtype, [&](auto type) {
      using T = decltype(type);
      T* address = static_cast<T*>(output.data) + offset;
#pragma unroll
      for (int c = 0; c < kChannels; ++c, address += output.stride[1]) *address = from_float<T>(results[c]);
    });
  }
};

// Up to kWindowSize fine indices a side, as [row][channel][kLineSize].
template <bool kIsAdjoint, int kChannels>
class Window {
 public:
  // An odd number of float4, so that threads with one line each access distinct banks.
  static constexpr int kLineSize = kWindowSize + 4;
  static constexpr int kRowPitch = kChannels * kLineSize;
  static constexpr int kByteCount = kWindowSize * kRowPitch * sizeof(float);

  static constexpr int get_shared_byte_count() { return kByteCount + sizeof(Lookup); }
  PYCCR_DEVICE static float* get_data() { return reinterpret_cast<float*>(get_dynamic_shared_memory()); }

  // Upsamples the fine indices `box`, which starts at odd indices. Begins and ends with a barrier.
  PYCCR_DEVICE static void fill(const ChannelGroup<kChannels>& group, Box box) {
    Lookup& lookup = *reinterpret_cast<Lookup*>(get_dynamic_shared_memory() + kByteCount);
    const WarpAffineParams& params = group.params;
    const Box cells{get_cells(box.x), get_cells(box.y)};
    if (const int index = threadIdx.x; index < kPixelCount) {
      const int y = resolve_pixel(cells.y.begin - 2 + index, params.height, !kIsAdjoint);
      lookup.row_bytes[index] =
          max_value(y, 0) * params.input.stride[2] * (params.input.dtype == DType::kFloat32 ? 4 : 2);
      lookup.columns[index] = resolve_pixel(cells.x.begin - 2 + index, params.width, !kIsAdjoint);
    } else if (index == kBlockSize - 1) {
      const Span rows = kIsAdjoint ? Span{0, params.height} : Span{1 - params.height, 2 * params.height - 1};
      lookup.nonzero_rows = rows.shift(2 - cells.y.begin);
      lookup.column_reciprocal = (1u << 16) / count_pixels(cells.x) + 1;
    }
    __syncthreads();
    dispatch_float_type(params.input.dtype, [&](auto type) { upsample_columns<decltype(type)>(group, cells, lookup); });
    __syncthreads();
    if (static_cast<int>(threadIdx.x) < 2 * kChannels * cells.y.get_size()) upsample_line(cells.x.get_size());
    __syncthreads();
    if constexpr (!kIsAdjoint) clear_outside(box, {get_source_domain(params.width), get_source_domain(params.height)});
  }

 private:
  static constexpr int kPixelCount = kWindowCellCount + kCellTapCount - 1;
  static constexpr int kCellsPerItem = 8;
  // Where a line's pixels wait for upsample_line: far enough right that its stores never overtake its loads.
  static constexpr int kPixelOffset = kWindowCellCount - 4;

  struct alignas(16) Lookup {
    int64_t row_bytes[kPixelCount];  // the offset of each row in the input; that of row 0 for a row of zeros
    int columns[kPixelCount];        // of the input; negative for a column of zeros
    Span nonzero_rows;
    unsigned column_reciprocal;  // of the count of columns, with 16 fractional bits
  };

  PYCCR_DEVICE static unsigned count_pixels(Span cells) { return cells.get_size() + kCellTapCount - 1; }

  // From global memory. An item is some cells of one column in one channel, and consecutive items are adjacent columns.
  template <class T>
  PYCCR_DEVICE static void upsample_columns(const ChannelGroup<kChannels>& group, Box cells, const Lookup& lookup) {
    constexpr int kRowCount = kCellsPerItem + kCellTapCount - 1;
    const Tensor& input = group.params.input;
    const unsigned column_count = count_pixels(cells.x);
    const unsigned item_count = column_count * kChannels * ((cells.y.get_size() + kCellsPerItem - 1u) / kCellsPerItem);
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < item_count; item += kBlockSize) {
      const unsigned line = item * lookup.column_reciprocal >> 16, column = item - line * column_count;
      const unsigned channel = line % kChannels, first_cell = line / kChannels * kCellsPerItem;
      const int x = lookup.columns[column];
      float pixels[kRowCount] = {};
      if (x >= 0) {
        group.for_each_term([&](int64_t offset, float gain) {
          const T* source =
              static_cast<const T*>(input.data) + offset + channel * input.stride[1] + x * input.stride[3];
          T values[kRowCount];
          if (kChannels == 1) asm volatile("" ::: "memory");  // hoisting each row's offset out of the loop would spill
#pragma unroll
          for (int k = 0; k < kRowCount; ++k) values[k] = *add_bytes(source, lookup.row_bytes[first_cell + k]);
#pragma unroll
          for (int k = 0; k < kRowCount; ++k) {
            pixels[k] = kChannels > 1 ? to_float(values[k]) : pixels[k] + gain * to_float(values[k]);
          }
        });
      }
      if (const Span rows = lookup.nonzero_rows.shift(-static_cast<int>(first_cell));
          rows.begin > 0 || rows.end < kRowCount) {
#pragma unroll
        for (int k = 0; k < kRowCount; ++k) pixels[k] = rows.contains(k) ? pixels[k] : 0;
      }
      float* destination = get_data() + 2 * first_cell * kRowPitch + channel * kLineSize + kPixelOffset + column;
#pragma unroll
      for (int row = 0; row < 2 * kCellsPerItem; ++row) {
        destination[row * kRowPitch] = filter_up(pixels + row / 2, row % 2);
      }
    }
  }

  // In place, four cells at a time.
  PYCCR_DEVICE static void upsample_line(int cell_count) {
    float4* line = reinterpret_cast<float4*>(get_data() + threadIdx.x * kLineSize);
    float pixels[kWindowCellCount + 8];
    const auto load_pixels = [&](int index) {
      const float4 quad = line[(kPixelOffset + index) / 4];
      pixels[index] = quad.x, pixels[index + 1] = quad.y, pixels[index + 2] = quad.z, pixels[index + 3] = quad.w;
    };
    load_pixels(0);
    load_pixels(4);
#pragma unroll
    for (int cell = 0; cell < kWindowCellCount; cell += 2) {
      if (cell >= cell_count) break;
      if (cell % 4 == 0) load_pixels(cell + 8);
      const float* first = pixels + cell;
      line[cell / 2] = {filter_up(first, 0), filter_up(first, 1), filter_up(first + 1, 0), filter_up(first + 1, 1)};
    }
  }

  // The upsampled source ends with its reflections, although the filter's support goes further.
  PYCCR_DEVICE static void clear_outside(Box box, Box domain) {
    const Box inside = box.intersect(domain);
    if (inside.x.get_size() == box.x.get_size() && inside.y.get_size() == box.y.get_size()) return;
#pragma unroll 1
    for (int index = threadIdx.x; index < kWindowSize * kRowPitch; index += kBlockSize) {
      const int x = box.x.begin + index % kLineSize, y = box.y.begin + index / kRowPitch;
      if (!inside.x.contains(x) || !inside.y.contains(y)) get_data()[index] = 0;
    }
    __syncthreads();
  }
};

}  // namespace pyccr::warping
