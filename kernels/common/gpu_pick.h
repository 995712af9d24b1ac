// Reading registers by an index that is known only at run time.
#pragma once
#include "common/base.h"

// list[START + index] for an index below COUNT, and some item of that range for any other.
template <int START, int COUNT, int N>
INLINE int pick(const Array<int, N>& list, int index) {
  constexpr int HALF = ceil_power_of_two(COUNT) / 2;
  if constexpr (COUNT == 1) return list[START];
  else return select(index & HALF, pick<START + HALF, COUNT - HALF>(list, index), pick<START, HALF>(list, index));
}
