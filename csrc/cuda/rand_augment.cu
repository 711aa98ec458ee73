// RandAugment in one launch, for any number of ops.
//
// One block keeps a small image in shared memory for all ops. A large image is split into tiles, and its ops into
// passes: an op that needs other tiles' pixels or statistics starts a pass, which also applies the pointwise ops after
// it and sums the statistics for the next pass. The grid has a phase of blocks for each op, and one before them for
// the input's statistics; a phase without a pass exits at once. Blocks take their number from a counter and wait only
// for lower numbers, which cannot deadlock.
#include "rand_augment.h"

#include "cuda/rand_augment_tile.cuh"

namespace pyccr {
namespace {

using namespace image_ops;

constexpr int kMinBlocksPerSm = 6;
constexpr int kTileBytes = 24 << 10, kMaxBufferBytes = 27 << 10;  // four blocks of two buffers fit an H100's SM
// The blocks of a phase in one group of images: more than a GPU runs at once, and few enough that their output stays in
// L2 for the next phase.
constexpr int kGroupTileCount = 768;

struct Arguments {
  RandAugmentParams params;
  int tile_height, tile_width, column_tile_count, tile_count;  // the counts are per image
  int buffer_height;                                           // the whole rows that a shared buffer holds
  int lane_shift, buffer_bytes;
  StagingLayout staging;
  int phase_count, group_size;  // the size is in images
  Statistics* statistics;       // [sample_count, op_count]
  unsigned* finished_counts;    // of blocks, for each image
  unsigned* block_counter;
};

// One block's work.
struct Task {
  bool is_active, has_window;
  bool stores_tile;    // false if the pass only sums statistics
  bool writes_output;  // and not the intermediate images
  int sample, first_step, end_step;
  Range rows, columns;
  Range window;      // the pixels of the source that are staged
  OpKind next_kind;  // of the op at end_step
  Cutout cutout;
};

PYCCR_DEVICE OpKind get_kind(const RandAugmentParams& params, const float* draw, int step) {
  return step < params.op_count ? decode_kind(draw, step) : OpKind::kIdentity;
}

// Fills the task's steps and images. Returns the number of the image's earlier passes.
PYCCR_DEVICE int plan_pass(const RandAugmentParams& params, int phase, Task& task) {
  const float* const draw = params.get_draw(task.sample);
  const auto starts_pass = [&](int step) {
    const OpKind kind = get_kind(params, draw, step);
    return step == 0 || needs_statistics(kind) || reads_other_pixels(kind);
  };
  const bool sums_input = needs_statistics(get_kind(params, draw, 0));
  const int first_step = max_value(phase - 1, 0);
  task.is_active = phase == 0 ? sums_input : starts_pass(first_step);
  if (!task.is_active) return 0;
  int end_step = phase == 0 ? 0 : params.op_count, earlier_count = phase > 0 && sums_input, later_count = 0;
#pragma unroll 1
  for (int step = 0; step < params.op_count; ++step) {
    if (step == first_step || !starts_pass(step)) continue;
    if (step > first_step) end_step = min_value(end_step, step);
    earlier_count += step<first_step, later_count += step> first_step;
  }
  // Passes alternate between the intermediate images and the output, and end in the output.
  task.stores_tile = phase > 0, task.writes_output = phase == 0 || later_count % 2 == 0;
  task.first_step = first_step, task.end_step = end_step, task.next_kind = get_kind(params, draw, end_step);
  return earlier_count;
}

// The rows that `op` reads for the target rows `rows`.
PYCCR_DEVICE Range find_source_rows(const RandAugmentParams& params, const Op& op, Range rows) {
  const int margin = op.kind == OpKind::kSharpness, last_row = params.height - 1;
  const int64_t across = op.source_y.per_x * (params.width - 1);
  const int top = to_pixel_index(op.source_y(0, rows.begin) + min_value<int64_t>(across, 0)) - margin;
  const int bottom = to_pixel_index(op.source_y(0, rows.end - 1) + max_value<int64_t>(across, 0)) + margin;
  return {min_value(max_value(top, 0), last_row), min_value(max_value(bottom, 0), last_row) + 1};
}

// Numbers run over the groups of images, the phases, the images of the group and the tiles, from slow to fast.
PYCCR_DEVICE void plan_tile(const Arguments& arguments, Task& task, Op& op) {
  const RandAugmentParams& params = arguments.params;
  const unsigned block = atomicAdd(arguments.block_counter, 1u), tile_count = arguments.tile_count;
  const unsigned slot = block / tile_count, tile = block - slot * tile_count;
  const unsigned first_sample = slot / (arguments.group_size * arguments.phase_count) * arguments.group_size;
  const unsigned index = slot - first_sample * arguments.phase_count;
  const unsigned group_size = min_value<unsigned>(arguments.group_size, params.sample_count - first_sample);
  task.sample = first_sample + index % group_size;
  const unsigned awaited_count = plan_pass(params, index / group_size, task) * tile_count;
  if (!task.is_active) return;

  const Range rows = Range{0, params.height}.get_chunk(tile / arguments.column_tile_count, arguments.tile_height);
  const Range columns = Range{0, params.width}.get_chunk(tile % arguments.column_tile_count, arguments.tile_width);
  task.rows = rows, task.columns = columns, task.has_window = true;
  task.window = {rows.begin * params.width + columns.begin, (rows.end - 1) * params.width + columns.end};
  if (task.first_step < task.end_step) {
    op = Op(params, params.get_draw(task.sample), task.first_step);
    if (reads_other_pixels(op.kind)) {
      const Range source_rows = find_source_rows(params, op, rows);
      task.has_window = source_rows.get_size() <= arguments.buffer_height;
      task.window = {source_rows.begin * params.width, source_rows.end * params.width};
    }
  }
  if (awaited_count == 0) return;
  const volatile unsigned* const finished_count = arguments.finished_counts + task.sample;
  while (*finished_count < awaited_count) {
  }
  __threadfence();
}

PYCCR_DEVICE void plan_whole_image(const RandAugmentParams& params, Task& task) {
  task.is_active = task.has_window = task.stores_tile = task.writes_output = true;
  task.sample = blockIdx.x, task.first_step = 0, task.end_step = params.op_count;
  task.rows = {0, params.height}, task.columns = {0, params.width}, task.window = {0, params.get_pixel_count()};
  task.next_kind = OpKind::kIdentity;
}

template <class T, int kChannels, bool kIsChannelsLast>
__global__ void __launch_bounds__(kBlockSize, kMinBlocksPerSm)
    rand_augment_kernel(const __grid_constant__ Arguments arguments) {
  using Ops = TileOps<T, kChannels, kIsChannelsLast>;
  using Tile = typename Ops::Tile;
  constexpr int kPixelBytes = Tile::kPixelSize * sizeof(T);
  __shared__ Task task;
  __shared__ Op op;
  const RandAugmentParams& params = arguments.params;
  const bool is_tiled = arguments.block_counter;
  if (threadIdx.x == 0) is_tiled ? plan_tile(arguments, task, op) : plan_whole_image(params, task);
  __syncthreads();
  if (!task.is_active) return;

  const int first_step = task.first_step, end_step = task.end_step;
  const int first_pixel = task.rows.begin * params.width + task.columns.begin;
  const int64_t sample_offset = task.sample * params.get_sample_size();
  T* const later_source = static_cast<T*>(task.writes_output ? params.intermediate : params.output);
  T* const source = (first_step == 0 ? static_cast<T*>(const_cast<void*>(params.input)) : later_source) + sample_offset;
  T* const target = static_cast<T*>(task.writes_output ? params.output : params.intermediate) + sample_offset +
                    int64_t{first_pixel} * Tile::kPixelSize;
  const Ops ops(params, task.rows, task.columns, arguments.lane_shift);

  // The tile is in one of two buffers. The other takes the next gathered tile, or else the statistics.
  char* const buffers = get_dynamic_shared_memory() + kPaddingBytes;
  int spare_offset = arguments.buffer_bytes;
  const auto get_spare_buffer = [&] { return buffers + spare_offset; };
  const auto get_statistics = [&]() -> Statistics& { return *reinterpret_cast<Statistics*>(get_spare_buffer()); };
  const auto get_image_statistics = [&](int step) -> Statistics& {
    return arguments.statistics[int64_t{task.sample} * params.op_count + step];
  };
  T* const window = add_bytes(source, int64_t{task.window.begin} * kPixelBytes);
  Tile tile{align_like(buffers, window), arguments.staging.shared_plane_bytes, task.window.begin};
  if (task.has_window) {
    copy_tile<true, kBlockSize>(arguments.staging, tile.data, window, task.window.get_size() * kPixelBytes);
  }
  if (threadIdx.x == 0 && end_step == params.op_count) task.cutout = Cutout(params, params.get_draw(task.sample));
  if (is_tiled && first_step < end_step && needs_statistics(op.kind)) {
    const auto* const words = reinterpret_cast<const uint32_t*>(&get_image_statistics(first_step));
    Ops::for_each_word(op.kind,
                       [&](int index) { reinterpret_cast<uint32_t*>(get_spare_buffer())[index] = words[index]; });
  }
  wait_for_staged_tiles();

#pragma unroll 1
  for (int step = first_step; step < end_step; ++step) {
    if (!is_tiled || step > first_step) {
      if (threadIdx.x == 0) op = Op(params, params.get_draw(task.sample), step);
      __syncthreads();
    }
    const OpKind kind = op.kind;
    if (reads_other_pixels(kind)) {
      const Tile gathered{align_like(get_spare_buffer(), target), tile.plane_bytes, first_pixel};
      using Image = PixelSpan<T, kChannels, kIsChannelsLast, int64_t>;
      if (!task.has_window) {
        ops.gather(op, Image{source, arguments.staging.global_plane_bytes, 0}, gathered);
      } else {
        kind >= OpKind::kTranslateX ? ops.translate(op, tile, gathered) : ops.gather(op, tile, gathered);
      }
      tile = gathered, spare_offset = arguments.buffer_bytes - spare_offset;
    } else {
      if (!is_tiled && needs_statistics(kind)) {
        ops.compute_statistics(kind, tile, get_statistics());
        __syncthreads();
      }
      ops.apply_in_place(kind, op.magnitude, tile, get_statistics());
    }
    __syncthreads();
  }

  const bool is_last_pass = end_step == params.op_count;
  if (is_last_pass) {
    ops.fill_cutout(task.cutout, tile);
    __syncthreads();
  } else if (needs_statistics(task.next_kind)) {
    ops.compute_statistics(task.next_kind, tile, get_statistics());
    __syncthreads();
    Ops::merge_statistics(task.next_kind, get_statistics(), get_image_statistics(end_step));
  }
  const int span_bytes = task.rows.get_size() * task.columns.get_size() * kPixelBytes;
  if (task.stores_tile) copy_tile<false, kBlockSize>(arguments.staging, tile.data, target, span_bytes);
  if (is_last_pass) return;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    atomicAdd(arguments.finished_counts + task.sample, 1u);
  }
}

void plan_tiles(Arguments& arguments, LaunchOptions options) {
  const RandAugmentParams& params = arguments.params;
  const int pixel_bytes = params.channel_count * get_element_size(params.dtype);
  const int64_t row_bytes = int64_t{params.width} * pixel_bytes;
  const int max_height = static_cast<int>(kMaxBufferBytes / row_bytes);
  // Sharpness needs one more row on either side.
  arguments.tile_height = max_value(min_value(static_cast<int>(kTileBytes / row_bytes), max_height - 2), 1);
  arguments.tile_width = row_bytes <= kTileBytes ? params.width : kTileBytes / pixel_bytes / kWarpSize * kWarpSize;
  arguments.buffer_height = row_bytes > kTileBytes ? 0 : max_height < 3 ? 1 : arguments.tile_height + 2;
  arguments.column_tile_count = static_cast<int>(ceil_div(params.width, arguments.tile_width));
  arguments.tile_count = static_cast<int>(ceil_div(params.height, arguments.tile_height)) * arguments.column_tile_count;
  arguments.phase_count = max_value(params.op_count, 1) + 1;
  arguments.group_size = static_cast<int>(ceil_div(kGroupTileCount, arguments.tile_count));

  const int64_t statistics_count = params.sample_count * params.op_count;
  const int64_t byte_count = statistics_count * sizeof(Statistics) + (params.sample_count + 1) * sizeof(unsigned);
  if (byte_count > params.workspace_bytes) throw std::invalid_argument("rand_augment's workspace is too small");
  arguments.statistics = static_cast<Statistics*>(params.workspace);
  arguments.finished_counts = reinterpret_cast<unsigned*>(arguments.statistics + statistics_count);
  arguments.block_counter = arguments.finished_counts + params.sample_count;
  check_cuda(cudaMemsetAsync(params.workspace, 0, byte_count, static_cast<cudaStream_t>(options.stream)));
}

template <class T, int kChannels, bool kIsChannelsLast>
void launch_tiles(const RandAugmentParams& params, LaunchOptions options) {
  Arguments arguments{params};
  if (params.get_sample_size() * sizeof(T) > kMaxBufferBytes) {
    plan_tiles(arguments, options);
  } else {
    arguments.tile_height = arguments.buffer_height = params.height, arguments.tile_width = params.width;
    arguments.tile_count = arguments.phase_count = 1;
  }
  using Tile = typename TileOps<T, kChannels, kIsChannelsLast>::Tile;
  const int span_bytes = max_value(arguments.buffer_height, 1) * arguments.tile_width * Tile::kPixelSize * sizeof(T);
  const int64_t plane_bytes = Tile::kPlaneCount > 1 ? params.get_pixel_count() * int64_t{sizeof(T)} : 0;
  arguments.staging =
      StagingLayout::from_planes<kBlockSize>(Tile::kPlaneCount, plane_bytes, span_bytes + kPaddingBytes);
  arguments.buffer_bytes = max_value<int>(arguments.staging.get_buffer_bytes(), sizeof(Statistics));
  arguments.lane_shift = min_value(ceil_log2(arguments.tile_width), ThreadGroup<kBlockSize>::kMaxLaneShift);
  const int64_t block_count = params.sample_count * arguments.phase_count * arguments.tile_count;
  launch_kernel(rand_augment_kernel<T, kChannels, kIsChannelsLast>,
                {block_count, kBlockSize, kPaddingBytes + 2 * arguments.buffer_bytes}, options, arguments);
}

}  // namespace

void rand_augment(const RandAugmentParams& params, LaunchOptions options) {
  dispatch_image_type(params.dtype, [&](auto type) {
    using T = decltype(type);
    if (params.channel_count == 1) return launch_tiles<T, 1, false>(params, options);
    params.is_channels_last ? launch_tiles<T, kMaxChannels, true>(params, options)
                            : launch_tiles<T, kMaxChannels, false>(params, options);
  });
}

}  // namespace pyccr
