// Reading a row of floats on the CPU.
#pragma once
#include <type_traits>

#include "common/cpu_simd.h"
#include "common/keys.h"

constexpr float NEGATIVE_INFINITY = -__builtin_inff();

template <Dtype DTYPE>
struct CpuRow {
  static constexpr int SIZE = size_of(DTYPE);
  const char* data;
  i64 step;
  int columns;
  float sign = 1;

  INLINE u32 bits_at(int index) const { return load_bits<DTYPE>(data + index * step); }

  INLINE bool is_packed(int end) const { return step == SIZE && end <= columns; }

  // The bits of WIDTH values that lie side by side.
  INLINE Words packed_words(int first) const {
    std::conditional_t<SIZE == 4, Words, Shorts> stored;
    __builtin_memcpy(&stored, data + first * SIZE, sizeof stored);
    return widen(stored);
  }
  INLINE Floats packed(int first) const { return decode<DTYPE>(packed_words(first), 0); }

  // The bits of WIDTH values from `first` on. Past the row's end they are all ones, which is a NaN.
  INLINE Words words(int first) const {
    if (__builtin_expect(is_packed(first + WIDTH), true)) return packed_words(first);
    Words words;
    for (int i = 0; i < WIDTH; i++) words[i] = first + i < columns ? bits_at(first + i) : ~0u;
    return words;
  }

  // NaN has become -inf.
  INLINE Floats values(int first) const { return without_nan(decode<DTYPE>(words(first), 0) * sign); }

  INLINE float value_at(int index) const { return without_nan(decode<DTYPE>(Words{bits_at(index)}, 0)[0] * sign); }

  INLINE float max_of(int first, int end) const {
    constexpr int STRIDE = 4 * WIDTH;  // four chains hide the latency of a maximum
    const Floats lowest = splat(NEGATIVE_INFINITY);
    Array<Floats, 4> maxima = {lowest, lowest, lowest, lowest};
    for (; is_packed(end) && first + STRIDE <= end; first += STRIDE) {
      UNROLL for (int i = 0; i < 4; i++) maxima[i] = larger(packed(first + i * WIDTH) * sign, maxima[i]);
    }
    for (; first < end; first += WIDTH) maxima[0] = larger(values(first), maxima[0]);
    return largest_lane(larger(larger(maxima[0], maxima[1]), larger(maxima[2], maxima[3])));
  }
};

// One core gets more from memory if it reads at several places at once.
template <class Visit>
INLINE void for_each_chunk(int columns, int span, Visit visit) {
  constexpr int STREAMS = 4;
  const int part = ceil_div(columns, STREAMS * span) * span;
  for (int start = 0; start < part; start += span)
    for (int first = start; first < columns; first += part) visit(first, at_most(columns, first + span));
}
