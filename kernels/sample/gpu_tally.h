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
  // The key after that of 0.0 is the least subnormal's, and that after +inf's is a NaN's, which nothing reaches.
  const float just_above = value_of(value_key_in(floor) + 1);
  tokens.for_each(true, [&](const typename Tokens::Handful& handful) {
    Array<int, Tokens::Handful::SIZE> cells;
    Array<u64, Tokens::Handful::SIZE> masses;
    UNROLL for (int i = 0; i < handful.SIZE; i++) {
      const bool taken = handful.x[i] >= (handful.index(i) <= index_in(floor) ? value_in(floor) : just_above);
      const float exponent = taken ? scale.exponent(handful.x[i]) : -LARGEST_FLOAT;
      cells[i] = at_most(2 * LAST_BIN + wave::lane(), bins.cell(depth_of(exponent)));
      masses[i] = mass_of(exponent);
    }
    bins.add(cells, masses);
  });
  total_up(tokens.crew, shared.coarse);
  return shared.coarse[SLOTS - 1];
}

NO_INLINE Bracket coarse_bracket(Scale scale, Key floor, u64 target) {
  Bracket bracket = {};
  const int bin = CoarseBins::locate(shared.coarse, target, bracket, LAST_BIN);
  // Lanes look for the bin's two ends side by side.
  const int depth = wave::lane() % 2 ? bin - 1 : bin == LAST_BIN ? DEEPEST - 1 : bin;
  const Key end = scale.lowest_key([&](float exponent) { return depth_of(exponent) <= depth; });
  const Key next_low = wave::team_read<2>(end, 1);
  bracket.range = {larger(floor, wave::team_read<2>(end, 0)), bin ? next_low - 1 : highest_with(shared.peak)};
  return bracket;
}

template <class Tokens>
struct RowTally {
  Tokens tokens;
  Scale scale;
  Key floor = 0;
  Bracket spare = {};  // gathered into the list on a guess, which saves the draw a pass
  int listed = 0;

  INLINE u64 weigh(Key from) {
    floor = from;
    spare = {};
    return make_coarse_histogram(tokens, scale, floor);
  }

  INLINE Prefix reach(u64 mass, u64 likely = 0) {
    Bracket bracket = spare;
    if (!bracket.spans(mass)) {
      const ByMass measure = {scale};
      bracket = narrow(tokens, measure, coarse_bracket(scale, floor, mass), mass, SLOTS);
      if (likely) spare = coarse_bracket(scale, floor, likely);
      if (!likely || measure.most_tokens(bracket) + measure.most_tokens(spare) > SLOTS) spare = {NO_KEYS};
      listed = gather(tokens, bracket.range, spare.range);
      sort_list(listed);
      weigh_list(listed, scale);
    }
    const Ranked list = {shared.list.keys, shared.list.running, listed};
    const u64 unlisted = bracket.above - list.weigh(bracket.range.high + 1);
    const Prefix found = list.reach(mass - unlisted);
    return {found.floor, found.mass + unlisted};
  }
};

// The floor of the finite tokens that top-k keeps.
template <class Tokens>
INLINE Key floor_of_top_k(const Tokens& tokens, int k) {
  if (k == tokens.row.columns) return LOWEST_FINITE_KEY;
  const Bracket bracket = narrow(tokens, ByCount{}, {{LOWEST_FINITE_KEY, highest_with(shared.peak)}, 0, ~0ull}, k, 256);
  if (bracket.inside == ~0ull) return LOWEST_FINITE_KEY;  // there are fewer than k
  sort_list(gather(tokens, bracket.range, NO_KEYS));
  return shared.list.keys[k - bracket.above - 1];
}

// The mass of the whole row. Only the crew's first block gets it.
template <class Tokens>
NO_INLINE u64 total_mass(Tokens tokens, Scale scale) {
  u64 mass = 0;
  tokens.for_each(true, [&](const typename Tokens::Handful& handful) {
    UNROLL for (int i = 0; i < handful.SIZE; i++) mass += mass_of(scale.exponent(without_nan(handful.x[i])));
  });
  mass = block::sum<THREADS>(mass);
  if (threadIdx.x == 0) *cluster::in_block(0, &shared.block_masses[tokens.crew.rank]) = mass;
  tokens.crew.sync();
  if (tokens.crew.rank > 0) return 0;
  return wave::team_sum<wave::SIZE>(wave::lane() < tokens.crew.blocks ? shared.block_masses[wave::lane()] : 0);
}
