// The GPU router for float32 keys and for groups: a team a row, which sieves out a few candidates and ranks those.
#pragma once
#include "common/gpu_sieve.h"
#include "topk/gpu_team.h"

template <class Op, int LANES, int MOST_THREADS, bool ANY_LAYOUT>
INLINE void route_sieve(const Batch& batch) {
  using Team = ::Team<Op, LANES, ANY_LAYOUT>;
  using Deal = typename Team::Deal;
  using Sieve = ::Sieve<Deal, Op::K, Op::TOP_GROUPS * Deal::GROUP_LANES, MOST_THREADS>;
  static_assert(!Op::HASHED);
  if (Team::is_spare(batch)) return;
  Team team(batch);

  const auto merits = team.merits();
  BestTwo best;
  constexpr bool NEEDS_SECOND = Op::GROUPS_BY_PAIR || Sieve::PEAKS > 1;
  UNROLL for (int i = 0; i < Deal::PER_LANE; i++) best.add(NEEDS_SECOND ? without_nan(merits[i]) : merits[i]);

  // The lanes of better groups come first.
  int place = team.lane;
  if constexpr (Op::GROUPS > 1) {
    place = team.group_rank(best) * Deal::GROUP_LANES + place % Deal::GROUP_LANES;
  }
  if constexpr (Team::Scorer::SOFTMAX && !Team::Scorer::NEEDS_TOTAL) {
    const int peak = place < Op::TOP_GROUPS * Deal::GROUP_LANES ? key_of(best.first) : LOWEST_INT;
    team.row.set_peak(value_of(wave::team_max<LANES>(peak)));
  }

  Sieve sieve(merits, {best.first, best.second}, place);
  sieve.rank([&](int id) { return team.row.score_of(id); });

  Array<int, Team::SLOTS> ids;
  Array<float, Team::SLOTS> scores;
  UNROLL for (int slot = 0; slot < Team::SLOTS; slot++) {
    const auto winner = sieve.winner(min(slot * LANES + team.lane, Op::K - 1));
    ids[slot] = winner.id, scores[slot] = winner.value;
  }
  team.finish(ids, scores);
}
