// NVIDIA's cross-lane instructions. A wave is a warp. gpu_wave.h has the rules for calling them.
#pragma once
#include "common/base.h"

namespace wave {

constexpr int SIZE = 32;
using Mask = u32;  // a bit for each lane

INLINE int lane() { return threadIdx.x % SIZE; }
INLINE int index() { return threadIdx.x / SIZE; }  // in the block
INLINE void sync() { __syncwarp(); }               // orders the lanes' accesses to shared memory
INLINE bool any(bool condition) { return __any_sync(~0u, condition); }
INLINE Mask ballot(bool condition) { return __ballot_sync(~0u, condition); }

// index(), in a way that tells the compiler that branches on it do not split the wave. It takes a little longer.
INLINE int uniform_index() { return __shfl_sync(~0u, index(), 0); }

// The value of lane (own ^ distance), for a distance that is a power of two.
template <class T>
INLINE T shuffle_xor(T value, int distance) { return __shfl_xor_sync(~0u, value, distance); }

// The value of that lane of the team. `lane` counts modulo LANES.
template <int LANES, class T>
INLINE T team_shuffle(T value, int lane) { return __shfl_sync(~0u, value, lane, LANES); }

template <int LANES>
INLINE int team_max(int value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (LANES == SIZE) return __reduce_max_sync(~0u, value);
  if constexpr (LANES == SIZE / 2) {  // two whole-wave reductions overlap, where four shuffles would not
    const bool upper = threadIdx.x & LANES;
    const int lower_max = __reduce_max_sync(~0u, upper ? LOWEST_INT : value);
    const int upper_max = __reduce_max_sync(~0u, upper ? value : LOWEST_INT);
    return upper ? upper_max : lower_max;
  }
#endif
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) value = max(value, shuffle_xor(value, distance));
  return value;
}

// The sum over the team's lanes up to this one.
template <int LANES>
INLINE u32 inclusive_sum(u32 value) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
    asm volatile("{ .reg .u32 other; .reg .pred p;"
                 "shfl.sync.up.b32 other|p, %0, %1, %2, -1; @p add.u32 %0, %0, other; }"
                 : "+r"(value)
                 : "r"(distance), "n"((SIZE - LANES) << 8));
  }
  return value;
}

// Whether reduce_sum serves such teams, more quickly than shuffles.
INLINE constexpr bool reduces(int lanes) { return __CUDA_ARCH__ >= 800 && lanes == SIZE; }
template <int LANES>
INLINE u32 reduce_sum(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0u, value);
#endif
}

}  // namespace wave

#include "common/gpu_wave.h"
