// The usual selection, in straight code: the row fits the cluster's registers, and the first histogram is enough.
#pragma once
#include "common/selection/gpu_plan.h"
#include "common/selection/gpu_write.h"

namespace selection {

// All threads of a group take the steps in order. Only finish() writes any output, or waits for another block, so the
// others may be taken on trial.
template <class Row>
class Direct {
  using Few = Tile<DIRECT_PER_THREAD>;
  using Many = Tile<PER_THREAD>;
  static constexpr int STRIDE = Many::STRIDE;
  const Plan<Row>& plan;
  Group group;
  bool takes_many;
  int reach;  // from the thread's first quad to the end of the block's whole ones
  const char *first_quad, *sampled;
  Many::Loads<Row> loads;
  u32 sample;

 public:
  INLINE explicit Direct(const Plan<Row>& plan) : plan(plan) {}

  // Does all that needs no score, and then waits.
  INLINE void await_previous_kernel() {
    const Row& row = plan.row;
    group = plan.group(), takes_many = plan.slice > Few::size();
    const int first = plan.top.start + (takes_many ? Many::item(0) : Few::item(0));
    const int last = row.end & -QUAD, end = plan.top.start + plan.top.length;
    reach = at_most(last, end) - first;
    first_quad = loads.address(row, first), sampled = loads.address(row, row.head + sampled_among(row.length()));
    const bool has_tail = last < end && reach % STRIDE == 0 && u32(reach) < Many::QUADS * STRIDE;
    loads.cut = (has_tail ? 1 << u32(reach) / STRIDE : 0) | (first < row.head ? loads.HEAD_IS_CUT : 0);
    loads.meets_an_end = wave::any(loads.cut);
    clear_counters();
    ::await_previous_kernel(first_quad, sampled, reach, loads.meets_an_end);
  }

  INLINE void start() {
    sample = 0, loads.edge = 0, loads.pad();
    load_bits_if<Row::DTYPE>(group.own_wave == 0, sample, sampled);
    const int own_reach = takes_many ? reach : at_most(Few::QUADS * STRIDE, reach);
    UNROLL for (int q = 0; q < Many::QUADS; q++) {
      const bool is_whole = q * STRIDE < own_reach && (q > 0 || !(loads.cut & loads.HEAD_IS_CUT));
      load_vector_if(is_whole, loads.words[q], first_quad + q * STRIDE * Row::SIZE);
    }
    loads.start_edges(plan.row);
    if (group.own_wave == 0) plan.sampling.choose_span(plan.row.value(sample));
  }

  // The block must have synchronised since it started. False is the whole group's answer, and nothing is written.
  template <class Output>
  INLINE bool finish(const Output& output) const {
    if (takes_many) return finish_in<PER_THREAD>(group, output);
    const Group alone = {BlockGroup::single_block(), group.k, group.own_wave};  // in a copy with fewer branches
    if (group.blocks == 1) return finish_in<DIRECT_PER_THREAD>(alone, output);
    return finish_in<DIRECT_PER_THREAD>(group, output);
  }

 private:
  template <int N, class Output>
  INLINE bool finish_in(const Group& group, const Output& output) const {
    const auto tile = Tile<N>::of_values(loads, plan.row, {0, plan.top.length, plan.top.start});
    if (tile.reaches_wave(group, tile.end)) count_by_value(tile.x);
    const auto by_value = [](int bin, int count) { return bracket_by_value<Row::DTYPE>(bin, count); };
    const Bracket bracket = find_bracket<N>(group, by_value);
    const auto verdict = Verdict<N>::template of<Row::DTYPE>(tile, bracket, group);
    if (!verdict.is_final(group.k)) {
      verdict.template leave_bracket<Row::DTYPE>(group.k);
      return group.sync_own_writes(), false;
    }
    const auto own_output = output.loaded();
    const int start = plan.top.start - plan.row.head;
    write_listed(own_output, verdict.list_winners(group), {0, 0, start}, 0);
    if (group.blocks > 1) cluster::wait();
    return true;
  }
};

}  // namespace selection
