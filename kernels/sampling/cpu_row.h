// Reading a row of logits on the CPU, and finding its best k tokens. As on the GPU, one pass finds the chunk maxima,
// and only the k chunks with the largest are read again.
#pragma once
#include <algorithm>
#include <functional>
#include <type_traits>

#include "common/cpu_simd.h"
#include "sampling/rules.h"

namespace sampling {

constexpr float NEGATIVE_INFINITY = -__builtin_inff();

template <Dtype DTYPE>
struct Row {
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
  INLINE Key key_at(int index) const { return token_key(key_of(value_at(index)), index); }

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

using FloatRow = Row<Dtype::float32>;

// All ones for each of the tokens from `first` on whose key reaches the cutoff, which is finite.
INLINE Ints reaches(Floats x, int first, Key cutoff) {
  const Ints past_cutoff = lane_numbers() + first > index_in(cutoff);  // -1 where a tie with the cutoff is not enough
  return key_of(x) + past_cutoff >= value_key_in(cutoff);
}

// Moves the best k keys to the front, with the least of them last.
NO_INLINE inline void partition_top_k(Key* keys, int count, int k) {
  std::nth_element(keys, keys + k - 1, keys + count, std::greater<>());
}

NO_INLINE inline void sort_keys(Key* keys, int count) { std::sort(keys, keys + count, std::greater<>()); }

// Drops most of the keys that are not among the best k, with few branches, and returns how many are left. The k-th
// best of 2k groups' maxima is a close bound.
inline int prune(Key* keys, int count, int k, Key* maxima) {
  const int groups = 2 * k;
  std::copy_n(keys, groups, maxima);
  for (int first = groups; first + groups <= count; first += groups)
    for (int i = 0; i < groups; i++) maxima[i] = larger(maxima[i], keys[first + i]);
  partition_top_k(maxima, groups, k);
  const Key bound = maxima[k - 1];
  int left = 0;
  for (int i = 0; i < count; i++) {
    keys[left] = keys[i];
    left += keys[i] >= bound;
  }
  return left;
}

// One core gets more from memory if it reads at several places at once.
template <class Visit>
INLINE void for_each_chunk(int columns, int span, Visit visit) {
  constexpr int STREAMS = 4;
  const int part = ceil_div(columns, STREAMS * span) * span;
  for (int start = 0; start < part; start += span)
    for (int first = start; first < columns; first += part) visit(first, at_most(columns, first + span));
}

// Finds the first chunk with the row's maximum, and then the token.
template <class Row>
Key best_key(const Row row) {
  Key best = LOWEST_KEY;
  for_each_chunk(row.columns, 16 * WIDTH, [&](int first, int end) {
    best = larger(best, token_key(key_of(row.max_of(first, end)), first));
  });
  for (int first = index_in(best);; first += WIDTH) {
    const u32 lanes = lane_bits(row.values(first) == value_in(best));
    if (lanes) return row.key_at(first + __builtin_ctz(lanes));
  }
}

// Puts the best k keys that reach `cutoff` at the front of `keys`, in no order, and returns their number.
// `keys` has room for the whole row, and `chunks` for a key for every WIDTH columns.
template <class Row>
NO_INLINE int select_top_k(const Row row, int k, Key cutoff, Key* keys, Key* chunks) {
  if (k == 1) return (keys[0] = best_key(row)) >= cutoff;
  int span = 128, listed = 0, count = 0;
  while (span > WIDTH && row.columns / span < 4 * k) span /= 2;
  for_each_chunk(row.columns, span, [&](int first, int end) {
    chunks[listed] = token_key(key_of(row.max_of(first, end)), end - 1);  // its best token's key is at least this
    listed += chunks[listed] >= cutoff;
  });
  if (listed >= 8 * k) listed = prune(chunks, listed, k, keys);
  if (listed >= k) {
    partition_top_k(chunks, listed, k);
    cutoff = chunks[k - 1];
    listed = k;
  }
  for (int chunk = 0; chunk < listed; chunk++) {
    const int last = index_in(chunks[chunk]);
    for (int first = last & -span; first <= last; first += WIDTH) {
      const Floats x = row.values(first);
      const Ints value_keys = key_of(x);
      const Ints may_reach = (x >= value_in(cutoff)) & (lane_numbers() <= last - first);
      for (u32 lanes = lane_bits(may_reach); lanes; lanes &= lanes - 1) {
        const int lane = __builtin_ctz(lanes);
        keys[count] = token_key(value_keys[lane], first + lane);
        count += keys[count] >= cutoff;
      }
    }
  }
  if (count > k) partition_top_k(keys, count, k);
  return at_most(k, count);
}

}  // namespace sampling
