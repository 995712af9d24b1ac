// Finding the key at which a running count or mass, from the top, reaches a target. Each pass over the tokens makes a
// histogram of the range still in question, until that is small enough to gather and sort. All blocks of the crew end
// up with the same results in their own shared memory.
#pragma once
#include "common/gpu_cluster.h"
#include "sample/gpu_row.h"
#include "sample/gpu_sort.h"

INLINE u64 mass_of(float exponent) { return exponential(exponent) * BEST_MASS; }

constexpr int HEAVY_UNIT = 256;  // divides each mass from 2^31 up, since it comes from a float

constexpr Range NO_KEYS = {0x7fffffffffffffff, LOWEST_KEY};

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
    const Range seen = extremes_of(tokens.crew(), lowest, highest, tokens.row.columns);
    total_up(tokens.crew(), shared.list.running);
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

INLINE void clear_list() {
  __syncthreads();
  if (threadIdx.x == 0) shared.key_count = 0;
  __syncthreads();
}

// Adds the wanted keys to this block's list, and counts those it has no room for. `near` is a quick test that their
// values pass. The lanes keep in step: one that left a loop with an atomic in it would not wait for the others.
template <class Handful, class Near, class Wanted>
INLINE void append(const Handful& handful, Key* list, Near near, Wanted wanted) {
  u32 places = 0;
  UNROLL for (int i = 0; i < handful.SIZE; i++) places = set_bit_if(near(handful.x[i]), places, i);
  NO_UNROLL while (wave::any(places)) {
    const int place = bit_length(places | 1) - 1;
    const Key key = handful.picked_key(place);
    const int slot = places && wanted(key) ? take_slots(&shared.key_count, 1) : -1;
    if (u32(slot) < SLOTS) list[slot] = key;
    places = slot < SLOTS ? places & ~(1u << place) : 0;
  }
}

// Fills an empty list with the listed chunks' keys that reach the floor. Returns their number, or any above SLOTS.
template <class Row>
INLINE int gather(const Tokens<Row>& tokens, Key floor) {
  const float least = value_in(floor);
  const auto near = [&](float x) { return x >= least; };
  const auto wanted = [&](Key key) { return key >= floor; };
  if (tokens.are_few()) {
    tokens.for_each_of_few([&](const typename Row::Handful& run) { append(run, shared.list.keys, near, wanted); });
  } else {
    tokens.for_each(false, [&](const typename Tokens<Row>::Handful& handful) {
      append(handful, shared.list.keys, near, wanted);
    });
  }
  __syncthreads();
  return shared.key_count;
}

// Sorts the row's keys that are in either range, at most SLOTS, into the list. Returns their number.
template <class Row>
NO_INLINE int gather_sorted(Row row, Range first, Range second) {
  const bool alone = cluster::size() == 1;
  const float ends[] = {value_in(first.low), value_in(first.high), value_in(second.low), value_in(second.high)};
  const auto near = [&](float x) { return (x >= ends[0] & x <= ends[1]) | (x >= ends[2] & x <= ends[3]); };
  const auto wanted = [&](Key key) { return first.holds(key) | second.holds(key); };
  clear_list();
  Tokens<Row>{row}.for_each(false, [&](const typename Tokens<Row>::Handful& handful) {
    append(handful, alone ? shared.list.keys : shared.list.own_keys, near, wanted);
  });
  const int count = alone ? (__syncthreads(), shared.key_count)
                          : cluster::concatenate<THREADS>(shared.list.own_keys, &shared.key_count, shared.list.keys);
  sort_list(count, {min(first.low, second.low), max(first.high, second.high)});
  return count;
}

// The first `count` keys of the sorted list, with their running mass.
INLINE Ranked weigh_list(int count, const Scale& scale) {
  const int first = threadIdx.x * SLOTS_PER_THREAD;
  Array<u64, SLOTS_PER_THREAD> masses = {};
  if (first < count) {
    UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++)
      masses[i] = mass_of(scale.exponent(value_in(shared.list.keys[at_most(count - 1, first + i)])));
  }
  add_up(masses, count, shared.list.running);
  return {shared.list.keys, shared.list.running, count};
}

// A Tally of a sorted list that is short enough for one wave's registers, where each search is a single vote.
struct WaveTally {
  static constexpr int LONGEST = 2 * wave::SIZE;
  Array<Key, 2> keys;
  Array<u64, 2> running;

  INLINE WaveTally(int count, const Scale& scale) {
    UNROLL for (int i = 0; i < 2; i++) {
      keys[i] = shared.list.keys[at_most(count - 1, 2 * wave::lane() + i)];
      running[i] = 2 * wave::lane() + i < count ? mass_of(scale.exponent(value_in(keys[i]))) : 0;
    }
    running[0] += wave::sum_before(running[0] + running[1]);
    running[1] += running[0];
  }
  INLINE u64 weigh(Key floor) const {
    const int lanes = bit_count(wave::team_ballot<wave::SIZE>(keys[0] >= floor));
    return wave::team_read<wave::SIZE>(keys[1] >= floor ? running[1] : running[0], lanes - 1);
  }
  INLINE Prefix reach(u64 mass, u64 = 0) const {
    const int lane = bit_count(wave::team_ballot<wave::SIZE>(running[1] < mass));
    const Prefix own = running[0] >= mass ? Prefix{keys[0], running[0]} : Prefix{keys[1], running[1]};
    return {wave::team_read<wave::SIZE>(own.floor, lane), wave::team_read<wave::SIZE>(own.mass, lane)};
  }
};
