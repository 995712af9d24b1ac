// Finding the key at which a running count or mass, from the top, reaches a target. Each pass over the tokens makes a
// histogram of the range still in question, until that is small enough to gather and sort. All blocks of the crew end
// up with the same results in their own shared memory.
#pragma once
#include "common/gpu_block.h"
#include "common/gpu_cluster.h"
#include "sample/gpu_row.h"

INLINE u64 mass_of(float exponent) { return exponential(exponent) * BEST_MASS; }

constexpr int HEAVY_UNIT = 256;  // divides each mass from 2^31 up, since it comes from a float

// Additions to one cell take turns, so each bin has several cells, shared out among the lanes.
struct Histogram {
  const int copies, copy = wave::lane() % copies;

  INLINE explicit Histogram(int copies) : copies(copies) {
    __syncthreads();
    UNROLL for (int i = 0; i < sizeof shared.cells / sizeof(uint4); i += THREADS)
      reinterpret_cast<uint4*>(&shared.cells)[i + threadIdx.x] = {};
    if (threadIdx.x < 2) shared.extremes[threadIdx.x] = LOWEST_INT;
    __syncthreads();
  }

  INLINE int cell(int bin) const { return bin * copies + copy; }

  // The hardware merges increments of one word, so this is quicker than a branch.
  static INLINE void increment_if(bool condition, u32& cell) { atomicAdd(condition ? &cell : &shared.unread, 1); }

  // No branch and no carry comes between the first additions, so that they overlap.
  template <int N>
  static INLINE void add(const Array<int, N>& cells, Array<u64, N> masses) {
    UNROLL for (int i = 0; i < N; i++) masses[i] += atomicAdd(&shared.cells.low[cells[i]], u32(masses[i]));
    UNROLL for (int i = 0; i < N; i++) atomicAdd(&shared.cells.high[cells[i]], u32(masses[i] >> 32));
  }

  // Small masses seldom carry, which spares most of the second additions.
  template <int N>
  static INLINE void add(const Array<int, N>& cells, const Array<u32, N>& masses) {
    Array<u32, N> before;
    UNROLL for (int i = 0; i < N; i++) before[i] = atomicAdd(&shared.cells.low[cells[i]], masses[i]);
    UNROLL for (int i = 0; i < N; i++) increment_if(before[i] + masses[i] < masses[i], shared.cells.high[cells[i]]);
  }
};

// The bin in which `running`, from total_up, reaches the target. Sets the bracket's measures to that bin's.
// The last bin has all the cells that follow it.
INLINE int locate(const u64* running, int copies, int last, u64 target, Bracket& bracket) {
  const auto through = [&](int bin) { return running[(bin + 1) * (copies / 2) - 1]; };
  const int bin = first_passing(0, last, [&](int bin) { return through(bin) >= target - bracket.above; });
  const u64 before = bin ? through(bin - 1) : 0;
  bracket.above += before;
  bracket.inside = (bin == last ? running[SLOTS - 1] : through(bin)) - before;
  return bin;
}

NO_INLINE void add_up(Array<u64, SLOTS_PER_THREAD> terms, int count, u64* running) {
  block::running_sums<THREADS>(terms, count, running);
}

// The running sum of the crew's histograms, for each pair of cells. The block has synchronised since it added.
// The first `heavy_pairs` count in units of HEAVY_UNIT.
NO_INLINE void total_up(Crew crew, u64* running, int heavy_pairs = 0) {
  const int first = threadIdx.x * SLOTS_PER_THREAD;
  Array<u64, SLOTS_PER_THREAD> sums;
  UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++) {
    const uint2 low = reinterpret_cast<uint2*>(shared.cells.low)[first + i];
    const uint2 high = reinterpret_cast<uint2*>(shared.cells.high)[first + i];
    sums[i] = (u64(high.x + high.y) << 32) + low.x + low.y;
    if (first + i < heavy_pairs) sums[i] *= HEAVY_UNIT;
  }
  if (crew.blocks > 1) {
    __syncthreads();
    UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++) running[first + i] = sums[i];
    cluster::sum_everywhere<THREADS>(running, SLOTS);
    UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++) sums[i] = running[first + i];
  }
  add_up(sums, SLOTS, running);
}

// What is added up: tokens, or their masses.
struct Measure {
  bool by_mass;
  Scale scale;

  static INLINE Measure count() { return {false, {0, 1}}; }

