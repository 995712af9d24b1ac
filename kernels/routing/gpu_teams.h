// The GPU router that picks in k rounds. A whole wave a row has the lowest latency; smaller teams spend fewer
// instructions a row.
#pragma once
#include "common/gpu_select.h"
#include "routing/gpu_team.h"

namespace routing {

struct TeamsPicker {
  static constexpr bool SPARE_WAVES_EXIT = false;

  template <class Team>
  static INLINE typename Team::Picks pick(Team& team) {
    using Op = typename Team::Op;
    using Scorer = routing::Scorer<Op>;
    using Selection = ::Selection<typename Team::LaneMap, Op::K, Scorer::SHORT_KEYS, Team::MAX_THREADS>;
    constexpr int LANES = Team::LANES, PER_LANE = Team::PER_LANE, SLOTS = Team::SLOTS;
    static_assert(Op::GROUPS == 1 && !Op::HASHED);

    const auto make_keys = [&] {
      Array<int, PER_LANE> keys;
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        if constexpr (Scorer::SHORT_KEYS) keys[i] = team.logits.short_key(i);
        else keys[i] = team.row.key(team.logit(i), team.bias(i));
      }
      return keys;
    };
    const Selection picks(make_keys(), team.lane, [&] {
      // Small teams run with many rows, where fewer registers let more waves overlap their loads.
      if constexpr (LANES < wave::SIZE && !Scorer::HAS_BIAS) compiler_barrier(), team.load_logits();
      return make_keys();
    });

    Array<int, SLOTS> ids;
    Array<float, SLOTS> picked, scores;
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      ids[slot] = Selection::Tag::id(picks.winners[slot]);
      if constexpr (Scorer::SHORT_KEYS) picked[slot] = team.logits.value_of_short_key(picks.winners[slot]);
      else picked[slot] = team.row.logit_of(ids[slot]);
    }
    if constexpr (Scorer::SOFTMAX && !Scorer::NEEDS_TOTAL) {
      if constexpr (Scorer::SHORT_KEYS) team.row.set_row_max(team.logits.value_of_short_key(picks.best));
      else team.row.set_row_max(wave::team_shuffle<LANES>(picked[0], 0));
    }
    UNROLL for (int slot = 0; slot < SLOTS; slot++) scores[slot] = team.row.score(picked[slot]);
    return {ids, scores, team.sum(scores)};
  }
};

}  // namespace routing
