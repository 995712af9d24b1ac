// Cumulative distributions (Cdf in rules.h) on the GPU: of a sorted list, and, from histograms, of a whole row where
// the filters may keep any number of tokens.
#pragma once
#include "sampling/gpu_list.h"
#include "sampling/gpu_search.h"

namespace sampling {

// Read anew where it is needed, which spares the registers.
INLINE Scale row_scale() { return {shared.summary.row_max, shared.params.inverse_temperature}; }

// The first `count` keys of the sorted list, with their cumulative mass.
INLINE SortedCdf cdf_of_list(int count) {
  const Scale scale = row_scale();
  const int first = threadIdx.x * SLOTS_PER_THREAD;
  Array<u64, SLOTS_PER_THREAD> masses = {};
  if (first < count) {
    UNROLL for (int i = 0; i < SLOTS_PER_THREAD; i++)
      masses[i] = mass_of(scale.exponent(value_in(shared.list.keys[at_most(count - 1, first + i)])));
  }
  cumsum(masses, count, shared.list.cumulative);
  return {shared.list.keys, shared.list.cumulative, count};
}

// A Cdf of a sorted list that is short enough for one wave's registers, where each search is a single ballot.
struct WaveCdf {
  static constexpr int MAX_LENGTH = 2 * wave::SIZE;
  Array<Key, 2> keys;
  Array<u64, 2> cumulative;

