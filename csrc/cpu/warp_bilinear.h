// warp_affine for any matrix. The forward pass gathers from the upsampled source under a box of the target. The adjoint
// scatters the target into a box of the source that no other task writes.
//
// Each function calls emit_row(y, pixels) for the rows of its box.
#pragma once

#include "cpu/vector_math.h"
#include "cpu/warp_filters.h"

namespace pyccr::warping {

// The fine values of a box of the source.
struct FineBuffer {
  Box box;
  int pitch;
  Quad* data;

  static FineBuffer allocate(Box box) {
    thread_local ScratchBuffer buffer;
    const int pitch = get_line_pitch(box.x.get_size());
    return {box, pitch, buffer.reserve<Quad>(int64_t{pitch} * box.y.get_size())};
  }

  Quad* get_row(int y) const { return data + (y - box.y.begin) * pitch; }
  void clear() const { std::fill_n(data, pitch * box.y.get_size(), Quad{}); }

  void clear_outside(Box domain) const {
    const Span inside = box.x.intersect(domain.x);
    if (inside.get_size() == box.x.get_size() && box.y.intersect(domain.y).get_size() == box.y.get_size()) return;
    for (int y = box.y.begin; y < box.y.end; ++y) {
      const bool has_values = domain.y.contains(y) && !inside.is_empty();
      std::fill_n(get_row(y), has_values ? inside.begin - box.x.begin : box.x.get_size(), Quad{});
      if (has_values) std::fill_n(get_row(y) + (inside.end - box.x.begin), box.x.end - inside.end, Quad{});
    }
  }
};

// The first tap and the fractions of consecutive fine indices of the target. Positions are clamped to the buffer.
struct BilinearTaps {
  static constexpr int kCapacity = 160;

  alignas(64) uint32_t byte_offsets[kCapacity];
  alignas(64) float fractions_x[kCapacity];
  alignas(64) float fractions_y[kCapacity];

