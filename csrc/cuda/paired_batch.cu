// Plans the tiles of paired_batch and its adjoint, and launches one kernel for either.
#include "paired_batch.h"

#include "cuda/paired_batch_tile.cuh"

namespace pyccr {
namespace {

using namespace image_tiles;

constexpr int kMinBlocksPerSm = 6;
constexpr int kTileBytes = 12288;
constexpr int kLookaheadBytes = 8 << 20;  // enough for the sums to finish first, and little enough to stay in L2

// The grid has a slot of blocks for each image. Its first blocks sum that image; the others transform an earlier one.
template <bool kIsAdjoint, class T, int kStaticChannels, bool kIsStaged>
__global__ void __launch_bounds__(kBlockSize, kIsStaged ? kMinBlocksPerSm - kIsAdjoint : 3)
    paired_batch_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ SampleTransform transform;
  const unsigned part_count = arguments.part_count, slot_size = part_count + arguments.tile_count;
  const unsigned block = part_count ? take_block_number(arguments.block_counter) : blockIdx.x;
  const unsigned slot = block / slot_size, index = block - slot * slot_size;
  const unsigned sample = index < part_count ? slot : slot - arguments.lookahead;  // wraps before the first image
  if (sample >= arguments.params.sample_count) return;
  TileTransformer<kIsAdjoint, T, kStaticChannels, kIsStaged> transformer(arguments, sample, transform);
  index < part_count ? transformer.sum_part(index) : transformer.transform_tile(index - part_count);
}

// log2 of the most threads that can share `item_count` items with few more idle lanes than one warp would have.
int select_lane_shift(int64_t item_count) {
  const int min_shift = min_value(ceil_log2(item_count), ceil_log2(kWarpSize));
  const auto count_slots = [=](int shift) { return round_up(item_count, int64_t{1} << shift); };
  int shift = ThreadGroup<kBlockSize>::kMaxLaneShift;
  while (8 * count_slots(shift) > 9 * count_slots(min_shift)) --shift;
  return shift;
}

template <class Predicate>
bool all_views_satisfy(const PairedBatchParams& params, Predicate predicate) {
  for (int k = 0; k < params.source_count; ++k) {
    for (const ImageBatch& view : {params.sources[k].images, params.sources[k].plain, params.sources[k].transformed}) {
      if (view.data && !predicate(view)) return false;
    }
  }
  return true;
}

void set_tile_height(Arguments& arguments, int64_t max_height) {
  const int group_count = kBlockSize >> arguments.column_lane_shift, batch_height = group_count * kBatchRowCount;
  int64_t height = min_value<int64_t>(max_value<int64_t>(max_height, 1), group_count * kMaxRowsPerThread);
  if (height > batch_height) height -= height % batch_height;
  arguments.tile_height = static_cast<int>(min_value<int64_t>(height, arguments.params.height));
  arguments.rows_per_thread = static_cast<int>(ceil_div(arguments.tile_height, group_count));
}

// Returns false if the images cannot be staged.
template <class T>
bool plan_staged_tiles(Arguments& arguments, int buffer_count) {
  const PairedBatchParams& params = arguments.params;
  const int pixel_size = params.is_channels_last ? params.channel_count : 1,
            plane_count = params.channel_count / pixel_size;
  const int64_t row_size = int64_t{params.width} * pixel_size, plane_size = row_size * params.height;
  const auto is_dense = [&](const ImageBatch& view) {
    return (params.width == 1 || view.stride_x == pixel_size) && (params.height == 1 || view.stride_y == row_size) &&
           (params.channel_count == 1 || view.stride_c == (params.is_channels_last ? 1 : plane_size));
  };
  const int64_t image_row_bytes = row_size * plane_count * sizeof(T);
  const int64_t max_height =
      (kMaxDynamicSharedBytes / buffer_count - (plane_count + int64_t{2}) * kVectorBytes) / image_row_bytes;
  if (max_height < 1 || !all_views_satisfy(params, is_dense)) return false;

  arguments.tile_width = params.width;
  arguments.column_lane_shift = select_lane_shift(params.width);
  const int batch_height = (kBlockSize >> arguments.column_lane_shift) * kBatchRowCount;
  const int64_t preferred_height = round_up<int64_t>(max_value<int64_t>(kTileBytes / image_row_bytes, 1), batch_height);
  set_tile_height(arguments, min_value(max_height, preferred_height));
  arguments.pixel_bytes = pixel_size * sizeof(T);
  arguments.row_bytes = params.width * arguments.pixel_bytes;
  arguments.staging = StagingLayout::from_planes<kBlockSize>(plane_count, plane_count > 1 ? plane_size * sizeof(T) : 0,
                                                             arguments.tile_height * arguments.row_bytes);
  arguments.channel_bytes = params.is_channels_last ? sizeof(T) : arguments.staging.shared_plane_bytes;
  arguments.buffer_bytes = arguments.staging.get_buffer_bytes();
  const bool uses_vectors = row_size % kVectorWidth<T> == 0 && all_views_satisfy(params, [](const ImageBatch& view) {
                              return are_aligned(kVectorBytes, view.data) && view.stride_n % kVectorWidth<T> == 0;
                            });
  arguments.sum_layout = {plane_count, pixel_size, select_lane_shift(row_size / (uses_vectors ? kVectorWidth<T> : 1)),
                          uses_vectors};
  return true;
}

void plan_direct_tiles(Arguments& arguments) {
  const PairedBatchParams& params = arguments.params;
  arguments.column_lane_shift = select_lane_shift(params.width);
  arguments.tile_width = min_value(params.width, 4 * kBlockSize);
  set_tile_height(arguments, (kBlockSize >> arguments.column_lane_shift) * kBatchRowCount);
  arguments.sum_layout = {params.channel_count, 1, arguments.column_lane_shift, false};
}

void plan_partial_sums(Arguments& arguments, LaunchOptions options) {
  const PairedBatchParams& params = arguments.params;
  const int64_t batch_height = (kBlockSize >> arguments.sum_layout.lane_shift) * kSumPrefetchDepth;
  arguments.part_height = static_cast<int>(round_up(ceil_div(params.height, params.max_part_count), batch_height));
  arguments.part_count = static_cast<int>(ceil_div(params.height, arguments.part_height));
  const int64_t sample_bytes = params.get_sample_size() * get_element_size(params.dtype);
  arguments.lookahead = static_cast<int>(min_value(ceil_div(kLookaheadBytes, sample_bytes), params.sample_count));
  const int64_t sum_count = params.sample_count * arguments.part_count;
  arguments.block_counter = reinterpret_cast<unsigned*>(params.partial_sums + sum_count);
  check_cuda(cudaMemsetAsync(params.partial_sums, kPendingSum & 0xff, (sum_count + 1) * sizeof(float),
                             static_cast<cudaStream_t>(options.stream)));
}

template <bool kIsAdjoint, class T>
void launch_tiles(const PairedBatchParams& params, LaunchOptions options) {
  const Transform& transform = params.transform;
  const int buffer_count = kIsAdjoint && transform.border != Border::kZeros && transform.shift_y > 0 ? 3 : 2;
  Arguments arguments{params};
  auto kernel = paired_batch_kernel<kIsAdjoint, T, 0, true>;
  if (!plan_staged_tiles<T>(arguments, buffer_count)) {
    plan_direct_tiles(arguments);
    kernel = paired_batch_kernel<kIsAdjoint, T, 0, false>;
  } else if (params.channel_count == 3 && transform.noise == 0) {
    kernel = paired_batch_kernel<kIsAdjoint, T, 3, true>;
  } else if (params.channel_count == 4 && transform.noise == 0) {
    kernel = paired_batch_kernel<kIsAdjoint, T, 4, true>;
  }
  arguments.tile_count =
      static_cast<int>(ceil_div(params.height, arguments.tile_height) * ceil_div(params.width, arguments.tile_width));
  if (params.partial_sums) plan_partial_sums(arguments, options);
  const int64_t block_count =
      (params.sample_count + arguments.lookahead) * (arguments.part_count + arguments.tile_count);
  launch_kernel(kernel, {block_count, kBlockSize, buffer_count * arguments.buffer_bytes}, options, arguments);
}

}  // namespace

void paired_batch(const PairedBatchParams& params, LaunchOptions options) {
  dispatch_image_type(params.dtype, [&](auto type) { launch_tiles<false, decltype(type)>(params, options); });
}

void paired_batch_adjoint(const PairedBatchParams& params, LaunchOptions options) {
  dispatch_float_type(params.dtype, [&](auto type) { launch_tiles<true, decltype(type)>(params, options); });
}

}  // namespace pyccr
