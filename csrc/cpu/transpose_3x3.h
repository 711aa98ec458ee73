// Turns nine vectors that hold kLanes 3x3 filters in a row into nine that hold one tap each.
// Nine and kLanes have no common factor, so the values of one tap lie in different lanes: two rounds of three-way
// blends collect them, and one permutation puts them in order.
#pragma once

#include "cpu/simd.h"

namespace pyccr {

// Lane i of the result is lane Pattern::get_lane(i) of a, b or c, as Pattern::vector of that lane is 0, 1 or 2.
template <class Pattern>
struct BlendFirstTwo {
  static constexpr int get_source_lane(int lane) { return lane + (Pattern::get_vector(lane) == 1 ? kLanes : 0); }
};
template <class Pattern>
struct BlendThird {
  static constexpr int get_source_lane(int lane) {
    return Pattern::get_lane(lane) + (Pattern::get_vector(Pattern::get_lane(lane)) == 2 ? kLanes : 0);
  }
};
template <class Pattern>
PYCCR_INLINE Vec blend_three(Vec a, Vec b, Vec c) {
  return shuffle<BlendThird<Pattern>>(shuffle<BlendFirstTwo<Pattern>>(a, b), c);
}

constexpr int get_tap(int vector, int lane) { return (vector * kLanes + lane) % 9; }

constexpr int find_vector_with_tap(int tap, int lane) {
  int vector = 0;
  while (get_tap(vector, lane) != tap) ++vector;
  return vector;
}

// Between the rounds, vector 3 g + r holds those values of vectors 3 g to 3 g + 2 whose tap is r modulo 3.
template <int K>
struct RowsToThirds {
  static constexpr int get_vector(int lane) { return find_vector_with_tap(K % 3, lane) % 3; }
  static constexpr int get_lane(int lane) { return lane; }
};
template <int Tap>
struct ThirdsToTap {
  static constexpr int get_vector(int lane) { return find_vector_with_tap(Tap, lane) / 3; }
  static constexpr int get_lane(int filter) { return (9 * filter + Tap) % kLanes; }
};

template <class T, int... K>
PYCCR_INLINE void load_3x3_transposed(const T* filters, Vec* taps, std::integer_sequence<int, K...>) {
  const Vec rows[] = {load(filters, VectorIndex{K * kLanes})...};
  const Vec thirds[] = {blend_three<RowsToThirds<K>>(rows[K / 3 * 3], rows[K / 3 * 3 + 1], rows[K / 3 * 3 + 2])...};
  ((taps[K] = blend_three<ThirdsToTap<K>>(thirds[K % 3], thirds[3 + K % 3], thirds[6 + K % 3])), ...);
}

}  // namespace pyccr
