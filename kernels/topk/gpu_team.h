// How the tuned GPU routers begin and end. A team of LANES lanes holds a row in registers, and rank r of the results
// in slot r / LANES of lane r % LANES. No sum depends on LANES, so every kernel and team size gives the same bits.
#pragma once
#include "topk/gpu_row.h"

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
INLINE float sum_by_halves(const Array<float, N>& values) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    constexpr int HALF = ceil_power_of_two(N) / 2;
    Array<float, HALF> sums;
    UNROLL for (int i = 0; i < HALF; i++) sums[i] = i + HALF < N ? values[i] + values[i + HALF] : values[i];
    return sum_by_halves(sums);
  }
}

// Without ANY_LAYOUT the kernel takes packed batches only, and starts its loads sooner.
template <class Op, int LANES, bool ANY_LAYOUT>
class Team {
  const Batch& batch;

 public:
  static INLINE u32 number() { return blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES; }

  using Deal = ::Deal<Op::EXPERTS, LANES, Op::LOGITS, Op::GROUPS>;
  using Scorer = ::Scorer<Op>;
  static constexpr int PER_LANE = Deal::PER_LANE, SLOTS = ceil_div(Op::K, LANES);
  static_assert(Op::EXPERTS < 2048, "FixedPointSum would overflow");

  const int lane = threadIdx.x % LANES;
  // Teams past the last row repeat it and store nothing, which keeps their wave together.
  const u32 index = min(number(), batch.rows - 1);
  Row<Op> row{batch, index, !ANY_LAYOUT};
  Share<Deal, Op::LOGITS> logits;
  Share<Deal, Op::BIAS> biases;

  INLINE explicit Team(const Batch& batch) : batch(batch) {
    if constexpr (LANES == wave::SIZE) pin(out.weights), pin(out.ids), pin(out.sources), pin(is_spare);
    await_previous_kernel(own_logits, own_biases, batch.padding[index], out.weights, out.ids, out.sources, out.source,
                          batch.release_early);
    release_next_kernel_if(batch.release_early);  // after the loads, the compiler may have it wait for their data
    if constexpr (!Op::HASHED || Scorer::NEEDS_TOTAL) load();
    padded = batch.is_padding<Op>(index);

    if constexpr (Scorer::NEEDS_TOTAL) {
      float peak = -LARGEST_FLOAT;
      UNROLL for (int i = 0; i < PER_LANE; i++) peak = larger(logit(i), peak);
      row.set_peak(value_of(wave::team_max<LANES>(key_of(peak))));
      FixedPointSum total;
      UNROLL for (int i = 0; i < PER_LANE; i++) total.add(row.term(logit(i)));
      row.set_total(total.team_total<LANES>());
    }
  }

  INLINE void load() {
    const bool packed = !ANY_LAYOUT || batch.packed;
    logits.load(own_logits, row.logit_step, lane, packed);
    if constexpr (Scorer::HAS_BIAS) biases.load(own_biases, row.bias_step, lane, packed);
  }

  INLINE float bias(int item) const { return Scorer::HAS_BIAS ? biases[item] : 0.0f; }
  INLINE float logit(int item) const { return row.logit(logits[item], bias(item)); }

  // The sum_by_halves of the K ranks.
  INLINE float sum(Array<float, SLOTS> scores) const {
    UNROLL for (int slot = 0; slot < SLOTS; slot++) scores[slot] = slot * LANES + lane < Op::K ? scores[slot] : 0.0f;
    return Op::RENORMALIZE ? wave::team_sum<at_most(LANES, ceil_power_of_two(Op::K))>(sum_by_halves(scores)) : 0.0f;
  }

  INLINE void finish(const Array<int, SLOTS>& ids, const Array<float, SLOTS>& scores, float sum) const {
    if (is_spare) return;
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      if (slot * LANES + lane < Op::K) out.store(slot * LANES, ids[slot], row.weight(scores[slot], sum), padded);
    }
    row.store_shared_experts(out, lane, LANES, padded);
  }

 private:
  const char* own_logits = row.values + Deal::lane_part(lane) * row.logit_step;
  const char* own_biases = Scorer::HAS_BIAS ? batch.bias + Deal::lane_part(lane) * row.bias_step : nullptr;
  Destination out = batch.destination(index, lane);
  int is_spare = number() != index;
  bool padded;
};
