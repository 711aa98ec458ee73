// A task makes one tile of the output, in up to four channels, by the cheapest method that its matrix allows.
#include "warp_affine.h"

#include <atomic>

#include "cpu/warp_bilinear.h"
#include "cpu/warp_separable.h"

namespace pyccr {
namespace {

using namespace warping;

constexpr int kMaxTileSize = 64;
static_assert(2 * kMaxTileSize + kTapCount - 2 <= BilinearTaps::kCapacity);
// The forward pass splits a tile that covers more than kSplitStretch times its side, so that the upsampled source stays
// small. Beyond kMaxStretch, most of that would go unread.
constexpr int kSplitStretch = 2, kMaxStretch = 16;

// Tiles of nearly equal size, which is a multiple of the vector width.
int select_tile_size(int size) {
  return round_up(static_cast<int>(ceil_div(size, ceil_div(size, kMaxTileSize))), kLanes);
}

void compute_forward_tile(const ChannelGroup& group, const AffineMap& map, Box tile) {
  Box part = tile;
  const auto store_row = [&](int y, const Quad* pixels) { group.store_row(part.x, y, pixels); };
  if (map.is_pixel_shift()) {
    Quad line[kMaxTileSize];
    for (int y = tile.y.begin; y < tile.y.end; ++y) {
      group.load_row(tile.x.shift(map.get_shift_x()), y + map.get_shift_y(), line);
      store_row(y, line);
    }
    return;
  }
  if (is_separable(map)) return filter_separably(group, map, tile, tile, store_row);
  if (map.get_stretch() > kMaxStretch) return gather_directly(group, map, tile, store_row);
  const int size = kMaxTileSize / max_value(1, static_cast<int>(ceil(map.get_stretch() / kSplitStretch)));
  for (int y = tile.y.begin; y < tile.y.end; y += size) {
    for (int x = tile.x.begin; x < tile.x.end; x += size) {
      part = tile.intersect({{x, x + size}, {y, y + size}});
      gather_bilinearly(group, map, part, store_row);
    }
  }
}

// The copies of some pixels of an axis in the extended source. Adjacent copies merge, and so share their margins.
class MirrorImages {
 public:
  MirrorImages(Span pixels, int size) {
    for (const int kind : {1, 0, 2}) {
      const Mirror mirror{kind, size};
      const Span span = mirror.reflect(pixels.intersect(mirror.get_pixels()));
      if (span.is_empty()) continue;
      if (count_ > 0 && spans_[count_ - 1].end == span.begin) {
        spans_[count_ - 1].end = span.end;
      } else {
        spans_[count_++] = span;
      }
    }
  }

  const Span* begin() const { return spans_; }
  const Span* end() const { return spans_ + count_; }

