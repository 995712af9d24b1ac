// The GPU router for float32 keys and for groups: a wave a row, which sieves out a few candidates and ranks those.
#pragma once
#include "common/gpu_sieve.h"
#include "topk/gpu_team.h"

// How many groups beat this lane's. Each has GROUP_LANES neighbouring lanes.
template <class Op, int GROUP_LANES>
INLINE int group_rank(BestTwo of_lane) {
  const int key = across_team<GROUP_LANES>(of_lane).template group_key<Op>(), group = wave::lane() / GROUP_LANES;
  int rank = 0;
  UNROLL for (int other = 0; other < Op::GROUPS; other++) {
    rank += wave::team_read<wave::SIZE>(key, other * GROUP_LANES) > key - (other < group);
  }
  return rank;
}

template <class Op, int LANES, int MOST_THREADS, bool ANY_LAYOUT>
INLINE void route_sieve(const Batch& batch) {
  using Team = ::Team<Op, LANES, ANY_LAYOUT>;
  using Deal = typename Team::Deal;
  using Sieve = ::Sieve<Deal, Op::K, Op::TOP_GROUPS * Deal::GROUP_LANES, MOST_THREADS>;
  static_assert(LANES == wave::SIZE && !Op::HASHED);
  Team team(batch);

  typename Sieve::Merits merits;
  UNROLL for (int i = 0; i < Deal::PER_LANE; i++) merits[i] = team.row.merit(team.logit(i), team.bias(i));
  BestTwo best;
  UNROLL for (int i = 0; i < Deal::PER_LANE; i++) best.add(Op::GROUPS_BY_PAIR ? without_nan(merits[i]) : merits[i]);

  u32 eligible = Deal::items_of(team.lane);
  float peak = best.first;
  int place = team.lane;
  if constexpr (Op::GROUPS > 1) {
    const int rank = group_rank<Op, Deal::GROUP_LANES>(best);
    place = rank * Deal::GROUP_LANES + team.lane % Deal::GROUP_LANES;
    if (rank >= Op::TOP_GROUPS) eligible = 0, peak = float_from(NEGATIVE_INFINITY_BITS);
  }
  if constexpr (Team::Scorer::SOFTMAX && !Team::Scorer::NEEDS_TOTAL) {
    team.row.set_peak(value_of(wave::team_max<LANES>(key_of(peak))));
  }

  Sieve sieve(merits, eligible, peak, place);
  sieve.rank([&](int id) { return typename Sieve::Candidate{team.row.key_of_expert(id), team.row.score_of(id)}; });

  Array<int, Team::SLOTS> ids;
  Array<float, Team::SLOTS> scores;
  UNROLL for (int slot = 0; slot < Team::SLOTS; slot++) {
    const auto winner = sieve.winner(min(slot * LANES + team.lane, Op::K - 1));
    ids[slot] = winner.id, scores[slot] = winner.score;
  }
  team.finish(ids, scores);
}
