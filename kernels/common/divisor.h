// Divides numbers below 2^31 by a multiplication and a shift. A GPU has no instruction for dividing.
#pragma once
#include "common/base.h"

struct Divisor {
  u32 value, inverse, shift;

  static INLINE Divisor of(u32 value) {
    u32 shift = 31;
    while (1ull << (shift - 31) < value) shift++;
    return {value, u32(((1ull << shift) + value - 1) / value), shift};
  }
  INLINE u32 quotient(u32 number) const { return u64(number) * inverse >> shift; }
};