 private:
  Span spans_[Mirror::kCount];
  int count_ = 0;
};

// The pixels that depend on the fine indices `fine`.
Span get_dependent_pixels(Span fine) { return {get_cells(fine).begin - 2, get_cells(fine).end + 3}; }

// Calls emit_row(columns, y, pixels) for the terms of the gradient of a box of the extended source.
template <class EmitRow>
void compute_adjoint_box(const ChannelGroup& group, const AffineMap& map, Box box, EmitRow emit_row) {
  const int height = group.params.height, width = group.params.width;
  const auto emit_box_row = [&](int y, const Quad* pixels) { emit_row(box.x, y, pixels); };
  if (map.is_pixel_shift()) {
    box = box.intersect({Span{0, width}.shift(map.get_shift_x()), Span{0, height}.shift(map.get_shift_y())});
    Quad line[Mirror::kCount * kMaxTileSize];
    for (int y = box.y.begin; y < box.y.end && !box.x.is_empty(); ++y) {
      group.load_row(box.x.shift(-map.get_shift_x()), y - map.get_shift_y(), line);
      emit_box_row(y, line);
    }
    return;
  }
  const Box domain{get_target_domain(width), get_target_domain(height)};
  const Box taps = map.find_image(domain, {get_fine_support(box.x), get_fine_support(box.y)});
  const Box target = taps.is_empty() ? Box{} : map.find_preimage(taps, domain);
  if (target.is_empty()) return;
  box = box.intersect({get_dependent_pixels(taps.x), get_dependent_pixels(taps.y)});
  if (!is_separable(map)) return scatter_bilinearly(group, map, box, target, emit_box_row);
  const Box inputs{get_dependent_pixels(target.x), get_dependent_pixels(target.y)};
  filter_separably(group, map, box, inputs.intersect({{0, width}, {0, height}}), emit_box_row);
}

void compute_adjoint_tile(const ChannelGroup& group, const AffineMap& map, Box tile) {
  const int height = group.params.height, width = group.params.width, pitch = tile.x.get_size();
  thread_local ScratchBuffer buffer;
  Quad* const sums = buffer.reserve<Quad>(pitch * tile.y.get_size());
  std::fill_n(sums, pitch * tile.y.get_size(), Quad{});
  const auto add_row = [=](Span columns, int y, const Quad* pixels) {
    Quad* const row = sums + (resolve_pixel(y, height, true) - tile.y.begin) * pitch;
    const Span inside = columns.intersect({0, width});
    for (int x = inside.begin; x < inside.end; ++x) row[x - tile.x.begin] += pixels[x - columns.begin];
    for (int x = columns.begin; x < min_value(columns.end, 0); ++x) row[-x - tile.x.begin] += pixels[x - columns.begin];
    for (int x = max_value(columns.begin, width); x < columns.end; ++x) {
      row[2 * (width - 1) - x - tile.x.begin] += pixels[x - columns.begin];
    }
  };
  for (const Span rows : MirrorImages(tile.y, height)) {
    for (const Span columns : MirrorImages(tile.x, width)) compute_adjoint_box(group, map, {columns, rows}, add_row);
  }
  for (int y = tile.y.begin; y < tile.y.end; ++y) group.store_row(tile.x, y, sums + (y - tile.y.begin) * pitch);
}

void fill_with_nan(const ChannelGroup& group, Box tile) {
  Quad line[kMaxTileSize];
  std::fill_n(line, kMaxTileSize, Quad{} + NAN);
  for (int y = tile.y.begin; y < tile.y.end; ++y) group.store_row(tile.x, y, line);
}

}  // namespace

void warp_affine(const WarpAffineParams& params, LaunchOptions options) {
  const int tile_width = select_tile_size(params.width), tile_height = select_tile_size(params.height);
  const int64_t column_count = ceil_div(params.width, tile_width), row_count = ceil_div(params.height, tile_height);
  const int64_t group_count = ceil_div(params.channel_count, kPixelChannels);
  const int64_t task_count = params.input.size[0] * group_count * row_count * column_count;
  const auto run_task = [&](int64_t task) {
    const int64_t plane = task / (row_count * column_count), sample = plane / group_count;
    const int x = task % column_count * tile_width, y = task / column_count % row_count * tile_height;
    const Box tile = Box{{x, x + tile_width}, {y, y + tile_height}}.intersect({{0, params.width}, {0, params.height}});
    const ChannelGroup group(params, sample, plane % group_count * kPixelChannels);
    const AffineMap map = AffineMap::from_sample(params, sample);
    if (!map.is_finite()) return fill_with_nan(group, tile);
    params.is_adjoint ? compute_adjoint_tile(group, map, tile) : compute_forward_tile(group, map, tile);
  };
  advise_huge_pages(params.output);
  // An element costs about eight times a copy's, and a task's cost depends on its matrix, so threads take the next one.
  const int thread_count = select_thread_count(options, 8 * params.input.numel);
  std::atomic<int64_t> next_task{0};
  parallel_for(min_value<int64_t>(thread_count, task_count), thread_count, [&](int64_t) {
    for (int64_t task; (task = next_task++) < task_count;) run_task(task);
  });
}

}  // namespace pyccr
