// Finding the key at which a running count or mass, from the top, reaches a target. Each pass over the tokens makes a
// histogram of the range still in question, until that is small enough to gather and sort. All blocks of the crew end
// up with the same results in their own shared memory.
#pragma once
#include "common/gpu_block.h"
#include "common/gpu_cluster.h"
#include "sample/gpu_row.h"

INLINE u64 mass_of(float exponent) { return exponential(exponent) * BEST_MASS; }

// A range of keys, with the measure of the tokens above it and in it.
struct Bracket {
  Range range;
  u64 above, inside;
  INLINE bool spans(u64 target) const { return above < target && target <= above + inside; }
};
constexpr Range NO_KEYS = {0x7fffffffffffffff, LOWEST_KEY};

// Additions to one cell take turns, so each bin has COPIES cells, shared out among the lanes.
template <int COPIES>
struct Histogram {
  static constexpr int BINS = CELLS / COPIES, SLOTS_PER_BIN = COPIES / 2;
  const int copy = wave::lane() % COPIES;

  INLINE Histogram() {
    __syncthreads();
    UNROLL for (int i = 0; i < sizeof shared.cells / sizeof(uint4); i += THREADS)
      reinterpret_cast<uint4*>(&shared.cells)[i + threadIdx.x] = {};
    __syncthreads();
  }

  INLINE int cell(int bin) const { return bin * COPIES + copy; }

  // No branch and no carry comes between the first additions, so that they overlap.
  template <int N>
  static INLINE void add(const Array<int, N>& cells, Array<u64, N> masses) {
    UNROLL for (int i = 0; i < N; i++) masses[i] += atomicAdd(&shared.cells.low[cells[i]], u32(masses[i]));
    UNROLL for (int i = 0; i < N; i++) atomicAdd(&shared.cells.high[cells[i]], u32(masses[i] >> 32));
  }

  // The bin in which `running`, from total_up, reaches the target. Sets the bracket's measures to that bin's.
  // The last bin has all the cells that follow it.
  static INLINE int locate(const u64* running, u64 target, Bracket& bracket, int last = BINS - 1) {
    const auto through = [&](int bin) { return running[(bin + 1) * SLOTS_PER_BIN - 1]; };
    const int bin = first_passing(0, last, [&](int bin) { return through(bin) >= target - bracket.above; });
    const u64 before = bin ? through(bin - 1) : 0;
    bracket.above += before;
    bracket.inside = through(bin == last ? BINS - 1 : bin) - before;
    return bin;
  }
};

// The running sum of the crew's histograms, for each pair of cells.
NO_INLINE void total_up(Crew crew, u64* running) {
  const int first = threadIdx.x * SLOTS_PER_THREAD;
  Array<u64, SLOTS_PER_THREAD> sums;
  __syncthreads();
  UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++) {
    const uint2 low = reinterpret_cast<uint2*>(shared.cells.low)[first + i];
    const uint2 high = reinterpret_cast<uint2*>(shared.cells.high)[first + i];
    sums[i] = (u64(high.x + high.y) << 32) + low.x + low.y;
  }
  if (crew.blocks > 1) {
    __syncthreads();
    UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++) running[first + i] = sums[i];
    cluster::sum_everywhere<THREADS>(running, SLOTS);
    UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++) sums[i] = running[first + i];
  }
  block::running_sums<THREADS>(sums, running);
}

struct ByCount {
  using Bins = Histogram<2>;  // the hardware merges increments of one cell

  // A negative cell is left out.
  template <int N>
  INLINE void add(const Array<int, N>& cells, const Array<float, N>&) const {
    UNROLL for (int i = 0; i < N; i++)
      if (cells[i] >= 0) atomicAdd(&shared.cells.low[cells[i]], 1);
  }
  INLINE u64 most_tokens(const Bracket& bracket) const { return bracket.inside; }
};

struct ByMass {
  using Bins = Histogram<12>;  // needed only where many logits crowd together
  Scale scale;

