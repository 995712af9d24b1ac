// The CPU's top-k for a large k. It stands apart since <algorithm> would take a tenth of every router's build.
#pragma once
#include <algorithm>

#include "common/cpu_select.h"

template <int E, int K>
void select_by_sorting(const Ints* keys, Ints* ids, int rows, i64* scratch) {
  for (int rank = 0; rank < K; rank++) ids[rank] = Ints{};
  for (int row = 0; row < rows; row++) {
    for (int column = 0; column < E; column++) scratch[column] = ~keys[column][row] * (1ll << 32) + column;
    std::nth_element(scratch, scratch + K - 1, scratch + E);
    std::sort(scratch, scratch + K);
    for (int rank = 0; rank < K; rank++) ids[rank][row] = scratch[rank] & 0xffff;
  }
}
