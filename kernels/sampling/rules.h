// Filtering and drawing, for every backend. Probabilities are integer masses, whose sums are the same in any order,
// and the token drawn is where the cumulative mass, best token first, reaches a random fraction of the total.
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
  int row_max;  // a key
  float half_max, factor;

  INLINE Scale(int row_max, float inverse_temperature)
      : row_max(row_max), half_max(0.5f * smaller(value_of(row_max), LARGEST_FLOAT)),
        factor(smaller(2 * inverse_temperature, LARGEST_FLOAT)) {}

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

// Applies top-p and min-p to the tokens that top-k left, whose keys reach `cutoff`.
template <class Cdf>
INLINE Prefix filter(Cdf& cdf, Key cutoff, const Scale& scale, const Params& params, bool then_draw) {
  Key min_p_cutoff = cutoff;
  if (const float minimum = params.min_exponent; minimum > -LARGEST_FLOAT) {
    min_p_cutoff = larger(cutoff, scale.lowest_key([&](float exponent) { return exponent >= minimum; }));
  }
  if (params.top_p != Params::KEEP_ALL) {
    const u64 wanted = fraction_of(cdf.total_mass(cutoff), params.top_p);
    const Prefix nucleus = cdf.search(wanted, then_draw ? fraction_of(wanted, params.random_bits) : 0);
    if (nucleus.cutoff >= min_p_cutoff) return nucleus;
  }
  return {min_p_cutoff, 0};
}

// The drawn token's key, and the mass of all that could be drawn.
struct Draw {
  Key key;
  u64 total;
};

template <class Cdf>
INLINE Draw filter_and_draw(Cdf& cdf, Key cutoff, const Scale& scale, const Params& params) {
  const Prefix kept = filter(cdf, cutoff, scale, params, true);
  const u64 total = kept.mass ? kept.mass : cdf.total_mass(kept.cutoff);
  return {cdf.search(fraction_of(total, params.random_bits)).cutoff, total};
}

INLINE void store_token(const Batch& batch, u32 row, int token, float logprob) {
  *reinterpret_cast<i64*>(batch.ids[row]) = token;
  *reinterpret_cast<float*>(batch.values[row]) = batch.report == Report::probability ? exponential(logprob) : logprob;
}

INLINE void store_token(const Batch& batch, u32 row, const Draw& draw, const Scale& scale) {
  const float others = (draw.total - u64(MAX_MASS)) * (1 / MAX_MASS);
  const float exponent = larger(scale.exponent(value_in(draw.key)), -LARGEST_FLOAT);  // -inf would mean failure
  store_token(batch, row, index_in(draw.key), exponent - logarithm_of_1_plus(others));
}

// For a row with nothing above -inf.
INLINE void store_failure(const Batch& batch, u32 row) {
  store_token(batch, row, 0, float_from(NEGATIVE_INFINITY_BITS));
}

}  // namespace sampling
