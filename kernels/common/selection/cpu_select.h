// The positions of a row's best k values, ascending, on the CPU. Ties go to the lower position.
// The k-th best of the chunks' maxima is a bound that few more than k values reach, and the winners are among those.
#pragma once
#include "common/cpu_row.h"

namespace selection {

constexpr int GROUP = 64;  // lanes whose tests make one word of bits

// One thread's memory, aligned for vectors. Most rows touch little of it.
struct Scratch {
  int *positions, *keys, *maxima;

  static int padded(int count) { return (count / GROUP + 1) * GROUP; }
  static int words(int columns) { return 2 * padded(columns) + padded(columns / WIDTH + 1); }
  Scratch(int* memory, int columns)
      : positions(memory), keys(memory + padded(columns)), maxima(keys + padded(columns)) {}
};

INLINE Ints& keys_at(int* aligned) { return *reinterpret_cast<Ints*>(aligned); }

// Calls visit(i) for each i from `first` to `end` whose lane of passes() is set. A word of bits has few branches.
template <class Passes, class Visit>
INLINE void for_each_passing(int first, int end, Passes passes, Visit visit) {
  for (; first < end; first += GROUP) {
    const int count = at_most(GROUP, end - first);
    u64 bits = 0;
    for (int i = 0; i < count; i += WIDTH) bits |= u64(lane_bits(passes(first + i))) << i;
    for (bits &= ~0ull >> (GROUP - count); bits; bits &= bits - 1) visit(first + __builtin_ctzll(bits));
  }
}

// A key, with how many of a list are above it.
struct Cutoff {
  int key, above;
};

// The k-th best key, or a lower one that at most `slack` more than k are above. The list has room for padding.
NO_INLINE inline Cutoff bisect(int* keys, int count, int k, int slack) {
  constexpr int VALUE_ROUNDS = 12;  // these bisect values, which is quick; later ones bisect keys, which must end
  constexpr int STRIDE = 4 * WIDTH;
  Ints lowest = Ints{} + keys[0], highest = lowest;
  for (int i = count; i % STRIDE; i++) keys[i] = keys[0];
  for (int i = 0; i < count; i += WIDTH)
    lowest = smaller(lowest, keys_at(keys + i)), highest = larger(highest, keys_at(keys + i));
  for (int i = count; i % STRIDE; i++) keys[i] = LOWEST_INT;
  int low = key_of(-largest_lane(-value_of(lowest)));
  Cutoff high = {key_of(largest_lane(value_of(highest))), 0};

  for (int round = 0; low < high.key; round++) {
    const int by_value = key_of(0.5f * value_of(low) + 0.5f * value_of(high.key));
    const int halfway = round < VALUE_ROUNDS ? by_value : (i64(low) + high.key) >> 1;
    const int middle = larger(low, at_most(high.key - 1, halfway));
    Array<Ints, 4> sums = {};
    for (int first = 0; first < count; first += STRIDE)
      UNROLL for (int i = 0; i < 4; i++) sums[i] -= keys_at(keys + first + i * WIDTH) > middle;
    const int above = sum_of_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
    if (above < k) high = {middle, above};
    else if (low = middle + 1; above <= k + slack) return {middle, above};
  }
  return high;
}

// Lists the values that may win, and returns their number.
template <class Row>
INLINE int list_candidates(const Row& row, int k, const Scratch& scratch) {
  int shift = 7, count = 0;
  while (1 << shift > WIDTH && row.columns >> shift < 4 * k) shift--;
  const int chunks = ceil_div(row.columns, 1 << shift);
  if (chunks < 3 * k) {
    for (int first = 0; first < row.columns; first += WIDTH) {
      keys_at(scratch.positions + first) = lane_numbers() + first;
      keys_at(scratch.keys + first) = key_of(row.values(first));
    }
    return row.columns;
  }
  for_each_chunk(row.columns, 1 << shift, [&](int first, int end) {
    scratch.maxima[first >> shift] = key_of(row.max_of(first, end));
  });
  const Cutoff cutoff = bisect(scratch.maxima, chunks, k, k / 16);
  // Once k have reached the bound, a later tie with it cannot win.
  const auto bound = [&] { return cutoff.key - (count < k && cutoff.above < k); };
  for_each_passing(0, chunks, [&](int first) { return keys_at(scratch.maxima + first) > bound(); }, [&](int chunk) {
    for_each_passing(chunk << shift, at_most(row.columns, (chunk + 1) << shift),
                     [&, least = bound()](int first) { return key_of(row.values(first)) > least; },
                     [&](int position) { scratch.positions[count++] = position; });
  });
  for (int i = 0; i < count; i++) scratch.keys[i] = key_of(row.value_at(scratch.positions[i]));
  return count;
}

// Leaves them in scratch.positions. A row of k values or fewer is not read.
template <class Row>
NO_INLINE void select(const Row row, int k, const Scratch scratch) {
  int* positions = scratch.positions;
  if (row.columns <= k) {
    for (int i = 0; i < row.columns; i++) positions[i] = i;
    return;
  }
  const int count = list_candidates(row, k, scratch);
  const Cutoff cutoff = bisect(scratch.keys, count, k, 0);
  int ties = k - cutoff.above, kept = 0;
  const auto may_win = [&](int first) { return keys_at(scratch.keys + first) > cutoff.key - (ties > 0); };
  for_each_passing(0, count, may_win, [&](int i) {
    const bool is_tie = scratch.keys[i] == cutoff.key;
    positions[kept] = positions[i];
    kept += !is_tie | (ties > 0), ties -= is_tie;
  });
}

}  // namespace selection
