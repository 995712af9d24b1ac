// Top-p and min-p without top-k. A model's nucleus is small, so the first block tries a sorted list of the tokens above
// some cutoff. The result is the same with any list that is long enough, or with histograms of the whole row.
#pragma once
#include "sampling/gpu_top_k.h"

namespace sampling {

// What the chunk maxima say of a list that ends at some weight.
struct Forecast {
  int chunks;  // that it would read
  float tail;  // the weight of the other chunks' maxima. Below 1, the nucleus has a good chance to end in the list

  // `spare` is the weight outside the nucleus.
  INLINE Forecast(const Weights& weights, float least, float spare, int round) {
    constexpr float UNITS = 0x1p16f, LIGHT = 0.6f;
    float own_tail = 0;
    u32 count = 0;
    UNROLL for (int i = 0; i < CHUNKS_PER_THREAD; i++) {
      const float weight = weights(value_of(shared.chunk_maxima[i * THREADS + threadIdx.x]));
      if (weight < least) own_tail += weight;
      else count++;
    }
    const auto of_wave = [](uint4 part) -> uint4 {
      return {wave::team_sum<wave::SIZE>(part.x), wave::team_sum<wave::SIZE>(part.y)};
    };
    uint4* parts = shared.wave_parts[round % 2];
    const uint4 part = of_wave({count, u32(saturate(own_tail * reciprocal(spare)) * UNITS)});
    if (wave::lane() == 0) parts[wave::index()] = part;
    __syncthreads();
    const uint4 all = of_wave(wave::lane() < WAVES ? parts[wave::lane()] : uint4{});
    chunks = all.x, tail = all.y * (1 / (LIGHT * UNITS));
  }
};

// At most the mass of the list's first `count` keys. Each wave finds it for itself.
INLINE u64 least_mass_of_list(int count, const Scale& scale) {
  constexpr int DROPPED_BITS = 19;  // so that a full list fits a word
  u32 own = 0;
  NO_UNROLL for (int i = wave::lane(); i < count; i += wave::SIZE)
    own += u32(exponential(scale.exponent(value_in(shared.list.keys[i]))) * (MAX_MASS / (1 << DROPPED_BITS)));
  return u64(wave::team_sum<wave::SIZE>(own)) << DROPPED_BITS;
}

// Returns the length of a sorted list that holds all that the filters keep, or 0.
template <class Row>
INLINE int shortlist(const Row& row, const Params& params) {
  // Each try takes the tokens that weigh at least some share of `spare`. The first covers most rows of a model.
  constexpr float FIRST_SHARE = 1.0f / 128, STEP = 0.25f;
  constexpr int TRIES = 5;
  const Summary summary = shared.summary;
  const Scale scale(summary.row_max, params.inverse_temperature);
  const u64 wanted = fraction_of(summary.row_mass, params.top_p);
  const float spare = (summary.row_mass - wanted) * (1 / MAX_MASS);
  const Weights weights(scale.row_max, params.inverse_temperature);
  const bool may_end_early = params.top_p_of_row && wanted < u64(MAX_LIST_K * MAX_MASS);
  if (summary.is_empty() || (!may_end_early && params.min_p == 0)) return 0;

  float least = spare * FIRST_SHARE;
  NO_UNROLL for (int tried = 0; tried < TRIES; tried++, least *= STEP) {
    const bool is_complete = !may_end_early || least <= params.min_p;
    if (!is_complete) {
      const Forecast forecast(weights, least, spare, tried);
      // In a model's row, halving the tail takes at least four times the chunks.
      if (forecast.chunks * larger(1.0f, forecast.tail * forecast.tail) > 2 * MAX_LIST_K) return 0;
      if (forecast.tail < 1 ? forecast.chunks > MAX_LIST_K : forecast.chunks > MAX_LIST_K / 2) return 0;
      if (forecast.tail >= 1) continue;
    }
    const float x = 2 * multiply_add(binary_logarithm(least), reciprocal(weights.factor), weights.half_max);
    const Key guess = lowest_with(at_most(scale.row_max, key_of(without_nan(x))));
    const Key cutoff = is_complete ? summary.min_p : larger(guess, summary.min_p);

    const int listed = Chunks<Row>{row}.list(cutoff);
    if (listed > MAX_LIST_K) return 0;
    const int count = gather(Tokens<Row>{row, listed, BlockGroup::single_block()}, cutoff);
    if (count > SLOTS) return 0;
    if (is_complete || least_mass_of_list(count, scale) >= wanted) {
      sort_list(count, {cutoff, highest_with(scale.row_max)});
      return count;
    }
    if (threadIdx.x == 0) shared.chunk_count = 0;
    clear_list();
  }
  return 0;
}

}  // namespace sampling
