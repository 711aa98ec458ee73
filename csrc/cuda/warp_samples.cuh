// The fine values under one output tile of warp_affine, which a block accumulates in registers and then downsamples.
#pragma once

#include "cuda/warp_window.cuh"

namespace pyccr::warping {

constexpr int kFineSize = 2 * kTileSize + kTapCount - 2;

// Where the fine values of one tile, or in the adjoint of one mirror image of it, lie in the upsampled input.
struct TilePlan {
  // Beyond these limits a tile spans too many windows, or fp32 positions are too coarse.
  static constexpr int kMaxStretch = 4, kMaxRadius = 4;

  Box taps;                // starts at odd indices; empty if the tile is zero
  int origin_x, origin_y;  // the fine index of the tile's first value
  bool is_extreme;         // if so, only `scanner` is set below, and only in the adjoint
  RowScanner scanner;
  int tap_count_x, tap_count_y;
  // The floor of start + step * (column, row) is a value's first tap, relative to `taps`.
  float start_x, start_y, step_xx, step_xy, step_yx, step_yy;
  // The adjoint's taps with a nonzero weight lie within this distance of a value's preimage.
  float radius_x, radius_y;
};

PYCCR_DEVICE Span align_to_cell(Span span) { return {(span.begin - 1) | 1, span.end}; }

PYCCR_DEVICE TilePlan plan_forward(const WarpAffineParams& params, const AffineMap& map, Box tile) {
  const Box fine{get_fine_support(tile.x), get_fine_support(tile.y)};
  const Box taps =
      map.find_image(fine, {get_source_domain(params.width).expand(1), get_source_domain(params.height).expand(1)});
  if (taps.is_empty()) return {};
  TilePlan plan{{align_to_cell(taps.x), align_to_cell(taps.y)}, fine.x.begin, fine.y.begin};
  plan.is_extreme = map.get_stretch() > TilePlan::kMaxStretch;
  if (plan.is_extreme) return plan;
  plan.tap_count_x = plan.tap_count_y = 2;
  plan.start_x = map.map_x(plan.origin_x, plan.origin_y) - plan.taps.x.begin;
  plan.start_y = map.map_y(plan.origin_x, plan.origin_y) - plan.taps.y.begin;
  plan.step_xx = map.xx, plan.step_xy = map.xy, plan.step_yx = map.yx, plan.step_yy = map.yy;
  return plan;
}

// Every value reads `tap_count` taps, also where some have no weight or lie outside `domain`.
PYCCR_DEVICE Span add_zero_taps(Span taps, Span domain, int tap_count, double radius) {
  const int excess = tap_count - static_cast<int>(2 * radius);
  return {taps.begin - (taps.begin == domain.begin ? tap_count - 1 : 0),
          taps.end + (taps.end == domain.end ? max_value(tap_count - 1, excess) : excess)};
}

PYCCR_DEVICE TilePlan plan_adjoint(const WarpAffineParams& params, const AffineMap& map, Box tile, Mirror mirror_x,
                                   Mirror mirror_y) {
  const Box pixels = tile.intersect({mirror_x.get_pixels(), mirror_y.get_pixels()});
  if (pixels.is_empty()) return {};
  const Box source{get_fine_support(mirror_x.reflect(pixels.x)), get_fine_support(mirror_y.reflect(pixels.y))};
  const Box domain{get_target_domain(params.width), get_target_domain(params.height)};
  Box taps = map.find_preimage(source, domain);
  if (taps.is_empty()) return {};
  TilePlan plan{{}, get_fine_support(mirror_x.reflect(tile.x)).begin, get_fine_support(mirror_y.reflect(tile.y)).begin};
  const double reciprocal = compute_reciprocal(map.get_determinant());
  const double xx = map.yy * reciprocal, xy = -map.xy * reciprocal, yx = -map.yx * reciprocal, yy = map.xx * reciprocal;
  const double radius_x = fabs(xx) + fabs(xy), radius_y = fabs(yx) + fabs(yy);
  plan.is_extreme = map.get_determinant() == 0 || map.get_stretch() > TilePlan::kMaxStretch ||
                    max_value(radius_x, radius_y) > TilePlan::kMaxRadius;
  if (!plan.is_extreme) {
    plan.tap_count_x = max_value(2, static_cast<int>(ceil(2 * radius_x)));
    plan.tap_count_y = max_value(1, static_cast<int>(ceil(2 * radius_y)));
    taps = {add_zero_taps(taps.x, domain.x, plan.tap_count_x, radius_x),
            add_zero_taps(taps.y, domain.y, plan.tap_count_y, radius_y)};
  }
  plan.taps = {align_to_cell(taps.x), align_to_cell(taps.y)};
  if (plan.is_extreme) {
    plan.scanner = RowScanner::from_map(map);
    return plan;
  }
  const double u = plan.origin_x - map.offset_x, v = plan.origin_y - map.offset_y;
  plan.start_x = xx * u + xy * v + (map.center_x - plan.taps.x.begin + 1 - radius_x);
  plan.start_y = yx * u + yy * v + (map.center_y - plan.taps.y.begin + 1 - radius_y);
  plan.step_xx = xx, plan.step_xy = xy, plan.step_yx = yx, plan.step_yy = yy;
  plan.radius_x = radius_x, plan.radius_y = radius_y;
  return plan;
}

PYCCR_DEVICE float compute_tent(float distance) { return __saturatef(1 - fabsf(distance)); }

// A thread has every sixth row of one column. A warp's values then form a near square, which spreads its taps over the
// banks at any rotation.
template <bool kIsAdjoint, int kChannels>
class TileSamples {
 public:
  PYCCR_DEVICE TileSamples(const ChannelGroup<kChannels>& group, const AffineMap& map, const TilePlan& plan)
      : group_(group), map_(map), plan_(plan) {}

