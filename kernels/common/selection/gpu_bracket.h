// Bracketing the k-th best item by histograms. The first has even steps of value over a span that a sample suggests,
// so it suits any scale and offset, but only guesses. The others have even steps of key, and are exact.
#pragma once
#include "common/selection/gpu_keys.h"
#include "common/selection/gpu_tile.h"

namespace selection {

struct Span {
  float low, high;
};

// What a sample of `items` says of their k-th best, and of that of the `values` that they stand for.
struct Sampling {
  static constexpr int MARGIN = 14;   // ranks: at least 3.5 standard deviations
  static constexpr int OUTLIERS = 3;  // at either end, such as the scores of forced or masked tokens
  static constexpr int LAST = SAMPLES - 1 - OUTLIERS;
  int low_rank;
  float rarity;  // the k-th best may lie far out in the tail, beyond every sample

  static INLINE Sampling of(int k, int items, int values) {
    const float expected = smaller(SAMPLES * float(k) * reciprocal(items), float(SAMPLES));
    return {int(expected) + MARGIN, float(bit_length(u32(values)) - bit_length(u32(k)) + 1)};
  }

  // Each of the first SAMPLES threads brings an item.
  INLINE Span span(float sample, const Group& group) const {
    constexpr int TEAM = MIN_THREADS / SAMPLES;
    if (group.among_first(SAMPLES)) shared.samples[threadIdx.x] = tagged(sample, threadIdx.x);
    __syncthreads();
    if (group.among_first(MIN_THREADS)) {
      const u64 own = shared.samples[threadIdx.x / TEAM];
      u32 rank = 0;
      UNROLL for (int i = 0; i < SAMPLES; i += 2 * TEAM)
        UNROLL for (int j = 0; j < 2; j++) rank += is_below(own, shared.samples[i + threadIdx.x % TEAM * 2 + j]);
      rank = wave::team_sum<TEAM>(rank);
      if (threadIdx.x % TEAM == 0) shared.sorted_samples[rank] = value_in(own);
    }
    __syncthreads();
    const float high = shared.sorted_samples[OUTLIERS], low = shared.sorted_samples[at_most(LAST, low_rank)];
    const float gap = high == low ? 0 : high - low;
    return {multiply_add(gap, low_rank > LAST ? -0.5f : 0, low), multiply_add(gap, rarity, high)};
  }
};

// The one of SAMPLES evenly spread items that each of the first threads takes.
INLINE int sampled_among(u32 items) { return (2 * threadIdx.x + 1) * items / (2 * SAMPLES); }

// The block must synchronise before it counts.
INLINE void clear_counters() {
  if (threadIdx.x < BINS / QUAD) reinterpret_cast<uint4*>(shared.bins)[threadIdx.x] = {};
  if (threadIdx.x < sizeof(Counters) / sizeof(uint4)) reinterpret_cast<uint4*>(&shared.counters)[threadIdx.x] = {};
}

INLINE void restart_count(const Group& group) {
  group.sync_own_writes();  // all have read the last counters
  clear_counters();
  __syncthreads();
}

// Each lane's counter, of RADIX, summed over the group's blocks. Four lanes share the blocks for a quad of counters.
INLINE u32 sum_over(const Group& group, const u32* counters) {
  constexpr int MAX_BLOCKS = 16;
  const int lane = wave::lane() % RADIX;
  if (group.blocks == 1) return counters[lane];
  Array<uint4, MAX_BLOCKS / QUAD> quads;  // a smaller cluster is read several times over, which needs no branch
  const uint4* own = reinterpret_cast<const uint4*>(counters) + lane / QUAD;
  UNROLL for (int i = 0; i < MAX_BLOCKS / QUAD; i++) quads[i] = *cluster::in_block(lane % QUAD + i * QUAD & group.blocks - 1, own);
  uint4 sum = {};
  UNROLL for (const uint4 quad : quads.items) sum = {sum.x + quad.x, sum.y + quad.y, sum.z + quad.z, sum.w + quad.w};
  const auto fold = [&](u32 lower, u32 upper, int bit) {
    return (lane & bit ? upper : lower) + wave::shuffle_xor(lane & bit ? lower : upper, bit);
  };
  const u32 even = fold(sum.x, sum.z, 2), odd = fold(sum.y, sum.w, 2);
  return fold(even, odd, 1) * group.blocks / MAX_BLOCKS;
}

// Gives every thread bracket_of(bin, count) for the bin of the group's k-th best item. One wave finds the right RADIX
// bins first and then the one, so that little crosses between the blocks.
template <class BracketOf>
INLINE Bracket find_bracket(const Group& group, BracketOf bracket_of) {
  constexpr int TEAM = RADIX / QUAD;
  __syncthreads();
  if (group.among_first(BINS / QUAD)) {
    uint4& quad = reinterpret_cast<uint4*>(shared.bins)[threadIdx.x];
    const uint4 own = quad;
    const u32 through = wave::inclusive_sum<TEAM>(own.x + own.y + own.z + own.w);
    quad = {through - own.w - own.z - own.y, through - own.w - own.z, through - own.w, through};
    if (threadIdx.x % TEAM == TEAM - 1) shared.bin_sums[threadIdx.x / TEAM] = through;
  }
  group.sync_own_writes();
  if (group.own_wave == 0) {
    const int lane = wave::lane() % RADIX, sum = sum_over(group, shared.bin_sums);
    const int running = wave::inclusive_sum<RADIX>(sum);
    const int part = bit_count(wave::team_ballot<RADIX>(running < group.k)), bin = part * RADIX + lane;
    const int wanted = group.k - wave::team_shuffle<RADIX>(running - sum, part);
    const int through = sum_over(group, shared.bins + part * RADIX), other = wave::team_shuffle<RADIX>(through, lane - 1);
    const int before = lane ? other : 0;
    const Bracket bracket = bracket_of(bin, through - before);
    if (before < wanted && wanted <= through && wave::lane() < RADIX) shared.bracket = bracket;
  }
  __syncthreads();
  return shared.bracket;
}

// Even steps of value. Most items fall below the span, and the hardware merges a wave's increments of one bin.
template <Dtype DTYPE>
struct ValueBins {
  const Span span;
  const float width = span.high - span.low, scale = reciprocal(width), offset = -span.low * scale;