  INLINE explicit WaveCdf(int count) {
    const Scale scale = row_scale();
    UNROLL for (int i = 0; i < 2; i++) {
      keys[i] = shared.list.keys[at_most(count - 1, 2 * wave::lane() + i)];
      cumulative[i] = 2 * wave::lane() + i < count ? mass_of(scale.exponent(value_in(keys[i]))) : 0;
    }
    cumulative[0] += wave::exclusive_sum(cumulative[0] + cumulative[1]);
    cumulative[1] += cumulative[0];
  }
  INLINE u64 total_mass(Key cutoff) const {
    const int lanes = bit_count(wave::team_ballot<wave::SIZE>(keys[0] >= cutoff));
    return wave::team_shuffle<wave::SIZE>(keys[1] >= cutoff ? cumulative[1] : cumulative[0], lanes - 1);
  }
  INLINE Prefix search(u64 mass, u64 = 0) const {
    const int lane = bit_count(wave::team_ballot<wave::SIZE>(cumulative[1] < mass));
    const Prefix own = cumulative[0] >= mass ? Prefix{keys[0], cumulative[0]} : Prefix{keys[1], cumulative[1]};
    return {wave::team_shuffle<wave::SIZE>(own.cutoff, lane), wave::team_shuffle<wave::SIZE>(own.mass, lane)};
  }
};

// The first histogram's bins are even steps of the exponent, where steps of the key would be too fine near zero.
constexpr int COARSE_COPIES = 2;
constexpr int BINS_PER_NAT = 96, BINS_WITH_MASS = NATS_WITH_MASS * BINS_PER_NAT;
// Most of a real row falls in the last bin, so that one has a cell for each lane.
constexpr int LAST_BIN = (CELLS - wave::SIZE) / COARSE_COPIES;
// The masses in these bins are above 2^31, and those in the others below 2^32.
constexpr int LARGE_MASS_BINS = 5.5 * BINS_PER_NAT;

INLINE int bin_of(float exponent) {
  constexpr float ROUNDER = 0x1p23f;  // adding it leaves the nearest integer in the low bits
  return bits_of(multiply_add(exponent, -BINS_PER_NAT, ROUNDER)) - bits_of(ROUNDER);
}

// The lowest key in this bin or an earlier one. A search of all keys would take much longer than one near a guess.
INLINE Key end_of_bin(const Scale& scale, int bin) {
  constexpr int NEAR = 500;
  const auto passes = [&](int key) { return bin_of(scale.exponent(value_of(key))) <= bin; };
  const float half_logit = multiply_add(bin + 0.5f, reciprocal(-BINS_PER_NAT * scale.factor), scale.half_max);
  const int lowest = value_key_in(LOWEST_FINITE_KEY), guess = key_of(without_nan(2 * half_logit));
  const auto near = [&](int step) { return at_most(scale.row_max, larger(lowest, guess + step)); };
  const int first = passes(near(-NEAR)) ? lowest : near(-NEAR), last = passes(near(NEAR)) ? near(NEAR) : scale.row_max;
  return lowest_with(first_true(first, last, passes));
}

// The mass of the tokens that reach the cutoff. shared.coarse gets their cumulative mass by bin.
template <class Row>
NO_INLINE u64 sum_probs(Row row, Key cutoff) {
  const Scale scale = row_scale();
  const Histogram histogram(COARSE_COPIES);
  const int last_cell = LAST_BIN * COARSE_COPIES + wave::lane();
  Tokens<Row>{row}.for_each(true, [&](Fragment fragment) {
    if (cutoff > LOWEST_FINITE_KEY) {
      UNROLL for (int i = 0; i < fragment.SIZE; i++)
        if (!fragment.reaches(i, cutoff)) fragment.x[i] = float_from(NEGATIVE_INFINITY_BITS);
    }
    const auto exponent = [&](int i) { return scale.exponent(fragment.x[i]); };
    const auto unit = [&](int i) {
      return bin_of(exponent(i)) < LARGE_MASS_BINS ? MAX_MASS / LARGE_MASS_UNIT : MAX_MASS;
    };
    histogram.add([&](int i) { return at_most(last_cell, histogram.cell(bin_of(exponent(i)))); },
                  [&](int i) -> u32 { return exponential(exponent(i)) * unit(i); });
  });
  __syncthreads();
  sum_bins(BlockGroup::whole_cluster(), shared.coarse, LARGE_MASS_BINS);
  return shared.coarse[SLOTS - 1];
}

// Sets shared.brackets to the coarse bins in which two masses are reached. A wave finds each end of each.
INLINE void find_coarse_brackets(Key cutoff, u64 first_mass, u64 second_mass) {
  __syncthreads();
  if (wave::index() < 4) {
    const Scale scale = row_scale();
    const bool second = wave::index() / 2, high_end = wave::index() % 2;
    Bracket measures = {};
    const int bin = locate(shared.coarse, COARSE_COPIES, LAST_BIN, second ? second_mass : first_mass, measures);
    const int end_bin = high_end ? bin - 1 : bin == LAST_BIN ? BINS_WITH_MASS - 1 : bin;
    const Key end = end_of_bin(scale, end_bin);
    Bracket& bracket = shared.brackets[second];
    if (wave::lane() == 0 && high_end) bracket.range.high = bin ? end - 1 : highest_with(scale.row_max);
    if (wave::lane() == 0 && !high_end) {
      measures.range = {larger(cutoff, end), highest_with(scale.row_max)};
      bracket.range.low = measures.range.low, bracket.above = measures.above, bracket.inside = measures.inside;
      shared.max_tokens[second] = min(Mass{scale}.max_tokens(measures), SLOTS + 1ull);
    }
  }
  __syncthreads();
}

// Makes the sorted list and Cdf of the tokens around `mass`, and of those around `likely` if there is room. Their
// brackets go to shared.brackets, and their number is returned.
template <class Row>
NO_INLINE int list_around(Row row, Key cutoff, u64 mass, u64 likely) {
  find_coarse_brackets(cutoff, mass, likely);
  Bracket bracket = shared.brackets[0];
  bool takes_guess = false;
  if (shared.max_tokens[0] > SLOTS) bracket = narrow(Tokens<Row>{row}, Mass{row_scale()}, bracket, mass, SLOTS);
  else takes_guess = likely && shared.max_tokens[0] + shared.max_tokens[1] <= SLOTS;
  const Bracket guess = takes_guess ? shared.brackets[1] : Bracket{NO_KEYS};
  __syncthreads();
  if (threadIdx.x == 0) shared.brackets[0] = bracket, shared.brackets[1] = guess;
  return cdf_of_list(gather_sorted(row, bracket.range, guess.range)).count;
}

// The guess's bracket is the same as the first, or comes before it in the list.
NO_INLINE Prefix search_sorted(int count, bool in_guess, u64 mass) {
  const Bracket &bracket = shared.brackets[in_guess], &guess = shared.brackets[1];
  const u64 unlisted = bracket.above - (guess.range.low > bracket.range.high ? guess.inside : 0);
  const Prefix found = SortedCdf{shared.list.keys, shared.list.cumulative, count}.search(mass - unlisted);
  return {found.cutoff, found.mass + unlisted};
}

template <class Row>
struct RowCdf {
  Row row;
  Key cutoff = 0;
  int listed = 0;

  INLINE u64 total_mass(Key from) {
    cutoff = from;
    listed = 0;
    return sum_probs(row, cutoff);
  }

  // A right guess by the last call saves this one a pass over the row.
  INLINE Prefix search(u64 mass, u64 likely = 0) {
    const bool guessed = listed && shared.brackets[1].spans(mass);
    if (!guessed) listed = list_around(row, cutoff, mass, likely);
    return search_sorted(listed, guessed, mass);
  }
};

// The cutoff of the finite tokens that top-k keeps.
template <class Row>
INLINE Key top_k_cutoff(const Row& row, int k) {
  if (k == row.columns) return LOWEST_FINITE_KEY;
  const Range finite = {LOWEST_FINITE_KEY, highest_with(shared.summary.row_max)};
  const Bracket bracket = bracket_rank(Tokens<Row>{row}, finite, k, SLOTS);
  if (bracket.inside == 0) return LOWEST_FINITE_KEY;  // there are fewer than k
  gather_sorted(row, bracket.range, NO_KEYS);
  return shared.list.keys[k - bracket.above - 1];
}

}  // namespace sampling
