// Ranking keys: integers that order as the floats they stand for. Floats and Ints are the backend's types.
#pragma once
#include "common/base.h"

INLINE Floats without_nan(Floats x) { return larger(x, float_from(Ints{} + NEGATIVE_INFINITY_BITS)); }

// Reverses the order of the negative numbers, and so is its own inverse.
INLINE Ints flip_negative(Ints bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

// x is not NaN. Adding zero turns -0.0 into 0.0, so that they tie.
INLINE Ints key_of(Floats x) { return flip_negative(bits_of(x + 0.0f)); }
INLINE Floats value_of(Ints key) { return float_from(flip_negative(key)); }

// A key whose low bits are replaced by an inverted id: one comparison then also gives ties to the lower id.
template <int ID_BITS>
struct Tagged {
  static constexpr int BITS = ID_BITS, MASK = (1 << ID_BITS) - 1;
  static INLINE Ints make(Ints key, Ints id) { return blend_bits(MASK, MASK ^ id, key); }
  static INLINE Ints id(Ints tagged) { return ~tagged & MASK; }
};
