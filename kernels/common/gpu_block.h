// Steps that a whole block takes together. Each synchronises the block, and gives every thread the result.
#pragma once
#include "common/base.h"

namespace block {

template <int THREADS, class T, class Combine>
INLINE T across_waves(T wave_result, Combine combine) {
  __shared__ T results[THREADS / wave::SIZE];
  __syncthreads();
  if (threadIdx.x % wave::SIZE == 0) results[threadIdx.x / wave::SIZE] = wave_result;
  __syncthreads();
  T result = results[0];
  UNROLL for (int i = 1; i < THREADS / wave::SIZE; i++) result = combine(result, results[i]);
  return result;
}

template <int THREADS>
INLINE int max(int value) {
  return across_waves<THREADS>(wave::team_max<wave::SIZE>(value), [](int a, int b) { return larger(a, b); });
}

template <int THREADS, class T>
INLINE T sum(T value) {
  return across_waves<THREADS>(wave::team_sum<wave::SIZE>(value), [](T a, T b) { return a + b; });
}

// Thread t brings terms t * N to t * N + N - 1. running[i] becomes the sum of the first i + 1.
template <int THREADS, int N>
INLINE void running_sums(Array<u64, N> terms, u64* running) {
  constexpr int WAVES = THREADS / wave::SIZE;
  __shared__ u64 wave_sums[WAVES];
  const int lane = wave::lane(), own_wave = threadIdx.x / wave::SIZE;
  UNROLL for (int i = 1; i < N; i++) terms[i] += terms[i - 1];
  u64 before = 0, sum = terms[N - 1];
  UNROLL for (int distance = 1; distance < wave::SIZE; distance *= 2) {
    const u64 other = wave::exchange(sum, distance);
    before += lane & distance ? other : 0;
    sum += other;
  }
  if (lane == 0) wave_sums[own_wave] = sum;
  __syncthreads();
  before += wave::team_sum<WAVES>(lane % WAVES < own_wave ? wave_sums[lane % WAVES] : 0);
  UNROLL for (int i = 0; i < N; i++) running[threadIdx.x * N + i] = before + terms[i];
  __syncthreads();
}

// A number that exactly `wanted` of the distinct keys key_of(0) to key_of(count - 1) reach, found a byte at a time.
template <int THREADS, int KEY_BITS, class KeyOf>
INLINE u64 threshold(int count, int wanted, KeyOf key_of) {
  constexpr int BINS = 256, PER_LANE = BINS / wave::SIZE;
  __shared__ int histogram[BINS];
  const int lane = threadIdx.x % wave::SIZE;
  u64 prefix = 0;
  NO_UNROLL for (int shift = KEY_BITS - 8;; shift -= 8) {
    __syncthreads();
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) histogram[bin] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += THREADS) {
      const u64 leading = key_of(i) >> shift;
      if (leading >> 8 == prefix) atomicAdd(&histogram[leading % BINS], 1);
    }
    __syncthreads();

    // Every wave finds the highest bin with at least `wanted` keys in or above it.
    int own = 0, above = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) own += histogram[lane * PER_LANE + i];
    UNROLL for (int distance = 1; distance < wave::SIZE; distance *= 2) {
      const int other = wave::exchange(own, distance);
      above += lane & distance ? 0 : other;
      own += other;
    }
    int found = -1;  // the bin, and how many of its keys are wanted less one
    UNROLL for (int bin = lane * PER_LANE + PER_LANE - 1, i = 0; i < PER_LANE; i++, bin--) {
      if (above < wanted && wanted <= above + histogram[bin]) found = (wanted - above - 1) * BINS + bin;
      above += histogram[bin];
    }
    found = wave::team_max<wave::SIZE>(found);
    prefix = prefix * BINS + found % BINS;
    wanted = found / BINS + 1;
    if (shift == 0 || wanted == histogram[found % BINS]) return prefix << shift;
  }
}

// A merge sort in which each key finds its own place, ITEMS keys to a thread.
template <int THREADS, int ITEMS, class T>
INLINE void sort_by_rank(T* keys, int count) {
  constexpr int FIRST_RUN = wave::SIZE, UNROLLED = ITEMS == 1 ? FIRST_RUN : 8;
  Array<T, ITEMS> own;
  Array<int, ITEMS> places;
  const auto slot = [](int item) { return item * THREADS + int(threadIdx.x); };
  const auto move = [&] {
    __syncthreads();
    UNROLL for (int i = 0; i < ITEMS; i++)
      if (slot(i) < count) keys[places[i]] = own[i];
    __syncthreads();
  };

  UNROLL for (int i = 0; i < ITEMS; i++) {
    const int start = slot(i) & -FIRST_RUN;
    if (start >= count) continue;
    own[i] = keys[slot(i)];
    places[i] = start;
    NO_UNROLL for (int j = start; j < start + FIRST_RUN; j += UNROLLED)
      UNROLL for (int m = 0; m < UNROLLED; m++) places[i] += keys[j + m] > own[i];
  }
  move();
  NO_UNROLL for (int run = FIRST_RUN; run < count; run *= 2) {
    if (threadIdx.x < count) {
      // A binary search for how many keys of the neighbouring run are larger.
      Array<int, ITEMS> other, end;
      UNROLL for (int i = 0; i < ITEMS; i++) {
        own[i] = keys[slot(i)];
        other[i] = (slot(i) ^ run) & -run;
        end[i] = at_most(count, other[i] + run);
        places[i] = (slot(i) & ~run) - other[i];
      }
      NO_UNROLL for (int step = run; step > 0; step /= 2) {
        UNROLL for (int i = 0; i < ITEMS; i++)
          if (other[i] + step <= end[i] && keys[other[i] + step - 1] > own[i]) other[i] += step;
      }
      UNROLL for (int i = 0; i < ITEMS; i++) places[i] += other[i];
    }
    move();
  }
}

// Sorts the first `count` keys of shared memory, descending. They are distinct, and none is below `least`.
template <int THREADS, class T, int N>
INLINE void sort(T (&keys)[N], int count, T least) {
  static_assert(N % THREADS == 0);
  const int filler = count + threadIdx.x;
  if (filler < ceil_div(count, wave::SIZE) * wave::SIZE) keys[filler] = least;
  __syncthreads();
  if (count <= THREADS) sort_by_rank<THREADS, 1>(keys, count);
  else sort_by_rank<THREADS, N / THREADS>(keys, count);
}

}  // namespace block
