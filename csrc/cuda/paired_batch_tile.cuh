// One block's work in paired_batch and its adjoint.
//
// A block owns a few source rows of one image. Source row y has a direct target row and perhaps one in the border, so
// the forward writes those and the adjoint gathers from them, without atomics. Dense images are staged in shared
// memory, which makes every global access a coalesced vector. Other strides, and rows too wide for it, are accessed
// directly.
#pragma once

#include "cuda/image_sum.cuh"
#include "cuda/staging.cuh"

namespace pyccr::image_tiles {

constexpr int kBlockSize = 128;
constexpr int kMaxRowsPerThread = 28;  // a thread's rows are bits of a mask

struct Arguments {
  PairedBatchParams params;
  int tile_height, tile_width, tile_count;  // the count is per image
  int rows_per_thread, column_lane_shift;
  StagingLayout staging;
  int buffer_bytes, channel_bytes, row_bytes, pixel_bytes;  // a shared buffer's size and strides
  SumLayout sum_layout;
  int part_count, part_height;  // the count is 0 if each block sums its whole image
  int lookahead;                // in images
  unsigned* block_counter;      // after the partial sums
};

// kStaticChannels is the channel count, or 0 for any count. Only that variant adds noise.
template <bool kIsAdjoint, class T, int kStaticChannels, bool kIsStaged>
class TileTransformer {
 public:
  // `sample` is an index over all sources.
  PYCCR_DEVICE TileTransformer(const Arguments& arguments, unsigned sample, SampleTransform& shared_transform)
      : arguments_(arguments),
        params_(arguments.params),
        partial_sums_(params_.partial_sums + int64_t{sample} * arguments.part_count),
        sample_(sample),
        source_(params_.find_source(sample_)),
        transform_(shared_transform),
        group_(arguments.column_lane_shift) {}

  PYCCR_DEVICE void sum_part(int part) const {
    if (!source_.transformed.data) return;
    if constexpr (kIsAdjoint) decode_draw();
    const float sum = sum_rows(Range{0, params_.height}.get_chunk(part, arguments_.part_height));
    if (threadIdx.x == 0) publish_partial_sum(partial_sums_ + part, sum);
  }

  PYCCR_DEVICE void transform_tile(unsigned tile) {
    const unsigned column_tile_count = kIsStaged ? 1 : (params_.width - 1) / arguments_.tile_width + 1;
    rows_ = Range{0, params_.height}.get_chunk(tile / column_tile_count, arguments_.tile_height);
    columns_ = Range{0, params_.width}.get_chunk(tile % column_tile_count, arguments_.tile_width);
    if constexpr (kIsAdjoint) {
      run_adjoint();
    } else {
      run_forward();
    }
  }

 private:
  using Offset = std::conditional_t<kIsStaged, int, int64_t>;
  using Tile = ImageTile<T, Offset>;
  using Column = ImageColumn<T, Offset>;
  static constexpr int kBatchChannels = kStaticChannels ? kStaticChannels : 1;
  using Batch = PixelBatch<kBatchChannels>;

  // The rows of the transformed view that the block's source rows map to.
  struct TargetRows {
    RowMap from_source;
    Range rows;
  };

  PYCCR_DEVICE void run_forward() const {
    const Tile input = load_tile(0, source_.images, rows_);
    if (source_.transformed.data) decode_draw();
    const float image_sum = compute_image_sum();
    wait_for_tiles();
    if (source_.plain.data) copy_rows(input, source_.plain);
    if (!source_.transformed.data) return;

    const ColorMap color_map = transform_.make_color_map(image_sum);
#pragma unroll 1
    for (int in_border = 0; in_border < 2; ++in_border) {
      const TargetRows targets = get_target_rows(in_border);
      if (targets.rows.get_size() == 0) continue;
      if (in_border) __syncthreads();  // the output buffer is reused
      const Tile output = make_tile(1, source_.transformed, targets.rows);
      const Range rows = get_thread_rows(targets.rows);
      const RowMap to_source = targets.from_source.invert();
      const uint32_t row_mask = rows.make_mask(rows), cutout_mask = rows.make_mask(get_cutout_rows());
      const uint32_t visible_mask = in_border && has_zero_border() ? 0 : row_mask;
      for_each_column([&](int x) {
        const int source_x = transform_.x.get_source(x);
        const Column tap = input.get_column(source_x, to_source(rows.begin), to_source.step,
                                            select_rows(source_x >= 0, x, visible_mask, cutout_mask));
        map_column(
            output.get_column(x, rows.begin, 1, row_mask), color_map, tap.row_mask,
            [&](Batch& batch, int row, int channel) { tap.add_to(batch, row, channel); },
            [&](Batch& batch, int row, int channel) { add_noise(batch, rows.begin + row, x, channel); });
      });
      store_tile(output, source_.transformed);
    }
  }

