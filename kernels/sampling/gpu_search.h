// Finding the key at which a cumulative count or mass, from the top, reaches a target. Each pass over the tokens makes
// a histogram of the range still in question, until that is small enough to gather and sort. All blocks of the group
// end up with the same results in their own shared memory.
#pragma once
#include "common/gpu_block.h"
#include "common/gpu_cluster.h"
#include "sampling/gpu_row.h"

namespace sampling {

INLINE u64 mass_of(float exponent) { return exponential(exponent) * MAX_MASS; }

// A mass comes from a float, so from 2^31 up it is a multiple of this. In one unit or the other, each fits a word.
constexpr int LARGE_MASS_UNIT = 256;

// Atomic additions to one cell are serialised, so each bin has several copies, which the lanes are spread over.
struct Histogram {
  const int copies, copy = wave::lane() % copies;

  INLINE explicit Histogram(int copies) : copies(copies) {
    __syncthreads();
    UNROLL for (int i = 0; i < sizeof shared.cells / sizeof(uint4); i += THREADS)
      reinterpret_cast<uint4*>(&shared.cells)[i + threadIdx.x] = {};
    if (threadIdx.x < 2) shared.extremes[threadIdx.x] = 0;
    __syncthreads();
  }

  INLINE int cell(int bin) const { return bin * copies + copy; }

  // Increments cell[OFFSET]. The hardware merges increments of one word, so this is quicker than a branch.
  template <int OFFSET = 0>
  static INLINE void increment_if(bool condition, u32* cell) {
    atomicAdd((condition ? cell : &shared.dummy - OFFSET) + OFFSET, 1);
  }

  // For each place of a Fragment. No branch comes between a quad's first additions, so that they overlap.
  template <class Cell, class Mass>
  static INLINE void add(Cell cell_of, Mass mass_of) {
    UNROLL for (int first = 0; first < Fragment::SIZE; first += QUAD) {
      Array<u32*, QUAD> lows;
      Array<u32, QUAD> masses, before;
      UNROLL for (int i = 0; i < QUAD; i++) lows[i] = &shared.cells.low[cell_of(first + i)];
      UNROLL for (int i = 0; i < QUAD; i++) masses[i] = mass_of(first + i);
      UNROLL for (int i = 0; i < QUAD; i++) before[i] = atomicAdd(lows[i], masses[i]);
      UNROLL for (int i = 0; i < QUAD; i++) increment_if<CELLS>(before[i] + masses[i] < masses[i], lows[i]);
    }
  }
};

// The bin in which `cumulative`, from sum_bins, reaches the target. Sets the bracket's measures to that bin's.
// The last bin has all the cells that follow it.
INLINE int locate(const u64* cumulative, int copies, int last, u64 target, Bracket& bracket) {
  const auto through = [&](int bin) { return cumulative[(bin + 1) * (copies / 2) - 1]; };
  const int bin = first_true(0, last, [&](int bin) { return through(bin) >= target - bracket.above; });
  const u64 before = bin ? through(bin - 1) : 0;
  bracket.above += before;
  bracket.inside = (bin == last ? cumulative[SLOTS - 1] : through(bin)) - before;
  return bin;
}

NO_INLINE void cumsum(Array<u64, SLOTS_PER_THREAD> terms, int count, u64* cumulative) {
  block::prefix_sums<THREADS>(terms, count, cumulative);
}

// The prefix sums of the group's histograms, for each pair of cells. The block has synchronised since it added.
// The first `large_pairs` count in units of LARGE_MASS_UNIT.
NO_INLINE void sum_bins(BlockGroup group, u64* cumulative, int large_pairs) {
  const int first = threadIdx.x * SLOTS_PER_THREAD;
  Array<u64, SLOTS_PER_THREAD> sums;
  UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++) {
    const uint2 low = reinterpret_cast<uint2*>(shared.cells.low)[first + i];
    const uint2 high = reinterpret_cast<uint2*>(shared.cells.high)[first + i];
    sums[i] = (u64(high.x + high.y) << 32) + low.x + low.y;
    if (first + i < large_pairs) sums[i] *= LARGE_MASS_UNIT;
  }
  if (group.blocks > 1) {
    __syncthreads();
    UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++) cumulative[first + i] = sums[i];
    cluster::all_reduce_sum<THREADS, SLOTS>(cumulative, reinterpret_cast<u64*>(shared.cells.low));
    UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++) sums[i] = cumulative[first + i];
  }
  cumsum(sums, SLOTS, cumulative);
  if (group.blocks > 1) cluster::wait();
}

// What is added up: tokens, or their masses. COPIES is of each bin.
struct Count {
  static constexpr bool BY_MASS = false;
  static constexpr int COPIES = 2;  // the hardware merges increments of one cell
  INLINE u64 max_tokens(const Bracket& bracket) const { return bracket.inside; }
};

struct Mass {
  static constexpr bool BY_MASS = true;
  static constexpr int COPIES = 12;  // masses are narrowed only where many logits are close together
  Scale scale;

  INLINE u64 of(Key key) const { return mass_of(scale.exponent(value_in(key))); }
  INLINE u64 max_tokens(const Bracket& bracket) const {
    const u64 keys = (bracket.range.width() >> INDEX_SHIFT) + 1;
    // The margins cover the rounding of masses, which may be out of order in their last bits.
    const float min_mass = 0.999f * of(bracket.range.low) - 1;
    return min_mass > 0 ? min(keys, u64(bracket.inside * reciprocal(min_mass)) + 1) : keys;
  }
};

