// Block-wide collectives. Each synchronises the block, and gives every thread the result.
#pragma once
#include "common/base.h"

namespace block {

template <int THREADS, class T, class Combine>
INLINE T reduce_across_waves(T wave_result, Combine combine) {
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
  return reduce_across_waves<THREADS>(wave::team_max<wave::SIZE>(value), [](int a, int b) { return larger(a, b); });
}

template <int THREADS>
INLINE float sum(float value) {
  return reduce_across_waves<THREADS>(wave::team_sum<wave::SIZE>(value), [](float a, float b) { return a + b; });
}

// Thread t holds terms t * N to t * N + N - 1. For i below `count`, running[i] becomes the sum of the first i + 1.
template <int THREADS, class T, int N>
INLINE void prefix_sums(Array<T, N> terms, int count, T* running) {
  constexpr int WAVES = THREADS / wave::SIZE;
  __shared__ T wave_sums[WAVES];
  const int lane = wave::lane();
  const bool takes_part = wave::index() * wave::SIZE * N < count;
  T before = 0;
  if (takes_part) {
    UNROLL for (int i = 1; i < N; i++) terms[i] += terms[i - 1];
    before = wave::exclusive_sum(terms[N - 1]);
    if (lane == wave::SIZE - 1) wave_sums[wave::index()] = before + terms[N - 1];
  }
  __syncthreads();
  if (takes_part) {
    if (wave::index() > 0) before += wave::team_sum<WAVES>(lane % WAVES < wave::index() ? wave_sums[lane % WAVES] : 0);
    UNROLL for (int i = 0; i < N; i++) running[threadIdx.x * N + i] = before + terms[i];
  }
  __syncthreads();
}

// A cutoff that exactly `wanted` of the distinct keys key_of(0) to key_of(count - 1) reach, found a byte at a time.
template <int THREADS, int KEY_BITS, class KeyOf>
INLINE u64 radix_select(int count, int wanted, KeyOf key_of) {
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
    int own = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) own += histogram[lane * PER_LANE + i];
    int above = wave::team_sum<wave::SIZE>(u32(own)) - wave::exclusive_sum(own) - own;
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

// Bitonic sort of shared memory, descending. N is a power of two.
template <int THREADS, int N>
INLINE void sort(u64 (&keys)[N]) {
  __syncthreads();
  NO_UNROLL for (int size = 2; size <= N; size *= 2) {
    NO_UNROLL for (int distance = size / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < N / 2; pair += THREADS) {
        const int first = 2 * pair - (pair & (distance - 1)), second = first + distance;
        const u64 a = keys[first], b = keys[second];
        if ((a < b) == ((first & size) == 0)) keys[first] = b, keys[second] = a;
      }
      __syncthreads();
    }
  }
}

}  // namespace block
