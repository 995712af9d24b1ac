// In plain C++, what only some GPUs have an instruction for.
#pragma once
#include "common/base.h"

namespace portable {

INLINE u16 to_bfloat16(u32 bits, bool is_number) {
  return is_number ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}

template <Dtype DTYPE>
INLINE u32 canonical_pair(u32 pair) {
  constexpr u32 SIGN = 0x8000, LOWEST = negative_infinity_bits(DTYPE), INF = LOWEST - SIGN;
  const auto canonical = [](u32 half) { return (half & ~SIGN) > INF ? LOWEST : half == SIGN ? 0 : half; };
  return canonical(pair >> 16) << 16 | canonical(pair & 0xffff);
}

}  // namespace portable
