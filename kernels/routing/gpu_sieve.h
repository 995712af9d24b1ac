// The GPU router for groups and for many float32 keys: it ranks only the few candidates above a cutoff.
#pragma once
#include "common/gpu_select_sieve.h"
#include "routing/gpu_team.h"

namespace routing {

// How many groups beat this lane's, given the best two that each lane holds.
template <class Op, class LaneMap>
INLINE int group_rank(BestTwo of_lane, int lane) {
  constexpr int GROUP_LANES = LaneMap::GROUP_LANES;
  const int key = across_team<GROUP_LANES>(of_lane).template group_key<Op>(), group = lane / GROUP_LANES;
  int rank = 0;
  UNROLL for (int first = 0; first < Op::GROUPS; first += GROUP_LANES) {
    const int other = first + lane % GROUP_LANES;  // the group's lanes share the comparisons
    const int theirs = wave::team_shuffle<LaneMap::LANES>(key, other * GROUP_LANES);
    const bool beaten = (theirs > key - (other < group)) & (other < Op::GROUPS);
    rank += GROUP_LANES == 1 ? beaten : bit_count(wave::team_ballot<GROUP_LANES>(beaten));
  }
  return rank;
}

struct SievePicker {
  static constexpr bool SPARE_WAVES_EXIT = true;  // they would slow the others' shared memory

  template <class Team>
  static INLINE typename Team::Picks pick(Team& team) {
    using Op = typename Team::Op;
    using LaneMap = typename Team::LaneMap;
    constexpr int LANES = Team::LANES, GROUP_LANES = LaneMap::GROUP_LANES, ACTIVE_LANES = Op::TOP_GROUPS * GROUP_LANES;
    constexpr bool RANKS_STORED = !Team::Scorer::HAS_BIAS && !Op::CAPPED;  // the sieve takes NaN for -inf anyway
    using Sieve = ::Sieve<LaneMap, Op::K, ACTIVE_LANES, Team::MAX_THREADS, RANKS_STORED && LANES < wave::SIZE>;
    static_assert(!Op::HASHED);

    typename Sieve::Values values;
    BestTwo best;
    UNROLL for (int i = 0; i < LaneMap::PER_LANE; i++) {
      values[i] = RANKS_STORED ? team.logits[i] : team.row.rank_value(team.logit(i), team.bias(i));
      best.add(Op::GROUPS_BY_PAIR || Sieve::MAXIMA_PER_LANE > 1 ? without_nan(values[i]) : values[i]);
    }
    int place = team.lane;  // the lanes of better groups come first
    if constexpr (Op::GROUPS > 1)
      place = group_rank<Op, LaneMap>(best, team.lane) * GROUP_LANES + team.lane % GROUP_LANES;
    if constexpr (Team::Scorer::SOFTMAX && !Team::Scorer::NEEDS_TOTAL) {
      team.row.set_row_max(value_of(wave::team_max<LANES>(place < ACTIVE_LANES ? key_of(best.first) : LOWEST_INT)));
    }

    Sieve sieve(values, {best.first, best.second}, place);
    sieve.rank(team.row);

    Array<int, Team::SLOTS> ids;
    Array<float, Team::SLOTS> scores;
    UNROLL for (int slot = 0; slot < Team::SLOTS; slot++) {
      const int rank = min(slot * LANES + team.lane, Op::K - 1);
      ids[slot] = sieve.id(rank), scores[slot] = sieve.scores()[rank];
    }
    return {ids, scores, tree_sum(sieve.scores())};  // reading them all is quicker than shuffles
  }
};

}  // namespace routing
