// A row of logits on the CPU, and the keys of its best tokens.
#pragma once
#include <algorithm>
#include <functional>

#include "sampling/cpu_scratch.h"
#include "sampling/rules.h"

namespace sampling {

template <Dtype DTYPE>
using Row = CpuRow<DTYPE>;
using FloatRow = Row<Dtype::float32>;

template <class Row>
INLINE Key key_at(const Row& row, int index) { return token_key(key_of(row.value_at(index)), index); }

// All ones for each of the tokens from `first` on whose key reaches the cutoff, which is finite.
INLINE Ints reaches(Floats x, int first, Key cutoff) {
  const Ints past_cutoff = lane_numbers() + first > index_in(cutoff);  // -1 where a tie with the cutoff is not enough
  return key_of(x) + past_cutoff >= value_key_in(cutoff);
}

NO_INLINE inline void sort_keys(Key* keys, int count) { std::sort(keys, keys + count, std::greater<>()); }

// Finds the first chunk with the row's maximum, and then the token.
template <class Row>
Key best_key(const Row row) {
  Key best = LOWEST_KEY;
  for_each_chunk(row.columns, 16 * WIDTH, [&](int first, int end) {
    best = larger(best, token_key(key_of(row.max_of(first, end)), first));
  });
  for (int first = index_in(best);; first += WIDTH) {
    const u32 lanes = lane_bits(row.values(first) == value_in(best));
    if (lanes) return key_at(row, first + __builtin_ctz(lanes));
  }
}

// Puts those of the best k keys that reach `cutoff` in scratch.keys, in no order, and returns their number.
template <class Row>
NO_INLINE int select_top_k(const Row row, int k, Key cutoff, const Scratch& scratch) {
  Key* keys = scratch.keys;
  if (k == 1) return (keys[0] = best_key(row)) >= cutoff;
  const selection::Scratch winners(scratch.selection, row.columns);
  selection::select(row, k, winners);
  int count = 0;
  for (int i = 0; i < k; i++) {
    keys[count] = key_at(row, winners.positions[i]);
    count += keys[count] >= cutoff;
  }
  return count;
}

}  // namespace sampling
