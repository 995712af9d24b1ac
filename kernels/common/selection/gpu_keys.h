// Integers that order as items do.
#pragma once
#include "common/keys.h"
#include "common/selection/gpu_shared.h"

namespace selection {

// Keys number the dtype's values in order: both zeros have key 0, and NaN has that of -inf.
template <Dtype DTYPE>
struct Keys {
  static constexpr int UNUSED_BITS = DTYPE == Dtype::float32 ? 0 : DTYPE == Dtype::float16 ? 13 : 16;
  static constexpr int HIGHEST = 0x7f800000 >> UNUSED_BITS, LOWEST = -HIGHEST;

  static INLINE int signed_size(int bits) { return bits < 0 ? LOWEST_INT - bits : bits; }  // its own inverse
  static INLINE int of(float x) { return signed_size(bits_of(without_nan(x))) >> UNUSED_BITS; }
  static INLINE float value(int key) { return float_from(signed_size(u32(key) << UNUSED_BITS)); }
  static INLINE Bracket all() { return {LOWEST, HIGHEST}; }

  // The dtype's values between two floats, and a little beyond them.
  static INLINE Bracket around(float low, float high, int count) {
    constexpr int SLACK = 2;
    using Exact = Keys<Dtype::float32>;
    const int lowest = ((Exact::of(low) - SLACK - 1) >> UNUSED_BITS) + 1;
    const int highest = (Exact::of(high) + SLACK) >> UNUSED_BITS;
    return {larger(LOWEST, lowest), at_most(HIGHEST, highest), count};
  }
};

// A value above its inverted number, so that ties go to the first. These are distinct, and in the range of is_below.
constexpr int TAG_BITS = 28;
INLINE u64 tagged(float x, u32 number) {
  return 1ull << 62 | u64(u32(key_of(without_nan(x)) ^ LOWEST_INT)) << TAG_BITS | (number ^ (1u << TAG_BITS) - 1);
}
INLINE int number_in(u64 tagged) { return ~tagged & (1u << TAG_BITS) - 1; }

}  // namespace selection
