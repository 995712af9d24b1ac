// What the bins of a histogram stand for. The first has even steps of value, over a span that a sample suggests. So it
// suits any scale and offset, but only guesses. Any others have even steps of key, and are exact.
#pragma once
#include "common/selection/gpu_keys.h"

namespace selection {

// The one of SAMPLES evenly spread items that each lane of the first wave takes.
INLINE int sampled_among(u32 items) { return (2 * (threadIdx.x % SAMPLES) + 1) * items / (2 * SAMPLES); }

// What a sample of `items` says of their k-th best, and of that of the `values` that they stand for.
struct Sampling {
  static constexpr int MARGIN = 10;   // ranks: at least 3.5 standard deviations
  static constexpr int OUTLIERS = 2;  // at either end, such as the scores of forced or masked tokens
  static constexpr int LAST = SAMPLES - 1 - OUTLIERS;
  int low_rank;
  float rarity;  // the k-th best may lie far out in the tail, beyond every sample

  static INLINE Sampling of(int k, int items, int values) {
    const float expected = smaller(SAMPLES * float(k) * reciprocal(items), float(SAMPLES));
    return {int(expected) + MARGIN, float(bit_length(u32(values)) - bit_length(u32(k)) + 1)};
  }

  // The first wave calls it, to set shared.span.
  INLINE void choose_span(float sample) const {
    const float own = without_nan(sample), below = low_rank > LAST ? 0.5f : 0;
    int inverted = ~key_of(own);
    const u32 own_low_rank = at_most(LAST, low_rank);
    const float stretch = below + 1 + rarity;
    shared.samples[wave::lane() % SAMPLES] = own;
    keep_in_register(inverted);
    wave::sync();
    Array<u32, QUAD> counts = {};
    UNROLL for (int i = 0; i < SAMPLES; i++) counts[i % QUAD] += is_above(shared.samples[i], own);
    const u32 above = counts[0] + counts[1] + counts[2] + counts[3];
    const auto at_rank = [&](u32 rank) {
      return value_of(~wave::team_max<SAMPLES>(select(above <= rank, inverted, LOWEST_INT)));
    };
    const float high = at_rank(OUTLIERS), low = at_rank(own_low_rank), gap = high == low ? 0 : high - low;
    const float start = multiply_add(gap, -below, low);
    const float width = gap * stretch, scale = reciprocal(width);
    if (wave::lane() == 0) shared.span = {scale, -start * scale, start, width};
  }
};

// Most items fall below the span, and the hardware merges a wave's increments of one bin.
template <int N>
INLINE void count_by_value(const Array<float, N>& items) {
  const float scale = shared.span.scale, offset = shared.span.offset;
  const float steps = float_from(BINS - 1);  // a subnormal, so that the bits of a product are an integer
  UNROLL for (const float item : items.items)
    atomicAdd(&shared.bins[bits_of(multiply_add(saturate(multiply_add(item, scale, offset)), -steps, steps))], 1);
}

// A span of no width guesses that the k-th best is its one value.
template <Dtype DTYPE>
INLINE Bracket bracket_by_value(int bin, int count) {
  constexpr float REACH = 0.55f;  // half a bin, and its rounding errors
  const Span span = shared.span;
  const float step = span.width * (1.0f / (BINS - 1)), middle = BINS - 1 - bin;
  const float infinity = -float_from(NEGATIVE_INFINITY_BITS);
  const float low = bin < BINS - 1 ? multiply_add(middle - REACH, step, span.start) : -infinity;
  const float high = bin > 0 ? multiply_add(middle + REACH, step, span.start) : infinity;
  const Bracket bracket = Keys<DTYPE>::around(low, high, count);
  const int only = Keys<DTYPE>::of(span.start);
  return {span.width == 0 ? only : bracket.low, span.width == 0 ? only : bracket.high, count};
}

// They give the part of a bracket that holds the k-th best, if the whole does.
struct KeyBins {
  int low, high, shift;

  INLINE explicit KeyBins(Bracket whole)
      : low(whole.low), high(whole.high), shift(larger(0, bit_length(u32(high) - low) - ceil_log2(BINS))) {}

  INLINE void count(int key) const {
    atomicAdd(&shared.bins[(u32(high) - at_most(high, larger(low, key))) >> shift], 1);
  }

  INLINE Bracket bracket(u32 bin, int count) const {
    const u32 nearest = bin << shift, farthest = min(u32(high) - low, nearest + (1u << shift) - 1);
    return {int(high - farthest), int(high - nearest), count};
  }
};

}  // namespace selection
