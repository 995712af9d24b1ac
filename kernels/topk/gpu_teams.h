// The GPU router that picks in k rounds. A whole wave a row has the lowest latency; smaller teams spend fewer
// instructions a row.
#pragma once
#include "common/gpu_select.h"
#include "topk/gpu_team.h"

template <class Op, int LANES, int MOST_THREADS, bool ANY_LAYOUT>
INLINE void route_teams(const Batch& batch) {
  using Team = ::Team<Op, LANES, ANY_LAYOUT>;
  using Scorer = ::Scorer<Op>;
  using Selection = ::Selection<typename Team::Deal, Op::K, Scorer::SHORT_KEYS, MOST_THREADS>;
  constexpr int PER_LANE = Team::PER_LANE, SLOTS = Team::SLOTS;
  static_assert(!Op::HASHED);
  if (Team::is_spare(batch)) return;
  Team team(batch);

  bool kept = true;  // the lane's group
  if constexpr (Op::GROUPS > 1) {
    const auto merits = team.merits();
    BestTwo best;
    UNROLL for (int i = 0; i < PER_LANE; i++) best.add(without_nan(merits[i]));
    kept = team.group_rank(best) < Op::TOP_GROUPS;
  }
  const auto make_keys = [&] {
    Array<int, PER_LANE> keys;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      if constexpr (Scorer::SHORT_KEYS) keys[i] = team.logits.short_key(i);
      else keys[i] = team.row.key(team.logit(i), team.bias(i));
      if (Op::GROUPS > 1 && !Team::Deal::exists(i, team.lane)) keys[i] = LOWEST_INT;  // it lies before the next group
    }
    return keys;
  };
  const Selection picks(make_keys(), team.lane, kept, [&] {
    // Small teams run with many rows, where fewer registers let more waves overlap their loads.
    if constexpr (LANES < wave::SIZE && !Scorer::HAS_BIAS) forget_loads(), team.load(team.packed());
    return make_keys();
  });

  Array<int, SLOTS> ids;
  Array<float, SLOTS> picked, scores;
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    ids[slot] = Team::Deal::column(Selection::Tag::id(picks.winners[slot]));
    picked[slot] = Scorer::SHORT_KEYS ? team.logits.value_of_short_key(picks.winners[slot]) : team.row.logit_of(ids[slot]);
  }
  if constexpr (Scorer::SOFTMAX && !Scorer::NEEDS_TOTAL) {
    if constexpr (Scorer::SHORT_KEYS) team.row.set_peak(team.logits.value_of_short_key(picks.best));
    else team.row.set_peak(wave::team_read<LANES>(picked[0], 0));
  }
  UNROLL for (int slot = 0; slot < SLOTS; slot++) scores[slot] = team.row.score(picked[slot]);
  team.finish(ids, scores);
}