  INLINE void count(float x) const {
    const float steps = float_from(BINS - 1);  // a subnormal, so that the bits of a product are an integer
    atomicAdd(&shared.bins[bits_of(multiply_add(saturate(multiply_add(x, scale, offset)), -steps, steps))], 1);
  }

  INLINE Bracket bracket(int bin, int count) const {
    constexpr float REACH = 0.55f;  // half a bin, and its rounding errors
    const float step = width * (1.0f / (BINS - 1)), middle = BINS - 1 - bin, lowest = float_from(NEGATIVE_INFINITY_BITS);
    const Bracket bracket = Keys<DTYPE>::around(bin < BINS - 1 ? multiply_add(middle - REACH, step, span.low) : lowest,
                                                bin > 0 ? multiply_add(middle + REACH, step, span.low) : -lowest, count);
    const int only = Keys<DTYPE>::of(span.low);
    return {span.low == span.high ? only : bracket.low, span.low == span.high ? only : bracket.high, count};
  }
};

// Even steps of key. They give the part of a bracket that holds the k-th best, if the whole does.
struct KeyBins {
  int low, high, shift;

  INLINE explicit KeyBins(Bracket whole)
      : low(whole.low), high(whole.high), shift(larger(0, bit_length(u32(high) - low) - ceil_log2(BINS))) {}

  INLINE void count(int key) const { atomicAdd(&shared.bins[u32(high) - at_most(high, larger(low, key)) >> shift], 1); }

  INLINE Bracket bracket(u32 bin, int count) const {
    const u32 nearest = bin << shift, farthest = min(u32(high) - low, nearest + (1u << shift) - 1);
    return {int(high - farthest), int(high - nearest), count};
  }
};

}  // namespace selection
