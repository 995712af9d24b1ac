// The GPU router whose picks come from a table.
#pragma once
#include "topk/gpu_team.h"

template <class Op, int LANES, int MOST_THREADS, bool ANY_LAYOUT>
INLINE void route_hash(const Batch& batch) {
  using Team = ::Team<Op, LANES, ANY_LAYOUT>;
  Team team(batch);
  Array<int, Team::SLOTS> ids;
  Array<float, Team::SLOTS> scores;
  UNROLL for (int slot = 0; slot < Team::SLOTS; slot++) {
    ids[slot] = batch.hash.expert(team.index, min(slot * LANES + team.lane, Op::K - 1), Op::EXPERTS);
    scores[slot] = team.row.score_of(ids[slot]);
  }
  team.finish(ids, scores, team.sum(scores));
}