  PYCCR_DEVICE void compute_values() {
    if (!kIsAdjoint && plan_.is_extreme) return sample_input();
    // Windows overlap, so that each value finds all its taps in one. An extreme plan sums over windows instead.
    const int overlap_x = plan_.is_extreme ? 0 : plan_.tap_count_x - 1;
    const int overlap_y = plan_.is_extreme ? 0 : plan_.tap_count_y - 1;
    const int stride_x = (kWindowSize - overlap_x) & ~1, stride_y = (kWindowSize - overlap_y) & ~1;
    for (int y = plan_.taps.y.begin; y + overlap_y < plan_.taps.y.end; y += stride_y) {
      for (int x = plan_.taps.x.begin; x + overlap_x < plan_.taps.x.end; x += stride_x) {
        const Box box = plan_.taps.intersect({{x, x + stride_x + overlap_x}, {y, y + stride_y + overlap_y}});
        if (kIsAdjoint && plan_.is_extreme && map_.find_image(box, get_fine_box()).is_empty()) continue;
        InputWindow::fill(group_, box);
        if (threadIdx.x < kOwnerCount) sample_window(box);
      }
    }
  }

  // Adds pixel (x, y) of the downsampled tile to `pixel`. It overwrites the window.
  PYCCR_DEVICE void add_downsampled(float (&pixel)[kChannels], int x, int y, bool is_used) const {
    float* const values = InputWindow::get_data();                   // [value][channel][thread]
    float* const rows = values + kChannels * kFineSize * kFineSize;  // [row][channel][fine column]
    __syncthreads();
    if (threadIdx.x < kOwnerCount) store_values(values);
    __syncthreads();
    if (threadIdx.x < kChannels * kFineSize) {
      const float* source = values + threadIdx.x * kRowStep;  // one channel of one column
      float fine[kFineSize];
#pragma unroll
      for (int row = 0; row < kFineSize; row += 2) {
        load_pair(fine + row, source + row / kRowStep * kChannels * kOwnerCount + row % kRowStep);
      }
#pragma unroll
      for (int row = 0; row < kTileSize; ++row) {
        rows[row * kChannels * kFineSize + threadIdx.x] = filter_down(fine + 2 * row);
      }
    }
    __syncthreads();
    if (!is_used) return;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      float fine[kTapCount];
#pragma unroll
      for (int k = 0; k < kTapCount; k += 2) load_pair(fine + k, rows + (y * kChannels + c) * kFineSize + 2 * x + k);
      pixel[c] += filter_down(fine);
    }
  }

