// A Tally (see rules.h) of a whole row, for filters that may keep any number of tokens.
#pragma once
#include "sample/gpu_search.h"

// The first histogram's bins are even steps of the exponent, where steps of the key would crowd around zero.
using CoarseBins = Histogram<2>;
constexpr int BINS_PER_NAT = 96, DEEPEST = NATS_WITH_MASS * BINS_PER_NAT;
// Most of a real row falls in the last bin, so that one has a cell for each lane.
constexpr int LAST_BIN = (CELLS - wave::SIZE) / 2;

INLINE int depth_of(float exponent) {
  constexpr float ROUNDER = 0x1p23f;  // adding it leaves the nearest integer in the low bits
  return bits_of(smaller(exponent * -BINS_PER_NAT, DEEPEST) + ROUNDER) - bits_of(ROUNDER);
}

template <class Tokens>
NO_INLINE u64 make_coarse_histogram(Tokens tokens, Scale scale, Key floor) {
  const CoarseBins bins;
  tokens.for_each(true, [&](typename Tokens::Handful handful) {
    if (floor > LOWEST_FINITE_KEY) {
      UNROLL for (int i = 0; i < handful.SIZE; i++)
        if (handful.key(i) < floor) handful.x[i] = float_from(NEGATIVE_INFINITY_BITS);
    }
    Array<int, Tokens::Handful::SIZE> cells;
    Array<u64, Tokens::Handful::SIZE> masses;
    UNROLL for (int i = 0; i < handful.SIZE; i++) {
      const float exponent = scale.exponent(handful.x[i]);
      cells[i] = at_most(2 * LAST_BIN + wave::lane(), bins.cell(depth_of(exponent)));
      masses[i] = mass_of(exponent);
    }
    bins.add(cells, masses);
  });
  __syncthreads();
  total_up(tokens.crew(), shared.coarse);
  return shared.coarse[SLOTS - 1];
}

// Sets shared.brackets to the coarse bins in which two masses are reached. A wave finds each end of each.
INLINE void find_coarse_brackets(Scale scale, Key floor, u64 first_mass, u64 second_mass) {
  __syncthreads();
  if (wave::index() < 4) {
    const bool second = wave::index() / 2, high_end = wave::index() % 2;
    Bracket measures = {};
    const int bin = locate(shared.coarse, CoarseBins::COPIES, LAST_BIN, second ? second_mass : first_mass, measures);
    const int depth = high_end ? bin - 1 : bin == LAST_BIN ? DEEPEST - 1 : bin;
    const Key end = scale.lowest_key([&](float exponent) { return depth_of(exponent) <= depth; });
    Bracket& bracket = shared.brackets[second];
    if (wave::lane() == 0 && high_end) bracket.range.high = bin ? end - 1 : highest_with(scale.peak);
    if (wave::lane() == 0 && !high_end)
      bracket.range.low = larger(floor, end), bracket.above = measures.above, bracket.inside = measures.inside;
  }
  __syncthreads();
}

// Lists, sorts and weighs the tokens around `mass`, and those around `likely` if there is room. Their brackets go to
// shared.brackets, and their number is returned.
template <class Tokens>
NO_INLINE int list_around(Tokens tokens, Scale scale, Key floor, u64 mass, u64 likely) {
  const ByMass measure = {scale};
  find_coarse_brackets(scale, floor, mass, likely);
  const Bracket bracket = narrow(tokens, measure, shared.brackets[0], mass, SLOTS);
  Bracket spare = shared.brackets[1];
  if (!likely || measure.most_tokens(bracket) + measure.most_tokens(spare) > SLOTS) spare = {NO_KEYS};
  const int count = gather_sorted(tokens, bracket.range, spare.range);
  if (threadIdx.x == 0) shared.brackets[0] = bracket, shared.brackets[1] = spare;
  return weigh_list(count, scale).count;
}

NO_INLINE Prefix reach_in_list(int count, Bracket bracket, u64 mass) {
  const Ranked list = {shared.list.keys, shared.list.running, count};
  const u64 unlisted = bracket.above - list.weigh(bracket.range.high + 1);
  const Prefix found = list.reach(mass - unlisted);
  return {found.floor, found.mass + unlisted};
}

template <class Tokens>
struct RowTally {
  Tokens tokens;
  Scale scale;
  Key floor = 0;
  int listed = 0;

  INLINE u64 weigh(Key from) {
    floor = from;
    listed = 0;
    return make_coarse_histogram(tokens, scale, floor);
  }

  // A right guess by the last call saves this one a pass over the row.
  INLINE Prefix reach(u64 mass, u64 likely = 0) {
    const bool guessed = listed && shared.brackets[1].spans(mass);
    if (!guessed) listed = list_around(tokens, scale, floor, mass, likely);
    return reach_in_list(listed, shared.brackets[guessed], mass);
  }
};

// The floor of the finite tokens that top-k keeps.
template <class Tokens>
INLINE Key floor_of_top_k(const Tokens& tokens, int k) {
  if (k == tokens.row.columns) return LOWEST_FINITE_KEY;
  const Bracket bracket = bracket_rank(tokens, {LOWEST_FINITE_KEY, highest_with(shared.peak)}, k, SLOTS);
  if (bracket.inside == 0) return LOWEST_FINITE_KEY;  // there are fewer than k
  gather_sorted(tokens, bracket.range, NO_KEYS);
  return shared.list.keys[k - bracket.above - 1];
}

// The mass of the whole row. Only the crew's first block gets it.
template <class Tokens>
NO_INLINE u64 total_mass(Tokens tokens, Scale scale) {
  u64 mass = 0;
  tokens.for_each(true, [&](const typename Tokens::Handful& handful) {
    UNROLL for (int i = 0; i < handful.SIZE; i++) mass += mass_of(scale.exponent(handful.x[i]));
  });
  mass = block::sum<THREADS>(mass);
  if (threadIdx.x == 0) *cluster::in_block(0, &shared.block_masses[tokens.crew().rank]) = mass;
  tokens.crew().sync();
  if (tokens.crew().rank > 0) return 0;
  return wave::team_sum<wave::SIZE>(wave::lane() < tokens.crew().blocks ? shared.block_masses[wave::lane()] : 0);
}