  template <int N>
  INLINE void add(Array<int, N> cells, const Array<float, N>& x) const {
    Array<u64, N> masses;
    UNROLL for (int i = 0; i < N; i++) {
      masses[i] = mass_of(cells[i] >= 0 ? scale.exponent(x[i]) : -LARGEST_FLOAT);
      if (cells[i] < 0) cells[i] = wave::lane();
    }
    Bins::add(cells, masses);
  }
  INLINE u64 most_tokens(const Bracket& bracket) const {
    const u64 keys = (bracket.range.width() >> INDEX_SHIFT) + 1;
    // The margins cover the rounding of masses, which may be out of order in their last bits.
    const float lightest = 0.999f * mass_of(scale.exponent(value_in(bracket.range.low))) - 1;
    return lightest > 0 ? min(keys, u64(bracket.inside * reciprocal(lightest)) + 1) : keys;
  }
};

// Narrows the bracket around the target until at most `room` tokens are in it. If the tokens fall short of the
// target, the bracket stays as it is.
template <class Tokens, class Measure>
NO_INLINE Bracket narrow(Tokens tokens, Measure measure, Bracket bracket, u64 target, int room) {
  using Bins = typename Measure::Bins;
  for (bool backward = true; measure.most_tokens(bracket) > room; backward = !backward) {
    const Range range = bracket.range;
    const int shift = bit_length(range.width() / Bins::BINS);
    const Bins bins;
    tokens.for_each(backward, [&](const typename Tokens::Handful& handful) {
      Array<int, Tokens::Handful::SIZE> cells;
      UNROLL for (int i = 0; i < handful.SIZE; i++) {
        const u64 distance = u64(range.high) - u64(handful.key(i));
        cells[i] = distance <= range.width() ? bins.cell(distance >> shift) : -1;
      }
      measure.add(cells, handful.x);
    });
    total_up(tokens.crew, shared.list.running);
    if (bracket.above + shared.list.running[SLOTS - 1] < target) break;

    const u64 bin = Bins::locate(shared.list.running, target, bracket);
    bracket.range.high -= bin << shift;
    bracket.range.low = bracket.range.high - min(bracket.range.width(), (1ull << shift) - 1);
  }
  return bracket;
}

// A floor that the best `count` keys of the range reach, and at most `slack` more.
template <class Tokens>
INLINE Key floor_of_best(const Tokens& tokens, Range range, int count, int slack) {
  return narrow(tokens, ByCount{}, {range, 0, ~0ull}, count, slack).range.low;
}

// Lists the keys in either range, and returns their number. Only a block that is alone may find more than SLOTS,
// and then the list is incomplete.
template <class Tokens>
NO_INLINE int gather(Tokens tokens, Range first, Range second) {
  const Crew crew = tokens.crew;
  Key* own = crew.blocks > 1 ? shared.list.own_keys : shared.list.keys;
  __syncthreads();
  if (threadIdx.x == 0) shared.count = 0;
  __syncthreads();
  const float ends[] = {value_in(first.low), value_in(first.high), value_in(second.low), value_in(second.high)};
  tokens.for_each(false, [&](const typename Tokens::Handful& handful) {
    u32 near = 0;
    UNROLL for (int i = 0; i < handful.SIZE; i++) {
      const float x = handful.x[i];
      if ((x >= ends[0] & x <= ends[1]) | (x >= ends[2] & x <= ends[3])) near |= 1 << i;
    }
    NO_UNROLL for (; near; near &= near - 1) {
      const int i = lowest_set_bit(near);
      const Key key = handful.key(i);
      if (!(first.holds(key) | second.holds(key))) continue;
      const int slot = atomicAdd(&shared.count, 1);
      if (slot < SLOTS) own[slot] = key;
    }
  });
  if (crew.blocks > 1) return cluster::concatenate<THREADS>(own, &shared.count, shared.list.keys);
  __syncthreads();
  return shared.count;
}

NO_INLINE void sort_list(int count) { block::sort<THREADS>(shared.list.keys, count, LOWEST_KEY); }

// The first `count` keys of the sorted list, with their running mass.
NO_INLINE void weigh_list(int count, Scale scale) {
  Array<u64, SLOTS_PER_THREAD> masses;
  UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++) {
    const int slot = threadIdx.x * SLOTS_PER_THREAD + i;
    masses[i] = slot < count ? mass_of(scale.exponent(value_in(shared.list.keys[slot]))) : 0;
  }
  block::running_sums<THREADS>(masses, shared.list.running);
}
