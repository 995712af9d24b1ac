// A token's key holds its logit above its inverted index: keys are distinct, and ties go to the lower index.
#pragma once
#include "common/keys.h"

namespace sampling {

using Key = i64;

constexpr int INDEX_SHIFT = 7;  // a row has at most 2^24 columns, and indices just outside it rank below them
constexpr Key PER_VALUE = 1ll << 32;
constexpr Key LOWEST_KEY = (NEGATIVE_INFINITY_BITS ^ 0x7fffffff) * PER_VALUE;
constexpr Key LOWEST_FINITE_KEY = LOWEST_KEY + PER_VALUE;

INLINE Key token_key(int value_key, u32 index) { return u64(u32(value_key)) << 32 | ~index << INDEX_SHIFT; }
INLINE int value_key_in(Key key) { return key >> 32; }
INLINE float value_in(Key key) { return value_of(value_key_in(key)); }
INLINE int index_in(Key key) { return ~u32(key) >> INDEX_SHIFT; }

INLINE Key lowest_with(int value_key) { return value_key * PER_VALUE; }
INLINE Key highest_with(int value_key) { return lowest_with(value_key) + (PER_VALUE - 1); }

struct Range {
  Key low, high;  // both included
  INLINE bool holds(Key key) const { return low <= key && key <= high; }
  INLINE u64 width() const { return u64(high) - u64(low); }
};

}  // namespace sampling
