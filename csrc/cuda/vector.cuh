// Wide accesses to global memory, with several in flight.
#pragma once

#include "cuda/runtime.cuh"

namespace pyccr {

constexpr int kVectorBytes = 16;

template <class T>
constexpr int kVectorWidth = kVectorBytes / sizeof(T);

template <class... Pointers>
bool are_aligned(size_t byte_count, Pointers... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % byte_count == 0;
}

// Indexing by bytes saves a shift for each access with a run-time stride.
template <class T, class Offset>
PYCCR_DEVICE T* add_bytes(T* pointer, Offset byte_count) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + byte_count);
}

// kWidth elements in one access. Narrow elements stay packed in words, so that no unpacking waits between two loads.
template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth) Packed {
  static constexpr int kElementsPerWord = kWidth == 1 ? 1 : 4 / sizeof(T), kWordCount = kWidth / kElementsPerWord;
  using Word = std::conditional_t<kWidth == 1, Bits<T>, uint32_t>;

  // nvcc may split the accesses of any other struct.
  using Native = std::conditional_t<kWordCount == 4, uint4, std::conditional_t<kWordCount == 2, uint2, Word>>;

  Word words[kWordCount];

  PYCCR_DEVICE static Packed load(const void* address) {
    return bit_cast<Packed>(*static_cast<const Native*>(address));
  }
  PYCCR_DEVICE void store(void* address) const { __stwb(static_cast<Native*>(address), bit_cast<Native>(*this)); }

  PYCCR_DEVICE float get_float(int index) const {
    const uint32_t word = words[index / kElementsPerWord];
    const int shift = index % kElementsPerWord * 8 * sizeof(T);
    if constexpr (std::is_same_v<T, BFloat16> && kWidth > 1)
      return bit_cast<float>(shift ? word & 0xffff0000u : word << 16);
    return to_float(bit_cast<T>(static_cast<Bits<T>>(word >> shift)));
  }

  PYCCR_DEVICE static Packed from_floats(const float (&values)[kWidth]) {
    Packed packed;
#pragma unroll
    for (int k = 0; k < kWordCount; ++k) {
      if constexpr (kElementsPerWord == 1) {
        packed.words[k] = bit_cast<Word>(from_float<T>(values[k]));
      } else {
        packed.words[k] = pack_pair(values[2 * k], values[2 * k + 1]);
      }
    }
    return packed;
  }

  // All ones in element k if bit k of `mask` is set, otherwise all zeros.
  PYCCR_DEVICE static Packed from_element_mask(uint32_t mask) {
    Packed packed{};
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      const Word ones = Word{static_cast<Bits<T>>(~0u)} << k % kElementsPerWord * 8 * sizeof(T);
      packed.words[k / kElementsPerWord] |= mask >> k & 1 ? ones : 0;
    }
    return packed;
  }

 private:
  PYCCR_DEVICE static uint32_t pack_pair(float low, float high) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, BFloat16>) return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
#else
    return from_float<T>(low).bits | uint32_t{from_float<T>(high).bits} << 16;
#endif
  }
};

template <class First, class Second>
struct Pair {
  First first;
  Second second;
};

template <class First, class Second>
PYCCR_DEVICE Pair<First, Second> make_pair_of(First first, Second second) {
  return {first, second};
}

// Calls use(i, load(i)) for i = begin, begin + step, ... with kDepth loads in flight. nvcc moves no load above a store,
// and a thread stalls at a value's first use, so `load` must return what it loads unconverted.
template <int kDepth, class Load, class Use>
PYCCR_DEVICE void for_each_prefetched(int begin, int end, int step, Load load, Use use) {
#pragma unroll 1
  for (; begin + (kDepth - 1) * step < end; begin += kDepth * step) {
    decltype(load(0)) values[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) values[k] = load(begin + k * step);
#pragma unroll
    for (int k = 0; k < kDepth; ++k) use(begin + k * step, values[k]);
  }
  if (begin >= end) return;
  decltype(load(0)) values[kDepth - 1];
#pragma unroll
  for (int k = 0; k < kDepth - 1; ++k) values[k] = load(begin + k * step < end ? begin + k * step : begin);
#pragma unroll
  for (int k = 0; k < kDepth - 1; ++k) {
    if (begin + k * step < end) use(begin + k * step, values[k]);
  }
}

}  // namespace pyccr
