// The tuned GPU router: a team of LANES lanes holds a row in registers. A whole wave a row has the lowest latency;
// smaller teams spend fewer instructions a row. No sum depends on LANES, so every team size gives the same bits.
#pragma once
#include "common/gpu_load.h"
#include "common/gpu_select.h"
#include "topk/scores.h"

// Adds up to 2047 terms of at most 1 in fixed point, with 40 bits of fraction, so that their order cannot matter.
struct FixedPointSum {
  static constexpr float ROUNDER = 0x1.8p23f, UNIT = 0x1p20f;  // adding ROUNDER leaves an integer in the low bits
  u32 high = 0, low = 0;

  INLINE void add(float term) {
    const float rounded = fmaf(term, UNIT, ROUNDER), remainder = fmaf(term, UNIT, ROUNDER - rounded);
    high += bits_of(rounded) - bits_of(ROUNDER);
    low += bits_of(fmaf(remainder, UNIT, ROUNDER)) - bits_of(ROUNDER);
  }

  template <int LANES>
  INLINE float team_total() const {
    return fmaf(int(wave::team_sum<LANES>(low)), 1 / UNIT, int(wave::team_sum<LANES>(high))) / UNIT;
  }
};

// Adds values laid out as a Selection's winners, always pairing rank r with r + half of a power of two.
template <int K, int LANES, int SLOTS>
INLINE float sum_by_rank(const Array<float, SLOTS>& values, int lane) {
  Array<float, SLOTS> sums;
  UNROLL for (int slot = 0; slot < SLOTS; slot++) sums[slot] = slot * LANES + lane < K ? values[slot] : 0.0f;
  UNROLL for (int half = ceil_power_of_two(SLOTS) / 2; half > 0; half /= 2) {
    UNROLL for (int slot = 0; slot < half && slot + half < SLOTS; slot++) sums[slot] += sums[slot + half];
  }
  return wave::team_sum<at_most(LANES, ceil_power_of_two(K))>(sums[0]);
}

// Without ANY_LAYOUT the kernel takes packed batches only, and is quicker to compile.
template <class Op, int LANES, int MOST_THREADS, bool ANY_LAYOUT>
INLINE void route_teams(const Batch& batch) {
  using Deal = ::Deal<Op::EXPERTS, LANES, Op::LOGITS>;
  using Scorer = ::Scorer<Op>;
  using Selection = ::Selection<Deal, Op::K, Scorer::SHORT_KEYS, MOST_THREADS>;
  constexpr int PER_LANE = Deal::PER_LANE, SLOTS = Selection::SLOTS;
  static_assert(Op::EXPERTS < 2048, "FixedPointSum would overflow");

  // Teams past the last row repeat it and store nothing, which keeps the wave together.
  const int lane = threadIdx.x % LANES;
  const u32 team = blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES, row = min(team, batch.rows - 1);
  const bool packed = !ANY_LAYOUT || batch.packed;
  const i64 logit_step = ANY_LAYOUT ? batch.logit_step : size_of(Op::LOGITS);
  const char* own_logits = batch.logits[row] + Deal::lane_part(lane) * logit_step;
  const char* own_bias = Scorer::BIASED ? batch.bias + Deal::lane_part(lane) * batch.bias_step : nullptr;
  const char* padding = batch.padding[row];
  const Destination out = batch.destination(row, lane);
  await_previous_kernel(own_logits, own_bias, padding, out.weights, out.ids, out.sources, out.source);

  Share<Deal, Op::LOGITS> logits;
  Share<Deal, Op::BIAS> bias;
  const auto load = [&] {
    logits.load(own_logits, logit_step, lane, packed);
    if constexpr (Scorer::BIASED) bias.load(own_bias, batch.bias_step, lane, packed);
  };
  load();
  release_next_kernel_if(batch.release_early);
  const bool padded = is_set(padding);

  Scorer scorer;
  if constexpr (Scorer::NEEDS_TOTAL) {
    float peak = -LARGEST_FLOAT;
    UNROLL for (int i = 0; i < PER_LANE; i++) peak = larger(logits[i], peak);
    scorer.set_peak(value_of(wave::team_max<LANES>(key_of(peak))));
    FixedPointSum total;
    UNROLL for (int i = 0; i < PER_LANE; i++) total.add(scorer.term(without_nan(logits[i])));
    scorer.set_total(total.team_total<LANES>());
  }

  const auto make_keys = [&] {
    Array<int, PER_LANE> keys;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      if constexpr (Scorer::SHORT_KEYS) keys[i] = logits.short_key(i);
      else keys[i] = scorer.key(without_nan(logits[i]), Scorer::BIASED ? bias[i] : 0.0f);
    }
    return keys;
  };
  const Selection picks(make_keys(), lane, [&] {
    // Small teams run with many rows, where fewer registers let more waves overlap their loads.
    if constexpr (LANES < wave::SIZE && !Scorer::BIASED) forget_loads(), load();
    return make_keys();
  });

  const auto logit_of = [&](int expert) {
    return without_nan(load_float<Op::LOGITS>(batch.logits[row] + expert * logit_step));
  };
  Array<int, SLOTS> ids;
  Array<float, SLOTS> picked, scores;
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    ids[slot] = Selection::Tag::id(picks.winners[slot]);
    picked[slot] = Scorer::SHORT_KEYS ? logits.value_of_short_key(picks.winners[slot]) : logit_of(ids[slot]);
  }
  if constexpr (Scorer::SOFTMAX && !Scorer::NEEDS_TOTAL) {
    scorer.set_peak(Scorer::SHORT_KEYS ? logits.value_of_short_key(picks.best) : wave::team_read<LANES>(picked[0], 0));
  }
  UNROLL for (int slot = 0; slot < SLOTS; slot++) scores[slot] = scorer.score(picked[slot]);
  const float factor = Op::RENORMALIZE ? normalizer(sum_by_rank<Op::K, LANES>(scores, lane)) : 1.0f;

  if (team != row) return;
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    if (slot * LANES + lane < Op::K) out.store(slot * LANES, ids[slot], scores[slot] * factor * batch.scale, padded);
  }
  for (int first = 0; first + lane < Op::SHARED; first += LANES) {
    out.weights[Op::K + first] = sigmoid(logit_of(Op::EXPERTS + first + lane));
  }
}
