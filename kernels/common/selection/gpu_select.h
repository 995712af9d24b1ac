// The positions of a row's best k values, ascending, for any k. Ties go to the lower position.
//
// The blocks of a cluster take a slice of the row each, and agree on the k-th best. Each then lists its own winners
// from a bitmap, after those of the blocks before it.
#pragma once
#include "common/selection/gpu_levels.h"
#include "common/selection/gpu_passes.h"

namespace selection {

// All threads of a cluster call it, each block with its plan. gpu_write.h says what an output is.
template <class Row, class Output>
INLINE void select(const Plan<Row>& plan, const Output& output) {
  if (plan.way == Way::all) {
    const int first = plan.top.start, count = at_most(plan.slice, plan.row.length() - first);
    write(output, {first, count}, [&](Array<int, AT_ONCE>& slots) {
      UNROLL for (int i = 0; i < AT_ONCE; i++) slots[i] += first;
      output.translate(slots);
    });
  } else if (plan.way == Way::passes) {
    select_by_passes(plan.row, plan.top, plan.group(), output);
  } else if (plan.way != Way::idle) {
    select_by_levels(plan, output);
  }
}

}  // namespace selection
