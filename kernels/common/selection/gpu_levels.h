// The selection for up to MAX_PARENTS winners, or from a row that fits the cluster's registers.
//
// A longer row is first cut into chunks. Its winners lie in the k chunks with the best maxima, so the same selection
// picks those, and then among their parts. Each block keeps its own winners throughout, so they stay in order.
#pragma once
#include "common/selection/gpu_plan.h"
#include "common/selection/gpu_write.h"

namespace selection {

using FullTile = Tile<PER_THREAD>;

// The best k of the group's tiles, after as many histograms as that takes. Either the first is by value, and the
// counters are clear, or shared.bracket holds the k-th best.
template <Dtype DTYPE>
INLINE Winners select_in_tile(const FullTile& tile, const Group& group, bool by_value) {
  const bool has_items = FullTile::reaches_wave(group, tile.end);
  if (by_value && has_items) count_by_value(tile.x);
  NO_UNROLL for (;; by_value = false) {
    if (!by_value) {
      restart_count(group);
      const KeyBins bins(shared.bracket);
      const float low = Keys<DTYPE>::value(bins.low);  // or the compiler would keep all the keys across the loop
      if (has_items) UNROLL for (const float x : tile.x.items) bins.count(Keys<DTYPE>::of(larger(x, low)));
    }
    const Bracket bracket = find_bracket<PER_THREAD>(group, [&](int bin, int count) {
      const Bracket part = by_value ? bracket_by_value<DTYPE>(bin, count) : KeyBins(shared.bracket).bracket(bin, count);
      return wave::sync(), part;  // a lane is about to replace shared.bracket
    });
    if (!bracket.is_tie() && bracket.count > MAX_CANDIDATES) continue;
    const auto verdict = Verdict<PER_THREAD>::of<DTYPE>(tile, bracket, group);
    if (verdict.is_final(group.k)) return verdict.list_winners(group);
    verdict.template leave_bracket<DTYPE>(group.k);
  }
}

// An output in shared memory.
struct PlaceList {
  int* places;

  INLINE bool is_plain() const { return true; }
  INLINE u32 origin() const { return 0; }
  INLINE void translate(Array<int, AT_ONCE>&) const {}
  INLINE PlaceList from(int slot) const { return {places + slot}; }
  INLINE void store(int slot, int place) const { places[slot] = place; }
};

// Keeps the winning chunks as parents, and cuts each into as many items as there is room for.
INLINE Level descend(const Level& level, int count, const Group& group) {
  write_listed(PlaceList{level.parent_shift ? shared.next_parents : shared.parents}, {0, count}, level, 0);
  __syncthreads();
  if (level.parent_shift) {
    NO_UNROLL for (int i = threadIdx.x; i < count; i += blockDim.x) shared.parents[i] = shared.next_parents[i];
    __syncthreads();
  }
  const int shift = larger(ceil_log2(QUAD), level.shift + bit_length(u32(group.k - 1)) - ceil_log2(MIN_TILE));
  return {group.k << level.shift <= FullTile::size() ? 0 : shift, count << level.shift, 0, level.shift};
}

template <class Row>
INLINE float sample_of(const Plan<Row>& plan) {
  if (!plan.top.shift) return plan.row.value(plan.row.bits_at(plan.row.head + sampled_among(plan.row.length())));
  const int rank = threadIdx.x & (plan.blocks.blocks - 1);
  return *cluster::in_block(rank, shared.maxima + sampled_among(plan.top_of(rank).items()));
}

// Goes down through any levels of chunks to that of the values.
template <class Row, class Output>
INLINE void select_by_levels(const Plan<Row>& plan, const Output& output) {
  const Row& row = plan.row;
  NO_UNROLL for (Level level = plan.top;;) {
    const Group group = plan.group();
    const bool is_top = !level.parent_shift, resumes = plan.way == Way::direct;  // which has left a bracket
    if (level.shift) find_maxima(row, level, group);
    if (is_top && !resumes) {
      group.sync_own_writes();
      if (group.own_wave == 0) plan.sampling.choose_span(sample_of(plan));
    }
    FullTile tile;
    clear_counters();
    if (level.shift) {
      __syncthreads();
      tile = FullTile::of_maxima(level, group);
    } else {
      FullTile::Loads<Row> loads;
      if (FullTile::reaches_wave(group, level.length)) loads.start_carefully(row, level, FullTile::item(0));
      else loads.pad();
      __syncthreads();
      tile = FullTile::of_values(loads, row, level);
    }
    const Winners winners = select_in_tile<Row::DTYPE>(tile, group, !resumes);
    if (!level.shift) write_listed(output, winners, level, row.head);
    if (group.blocks > 1) cluster::wait();
    if (!level.shift) return;
    level = descend(level, winners.count, group);
  }
}

}  // namespace selection
