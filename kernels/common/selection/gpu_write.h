// Handing winners to an output, which has:
// - translate(Array<int, N>&), to turn positions into results. It may load something for each;
// - is_plain(), if that only adds origin();
// - from(rank), whose store(i, result) writes the result of rank + i.
#pragma once
#include "common/selection/gpu_winners.h"

namespace selection {

constexpr int AT_ONCE = 4;  // winners of a thread

// results_of(slots) replaces the numbers of some of the block's winners by their results.
template <class Output, class ResultsOf>
INLINE void write(const Output& output, Winners winners, ResultsOf results_of) {
  const int first = wave::index() * AT_ONCE * wave::SIZE + wave::lane();
  NO_UNROLL for (int own = first; own < winners.count; own += AT_ONCE * blockDim.x) {
    Array<int, AT_ONCE> results;
    UNROLL for (int i = 0; i < AT_ONCE; i++) results[i] = at_most(winners.count - 1, own + i * wave::SIZE);
    results_of(results);
    const auto from_own = output.from(winners.first + own);
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (i * wave::SIZE < winners.count - own) from_own.store(i * wave::SIZE, results[i]);
  }
}

// Those in shared.winners, whose positions count from the place `head`.
template <class Output>
INLINE void write_listed(const Output& output, Winners winners, const Level& level, int head) {
  const auto add_places = [&](Array<int, AT_ONCE>& slots, u32 origin) {
    UNROLL for (int i = 0; i < AT_ONCE; i++) slots[i] = shared.winners[slots[i]] << level.shift;
    level.locate(slots);
    UNROLL for (int i = 0; i < AT_ONCE; i++) slots[i] += origin;
  };
  if (output.is_plain())
    write(output, winners, [&](Array<int, AT_ONCE>& slots) { add_places(slots, output.origin() - head); });
  else
    write(output, winners, [&](Array<int, AT_ONCE>& slots) { add_places(slots, -head), output.translate(slots); });
}

}  // namespace selection