 private:
  using InputWindow = Window<kIsAdjoint, kChannels>;
  static constexpr int kRowStep = 6, kValueCount = kFineSize / kRowStep, kOwnerCount = kFineSize * kRowStep;
  static_assert(kFineSize % kRowStep == 0 && kOwnerCount <= kBlockSize);
  static_assert(kChannels * kFineSize * (kFineSize + kTileSize) * sizeof(float) <= InputWindow::kByteCount);

  PYCCR_DEVICE static int get_column() { return threadIdx.x / kRowStep; }
  PYCCR_DEVICE static int get_row(int value) { return threadIdx.x % kRowStep + value * kRowStep; }

  PYCCR_DEVICE static void load_pair(float* values, const float* address) {
    const float2 pair = *reinterpret_cast<const float2*>(address);
    values[0] = pair.x, values[1] = pair.y;
  }

  PYCCR_DEVICE static void add_tap(float (&sums)[kChannels], const float* tap, float weight) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c] += weight * tap[c * InputWindow::kLineSize];
  }

  PYCCR_DEVICE Box get_fine_box() const {
    return {{plan_.origin_x, plan_.origin_x + kFineSize}, {plan_.origin_y, plan_.origin_y + kFineSize}};
  }

  PYCCR_DEVICE void store_values(float* values) const {
    const Span rows = get_source_domain(group_.params.height);
    const bool has_column = get_source_domain(group_.params.width).contains(plan_.origin_x + get_column());
#pragma unroll
    for (int k = 0; k < kValueCount; ++k) {
      const bool exists = !kIsAdjoint || (has_column && rows.contains(plan_.origin_y + get_row(k)));
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        values[(k * kChannels + c) * kOwnerCount + threadIdx.x] = exists ? values_[k][c] : 0;
      }
    }
  }

  PYCCR_DEVICE void sample_window(Box box) {
    if constexpr (!kIsAdjoint) {
      interpolate_taps(box);
    } else if (plan_.is_extreme) {
      gather_scanned_taps(box);
    } else if (plan_.tap_count_x == 2) {
      gather_taps<2>(box);
    } else if (plan_.tap_count_x == 3) {
      gather_taps<3>(box);
    } else if (plan_.tap_count_x == 4) {
      gather_taps<4>(box);
    } else {
      gather_taps<0>(box);
    }
  }

  // Calls add_taps(sums, first tap, fraction x, fraction y) for each value that has all its taps in the window `box`.
  // Positions do not depend on the window, so their rounding cannot assign a value to two windows or to none.
  template <class AddTaps>
  PYCCR_DEVICE void for_each_value(Box box, AddTaps add_taps) {
    const int offset_x = box.x.begin - plan_.taps.x.begin, offset_y = box.y.begin - plan_.taps.y.begin;
    const unsigned limit_x = box.x.get_size() - plan_.tap_count_x + 1,
                   limit_y = box.y.get_size() - plan_.tap_count_y + 1;
    const float column = get_column(), row = get_row(0), step_x = plan_.step_xy, step_y = plan_.step_yy;
    const float first_x = fmaf(plan_.step_xx, column, fmaf(step_x, row, plan_.start_x));
    const float first_y = fmaf(plan_.step_yx, column, fmaf(step_y, row, plan_.start_y));
#pragma unroll
    for (int k = 0; k < kValueCount; ++k) {
      const float x = fmaf(step_x, k * kRowStep, first_x), y = fmaf(step_y, k * kRowStep, first_y);
      const int tap_x = static_cast<int>(floorf(x)), tap_y = static_cast<int>(floorf(y));
      const unsigned index_x = tap_x - offset_x, index_y = tap_y - offset_y;
      if (index_x < limit_x && index_y < limit_y) {
        add_taps(values_[k], InputWindow::get_data() + index_y * InputWindow::kRowPitch + index_x, x - tap_x,
                 y - tap_y);
      }
    }
  }

  PYCCR_DEVICE void interpolate_taps(Box box) {
    for_each_value(box, [](float(&sums)[kChannels], const float* taps, float fraction_x, float fraction_y) {
      const float weight = fraction_x * fraction_y;
      add_tap(sums, taps, (1 - fraction_x) - (fraction_y - weight));
      add_tap(sums, taps + 1, fraction_x - weight);
      add_tap(sums, taps + InputWindow::kRowPitch, fraction_y - weight);
      add_tap(sums, taps + InputWindow::kRowPitch + 1, weight);
    });
  }

  // The adjoint gathers, so it needs no atomics. kColumnCount is plan_.tap_count_x, or 0 for any count.
  template <int kColumnCount>
  PYCCR_DEVICE void gather_taps(Box box) {
    const float xx = map_.xx, xy = map_.xy, yx = map_.yx, yy = map_.yy;
    const float corner_x = 1 - plan_.radius_x, corner_y = 1 - plan_.radius_y;
    const int column_count = plan_.tap_count_x, tap_span = plan_.tap_count_y * InputWindow::kRowPitch;
    for_each_value(box, [&](float(&sums)[kChannels], const float* taps, float fraction_x, float fraction_y) {
      const float delta_x = corner_x - fraction_x, delta_y = corner_y - fraction_y;
      float u = xx * delta_x + xy * delta_y, v = yx * delta_x + yy * delta_y;
      int offset = 0;
#pragma unroll 1
      do {
        const auto add_column = [&](int k) {
          const float weight =
              k ? compute_tent(u + xx * k) * compute_tent(v + yx * k) : compute_tent(u) * compute_tent(v);
          add_tap(sums, taps + offset + k, weight);
        };
        if constexpr (kColumnCount > 0) {
#pragma unroll
          for (int k = 0; k < kColumnCount; ++k) add_column(k);
        } else {
#pragma unroll 1
          for (int k = 0; k < column_count; ++k) add_column(k);
        }
        u += xy, v += yy, offset += InputWindow::kRowPitch;
      } while (offset < tap_span);
    });
  }

  // Calls add_terms(sums, x, y) for each value's fine index. Rotating the registers keeps the loop rolled.
  template <class AddTerms>
  PYCCR_DEVICE void add_to_each_value(AddTerms add_terms) {
#pragma unroll 1
    for (int k = 0; k < kValueCount; ++k) {
      float sums[kChannels] = {};
      add_terms(sums, plan_.origin_x + get_column(), plan_.origin_y + get_row(k));
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const float total = values_[0][c] + sums[c];
#pragma unroll
        for (int i = 1; i < kValueCount; ++i) values_[i - 1][c] = values_[i][c];
        values_[kValueCount - 1][c] = total;
      }
    }
  }

  PYCCR_DEVICE void sample_input() {
    add_to_each_value([&](float(&sums)[kChannels], int x, int y) {
      sample_directly(group_.params, map_, x, y,
                      [&](int column, int row, float weight) { group_.add_pixel(sums, column, row, weight); });
    });
  }

  // Visits only taps with a nonzero weight, so that even a singular matrix takes time linear in the image's area.
  PYCCR_DEVICE void gather_scanned_taps(Box box) {
    add_to_each_value([&](float(&sums)[kChannels], int x, int y) {
      const Box value{{x, x + 1}, {y, y + 1}};
      if (map_.find_image(box, value).is_empty()) return;
#pragma unroll 1
      for (int row = box.y.begin; row < box.y.end; ++row) {
        const Span columns = plan_.scanner.find_columns(map_, row, value, box.x);
        const float* taps = InputWindow::get_data() + (row - box.y.begin) * InputWindow::kRowPitch;
#pragma unroll 1
        for (int column = columns.begin; column < columns.end; ++column) {
          const float weight = compute_tent(map_.map_x(column, row) - x) * compute_tent(map_.map_y(column, row) - y);
          add_tap(sums, taps + (column - box.x.begin), weight);
        }
      }
    });
  }

  const ChannelGroup<kChannels>& group_;
  const AffineMap& map_;
  const TilePlan& plan_;
  float values_[kValueCount][kChannels] = {};
};

}  // namespace pyccr::warping
