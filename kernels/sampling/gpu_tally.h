// Tallies (see rules.h) on the GPU: of a sorted list, and of a whole row where the filters may keep any number.
#pragma once
#include "sampling/gpu_list.h"
#include "sampling/gpu_search.h"

namespace sampling {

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

// The first histogram's bins are even steps of the exponent, where steps of the key would crowd around zero.
constexpr int COARSE_COPIES = 2;
constexpr int BINS_PER_NAT = 96, DEEPEST = NATS_WITH_MASS * BINS_PER_NAT;
// Most of a real row falls in the last bin, so that one has a cell for each lane.
constexpr int LAST_BIN = (CELLS - wave::SIZE) / COARSE_COPIES;
// The masses in these bins are above 2^31, and those in the others below 2^32.
constexpr int HEAVY_BINS = 5.5 * BINS_PER_NAT;

INLINE int depth_of(float exponent) {
  constexpr float ROUNDER = 0x1p23f;  // adding it leaves the nearest integer in the low bits
  return bits_of(multiply_add(exponent, -BINS_PER_NAT, ROUNDER)) - bits_of(ROUNDER);
}

// The mass of the tokens that reach the floor. If `binned`, shared.coarse gets their running mass by bin.
template <class Row>
NO_INLINE u64 weigh_row(Row row, Scale scale, Key floor, bool binned) {
  using Handful = typename Tokens<Row>::Handful;
  const Histogram histogram(COARSE_COPIES);
  const int last_cell = LAST_BIN * COARSE_COPIES + wave::lane();
  u64 unbinned = 0;
  Tokens<Row>{row}.for_each(true, [&](Handful handful) {
    if (floor > LOWEST_FINITE_KEY) {
      UNROLL for (int i = 0; i < handful.SIZE; i++)
        if (handful.key(i) < floor) handful.x[i] = float_from(NEGATIVE_INFINITY_BITS);
    }
    if (!binned) {
      UNROLL for (int i = 0; i < handful.SIZE; i++) unbinned += mass_of(scale.exponent(handful.x[i]));
      return;
    }
    Array<int, Handful::SIZE> cells;
    Array<u32, Handful::SIZE> masses;
    UNROLL for (int i = 0; i < handful.SIZE; i++) {
      const float exponent = scale.exponent(handful.x[i]);
      const int bin = depth_of(exponent);
      cells[i] = at_most(last_cell, histogram.cell(bin));
      masses[i] = exponential(exponent) * (bin < HEAVY_BINS ? BEST_MASS / HEAVY_UNIT : BEST_MASS);
    }
    histogram.add(cells, masses);
  });
  if (!binned) histogram.add(last_cell, unbinned);
  __syncthreads();
  total_up(Crew::whole_cluster(), shared.coarse, HEAVY_BINS);
  return shared.coarse[SLOTS - 1];
}

// Sets shared.brackets to the coarse bins in which two masses are reached. A wave finds each end of each.
INLINE void find_coarse_brackets(Scale scale, Key floor, u64 first_mass, u64 second_mass) {
  __syncthreads();
  if (wave::index() < 4) {
    const bool second = wave::index() / 2, high_end = wave::index() % 2;
    Bracket measures = {};
    const int bin = locate(shared.coarse, COARSE_COPIES, LAST_BIN, second ? second_mass : first_mass, measures);
    const int depth = high_end ? bin - 1 : bin == LAST_BIN ? DEEPEST - 1 : bin;
    const Key end = scale.lowest_key([&](float exponent) { return depth_of(exponent) <= depth; });
    Bracket& bracket = shared.brackets[second];
    if (wave::lane() == 0 && high_end) bracket.range.high = bin ? end - 1 : highest_with(scale.peak);
    if (wave::lane() == 0 && !high_end) {
      measures.range = {larger(floor, end), highest_with(scale.peak)};
      bracket.range.low = measures.range.low, bracket.above = measures.above, bracket.inside = measures.inside;
      shared.most_tokens[second] = min(Mass{scale}.most_tokens(measures), SLOTS + 1ull);
    }
  }
  __syncthreads();
}

// Lists, sorts and weighs the tokens around `mass`, and those around `likely` if there is room. Their brackets go to
// shared.brackets, and their number is returned.
template <class Row>
NO_INLINE int list_around(Row row, Scale scale, Key floor, u64 mass, u64 likely) {
  find_coarse_brackets(scale, floor, mass, likely);
  Bracket bracket = shared.brackets[0];
  // With the masses, 16 values a thread would spill.
  if (shared.most_tokens[0] > SLOTS) bracket = narrow(Tokens<Row, 8>{row}, Mass{scale}, bracket, mass, SLOTS);
  const bool takes_spare = likely && shared.most_tokens[0] + shared.most_tokens[1] <= SLOTS;
  const Bracket spare = takes_spare ? shared.brackets[1] : Bracket{NO_KEYS};
  const int count = gather_sorted(row, bracket.range, spare.range);
  if (threadIdx.x == 0) shared.brackets[0] = bracket, shared.brackets[1] = spare;
  return weigh_list(count, scale).count;
}

// The spare bracket is the same as the first, or comes before it in the list.
NO_INLINE Prefix reach_in_list(int count, bool in_spare, u64 mass) {
  const Bracket &bracket = shared.brackets[in_spare], &spare = shared.brackets[1];
  const u64 unlisted = bracket.above - (spare.range.low > bracket.range.high ? spare.inside : 0);
  const Prefix found = Ranked{shared.list.keys, shared.list.running, count}.reach(mass - unlisted);
  return {found.floor, found.mass + unlisted};
}

template <class Row>
struct RowTally {
  Row row;
  Scale scale;
  Key floor = 0;
  int listed = 0;

  INLINE u64 weigh(Key from) {
    floor = from;
    listed = 0;
    return weigh_row(row, scale, floor, true);
  }

  // A right guess by the last call saves this one a pass over the row.
  INLINE Prefix reach(u64 mass, u64 likely = 0) {
    const bool guessed = listed && shared.brackets[1].spans(mass);
    if (!guessed) listed = list_around(row, scale, floor, mass, likely);
    return reach_in_list(listed, guessed, mass);
  }
};

// The floor of the finite tokens that top-k keeps.
template <class Row>
INLINE Key floor_of_top_k(const Row& row, int k) {
  if (k == row.columns) return LOWEST_FINITE_KEY;
  const Bracket bracket = bracket_rank(Tokens<Row>{row}, {LOWEST_FINITE_KEY, highest_with(shared.peak)}, k, SLOTS);
  if (bracket.inside == 0) return LOWEST_FINITE_KEY;  // there are fewer than k
  gather_sorted(row, bracket.range, NO_KEYS);
  return shared.list.keys[k - bracket.above - 1];
}

}  // namespace sampling
