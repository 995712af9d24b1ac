// Bracketing the k-th best item by histograms. The first has even steps of value over a range that a sample suggests,
// so it suits any scale and offset, but only guesses. The others have even steps of key, and are exact.
#pragma once
#include "common/selection/gpu_items.h"

namespace selection {

// Keys number the dtype's values in order, with no gaps: both zeros have key 0, and NaN has that of -inf.
template <Dtype DTYPE>
struct Keys {
  static constexpr int UNUSED_BITS = DTYPE == Dtype::float32 ? 0 : DTYPE == Dtype::float16 ? 13 : 16;
  static constexpr int HIGHEST = 0x7f800000 >> UNUSED_BITS, LOWEST = -HIGHEST;

  static INLINE int signed_size(int bits) { return bits < 0 ? LOWEST_INT - bits : bits; }  // its own inverse
  static INLINE int of(float x) { return signed_size(bits_of(without_nan(x))) >> UNUSED_BITS; }
  static INLINE float value(int key) { return float_from(signed_size(u32(key) << UNUSED_BITS)); }
  static INLINE Bracket all() { return {LOWEST, HIGHEST, TILE}; }

  // The dtype's values between two floats, and a little beyond them.
  static INLINE Bracket around(float low, float high, int count) {
    constexpr int SLACK = 2;
    using Exact = Keys<Dtype::float32>;
    const int lowest = (Exact::of(low) - SLACK - 1 >> UNUSED_BITS) + 1, highest = Exact::of(high) + SLACK >> UNUSED_BITS;
    return {larger(LOWEST, lowest), at_most(HIGHEST, highest), count};
  }
};

// A value above its inverted number, so that ties go to the first. These are distinct, and in the range of is_below.
constexpr int TAG_BITS = 28;
INLINE u64 tagged(float x, u32 number) {
  return (1ull << 62) + (u64(u32(key_of(without_nan(x)) ^ LOWEST_INT)) << TAG_BITS) + (number ^ (1u << TAG_BITS) - 1);
}
INLINE float value_in(u64 tagged) { return value_of(int(tagged >> TAG_BITS) ^ LOWEST_INT); }
INLINE int number_in(u64 tagged) { return ~tagged & (1u << TAG_BITS) - 1; }

struct Span {
  float low, high;
};

// The values that most likely hold the k-th best of `items`, and also that of all the `values` below them.
// Each of the first SAMPLES threads brings an item.
INLINE Span span_of_samples(float sample, int k, int items, int values) {
  constexpr int TEAM = THREADS / SAMPLES;
  constexpr int MARGIN = 14;   // ranks: 3.5 standard deviations at most
  constexpr int OUTLIERS = 3;  // at either end, such as the scores of forced or masked tokens
  if (threadIdx.x < SAMPLES) shared.samples[threadIdx.x] = tagged(sample, threadIdx.x);
  const int expected = SAMPLES * float(k) * reciprocal(items), last = SAMPLES - 1 - OUTLIERS;
  const float rarity = bit_length(u32(values)) - bit_length(u32(k)) + 1;
  __syncthreads();
  const u64 own = shared.samples[threadIdx.x / TEAM];
  u32 rank = 0;
  UNROLL for (int i = 0; i < SAMPLES; i += 2 * TEAM)
    UNROLL for (int j = 0; j < 2; j++) rank += is_below(own, shared.samples[i + threadIdx.x % TEAM * 2 + j]);
  rank = wave::team_sum<TEAM>(rank);
  if (threadIdx.x % TEAM == 0) shared.sorted_samples[rank] = value_in(own);
  __syncthreads();
  const float high = shared.sorted_samples[OUTLIERS], low = shared.sorted_samples[at_most(last, expected + MARGIN)];
  if (low == high) return {low, high};
  // The k-th best may lie far out in the tail, beyond every sample.
  return {expected + MARGIN > last ? low - 0.5f * (high - low) : low, high + rarity * (high - low)};
}

// The block must synchronise before it counts.
INLINE void clear_bins() {
  UNROLL for (int first = 0; first < BINS; first += THREADS) shared.bins[first + threadIdx.x] = 0;
}

template <int BLOCKS>
INLINE u32 sum_over(const u32* own) {
  u32 sum = 0;
  UNROLL for (int rank = 0; rank < BLOCKS; rank++) sum += cluster::load_from(rank, own);
  return sum;
}

INLINE u32 sum_over_cluster(const u32* own) {
  const int blocks = cluster::size();
  return blocks == 16 ? sum_over<16>(own) : blocks == 8 ? sum_over<8>(own) : blocks == 4 ? sum_over<4>(own) : sum_over<2>(own);
}

// Of RADIX counters, which each block of the group has, the highest at which the sum from the top reaches `wanted`.
// It leaves in `wanted` how many of that one's `count` are.
INLINE int find_counter(BlockGroup group, u32* counters, int& wanted, int& count) {
  u32* own = counters + (~wave::lane() & RADIX - 1);
  int sum = 0;
  if (group.blocks == 1) sum = *own;
  else sum = sum_over_cluster(own);
  const int before = wave::exclusive_sum<RADIX>(sum);
  const int skipped = at_most(RADIX - 1, bit_count(wave::team_ballot<RADIX>(before + sum < wanted)));
  wanted -= wave::team_shuffle<RADIX>(before, skipped), count = wave::team_shuffle<RADIX>(sum, skipped);
  return RADIX - 1 - skipped;
}

struct Bin {
  int number, count;
};

NO_INLINE Bin find_bin(BlockGroup group, int k) {
  Bin bin = {};
  NO_UNROLL for (u32* counters = shared.bin_sums;; counters = shared.bins + RADIX * bin.number) {
    bin.number = RADIX * bin.number + find_counter(group, counters, k, bin.count);
    if (counters != shared.bin_sums) return bin;
  }
}

// Gives every thread bracket_of(bin, count) for the bin of the group's k-th best item. The next count starts afresh.
template <class BracketOf>
INLINE Bracket find_bracket(BlockGroup group, int k, BracketOf bracket_of) {
  __syncthreads();
  if (wave::uniform_index() < BINS / QUAD / wave::SIZE) {
    const uint4 quad = reinterpret_cast<const uint4*>(shared.bins)[threadIdx.x];
    const u32 sum = wave::team_sum<RADIX / QUAD>(quad.x + quad.y + quad.z + quad.w);
    if (threadIdx.x % (RADIX / QUAD) == 0) shared.bin_sums[threadIdx.x / (RADIX / QUAD)] = sum;
  }
  group.sync_own_writes();
  if (wave::uniform_index() == 0) {
    const auto [bin, count] = find_bin(group, k);
    if (wave::lane() == 0)
      shared.bracket = bracket_of(bin, count), shared.counts = {}, shared.listed = shared.won_before = 0;
  }
  __syncthreads();
  return shared.bracket;
}

// The bins are clear. Most items fall below the span, and the hardware merges a wave's increments of one bin.
template <Dtype DTYPE>
INLINE Bracket guess_bracket(const Tile& tile, BlockGroup group, int k, Span span) {
  const float width = span.high - span.low, scale = reciprocal(width), offset = -span.low * scale;
  if (tile.wave_has_items()) {
    const float last_bin = float_from(BINS - 1);  // a subnormal, so that the bits of a product are an integer
    UNROLL for (const float x : tile.x.items)
      atomicAdd(&shared.bins[bits_of(saturate(multiply_add(x, scale, offset)) * last_bin)], 1);
  }
  return find_bracket(group, k, [&](int bin, int count) -> Bracket {
    constexpr float REACH = 0.55f;  // half a bin, and its rounding errors
    if (span.low == span.high) return {Keys<DTYPE>::of(span.low), Keys<DTYPE>::of(span.low)};
    const float step = width * (1.0f / (BINS - 1)), lowest = float_from(NEGATIVE_INFINITY_BITS);
    return Keys<DTYPE>::around(bin > 0 ? multiply_add(bin - REACH, step, span.low) : lowest,
                               bin < BINS - 1 ? multiply_add(bin + REACH, step, span.low) : -lowest, count);
  });
}

// The part of the bracket that holds the k-th best, if the whole does. for_each_tile(visit) goes through the items.
template <Dtype DTYPE, class ForEachTile>
INLINE Bracket narrow(Bracket bracket, BlockGroup group, int k, ForEachTile for_each_tile) {
  const u32 width = u32(bracket.high) - bracket.low;
  const int shift = larger(0, bit_length(width) - ceil_log2(BINS));
  group.sync_own_writes();  // the others have read the last bins
  clear_bins();
  __syncthreads();
  for_each_tile([&](const Tile& tile) {
    if (!tile.wave_has_items()) return;
    UNROLL for (const float x : tile.x.items) {
      const int key = at_most(bracket.high, larger(bracket.low, Keys<DTYPE>::of(x)));
      atomicAdd(&shared.bins[u32(key) - bracket.low >> shift], 1);
    }
  });
  return find_bracket(group, k, [&](u32 bin, int count) -> Bracket {
    const u32 start = bin << shift, last = min(width, start + (1u << shift) - 1);
    return {int(bracket.low + start), int(bracket.low + last), count};
  });
}

}  // namespace selection
