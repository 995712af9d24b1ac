// Ranking keys: integers that order as the floats they stand for. F and I are numbers, or a CPU's vectors of them.
#pragma once
#include "common/base.h"

template <class F>
INLINE F without_nan(F x) { return larger(x, float_from(NEGATIVE_INFINITY_BITS) - F{}); }

// Reverses the order of the negative numbers, and so is its own inverse.
template <class I>
INLINE I flip_negative(I bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

// x is not NaN. Adding zero turns -0.0 into 0.0, so that they tie.
template <class F>
INLINE auto key_of(F x) { return flip_negative(bits_of(x + 0.0f)); }
template <class I>
INLINE auto value_of(I key) { return float_from(flip_negative(key)); }

// A key whose low bits are replaced by a tag, the inverted id: one comparison then gives ties to the lower id.
template <int ID_BITS>
struct Tagged {
  static constexpr int BITS = ID_BITS, MASK = (1 << ID_BITS) - 1;
  static INLINE Ints make(Ints key, Ints id) { return blend_bits(MASK, MASK ^ id, key); }
  static INLINE Ints id(Ints tagged) { return ~tagged & MASK; }
};

// The same for a whole key, unsigned, and an id below 2^16.
struct LongKey {
  static constexpr int BITS = 48;
  static INLINE u64 make(int key, int id) { return u64(u32(key ^ LOWEST_INT)) << 16 | (id ^ 0xffff); }
  static INLINE int id(u64 key) { return ~key & 0xffff; }
};