  // Lane k of each vector describes the index that is lane_order[k] after the vector's first.
  PYCCR_INLINE void compute(const AffineMap& map, const FineBuffer& buffer, int x, int y, int count, Vec lane_order) {
    const auto narrow = [](double value) { return static_cast<float>(std::clamp(value, -1e30, 1e30)); };
    const float start_x = narrow(map.map_x(x, y) - buffer.box.x.begin), step_x = map.xx;
    const float start_y = narrow(map.map_y(x, y) - buffer.box.y.begin), step_y = map.yx;
    const Vec last_x = broadcast(buffer.box.x.get_size() - 2), last_y = broadcast(buffer.box.y.get_size() - 2);
    const int pitch = buffer.pitch;
    for (int i = 0; i < count; i += kLanes, lane_order += kLanes) {
      const Vec u = min_lanes(last_x, max_lanes(Vec{}, lane_order * step_x + start_x));
      const Vec v = min_lanes(last_y, max_lanes(Vec{}, lane_order * step_y + start_y));
      const auto column = __builtin_convertvector(u, Vector<int32_t>),
                 row = __builtin_convertvector(v, Vector<int32_t>);
      store_bytes(byte_offsets + i, (row * pitch + column) * int{sizeof(Quad)});
      store_bytes(fractions_x + i, u - __builtin_convertvector(column, Vec));
      store_bytes(fractions_y + i, v - __builtin_convertvector(row, Vec));
    }
  }
};

// Pixel q of the result is at byte_offsets[4 * q] from `base`.
PYCCR_INLINE Vec gather_pixels(const Quad* base, const uint32_t* byte_offsets) {
  const auto get_address = [=](int q) {
    return reinterpret_cast<const float*>(reinterpret_cast<const char*>(base) + byte_offsets[4 * q]);
  };
#if defined(__AVX512F__)
  __m512 value = _mm512_zextps128_ps512(_mm_loadu_ps(get_address(0)));
  value = _mm512_insertf32x4(value, _mm_loadu_ps(get_address(1)), 1);
  value = _mm512_insertf32x4(value, _mm_loadu_ps(get_address(2)), 2);
  return _mm512_insertf32x4(value, _mm_loadu_ps(get_address(3)), 3);
#elif defined(__AVX2__)
  return _mm256_loadu2_m128(get_address(1), get_address(0));
#else
  Quad pixels[kPixelsPerVec];
  for (int q = 0; q < kPixelsPerVec; ++q) pixels[q] = load_bytes<Quad>(get_address(q));
  return load_bytes<Vec>(pixels);
#endif
}

template <int kLane>
struct BroadcastInQuads {
  static constexpr int get_source_lane(int lane) { return lane / 4 * 4 + kLane; }
};

// Interpolates the fine indices that lanes kLane to 3 of each quad of taps describe.
template <int kLane = 0>
PYCCR_INLINE void interpolate_pixels(const Quad* top, const Quad* bottom, const uint32_t* byte_offsets, Vec fractions_x,
                                     Vec fractions_y, Quad* line) {
  const Vec x = shuffle<BroadcastInQuads<kLane>>(fractions_x, fractions_x);
  const Vec y = shuffle<BroadcastInQuads<kLane>>(fractions_y, fractions_y);
  const auto interpolate = [](Vec a, Vec b, Vec fraction) { return a + (b - a) * fraction; };
  const auto gather = [=](const Quad* base) { return gather_pixels(base, byte_offsets + kLane); };
  store_bytes(line + kLane * kPixelsPerVec, interpolate(interpolate(gather(top), gather(top + 1), x),
                                                        interpolate(gather(bottom), gather(bottom + 1), x), y));
  if constexpr (kLane < 3) interpolate_pixels<kLane + 1>(top, bottom, byte_offsets, fractions_x, fractions_y, line);
}

// For each row of `cells`, those with taps of the fine indices `target`, which may fill only half of the box.
inline const Span* find_source_spans(const AffineMap& map, Box target, Box cells) {
  thread_local ScratchBuffer buffer;
  Span* spans = buffer.reserve<Span>(cells.y.get_size());
  std::fill_n(spans, cells.y.get_size(), cells.x);
  // With u and v relative to the map's offset, a * u + b * v is the determinant times one coordinate of the target.
  const auto constrain_spans = [&](double a, double b, Span indices, int center) {
    if (fabs(a) < 1e-3 * fabs(b) || a == 0) return;
    const Interval coordinates{double(indices.begin - center), double(indices.end - 1 - center)};
    const double reach = 1.51, first_v = 2 * cells.y.begin + 1.5 - map.offset_y;  // from the middle of a cell
    const Interval u =
        compute_range(map.offset_x, map.get_determinant() / a, coordinates, -b / a, {first_v - reach, first_v + reach});
    const Interval first_row{(u.low - 1.5 - reach) / 2, (u.high - 1.5 + reach) / 2};
    const double slope = -b / a;
    for (int row = 0; row < cells.y.get_size(); ++row) {
      spans[row] = find_integers({first_row.low + slope * row, first_row.high + slope * row}, spans[row]);
    }
  };
  constrain_spans(map.yy, -map.xy, target.x, map.center_x);
  constrain_spans(-map.yx, map.xx, target.y, map.center_y);
  return spans;
}

// Returns the upsampled source at all taps of `target`. Where the source ends, the buffer ends with zeros.
inline FineBuffer upsample_source(const ChannelGroup& group, const AffineMap& map, Box target) {
  const Box domain{get_source_domain(group.params.width), get_source_domain(group.params.height)};
  const Box taps = map.find_image(target, domain);
  if (taps.is_empty()) {
    const auto zeros = FineBuffer::allocate({{0, 2}, {0, 2}});
    zeros.clear();
    return zeros;
  }
  const Box cells{get_cells(taps.x.expand(2)), get_cells(taps.y.expand(2))};
  const auto buffer = FineBuffer::allocate(
      {{2 * cells.x.begin + 1, 2 * cells.x.end + 1}, {2 * cells.y.begin + 1, 2 * cells.y.end + 1}});
  Upsampler upsampler(group, cells, find_source_spans(map, target, cells));
  for (int index = 0; index < cells.y.get_size(); ++index) {
    Quad* row = buffer.get_row(buffer.box.y.begin + 2 * index);
    upsampler.upsample_row(index, row, row + buffer.pitch);
  }
  buffer.clear_outside(domain);
  return buffer;
}

// sample_row(y, line) writes the fine row y under `pixels`.
template <class SampleRow, class EmitRow>
void downsample_samples(Box pixels, SampleRow sample_row, EmitRow emit_row) {
  alignas(64) Quad line[BilinearTaps::kCapacity + kLinePadding];
  Downsampler downsampler(pixels.x.get_size());
  const Span rows = get_fine_support(pixels.y);
  for (int y = rows.begin, pixel_row = pixels.y.begin; y < rows.end; ++y) {
    sample_row(y, line);
    if (const Quad* result = downsampler.push_row(line)) emit_row(pixel_row++, result);
  }
}

// The fine support of `pixels` must fit in BilinearTaps.
template <class EmitRow>
void gather_bilinearly(const ChannelGroup& group, const AffineMap& map, Box pixels, EmitRow emit_row) {
  const Box target{get_fine_support(pixels.x), get_fine_support(pixels.y)};
  const FineBuffer source = upsample_source(group, map, target);
  const auto lanes = get_lane_indices();
  const Vec lane_order = __builtin_convertvector(lanes % 4 * kPixelsPerVec + lanes / 4, Vec);
  const auto sample_row = [&](int y, Quad* line) {
    const int count = target.x.get_size();
    const Quad *const top = source.data, *const bottom = top + source.pitch;
    BilinearTaps taps;
    taps.compute(map, source, target.x.begin, y, count, lane_order);
    for (int i = 0; i < count; i += kLanes) {
      interpolate_pixels(top, bottom, taps.byte_offsets + i, load_bytes<Vec>(taps.fractions_x + i),
                         load_bytes<Vec>(taps.fractions_y + i), line + i);
    }
  };
  downsample_samples(pixels, sample_row, emit_row);
}

template <class EmitRow>
void gather_directly(const ChannelGroup& group, const AffineMap& map, Box pixels, EmitRow emit_row) {
  const Span columns = get_fine_support(pixels.x);
  const auto sample_row = [&](int y, Quad* line) {
    for (int x = columns.begin; x < columns.end; ++x) {
      Quad sum{};
      sample_directly(group.params, map, x, y,
                      [&](int column, int row, float weight) { sum += group.load_pixel(column, row) * weight; });
      line[x - columns.begin] = sum;
    }
  };
  downsample_samples(pixels, sample_row, emit_row);
}

// Adds a value to the two pixels at `upper` and the two at `lower`.
PYCCR_INLINE void add_to_taps(char* upper, char* lower, const Quad* value, const float* fraction_x,
                              const float* fraction_y) {
#ifdef __AVX2__
  const __m256 weights = _mm256_broadcast_ss(fraction_x) * __m256{-1, -1, -1, -1, 1, 1, 1, 1} + __m256{1, 1, 1, 1};
  const __m256 pair = _mm256_broadcast_ps(reinterpret_cast<const __m128*>(value)) * weights;
  const __m256 lower_pair = pair * *fraction_y;
  store_bytes(upper, load_bytes<__m256>(upper) + (pair - lower_pair));
  store_bytes(lower, load_bytes<__m256>(lower) + lower_pair);
#else
  const Quad right = *value * *fraction_x, pair[2] = {*value - right, right};
  for (int k = 0; k < 2; ++k) {
    reinterpret_cast<Quad*>(upper)[k] += pair[k] * (1 - *fraction_y);
    reinterpret_cast<Quad*>(lower)[k] += pair[k] * *fraction_y;
  }
#endif
}

// Adds `values`, which are the fine indices `columns` of row y of the target, to their taps.
inline void scatter_row(const AffineMap& map, const FineBuffer& sums, Span columns, int y, const Quad* values) {
  constexpr int kRoundCount = 4;
  char* const top = reinterpret_cast<char*>(sums.data);
  char* const bottom = top + sums.pitch * sizeof(Quad);
  for (int x = columns.begin; x < columns.end; x += BilinearTaps::kCapacity, values += BilinearTaps::kCapacity) {
    const int count = min_value(BilinearTaps::kCapacity, columns.end - x);
    BilinearTaps taps;
    taps.compute(map, sums, x, y, count, __builtin_convertvector(get_lane_indices(), Vec));
    // Neighbors share taps, and a load that overlaps a recent store waits for it. So they take turns in rounds.
    for (int round = 0; round < kRoundCount; ++round) {
      for (int i = round; i < count; i += kRoundCount) {
        const size_t offset = taps.byte_offsets[i];
        add_to_taps(top + offset, bottom + offset, values + i, taps.fractions_x + i, taps.fractions_y + i);
      }
    }
  }
}

// `pixels` is in the extended source, and `target` has all fine indices with taps in its support. A row may be emitted
// several times, as terms of a sum.
template <class EmitRow>
void scatter_bilinearly(const ChannelGroup& group, const AffineMap& map, Box pixels, Box target, EmitRow emit_row) {
  const Box source{get_fine_support(pixels.x), get_fine_support(pixels.y)};
  const Box cells{get_cells(target.x), get_cells(target.y)};
  const int first_x = 2 * cells.x.begin + 1, first_y = 2 * cells.y.begin + 1, row_count = cells.y.get_size();
  thread_local ScratchBuffer span_buffer, line_buffer;
  Span *const cell_spans = span_buffer.reserve<Span>(int64_t{3} * row_count), *const fine_spans =
                                                                                  cell_spans + row_count;
  const auto scanner = RowScanner::from_map(map);
  for (int index = 0; index < row_count; ++index) {
    Span hull{target.x.end, target.x.begin};
    for (int k = 2 * index; k < 2 * index + 2; ++k) {
      const int y = first_y + k;
      const Span span = fine_spans[k] = target.y.contains(y) ? scanner.find_columns(map, y, source, target.x) : Span{};
      if (!span.is_empty()) hull = {min_value(hull.begin, span.begin), max_value(hull.end, span.end)};
    }
    cell_spans[index] = hull.is_empty() ? Span{} : get_cells(hull);
  }

  const auto sums = FineBuffer::allocate({source.x.expand(2), source.y.expand(2)});  // the border is discarded
  const auto flush_sums = [&] {
    sums.clear_outside({get_source_domain(group.params.width), get_source_domain(group.params.height)});
    Downsampler downsampler(pixels.x.get_size());
    for (int y = source.y.begin, pixel_row = pixels.y.begin; y < source.y.end; ++y) {
      if (const Quad* result = downsampler.push_row(sums.get_row(y) + 2)) emit_row(pixel_row++, result);
    }
  };
  // A nearly singular matrix sends many values to the same taps, and long sums in fp32 lose precision.
  const int64_t max_term_count = fabs(map.get_determinant()) < 1.0 / 256 ? 2048 : INT64_MAX;
  int64_t term_count = 0;
  const int pitch = get_line_pitch(2 * cells.x.get_size());
  Quad* const lines = line_buffer.reserve<Quad>(int64_t{2} * pitch);
  Upsampler upsampler(group, cells, cell_spans);
  for (int k = 0; k < 2 * row_count; ++k) {
    if (k % 2 == 0) upsampler.upsample_row(k / 2, lines, lines + pitch);
    if (fine_spans[k].is_empty()) continue;
    if (term_count == 0) sums.clear();
    scatter_row(map, sums, fine_spans[k], first_y + k, lines + k % 2 * pitch + (fine_spans[k].begin - first_x));
    if ((term_count += fine_spans[k].get_size()) > max_term_count) flush_sums(), term_count = 0;
  }
  if (term_count > 0) flush_sums();
}

}  // namespace pyccr::warping
