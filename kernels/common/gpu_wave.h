// Collectives of a wave (a warp), built from each vendor's instructions in cuda_wave.h or hip_wave.h.
// A team is LANES neighbouring lanes, a power of two. All lanes of the wave must make each call together.
#pragma once
#include "common/base.h"

namespace wave {

INLINE Mask lanes_below() { return (Mask(1) << lane()) - 1; }

// Bit i is the condition of the team's lane i.
template <int LANES>
INLINE Mask team_ballot(bool condition) {
  return ballot(condition) >> (threadIdx.x % SIZE & -LANES) & ~Mask(0) >> (SIZE - LANES);
}

INLINE u32 unsigned_max(u32 value) { return team_max<SIZE>(value ^ LOWEST_INT) ^ LOWEST_INT; }

// Floats are added in a fixed tree, from the farthest lanes to the nearest.
template <int LANES, class T>
INLINE T team_sum(T value) {
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
  return value;
}

template <int LANES>
INLINE u32 team_sum(u32 value) {
  if constexpr (reduces(LANES)) return reduce_sum<LANES>(value);
  else return team_sum<LANES, u32>(value);
}

// The sum over the team's lanes below this one.
template <int LANES = SIZE, class T>
INLINE T exclusive_sum(T value) {
  T before = 0;
  int own = lane();
  keep_in_vgprs(own);  // or a mask for each distance takes scalar registers all through the caller's loop
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
    const T other = shuffle_xor(value, distance);
    if (own & distance) before += other;
    value += other;
  }
  return before;
}

}  // namespace wave

// Searches for the first number from `first` on that passes a monotonic test. `last` is taken to pass.
// The lanes of a wave call it together, and each tests a number.
template <class Test>
INLINE int first_true(int first, int last, Test passes) {
  NO_UNROLL while (first < last) {
    const u32 span = u32(last) - u32(first), step = span / wave::SIZE + 1, offset = wave::lane() * step + step - 1;
    const u32 skipped = step * bit_count(wave::ballot(offset < span && !passes(int(first + offset))));
    last = first + min(span, skipped + step - 1);
    first += skipped;
  }
  return first;
}
