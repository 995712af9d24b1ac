// The usual selection, in straight code: the row fits the cluster's registers, and the first histogram is enough.
#pragma once
#include "common/selection/gpu_plan.h"
#include "common/selection/gpu_write.h"

namespace selection {

// All threads of a group take the steps in order. Only finish() writes anything, or waits for another block, so the
// others may be taken on trial.
template <class Row>
class Direct {
  static constexpr int N = DIRECT_PER_THREAD, QUADS = N / QUAD;
  using Loads = typename Tile<N>::template Loads<Row>;
  const Plan<Row>& plan;
  const Row row = plan.row;
  const Group group = plan.group();
  const Level slice = {0, plan.top.length, plan.top.start};
  const int first = slice.start + Tile<N>::item(0), last = row.end & -QUAD;
  const int reach = at_most(last, slice.start + slice.length) - first;  // of its whole quads
  const char* const first_quad = Loads::address(row, first);
  const char* const sampled = Loads::address(row, row.head + sampled_among(row.length()));
  Loads loads;
  u32 sample = 0;
  Span span;

 public:
  INLINE explicit Direct(const Plan<Row>& plan) : plan(plan) {
    const bool has_tail = last < slice.start + slice.length && reach % N == 0 && u32(reach) < QUADS * N;
    loads.cut = (has_tail ? 1 << u32(reach) / N : 0) | (first < row.head ? Loads::HEAD_IS_CUT : 0);
    loads.meets_an_end = wave::any(loads.cut), loads.pad();
    clear_counters();
  }

  INLINE void await_previous_kernel() const { ::await_previous_kernel(first_quad, sampled, reach, loads.meets_an_end); }

  INLINE void start() {
    load_bits_if<Row::DTYPE>(group.among_first(SAMPLES), sample, sampled);
    UNROLL for (int q = 0; q < QUADS; q++)
      load_vector_if(q * N < reach && (q > 0 || first >= row.head), loads.words[q], first_quad + q * N * Row::SIZE);
    loads.start_edges(row);
  }

  INLINE void take_sample() { span = plan.sampling.span(row.value(sample), group); }

  // If it returns false, it does so in the whole group, and has written nothing.
  template <class Output>
  INLINE bool finish(const Output& output) const {
    const Group alone = {BlockGroup::single_block(), group.k, group.own_wave};
    return group.blocks == 1 ? finish_in(alone, output) : finish_in(group, output);
  }

 private:
  template <class Output>
  INLINE bool finish_in(const Group& group, const Output& output) const {
    const ValueBins<Row::DTYPE> bins = {span};
    const auto tile = Tile<N>::of_values(loads, row, slice);
    if (Tile<N>::reaches_wave(group, tile.end)) UNROLL for (const float x : tile.x.items) bins.count(x);
    const Bracket bracket = find_bracket(group, [&](int bin, int count) { return bins.bracket(bin, count); });
    const auto verdict = Verdict<N>::template of<Row::DTYPE>(tile, bracket, group);
    if (!verdict.is_final(group.k)) return group.sync_own_writes(), false;
    write_listed(output, verdict.list_winners(group), slice, row.head);
    if (group.blocks > 1) cluster::wait();
    return true;
  }
};

}  // namespace selection
