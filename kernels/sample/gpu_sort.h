// Sorts a block's list of keys, descending. A short list is ranked by comparing all pairs. A long one is first dealt
// into buckets between some of its own keys, which ties and outliers cannot crowd as they would even steps.
#pragma once
#include "common/gpu_block.h"
#include "sample/gpu_shared.h"

// How many of keys[first], keys[first + STEP] and so on, before `end`, are above `key`.
template <int STEP>
INLINE int count_above(Key key, const Key* keys, int first, int end) {
  int above = 0;
  _Pragma("unroll 4") for (int i = first; i < end; i += STEP) above += keys[i] > key;
  return above;
}

// Moves each of up to BUCKETS keys to place_of(its rank).
template <class Place>
INLINE void place_few(Key* keys, int count, Place place_of) {
  constexpr int TEAM = THREADS / BUCKETS;
  const int slot = threadIdx.x / TEAM, helper = threadIdx.x % TEAM;
  const Key own = keys[slot];
  const int rank = wave::team_sum<TEAM>(slot < count ? count_above<TEAM>(own, keys, helper, count) : 0);
  __syncthreads();
  if (slot < count && helper == 0) keys[place_of(rank)] = own;
  __syncthreads();
}

// Calls act(i, slot) for this thread's slots below `count`, and synchronises the block.
template <class Act>
INLINE void for_each_own(int count, Act act) {
  UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++)
    if (i * THREADS + threadIdx.x < count) act(i, i * THREADS + threadIdx.x);
  __syncthreads();
}

NO_INLINE void sort_many(int count) {
  Key *keys = shared.list.keys, *splitters = shared.list.sorting.splitters;
  int* starts = shared.list.sorting.starts;
  unsigned char* buckets = shared.list.sorting.buckets;
  Array<Key, SLOTS_PER_THREAD> own;
  Array<int, SLOTS_PER_THREAD> bucket, place;

  if (threadIdx.x < BUCKETS) splitters[threadIdx.x] = keys[threadIdx.x * count / BUCKETS];
  if (threadIdx.x <= BUCKETS) starts[threadIdx.x] = 0;
  __syncthreads();
  // A search tree in which node n has children 2n and 2n + 1: in sorted order, its levels would each share one bank.
  place_few(splitters, BUCKETS, [](u32 rank) { return rank ? (BUCKETS + rank) >> (lowest_set_bit(rank) + 1) : 0; });

  UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++) {
    own[i] = keys[at_most(count - 1, i * THREADS + threadIdx.x)];
    int node = 1;
    UNROLL for (int level = 1; level < BUCKETS; level *= 2) node = 2 * node + (splitters[node] > own[i]);
    bucket[i] = node - BUCKETS;
  }
  for_each_own(count, [&](int i, int) { place[i] = atomicAdd(&starts[bucket[i] + 1], 1); });
  if (wave::index() == 0) {
    constexpr int PER_LANE = BUCKETS / wave::SIZE;
    int* sizes = starts + 1 + wave::lane() * PER_LANE;
    int sum = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) sum += sizes[i];
    sum = wave::sum_before(sum);
    UNROLL for (int i = 0; i < PER_LANE; i++) sizes[i] = sum += sizes[i];
  }
  __syncthreads();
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

INLINE void sort_list(int count) {
  if (count <= BUCKETS) place_few(shared.list.keys, count, [](int rank) { return rank; });
  else sort_many(count);
}