// Gives each key of a range a 32-bit distance from its top: by value or, if the range has only one, by index.
struct RangeOffsets {
  const Range range;
  const int columns;
  const bool by_index = value_key_in(range.low) == value_key_in(range.high);
  const u32 length = by_index ? at_most(columns - 1, index_in(range.low)) - index_in(range.high)
                              : u32(value_key_in(range.high)) - value_key_in(range.low);
  // Places that hold no token tie with -inf.
  const bool cuts_ties = index_in(range.high) > 0 || index_in(range.low) < columns - 1 || range.low < LOWEST_FINITE_KEY;

  // Those outside the range are farther than its length.
  INLINE Array<u32, Fragment::SIZE> distances(const Fragment& fragment) const {
    Array<u32, Fragment::SIZE> distances;
    if (by_index) {
      UNROLL for (int i = 0; i < fragment.SIZE; i++)
        distances[i] = fragment.x[i] == value_in(range.low) ? fragment.index(i) - index_in(range.high) : ~0u;
      return distances;
    }
    UNROLL for (int i = 0; i < fragment.SIZE; i++) distances[i] = u32(value_key_in(range.high)) - key_of(fragment.x[i]);
    if (cuts_ties) {
      UNROLL for (int i = 0; i < fragment.SIZE; i++) distances[i] = range.holds(fragment.key(i)) ? distances[i] : ~0u;
    }
    return distances;
  }

  INLINE Range between(u32 nearest, u32 farthest) const {
    const Key unit = by_index ? 1 << INDEX_SHIFT : PER_VALUE;
    const u64 top = range.high & -unit;
    const Key low = top - u64(farthest) * unit, high = top - u64(nearest) * unit + (unit - 1);
    return {max(range.low, low), min(range.high, high)};
  }
};

// The group's maxima of two numbers. The block has made a Histogram since the last call.
INLINE Array<u32, 2> maxima(BlockGroup group, u32 first, u32 second) {
  first = wave::unsigned_max(first), second = wave::unsigned_max(second);
  if (wave::lane() < 2) atomicMax(&shared.extremes[wave::lane()], wave::lane() ? second : first);
  group.sync_own_writes();
  const int block = group.blocks > 1 ? wave::lane() & (group.blocks - 1) : cluster::rank();
  const u32* extremes = cluster::in_block(block, shared.extremes);
  return {wave::unsigned_max(extremes[0]), wave::unsigned_max(extremes[1])};
}

// Narrows the bracket around the target until at most `room` tokens are in it. If the tokens fall short of the
// target, its range stays as it is, and its measures become 0. Masses are narrowed within one coarse bin.
template <class Tokens, class Measure>
NO_INLINE Bracket narrow(Tokens tokens, Measure measure, Bracket bracket, u64 target, int room) {
  constexpr u32 BINS = CELLS / Measure::COPIES;
  bool large = false;
  if constexpr (Measure::BY_MASS) large = measure.of(bracket.range.high) > 3u << 30;
  const float max_mass = large ? MAX_MASS / LARGE_MASS_UNIT : MAX_MASS;

  for (bool backward = true; measure.max_tokens(bracket) > room; backward = !backward) {
    const RangeOffsets offsets = {bracket.range, tokens.row.columns};
    int shift = larger(0, bit_length(offsets.length) - bit_length(BINS));
    shift += offsets.length >> shift >= BINS;
    const Histogram histogram(Measure::COPIES);
    u32 nearest = ~0u, farthest = 0;
    tokens.for_each(backward, [&](const Fragment& fragment) {
      Array<u32, Fragment::SIZE> distances = offsets.distances(fragment);
      const auto inside = [&](int i) { return distances[i] <= offsets.length; };
      const auto cell = [&](int i) { return histogram.cell(min(distances[i] >> shift, BINS - 1)); };
      UNROLL for (int i = 0; i < fragment.SIZE; i++) {
        nearest = min(nearest, distances[i]);
        if (inside(i)) farthest = max(farthest, distances[i]);
        keep_in_vgprs(distances[i]);
      }
      if constexpr (Measure::BY_MASS) {
        histogram.add(cell, [&](int i) -> u32 {
          return exponential(measure.scale.exponent(fragment.x[i])) * (inside(i) ? max_mass : 0);
        });
      } else {
        UNROLL for (int i = 0; i < fragment.SIZE; i++) histogram.increment_if(inside(i), &shared.cells.low[cell(i)]);
      }
    });
    const Array<u32, 2> seen = maxima(tokens.group, ~nearest, farthest);
    sum_bins(tokens.group, shared.list.cumulative, large ? SLOTS : 0);
    if (bracket.above + shared.list.cumulative[SLOTS - 1] < target) return {bracket.range, 0, 0};

    const u32 bin = locate(shared.list.cumulative, Measure::COPIES, BINS - 1, target, bracket), start = bin << shift;
    // A range that is full of ties shrinks to their value at once, rather than a few bits a pass.
    bracket.range = offsets.between(max(start, ~seen[0]), min(start + ((1u << shift) - 1), seen[1]));
  }
  return bracket;
}

// A bracket around the range's `count`-th best key, of at most `room` keys. The best `count` reach its low end.
template <class Row>
INLINE Bracket bracket_rank(const Tokens<Row>& tokens, Range range, int count, int room) {
  return narrow(tokens, Count(), {range, 0, ~0ull}, count, room);
}

}  // namespace sampling
