// Filtering and drawing, for every backend. Probabilities are integer masses, whose sums are the same in any order.
// The token drawn is where the cumulative mass reaches a random fraction of the total: best token first if the row has
// a filter, and else by index.
//
// A backend supplies a Cdf, the cumulative distribution of a row's tokens:
//   total_mass(cutoff)    restricts it to the tokens whose keys reach `cutoff`, and returns their mass
//   search(mass, likely)  returns the shortest Prefix of them with that mass; `likely` is a guess at the next call's
#pragma once
#include "sampling/key.h"
#include "sampling/params.h"

namespace sampling {

constexpr float MAX_MASS = 0x1p39f;  // the best token's, so that 2^24 tokens cannot overflow
constexpr int NATS_WITH_MASS = 28;   // tokens that are further below the best have mass 0
constexpr int MAX_LIST_K = 1024;     // up to this k, the best tokens are sorted

// Turns logits into exponents: (x - max) / temperature. Halving first keeps the difference finite.
struct Scale {
  static constexpr float MAX_FACTOR = 0x1.6p127f;  // which stays finite in base 2
  int row_max;                                     // a key
  float half_max, factor;

  INLINE Scale(int row_max, float inverse_temperature)
      : row_max(row_max), half_max(0.5f * smaller(value_of(row_max), LARGEST_FLOAT)),
        factor(smaller(2 * inverse_temperature, MAX_FACTOR)) {}

  template <class F>
  INLINE F exponent(F x) const { return multiply_add(smaller(x, LARGEST_FLOAT - F{}), 0.5f, -half_max) * factor; }

  // The lowest finite key whose exponent passes the test.
  template <class Test>
  INLINE Key lowest_key(Test passes) const {
    const auto key_passes = [&](int key) { return passes(exponent(value_of(key))); };
    return lowest_with(first_true(value_key_in(LOWEST_FINITE_KEY), row_max, key_passes));
  }
};

// The tokens whose keys reach `cutoff`.
struct Prefix {
  Key cutoff;
  u64 mass;  // 0 if it is not known yet
};

// A Cdf of descending keys. cumulative[i] is the mass of the first i + 1.
struct SortedCdf {
  const Key* keys;
  const u64* cumulative;
  int count;

  INLINE u64 total_mass(Key cutoff) const {
    if (keys[count - 1] >= cutoff) return cumulative[count - 1];
    const int taken = first_true(0, count - 1, [&](int i) { return keys[i] < cutoff; });
    return taken ? cumulative[taken - 1] : 0;
  }
  INLINE Prefix search(u64 mass, u64 = 0) const {
    const int last = first_true(0, count - 1, [&](int i) { return cumulative[i] >= mass; });
    return {keys[last], cumulative[last]};
  }
};

// From 1 to `mass`, for a fraction in units of 2^-64.
INLINE u64 fraction_of(u64 mass, u64 fraction) { return high_product(mass, fraction) + 1; }

INLINE Key min_p_cutoff(const Scale& scale, const Params& params) {
  if (params.min_p == 0) return LOWEST_FINITE_KEY;
  const float minimum = logarithm(params.min_p);
  return scale.lowest_key([&](float exponent) { return exponent >= minimum; });
}

// What the filters are given, besides a Cdf.
struct Filters {
  Key top_k, min_p;  // cutoffs
  u64 row_mass;      // where top-p is a share of it. It comes from the first pass, and so is not the Cdf's exact sum
};

// Applies top-p. `random_bits` are those of the draw that follows, if one does.
template <class Cdf>
INLINE Prefix filter(Cdf& cdf, const Filters& filters, const Params& params, u64 random_bits = 0) {
  const Key cutoff = larger(filters.top_k, filters.min_p), from = params.top_p_of_top_k ? filters.top_k : cutoff;
  if (params.top_p == Params::KEEP_ALL) return {cutoff, 0};
  const u64 mass = cdf.total_mass(from);
  const u64 wanted = fraction_of(params.top_p_of_row ? filters.row_mass : mass, params.top_p);
  if (wanted > mass) return {cutoff, mass};
  const Prefix nucleus = cdf.search(wanted, random_bits ? fraction_of(wanted, random_bits) : 0);
  return nucleus.cutoff >= cutoff ? nucleus : Prefix{cutoff, 0};
}

// The drawn token's key, and all that could be drawn.
struct Draw {
  Key key;
  Prefix kept;
};

template <class Cdf>
INLINE Draw filter_and_draw(Cdf& cdf, const Filters& filters, const Params& params) {
  Prefix kept = filter(cdf, filters, params, params.random_bits);
  if (!kept.mass) kept.mass = cdf.total_mass(kept.cutoff);
  return {cdf.search(fraction_of(kept.mass, params.random_bits)).cutoff, kept};
}

// The logarithm of a total mass, as a multiple of the best token's.
INLINE float log_total(u64 mass) { return logarithm_of_1_plus((mass - u64(MAX_MASS)) * (1 / MAX_MASS)); }

// Only a logit of -inf gets -inf, which also means failure.
INLINE float logprob_of(float x, const Scale& scale, float log_total) {
  return x < -LARGEST_FLOAT ? x : larger(scale.exponent(x), -LARGEST_FLOAT) - log_total;
}

INLINE void store_token(const Batch& batch, u32 row, int token, float logprob) {
  batch.ids.store_id(row, 0, token);
  if (!batch.values.data) return;
  const float value = batch.report == Report::probability ? exponential(logprob) : logprob;
  *reinterpret_cast<float*>(batch.values.at(row)) = value;
}

// For a row with nothing above -inf.
INLINE void store_failure(const Batch& batch, u32 row) {
  store_token(batch, row, 0, float_from(NEGATIVE_INFINITY_BITS));
}

}  // namespace sampling