  // The hardware merges increments of one cell. Masses are narrowed only where many logits crowd together.
  INLINE int copies() const { return by_mass ? 12 : 2; }
  INLINE int bins() const { return CELLS / copies(); }

  // A negative cell is left out.
  template <int N>
  INLINE void add(Array<int, N> cells, const Array<float, N>& x) const {
    if (!by_mass) {
      UNROLL for (int i = 0; i < N; i++) Histogram::increment_if(cells[i] >= 0, shared.cells.low[cells[i]]);
      return;
    }
    Array<u64, N> masses;
    UNROLL for (int i = 0; i < N; i++) {
      masses[i] = mass_of(cells[i] >= 0 ? scale.exponent(x[i]) : -LARGEST_FLOAT);
      if (cells[i] < 0) cells[i] = wave::lane();
    }
    Histogram::add(cells, masses);
  }

  INLINE u64 most_tokens(const Bracket& bracket) const {
    if (!by_mass) return bracket.inside;
    const u64 keys = (bracket.range.width() >> INDEX_SHIFT) + 1;
    // The margins cover the rounding of masses, which may be out of order in their last bits.
    const float lightest = 0.999f * mass_of(scale.exponent(value_in(bracket.range.low))) - 1;
    return lightest > 0 ? min(keys, u64(bracket.inside * reciprocal(lightest)) + 1) : keys;
  }
};

// All the keys that have the crew's values, given each thread's lowest and highest as keys.
INLINE Range extremes_of(Crew crew, int lowest, int highest, int columns) {
  const int own[] = {wave::team_max<wave::SIZE>(~lowest), wave::team_max<wave::SIZE>(highest)};
  if (wave::lane() < 2) atomicMax(&shared.extremes[wave::lane()], wave::lane() ? own[1] : own[0]);
  crew.sync_own_writes();
  const int block = crew.blocks > 1 ? wave::lane() & (crew.blocks - 1) : cluster::rank();
  const int* extremes = cluster::in_block(block, shared.extremes);
  return {token_key(~wave::team_max<wave::SIZE>(extremes[0]), columns - 1),
          highest_with(wave::team_max<wave::SIZE>(extremes[1]))};
}

// Narrows the bracket around the target until at most `room` tokens are in it. If the tokens fall short of the
// target, its range stays as it is, and its measures become 0.
template <class Tokens>
NO_INLINE Bracket narrow(Tokens tokens, Measure measure, Bracket bracket, u64 target, int room) {
  for (bool backward = true; measure.most_tokens(bracket) > room; backward = !backward) {
    const Range range = bracket.range;
    int shift = larger(0, bit_length(range.width()) - bit_length(u32(measure.bins())));
    shift += range.width() >> shift >= measure.bins();
    const Histogram histogram(measure.copies());
    int lowest = ~LOWEST_INT, highest = LOWEST_INT;
    tokens.for_each(backward, [&](const typename Tokens::Handful& handful) {
      Array<int, Tokens::Handful::SIZE> cells;
      UNROLL for (int i = 0; i < handful.SIZE; i++) {
        const Key key = handful.key(i);
        const u64 distance = u64(range.high) - u64(key);
        const bool inside = distance <= range.width();
        cells[i] = inside ? histogram.cell(distance >> shift) : -1;
        if (inside) lowest = min(lowest, value_key_in(key)), highest = max(highest, value_key_in(key));
      }
      measure.add(cells, handful.x);
    });
    const Range seen = extremes_of(tokens.crew, lowest, highest, tokens.row.columns);
    total_up(tokens.crew, shared.list.running);
    if (bracket.above + shared.list.running[SLOTS - 1] < target) return {range, 0, 0};

    const u64 bin = locate(shared.list.running, measure.copies(), measure.bins() - 1, target, bracket);
    const Key high = range.high - (bin << shift), low = high - min(u64(high) - u64(range.low), (1ull << shift) - 1);
    // A range that ties crowd shrinks to their value at once, rather than a few bits a pass.
    bracket.range = {max(low, seen.low), min(high, seen.high)};
  }
  return bracket;
}

// A bracket around the range's `count`-th best key, of at most `room` keys. The best `count` reach its low end.
template <class Tokens>
INLINE Bracket bracket_rank(const Tokens& tokens, Range range, int count, int room) {
  return narrow(tokens, Measure::count(), {range, 0, ~0ull}, count, room);
}
