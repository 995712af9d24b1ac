// The loads, scoring and stores that the tuned GPU routers share. Each supplies a Picker, which selects the experts.
// A team of LANES lanes holds a row in registers, and rank r of the results in slot r / LANES of lane r % LANES.
// No sum depends on LANES, so every kernel and team size gives the same bits.
#pragma once
#include "routing/gpu_row.h"

namespace routing {

// Adds up to 2047 terms of at most 1 in fixed point, with 40 bits of fraction, so that their order cannot matter.
struct FixedPointSum {
  static constexpr float ROUNDER = 0x1.8p23f, UNIT = 0x1p20f;  // adding ROUNDER leaves an integer in the low bits
  u32 high = 0, low = 0;

  INLINE void add(float term) {
    const float rounded = multiply_add(term, UNIT, ROUNDER), remainder = multiply_add(term, UNIT, ROUNDER - rounded);
    high += bits_of(rounded) - bits_of(ROUNDER);
    low += bits_of(multiply_add(remainder, UNIT, ROUNDER)) - bits_of(ROUNDER);
  }

  template <int LANES>
  INLINE float team_total() const {
    return multiply_add(int(wave::team_sum<LANES>(low)), 1 / UNIT, int(wave::team_sum<LANES>(high))) / UNIT;
  }
};

// Always pairs value i with i + half of a power of two, as wave::team_sum does.
template <int N>
INLINE float tree_sum(const Array<float, N>& values) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    constexpr int HALF = ceil_power_of_two(N) / 2;
    Array<float, HALF> sums;
    UNROLL for (int i = 0; i < HALF; i++) sums[i] = i + HALF < N ? values[i] + values[i + HALF] : values[i];
    return tree_sum(sums);
  }
}

// A kernel for `packed` batches alone starts its loads sooner. A `staged` row is one that the block itself puts in
// shared memory, after making the team and before it picks. A `spread` row lies in the whole block's threads, and the
// team only stores its results.
enum class Layout { packed, any, staged, spread };

// A lane's part of a row's winners, and the sum of all their scores.
template <int SLOTS>
struct Picks {
  Array<int, SLOTS> ids;
  Array<float, SLOTS> scores;
  float sum;
};

// The teams lie in the first MAX_THREADS threads of a block.
template <class Op_, int LANES_, int MAX_THREADS_, Layout LAYOUT>
class Team {
  const Batch& batch;

 public:
  using Op = Op_;
  using LaneMap = ::LaneMap<Op::EXPERTS, LANES_, Op::LOGITS, Op::GROUPS>;
  using Scorer = routing::Scorer<Op>;
  static constexpr int LANES = LANES_, MAX_THREADS = MAX_THREADS_;
  static constexpr int PER_LANE = LaneMap::PER_LANE, SLOTS = ceil_div(Op::K, LANES);
  using Picks = routing::Picks<SLOTS>;
  static_assert(Op::EXPERTS < 2048, "FixedPointSum would overflow");

  const int lane = threadIdx.x % LANES;
  const u32 index;
  Row<Op> row;
  Fragment<LaneMap, Op::LOGITS> logits;
  Fragment<LaneMap, Op::BIAS> biases;
  bool padded;
  bool writes_weights = true;  // false if only the ids are wanted

  // Teams past the last row repeat it and store nothing, which keeps their wave converged.
  // It waits for the previous kernel, once the caller's `ready` is computed too.
  INLINE Team(const Batch& batch, u32 number, const char* staged = nullptr, u64 ready = 0)
      : batch(batch), index(min(number, batch.rows - 1)),
        row(batch, STAGED ? staged : batch.logits[index], STAGED || LAYOUT == Layout::packed, LAYOUT == Layout::packed),
        is_spare(number != index) {
    if constexpr (LANES == wave::SIZE) {
      keep_in_register(out.weights), keep_in_register(out.ids), keep_in_register(out.sources);
      keep_in_register(is_spare);
    }
    if (Op::PLACED && number == 0) prefetch_placement();
    const Placement& table = batch.placement;  // whose fields are then in the constant cache
    const u64 tables = Op::PLACED ? u64(table.replicas.data) | u64(table.load.data) | table.num_physical : 0;
    const u64 lookup = Op::HASHED ? u64(batch.hash.token_ids[index]) | batch.hash.vocabulary : 0;
    await_previous_kernel(STAGED ? nullptr : own_logits, own_biases, batch.padding[index], out.weights, out.ids,
                          out.sources, out.source, batch.release_early, lookup, tables, ready);
    release_next_kernel_if(batch.release_early);  // after the loads, the compiler may have it wait for their data
    if constexpr (READS_ROW && !STAGED) load_logits();
    if constexpr (READS_ROW && Scorer::HAS_BIAS) biases.load(own_biases, row.bias_step, lane, is_packed());
    padded = batch.is_padding<Op>(index);
    record_flag = load_record_flag<Op>(batch);
  }

