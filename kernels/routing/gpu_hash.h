// The GPU router whose picks come from a table.
#pragma once
#include "routing/gpu_team.h"

namespace routing {

struct HashPicker {
  static constexpr bool SPARE_WAVES_EXIT = false;

  template <class Team>
  static INLINE typename Team::Picks pick(Team& team) {
    using Op = typename Team::Op;
    Array<int, Team::SLOTS> ids;
    Array<float, Team::SLOTS> scores;
    UNROLL for (int slot = 0; slot < Team::SLOTS; slot++) {
      const int rank = min(slot * Team::LANES + team.lane, Op::K - 1);
      ids[slot] = team.row.batch.hash.expert(team.index, rank, Op::EXPERTS);
      scores[slot] = team.row.score_of(ids[slot]);
    }
    return {ids, scores, team.sum(scores)};
  }
};

}  // namespace routing
