// Gathering a few of a row's keys into a list in shared memory, which every block of the BlockGroup gets whole.
#pragma once
#include "common/gpu_cluster.h"
#include "sampling/gpu_row.h"
#include "sampling/gpu_sort.h"

namespace sampling {

constexpr Range NO_KEYS = {0x7fffffffffffffff, LOWEST_KEY};

INLINE void clear_list() {
  __syncthreads();
  if (threadIdx.x == 0) shared.key_count = 0;
  __syncthreads();
}

// A bit for each place of the fragment whose value and index pass the test.
template <class Test>
INLINE u32 places_where(const Fragment& fragment, Test passes) {
  u32 places = 0;
  UNROLL for (int i = 0; i < fragment.SIZE; i++)
    places = set_bit_if(passes(fragment.x[i], fragment.index(i)), places, i);
  return places;
}

// Adds the wanted keys among these places to this block's part of the list. If that is full, its count passes SLOTS.
// The loop is wave-uniform: a lane that left a loop with an atomic in it would not reconverge with the others.
template <class Wanted>
INLINE void append(const Fragment& fragment, u32 places, BlockGroup group, Wanted wanted) {
  Key* list = group.blocks > 1 ? shared.list.own_keys : shared.list.keys;
  NO_UNROLL while (wave::any(places)) {
    const int place = bit_length(places | 1) - 1;
    const Key key = fragment.picked_key(place);
    const int slot = places && wanted(key) ? reserve_slots(&shared.key_count, 1) : -1;
    if (u32(slot) < SLOTS) list[slot] = key;
    places = slot < SLOTS ? places & ~(1u << place) : 0;
  }
}

// Returns the list's length. Above SLOTS, it holds nothing of use.
INLINE int finish_list(BlockGroup group) {
  if (group.blocks > 1)
    return cluster::concatenate<THREADS>(shared.list.own_keys, &shared.key_count, shared.list.keys, SLOTS);
  __syncthreads();
  return shared.key_count;
}

template <class Row>
NO_INLINE int gather_many(Tokens<Row> tokens, Key cutoff) {
  const float minimum = value_in(cutoff);
  const auto near = [&](float x, int) { return x >= minimum; };
  const auto wanted = [&](Key key) { return key >= cutoff; };
  tokens.for_each(false, [&](const Fragment& fragment) {
    append(fragment, places_where(fragment, near), tokens.group, wanted);
  });
  return finish_list(tokens.group);
}

// Fills an empty list with the listed chunks' keys that reach the cutoff. Returns their number, or any above SLOTS.
template <class Row>
INLINE int gather(const Tokens<Row>& tokens, Key cutoff) {
  const int end = tokens.chunks << tokens.chunk_shift();
  if (tokens.group.blocks > 1 || end > THREADS * QUAD) return gather_many(tokens, cutoff);

  // The usual case takes less time to start: a thread has one quad.
  if (threadIdx.x * QUAD < end) {
    const Quad quad = tokens.row.read_quad(tokens.listed_token(threadIdx.x * QUAD));
    int count = 0;
    UNROLL for (int i = 0; i < QUAD; i++) count += quad.key(i) >= cutoff;
    int slot = count ? reserve_slots(&shared.key_count, count) : SLOTS;
    UNROLL for (int i = 0; i < QUAD; i++)
      if (quad.key(i) >= cutoff && slot < SLOTS) shared.list.keys[slot++] = quad.key(i);
  }
  return finish_list(tokens.group);
}

// A quick test that all values of two ranges pass, and few others: it folds one range onto the other.
// With an infinite end, every value passes.
struct NearRanges {
  float middle, apart, reach;

  INLINE NearRanges(Range first, Range second) {
    const auto centre = [](Range range) { return 0.5f * value_in(range.high) + 0.5f * value_in(range.low); };
    const auto radius = [](Range range) { return 0.5f * value_in(range.high) - 0.5f * value_in(range.low); };
    middle = 0.5f * centre(first) + 0.5f * centre(second);
    apart = absolute(0.5f * centre(first) - 0.5f * centre(second));
    reach = larger(radius(first), radius(second));
    reach += 2 * (absolute(middle) + apart + reach) * 0x1p-22f + 0x1p-146f;  // for rounding, and overflow
  }

  // A bit for each place.
  INLINE u32 operator()(const Fragment& fragment) const {
    u32 outside = 0;
    UNROLL for (int i = Fragment::SIZE - 1; i >= 0; i--)
      outside = 2 * outside + is_above(absolute(absolute(fragment.x[i] - middle) - apart), reach);
    return outside ^ (1 << Fragment::SIZE) - 1;
  }
};

template <class Row>
NO_INLINE int gather_ranges(Row row, Range first, Range second) {
  const Tokens<Row> tokens = {row};
  const NearRanges near(first, second.low > second.high ? first : second);
  // Within one long tie, every value would pass `near`.
  const bool in_tie = second.low > second.high && value_key_in(first.low) == value_key_in(first.high);
  const u32 start = index_in(first.high), length = index_in(first.low) - start;
  const auto near_in_tie = [&](float x, int index) { return (x == value_in(first.low)) & (index - start <= length); };
  const auto wanted = [&](Key key) { return first.holds(key) | second.holds(key); };
  clear_list();
  tokens.for_each(false, [&](const Fragment& fragment) {
    append(fragment, in_tie ? places_where(fragment, near_in_tie) : near(fragment), tokens.group, wanted);
  });
  return finish_list(tokens.group);
}

// Sorts the row's keys that are in either range, at most SLOTS, into the list. Returns their number.
template <class Row>
INLINE int gather_sorted(const Row& row, Range first, Range second) {
  const int count = gather_ranges(row, first, second);
  sort_list(count, {min(first.low, second.low), max(first.high, second.high)});
  return count;
}

}  // namespace sampling
