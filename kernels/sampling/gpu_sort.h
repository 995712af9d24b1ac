// Sorts a block's list of keys, descending. A short list is ranked by comparing all pairs. A long one gets a sample
// sort: its buckets are even steps between some of its own keys, so that ties and outliers cannot overfill one.
#pragma once
#include "common/gpu_block.h"
#include "sampling/gpu_shared.h"

namespace sampling {

// How many of keys[first], keys[first + STEP] and so on, before `end`, are above `key`. It reads a little past them.
template <int STEP>
INLINE int count_above(Key key, const Key* keys, int first, int end) {
  constexpr int ROUND = 8 * STEP;
  int above = 0;
  NO_UNROLL for (; first < end; first += ROUND)
    UNROLL for (int i = 0; i < ROUND; i += STEP) above += (first + i < end) & (keys[first + i] > key);
  return above;
}

NO_INLINE void sort_few(int count) {
  constexpr int TEAM = THREADS / SHORT_LIST;
  Key* keys = shared.list.keys;
  const int slot = threadIdx.x / TEAM, helper = threadIdx.x % TEAM;
  const Key own = keys[slot];
  const int rank = wave::team_sum<TEAM>(slot < count ? count_above<TEAM>(own, keys, helper, count) : 0);
  __syncthreads();
  if (slot < count && helper == 0) keys[rank] = own;
  __syncthreads();
}

// Sorts evenly spaced keys of the list, which split it into SPANS spans.
INLINE void choose_splitters(int count, Range range) {
  constexpr int TEAM = THREADS / SPANS;
  constexpr Key GAP = 1 << INDEX_SHIFT;  // the least between two keys
  auto& sorting = shared.list.sorting;
  const auto sampled = [&](int i) { return i ? shared.list.keys[i * (u32(count) / SPANS)] : range.high + GAP; };
  const Key own = sampled(threadIdx.x / TEAM);
  int above = 0;
  UNROLL for (int i = 0; i < SPANS; i += TEAM) above += sampled(i + threadIdx.x % TEAM) > own;
  const u32 rank = wave::team_sum<TEAM>(above);
  if (threadIdx.x % TEAM) return;
  sorting.splitters[rank] = own;
  if (rank) sorting.tree[(SPANS + rank) >> (lowest_set_bit(rank) + 1)] = own;
  else sorting.splitters[SPANS] = range.low - GAP;
}

INLINE int bucket_of(Key key) {
  constexpr int STEP_BITS = ceil_log2(BUCKETS / SPANS);
  const auto& sorting = shared.list.sorting;
  int node = 1;
  UNROLL for (int level = 1; level < SPANS; level *= 2) node = 2 * node + (sorting.tree[node] > key);
  const u64 high = sorting.splitters[node - SPANS], low = sorting.splitters[node - SPANS + 1];
  const int step = (high - key) >> (bit_length(high - low) - STEP_BITS);
  return ((node - SPANS) << STEP_BITS) + step;
}

// Calls act(i, slot) for this thread's slots below `count`, and synchronises the block.
template <class Act>
INLINE void for_each_own(int count, Act act) {
  UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++)
    if (i * THREADS + threadIdx.x < count) act(i, i * THREADS + threadIdx.x);
  __syncthreads();
}

NO_INLINE void sort_many(int count, Range range) {
  constexpr int PER_THREAD = BUCKETS / THREADS;
  Key* keys = shared.list.keys;
  int *starts = shared.list.sorting.starts, *sizes = starts + 1;
  u16* buckets = shared.list.sorting.buckets;
  Array<Key, SLOTS_PER_THREAD> own;
  Array<int, SLOTS_PER_THREAD> bucket, place = {};  // left unset, it would hold registers in all the callers

  UNROLL for (int i = 0; i < PER_THREAD; i++) sizes[i * THREADS + threadIdx.x] = 0;
  if (threadIdx.x == 0) starts[0] = 0;
  choose_splitters(count, range);
  __syncthreads();

  UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++) {
    own[i] = keys[at_most(count - 1, i * THREADS + threadIdx.x)];
    bucket[i] = bucket_of(own[i]);
  }
  for_each_own(count, [&](int i, int) { place[i] = atomicAdd(&sizes[bucket[i]], 1); });
  Array<int, PER_THREAD> own_sizes;
  UNROLL for (int i = 0; i < PER_THREAD; i++) own_sizes[i] = sizes[threadIdx.x * PER_THREAD + i];
  block::prefix_sums<THREADS>(own_sizes, BUCKETS, sizes);
  for_each_own(count, [&](int i, int) {
    const int slot = starts[bucket[i]] + place[i];
    keys[slot] = own[i];
    buckets[slot] = bucket[i];
  });

  // Neighbouring lanes now take keys of the same bucket, and so read the same addresses.
  for_each_own(count, [&](int i, int slot) {
    const int start = starts[buckets[slot]], end = starts[buckets[slot] + 1];
    own[i] = keys[slot];
    place[i] = start + count_above<1>(own[i], keys, start, end);
  });
  for_each_own(count, [&](int i, int) { keys[place[i]] = own[i]; });
}

// The keys lie in `range`.
INLINE void sort_list(int count, Range range) { count <= SHORT_LIST ? sort_few(count) : sort_many(count, range); }

}  // namespace sampling
