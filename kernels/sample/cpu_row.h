// Reading a row of logits on the CPU, and finding its best k tokens. As on the GPU, one read keeps each chunk's peak,
// and only the k chunks with the best peaks are read again.
#pragma once
#include <algorithm>
#include <functional>

#include "common/cpu_simd.h"
#include "sample/rules.h"

template <Dtype DTYPE>
struct Row {
  static constexpr int SIZE = size_of(DTYPE);
  const char* data;
  i64 step;
  int columns;
  float sign;

  Row(const Batch& batch, u32 row)
      : data(batch.logits[row]), step(batch.logit_step), columns(batch.columns), sign(batch.negate ? -1.0f : 1.0f) {}

  INLINE u32 bits_at(int index) const { return load_bits<DTYPE>(data + index * step); }

  // WIDTH values from `first` on. NaN has become -inf, which also fills the places past the row's end.
  INLINE Floats values(int first) const {
    Words words;
    if (step != SIZE || first + WIDTH > columns) {
      for (int i = 0; i < WIDTH; i++) words[i] = first + i < columns ? bits_at(first + i) : ~0u;
    } else if constexpr (SIZE == 4) {
      __builtin_memcpy(&words, data + first * SIZE, sizeof words);
    } else {
      Shorts shorts;
      __builtin_memcpy(&shorts, data + first * SIZE, sizeof shorts);
      words = __builtin_convertvector(shorts, Words);
    }
    return without_nan(decode<DTYPE>(words, 0) * sign);
  }

  INLINE Key key_at(int index) const {
    return token_key(key_of(without_nan(decode<DTYPE>(Words{bits_at(index)}, 0)[0] * sign)), index);
  }

  INLINE float peak(int first, int end) const {
    Floats even = values(first), odd = even;  // two chains, to hide the latency of a maximum
    for (first += WIDTH; first + WIDTH < end; first += 2 * WIDTH)
      even = larger(even, values(first)), odd = larger(odd, values(first + WIDTH));
    if (first < end) even = larger(even, values(first));
    return largest_lane(larger(even, odd));
  }
};

// Moves the best k keys to the front, with the least of them last.
NO_INLINE inline void bring_forward(Key* keys, int count, int k) {
  std::nth_element(keys, keys + k - 1, keys + count, std::greater<>());
}

// Puts the best k keys that reach `floor` at the front of `keys`, in no order, and returns their number.
// `keys` has room for the whole row, and `chunks` for a key for every WIDTH columns.
template <class Row>
int shortlist(const Row& row, int k, Key floor, Key* keys, Key* chunks) {
  int span = 256, listed = 0, count = 0;
  while (span > WIDTH && row.columns / span < 4 * k) span /= 2;
  for (int first = 0; first < row.columns; first += span) {
    const int end = at_most(row.columns, first + span);
    chunks[listed] = token_key(key_of(row.peak(first, end)), end - 1);  // its best token's key is at least this
    listed += chunks[listed] >= floor;
  }
  if (listed >= k) {
    bring_forward(chunks, listed, k);
    floor = chunks[k - 1];
    listed = k;
  }
  for (int chunk = 0; chunk < listed; chunk++) {
    const int last = index_in(chunks[chunk]);
    for (int first = last & -span; first <= last; first += WIDTH) {
      const Floats x = row.values(first);
      if (largest_lane(x) < value_in(floor)) continue;
      const Ints value_keys = key_of(x);
      for (int i = 0; i < at_most(WIDTH, last + 1 - first); i++) {
        keys[count] = token_key(value_keys[i], first + i);
        count += keys[count] >= floor;
      }
    }
  }
  if (count > k) bring_forward(keys, count, k);
  return at_most(k, count);
}