  template <class Picker>
  INLINE Picks pick() {
    if constexpr (READS_ROW && STAGED) load_logits();
    if constexpr (Scorer::NEEDS_TOTAL) {
      float own_max = -LARGEST_FLOAT;
      UNROLL for (int i = 0; i < PER_LANE; i++) own_max = larger(logit(i), own_max);
      row.set_row_max(value_of(wave::team_max<LANES>(key_of(own_max))));
      FixedPointSum total;
      UNROLL for (int i = 0; i < PER_LANE; i++) total.add(row.term(logit(i)));
      row.set_total(total.team_total<LANES>());
    }
    return placed(Picker::pick(*this));
  }

  INLINE Picks placed(Picks picks) const {
    UNROLL for (int slot = 0; slot < SLOTS; slot++) picks.ids[slot] = place<Op>(batch, index, picks.ids[slot]);
    return picks;
  }

  INLINE void load_logits() { logits.template load<!STAGED>(own_logits, row.logit_step, lane, STAGED || is_packed()); }

  INLINE float bias(int item) const { return Scorer::HAS_BIAS ? biases[item] : 0.0f; }
  INLINE float logit(int item) const { return row.logit(logits[item], bias(item)); }

  // The tree_sum of the K ranks.
  INLINE float sum(Array<float, SLOTS> scores) const {
    UNROLL for (int slot = 0; slot < SLOTS; slot++) scores[slot] = slot * LANES + lane < Op::K ? scores[slot] : 0.0f;
    if (!Op::RENORMALIZE || !writes_weights) return 0.0f;
    return wave::team_sum<at_most(LANES, ceil_power_of_two(Op::K))>(tree_sum(scores));
  }

  INLINE void store(const Picks& picks) const {
    if (is_spare) return;
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      if (slot * LANES + lane >= Op::K) continue;
      out.store(slot * LANES, picks.ids[slot], row.weight(picks.scores[slot], picks.sum), padded);
      add_to_load<Op>(batch, picks.ids[slot], padded, record_flag);
    }
    row.store_shared_experts(out, lane, LANES, padded);
  }

 private:
  static constexpr bool STAGED = LAYOUT == Layout::staged;
  static constexpr bool READS_ROW = LAYOUT != Layout::spread && (!Op::HASHED || Scorer::NEEDS_TOTAL);
  const char* own_logits = row.values + LaneMap::lane_part(lane) * row.logit_step;
  const char* own_biases = Scorer::HAS_BIAS ? batch.bias + LaneMap::lane_part(lane) * row.bias_step : nullptr;
  Destination out = batch.destination(index, lane);
  int is_spare;
  u32 record_flag;

  // Between two calls of a layer, the experts' weights push its tables out of the cache.
  INLINE void prefetch_placement() const {
    constexpr bool SPREAD = LAYOUT == Layout::spread;
    constexpr int STEP = SPREAD ? Op::EXPERTS : LANES;
    UNROLL for (int first = 0; first < Op::EXPERTS; first += STEP) {
      const u32 expert = min(first + (SPREAD ? threadIdx.x : lane), Op::EXPERTS - 1);
      prefetch(batch.placement.counts[expert]), prefetch(batch.placement.replicas[expert]);
    }
  }

  INLINE bool is_packed() const { return LAYOUT == Layout::packed || batch.packed; }
};

// A kernel that only routes.
template <class Picker, class Op, int LANES, int MAX_THREADS, Layout LAYOUT>
INLINE void route_rows(const Batch& batch) {
  const u32 number = blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES;
  if (Picker::SPARE_WAVES_EXIT && LANES == wave::SIZE && number >= batch.rows) return;
  Team<Op, LANES, MAX_THREADS, LAYOUT> team(batch, number);
  team.store(team.template pick<Picker>());
}

}  // namespace routing