  PYCCR_DEVICE void run_adjoint() const {
    const bool has_plain = source_.plain.data;
    const Tile plain = has_plain ? load_tile(0, source_.plain, rows_) : make_tile(0, source_.images, rows_);
    if (!source_.transformed.data) {
      wait_for_tiles();
      return copy_rows(plain, source_.images);
    }
    decode_draw();
    const TargetRows direct = get_target_rows(false), border = get_target_rows(true);
    const bool has_border_rows = !has_zero_border() && border.rows.get_size() > 0;
    const Tile direct_tile = load_tile(1, source_.transformed, direct.rows);
    const Tile border_tile = has_border_rows ? load_tile(2, source_.transformed, border.rows) : direct_tile;
    const ColorMap color_map = transform_.make_color_map(compute_image_sum());
    wait_for_tiles();

    const Tile output = kIsStaged ? plain : make_tile(0, source_.images, rows_);
    const Range rows = get_thread_rows(rows_);
    const uint32_t row_mask = rows.make_mask(rows);
    const auto make_tap_getter = [&](const Tile& tile, const TargetRows& targets) {
      const RowMap to_source = targets.from_source.invert();
      const uint32_t visible_mask = rows.make_mask(to_source(targets.rows));
      const uint32_t cutout_mask = rows.make_mask(to_source(get_cutout_rows()));
      return [=, y = targets.from_source(rows.begin), self = this](int x) {
        return tile.get_column(x, y, to_source.step, self->select_rows(x >= 0, x, visible_mask, cutout_mask));
      };
    };
    const auto get_direct_tap = make_tap_getter(direct_tile, direct),
               get_border_tap = make_tap_getter(border_tile, border);
    for_each_column([&](int x) {
      const int direct_x = transform_.x.get_target(x, false), border_x = transform_.x.get_target(x, true);
      const Column direct_tap = get_direct_tap(direct_x);
      map_column(
          output.get_column(x, rows.begin, 1, row_mask), color_map, row_mask,
          [&](Batch& batch, int row, int channel) {
            direct_tap.add_to(batch, row, channel);
            if (border_x >= 0) get_direct_tap(border_x).add_to(batch, row, channel);
            if (!has_border_rows) return;
            get_border_tap(direct_x).add_to(batch, row, channel);
            if (border_x >= 0) get_border_tap(border_x).add_to(batch, row, channel);
          },
          [&](Batch& batch, int row, int channel) {
            if (has_plain) plain.get_column(x, rows.begin, 1, row_mask).add_to(batch, row, channel);
          });
    });
    store_tile(output, source_.images);
  }

  // output = color_map(what `gather` adds to a batch) + what `add_after_color` adds. Rows outside `color_mask` gather
  // nothing and get no offset.
  template <class Gather, class AddAfterColor>
  PYCCR_DEVICE void map_column(const Column& output, ColorMap color_map, uint32_t color_mask, Gather gather,
                               AddAfterColor add_after_color) const {
    const int channel_count = kStaticChannels ? kStaticChannels : params_.channel_count;
    // Without saturation, an inf or a NaN must stay in its channel.
    const bool mixes_channels = params_.transform.saturation != 0;
#pragma unroll 1
    for (int first_row = 0; output.row_mask >> first_row; first_row += kBatchRowCount) {
      PixelBatch<1> channel_sums;
      if constexpr (!kStaticChannels) {
#pragma unroll 1
        for (int channel = 0; mixes_channels && channel < channel_count; ++channel)
          gather(channel_sums, first_row, channel);
      }
#pragma unroll 1
      for (int first_channel = 0; first_channel < channel_count; first_channel += kBatchChannels) {
        Batch batch;
        gather(batch, first_row, first_channel);
        if (kStaticChannels && mixes_channels) {
          batch.for_each_value(
              [&](int row, int channel) { channel_sums.values[row][0] += batch.values[row][channel]; });
        }
        batch.for_each_value([&](int row, int channel) {
          ColorMap row_map = color_map;
          if (!kIsAdjoint && !(color_mask >> first_row & 1u << row)) row_map.offset = 0;
          batch.values[row][channel] = row_map(batch.values[row][channel], channel_sums.values[row][0]);
        });
        add_after_color(batch, first_row, first_channel);
        output.store(batch, first_row, first_channel);
      }
    }
  }

  PYCCR_DEVICE void add_noise(Batch& batch, int first_y, int x, int first_channel) const {
    if (kStaticChannels || params_.transform.noise == 0) return;
    batch.for_each_value([&](uint32_t row, int) {
      const uint32_t pixel = (first_y + row) * params_.width + x;
      batch.values[row][0] +=
          params_.transform.noise * transform_.generate_noise(pixel * params_.channel_count + first_channel);
    });
  }

  PYCCR_DEVICE bool has_zero_border() const { return params_.transform.border == Border::kZeros; }
  PYCCR_DEVICE Range get_cutout_rows() const { return {transform_.y.cutout_begin, transform_.y.cutout_end}; }
  PYCCR_DEVICE Range get_thread_rows(Range rows) const {
    return rows.get_chunk(group_.index, arguments_.rows_per_thread);
  }

  // The rows in which target column x shows a source pixel.
  PYCCR_DEVICE uint32_t select_rows(bool has_source, int x, uint32_t visible_mask, uint32_t cutout_mask) const {
    return !has_source ? 0 : transform_.x.is_in_cutout(x) ? visible_mask & ~cutout_mask : visible_mask;
  }

