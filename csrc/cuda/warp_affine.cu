// A block makes one tile of the output, in three channels or in one. The adjoint sums the tile's nine mirror images.
#include "warp_affine.h"

#include "cuda/warp_samples.cuh"

namespace pyccr {
namespace {

using namespace warping;

template <int kChannels>
constexpr int kMinBlocksPerSm = kChannels > 1 ? 3 : 4;  // the most for which no register spills

struct Arguments {
  WarpAffineParams params;
  unsigned tile_count_x, tile_count_y, group_count;
};

// What the first threads of a block work out for all.
template <int kPlanCount>
struct BlockPlan {
  enum Method { kResample, kShift, kFillWithNan };

  AffineMap map;
  TilePlan tiles[kPlanCount];
  Method method;
  unsigned sample;
  int first_channel, tile_x, tile_y;
};

PYCCR_DEVICE Mirror get_mirror_x(const WarpAffineParams& params, int index) {
  return {index % Mirror::kCount, params.width};
}
PYCCR_DEVICE Mirror get_mirror_y(const WarpAffineParams& params, int index) {
  return {index / Mirror::kCount, params.height};
}

template <bool kIsAdjoint, class Plan>
PYCCR_DEVICE void plan_block(const Arguments& arguments, Plan& plan) {
  const WarpAffineParams& params = arguments.params;
  const unsigned tile_row = blockIdx.x / arguments.tile_count_x, plane = tile_row / arguments.tile_count_y;
  const int x = blockIdx.x % arguments.tile_count_x * kTileSize, y = tile_row % arguments.tile_count_y * kTileSize;
  const unsigned sample = plane / arguments.group_count;
  const AffineMap map = AffineMap::from_sample(params, sample);
  const auto method = !map.is_finite() ? Plan::kFillWithNan : map.is_pixel_shift() ? Plan::kShift : Plan::kResample;
  if (threadIdx.x == 0) {
    plan.map = map, plan.method = method, plan.sample = sample;
    plan.first_channel = plane % arguments.group_count, plan.tile_x = x, plan.tile_y = y;
  }
  if (method != Plan::kResample) return;
  const Box tile{{x, x + kTileSize}, {y, y + kTileSize}};
  if constexpr (kIsAdjoint) {
    plan.tiles[threadIdx.x] =
        plan_adjoint(params, map, tile, get_mirror_x(params, threadIdx.x), get_mirror_y(params, threadIdx.x));
  } else {
    plan.tiles[0] = plan_forward(params, map, tile.intersect({{0, params.width}, {0, params.height}}));
  }
}

template <bool kIsAdjoint, int kChannels>
__global__ void __launch_bounds__(kBlockSize, kMinBlocksPerSm<kChannels>)
    warp_affine_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kPlanCount = kIsAdjoint ? Mirror::kCount * Mirror::kCount : 1;
  using Plan = BlockPlan<kPlanCount>;
  __shared__ Plan plan;
  alignas(16) __shared__ float output_weights[kChannels][kChannels + 1];
  if (threadIdx.x < kPlanCount) {
    plan_block<kIsAdjoint>(arguments, plan);
  } else if (const unsigned index = threadIdx.x - kWarpSize; index < kChannels * (kChannels + 1)) {
    const unsigned plane = blockIdx.x / arguments.tile_count_x / arguments.tile_count_y;
    const ChannelGroup<kChannels> group{arguments.params, plane / arguments.group_count,
                                        static_cast<int>(plane % arguments.group_count)};
    const int row = index / (kChannels + 1), column = index % (kChannels + 1);
    output_weights[row][column] = group.get_output_weight(row, column);
  }
  __syncthreads();

  const WarpAffineParams& params = arguments.params;
  const ChannelGroup<kChannels> group{params, plan.sample, kChannels > 1 ? 0 : plan.first_channel};
  const int column = threadIdx.x % kTileSize, row = threadIdx.x / kTileSize;
  const int x = plan.tile_x + column, y = plan.tile_y + row;
  const bool is_in_image = x < params.width && y < params.height;
  float pixel[kChannels] = {};
  if (plan.method == Plan::kResample) {
#pragma unroll 1
    for (int index = 0; index < kPlanCount; ++index) {
      if (plan.tiles[index].taps.x.is_empty()) continue;
      TileSamples<kIsAdjoint, kChannels> samples(group, plan.map, plan.tiles[index]);
      samples.compute_values();
      const Mirror mirror_x = get_mirror_x(params, index), mirror_y = get_mirror_y(params, index);
      samples.add_downsampled(pixel, mirror_x.kind ? kTileSize - 1 - column : column,
                              mirror_y.kind ? kTileSize - 1 - row : row,
                              mirror_x.get_pixels().contains(x) && mirror_y.get_pixels().contains(y));
    }
  } else if (plan.method == Plan::kFillWithNan) {
    for (float& value : pixel) value = NAN;
  } else if (is_in_image) {
    gather_shifted(params, plan.map.get_shift_x(), plan.map.get_shift_y(), x, y,
                   [&](int input_x, int input_y) { group.add_pixel(pixel, input_x, input_y, 1); });
  }
  if (is_in_image) group.store_pixel(pixel, output_weights, x, y);
}

template <bool kIsAdjoint, int kChannels>
void launch_tiles(const WarpAffineParams& params, LaunchOptions options) {
  const Arguments arguments{params, static_cast<unsigned>(ceil_div(params.width, kTileSize)),
                            static_cast<unsigned>(ceil_div(params.height, kTileSize)),
                            static_cast<unsigned>(params.channel_count / kChannels)};
  const int64_t block_count =
      params.input.size[0] * arguments.group_count * arguments.tile_count_y * arguments.tile_count_x;
  launch_kernel(warp_affine_kernel<kIsAdjoint, kChannels>,
                {block_count, kBlockSize, Window<kIsAdjoint, kChannels>::get_shared_byte_count()}, options, arguments);
}

}  // namespace

void warp_affine(const WarpAffineParams& params, LaunchOptions options) {
  if (params.channel_count == 3) {
    params.is_adjoint ? launch_tiles<true, 3>(params, options) : launch_tiles<false, 3>(params, options);
  } else {
    params.is_adjoint ? launch_tiles<true, 1>(params, options) : launch_tiles<false, 1>(params, options);
  }
}

}  // namespace pyccr
