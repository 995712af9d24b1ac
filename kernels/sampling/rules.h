// Filtering and drawing, for every backend. Probabilities are integer masses, whose sums are the same in any order,
// and the token drawn is where the running mass, best token first, reaches a random share of the total.
//
// A backend supplies a Tally of a row's tokens:
//   weigh(floor)         takes in the tokens whose keys reach `floor`, and returns their mass
//   reach(mass, likely)  returns the shortest Prefix of them with that mass; `likely` is a guess at the next call's
#pragma once
#include "sampling/key.h"
#include "sampling/request.h"

namespace sampling {

constexpr float BEST_MASS = 0x1p39f;  // so that 2^24 tokens cannot overflow
constexpr int NATS_WITH_MASS = 28;    // below the best token
constexpr int LONGEST_LIST = 1024;    // up to this k, the best tokens are sorted

// Turns logits into exponents: (x - max) / temperature. Halving first keeps the difference finite.
struct Scale {
  int peak;  // a key
  float half_peak, factor;

  INLINE Scale(int peak, float coldness)
      : peak(peak), half_peak(0.5f * smaller(value_of(peak), LARGEST_FLOAT)),
        factor(smaller(2 * coldness, LARGEST_FLOAT)) {}

  template <class F>
  INLINE F exponent(F x) const { return multiply_add(smaller(x, LARGEST_FLOAT - F{}), 0.5f, -half_peak) * factor; }

  // The lowest finite key whose exponent passes the test.
  template <class Test>
  INLINE Key lowest_key(Test passes) const {
    const auto key_passes = [&](int key) { return passes(exponent(value_of(key))); };
    return lowest_with(first_passing(value_key_in(LOWEST_FINITE_KEY), peak, key_passes));
  }
};

// The tokens whose keys reach `floor`.
struct Prefix {
  Key floor;
  u64 mass;  // 0 until they are weighed
};

// A Tally of descending keys. running[i] is the mass of the first i + 1.
struct Ranked {
  const Key* keys;
  const u64* running;
  int count;

  INLINE u64 weigh(Key floor) const {
    if (keys[count - 1] >= floor) return running[count - 1];
    const int taken = first_passing(0, count - 1, [&](int i) { return keys[i] < floor; });
    return taken ? running[taken - 1] : 0;
  }
  INLINE Prefix reach(u64 mass, u64 = 0) const {
    const int last = first_passing(0, count - 1, [&](int i) { return running[i] >= mass; });
    return {keys[last], running[last]};
  }
};

// From 1 to `mass`, for a fraction in units of 2^-64.
INLINE u64 share_of(u64 mass, u64 fraction) { return high_product(mass, fraction) + 1; }

// Applies top-p and min-p to the tokens that top-k left, whose keys reach `floor`.
template <class Tally>
INLINE Prefix filter(Tally& tally, Key floor, const Scale& scale, const Request& request, bool then_draw) {
  Key likely_enough = floor;
  if (const float least = request.least_exponent; least > -LARGEST_FLOAT) {
    likely_enough = larger(floor, scale.lowest_key([&](float exponent) { return exponent >= least; }));
  }
  if (request.top_p != Request::WHOLE) {
    const u64 wanted = share_of(tally.weigh(floor), request.top_p);
    const Prefix nucleus = tally.reach(wanted, then_draw ? share_of(wanted, request.random_bits) : 0);
    if (nucleus.floor >= likely_enough) return nucleus;
  }
  return {likely_enough, 0};
}

// The drawn token's key, and the mass of all that could be drawn.
struct Draw {
  Key key;
  u64 total;
};

template <class Tally>
INLINE Draw filter_and_draw(Tally& tally, Key floor, const Scale& scale, const Request& request) {
  const Prefix kept = filter(tally, floor, scale, request, true);
  const u64 total = kept.mass ? kept.mass : tally.weigh(kept.floor);
  return {tally.reach(share_of(total, request.random_bits)).floor, total};
}

INLINE void store_token(const Batch& batch, u32 row, int token, float logprob) {
  *reinterpret_cast<i64*>(batch.ids[row]) = token;
  *reinterpret_cast<float*>(batch.values[row]) = batch.report == Report::probability ? exponential(logprob) : logprob;
}

INLINE void store_token(const Batch& batch, u32 row, const Draw& draw, const Scale& scale) {
  const float others = (draw.total - u64(BEST_MASS)) * (1 / BEST_MASS);
  const float exponent = larger(scale.exponent(value_in(draw.key)), -LARGEST_FLOAT);  // -inf would mean failure
  store_token(batch, row, index_in(draw.key), exponent - logarithm_of_1_plus(others));
}

// For a row with nothing above -inf.
INLINE void store_failure(const Batch& batch, u32 row) {
  store_token(batch, row, 0, float_from(NEGATIVE_INFINITY_BITS));
}

}  // namespace sampling