  // A zero border has no source, so the block takes the border rows with the indices of its own rows.
  PYCCR_DEVICE TargetRows get_target_rows(bool in_border) const {
    const int shift = transform_.y.shift, height = params_.height;
    if (!in_border) return {{shift, 1}, RowMap{shift, 1}(rows_).intersect({0, height})};
    const RowMap map = has_zero_border() ? RowMap{0, 1} : RowMap{transform_.y.mirror_index(0) + shift, -1};
    return {map, map(rows_).intersect(shift > 0 ? Range{0, shift} : Range{height + shift, height})};
  }

  template <class Body>
  PYCCR_DEVICE void for_each_column(Body body) const {
#pragma unroll 1
    for (int x = columns_.begin + group_.lane; x < columns_.end; x += group_.lane_count) body(x);
  }

  // The whole block must call it.
  PYCCR_DEVICE void decode_draw() const {
    if (threadIdx.x == 0) transform_ = SampleTransform(params_, source_.draw + int64_t{sample_} * kDrawWidth);
    __syncthreads();
  }

  PYCCR_DEVICE float sum_rows(Range rows) const {
    const auto tile = get_global_tile(kIsAdjoint ? source_.transformed : source_.images, rows);
    const SumLayout& layout = arguments_.sum_layout;
    return ThreadGroup<kBlockSize>().reduce_sum(
        kIsStaged && layout.uses_vectors
            ? sum_tile<kIsAdjoint, kBlockSize, kVectorWidth<T>>(tile, params_.width, layout, transform_)
            : sum_tile<kIsAdjoint, kBlockSize, 1>(tile, params_.width, layout, transform_));
  }

  PYCCR_DEVICE float compute_image_sum() const {
    if (std::is_same_v<T, uint8_t> || params_.transform.contrast == 0 || !source_.transformed.data) return 0;
    return arguments_.part_count ? wait_for_image_sum(partial_sums_, arguments_.part_count)
                                 : sum_rows({0, params_.height});
  }

  PYCCR_DEVICE ImageTile<T, int64_t> get_global_tile(const ImageBatch& images, Range rows) const {
    constexpr int kSize = sizeof(T);
    return {images.get_row<T>(sample_, rows.begin), images.stride_c * kSize, images.stride_y * kSize,
            images.stride_x * kSize, rows};
  }

  // The tile through which the block accesses these rows: a shared buffer, or the rows themselves.
  PYCCR_DEVICE Tile make_tile(int buffer, const ImageBatch& images, Range rows) const {
    if constexpr (kIsStaged) {
      char* const memory = get_dynamic_shared_memory() + buffer * arguments_.buffer_bytes;
      return {align_like(memory, images.get_row<T>(sample_, rows.begin)), arguments_.channel_bytes,
              arguments_.row_bytes, arguments_.pixel_bytes, rows};
    } else {
      return get_global_tile(images, rows);
    }
  }

  template <bool kToShared>
  PYCCR_DEVICE void transfer_tile(const Tile& tile, const ImageBatch& images) const {
    if constexpr (kIsStaged) {
      copy_tile<kToShared, kBlockSize>(arguments_.staging, tile.data, images.get_row<T>(sample_, tile.rows.begin),
                                       tile.rows.get_size() * tile.stride_y);
    }
  }

  PYCCR_DEVICE Tile load_tile(int buffer, const ImageBatch& images, Range rows) const {
    const Tile tile = make_tile(buffer, images, rows);
    transfer_tile<true>(tile, images);
    return tile;
  }

  PYCCR_DEVICE void wait_for_tiles() const {
    if constexpr (kIsStaged) wait_for_staged_tiles();
  }

  PYCCR_DEVICE void store_tile(const Tile& tile, const ImageBatch& images) const {
    if constexpr (kIsStaged) __syncthreads();
    transfer_tile<false>(tile, images);
  }

  // Copies the block's rows unchanged.
  PYCCR_DEVICE void copy_rows(const Tile& input, const ImageBatch& images) const {
    if constexpr (kIsStaged) return transfer_tile<false>(input, images);
    const Tile output = make_tile(0, images, rows_);
    const Range rows = get_thread_rows(rows_);
    for_each_column([&](int x) {
      for (int first_row = 0; first_row < rows.get_size(); first_row += kBatchRowCount) {
        for (int channel = 0; channel < params_.channel_count; ++channel) {
          PixelBatch<1> batch;
          input.get_column(x, rows.begin, 1, rows.make_mask(rows)).add_to(batch, first_row, channel);
          output.get_column(x, rows.begin, 1, rows.make_mask(rows)).store(batch, first_row, channel);
        }
      }
    });
  }

  const Arguments& arguments_;
  const PairedBatchParams& params_;
  float* const partial_sums_;
  unsigned sample_;
  const SourceBatch& source_;
  SampleTransform& transform_;  // in shared memory
  const ThreadGroup<kBlockSize> group_;
  Range rows_, columns_;
};

}  // namespace pyccr::image_tiles
