// The routing maths, for every backend: from a value in memory to a logit, a score, a key and a weight.
#pragma once
#include "common/functions.h"
#include "common/keys.h"
#include "routing/batch.h"

namespace routing {

// The factor that makes scores add up to one. A subnormal sum has no finite one, and counts as zero.
INLINE Floats normalizer(Floats sum) { return sum >= SMALLEST_NORMAL_FLOAT ? reciprocal(sum) : splat(0.0f); }

template <class Op>
struct Scorer {
  static constexpr bool SOFTMAX = Op::SCORE == Score::softmax, IDENTITY = Op::SCORE == Score::identity;
  static constexpr bool HAS_BIAS = Op::BIAS != Dtype::none, RANKS_SCORES = HAS_BIAS && !Op::BIAS_ON_LOGITS;
  static constexpr bool KEEPS_NAN = RANKS_SCORES || IDENTITY;
  // Where logits are ranked the picks need no scores, and renormalising cancels the softmax's sum over the row.
  static constexpr bool NEEDS_TOTAL = SOFTMAX && (RANKS_SCORES || Op::HASHED || !Op::RENORMALIZE);
  // A key and an id fit 32 bits, and the key gives the logit back.
  static constexpr bool SHORT_KEYS = Op::LOGITS != Dtype::float32 && !HAS_BIAS && !Op::CAPPED && !IDENTITY;

  const Batch& batch;
  Floats row_max, inverse_total;  // of the row, for softmax

  // NaN becomes -inf, unless it must reach rank_value(), where a bias lifts only -inf. A cap keeps both.
  INLINE Floats logit(Floats stored, Floats bias) const {
    Floats x = stored;
    if constexpr (Op::CAPPED) x = x >= -LARGEST_FLOAT ? soft_cap(x, batch.cap, batch.inverse_cap) : x;
    if constexpr (Op::BIAS_ON_LOGITS) x += bias;
    return KEEPS_NAN ? x : without_nan(x);
  }

  // A finite maximum avoids inf - inf in term().
  INLINE void set_row_max(Floats logit) { row_max = finite(logit); }
  INLINE void set_total(Floats sum_of_terms) { inverse_total = normalizer(sum_of_terms); }
  INLINE Floats term(Floats logit) const { return zero_for_nan(term_or_nan(logit)); }
  INLINE Floats score(Floats logit) const { return IDENTITY ? logit : zero_for_nan(score_or_nan(logit)); }

  // What an expert is ranked by. It may be NaN, which key() makes -inf.
  INLINE Floats rank_value(Floats logit, Floats bias) const {
    return RANKS_SCORES ? score_or_nan(logit) + bias : logit;
  }
  INLINE Ints key(Floats logit, Floats bias) const {
    return key_of(KEEPS_NAN ? without_nan(rank_value(logit, bias)) : logit);
  }

  // `sum` is that of the picks' scores.
  INLINE Floats weight(Floats score, Floats sum) const {
    if constexpr (Op::RENORMALIZE && IDENTITY) return score / (sum > 0.0f ? sum : splat(1.0f)) * batch.scale;
    else if constexpr (Op::RENORMALIZE) return score * normalizer(sum) * batch.scale;
    else if constexpr (Op::SCORE == Score::sqrtsoftplus) return finite(score * batch.scale);
    else return score * batch.scale;
  }

  static INLINE Floats shared_weight(Floats logit) { return sigmoid(without_nan(logit)); }

 private:
  INLINE Floats term_or_nan(Floats logit) const { return exponential(below_infinity(logit) - row_max); }

  INLINE Floats score_or_nan(Floats logit) const {
    if constexpr (IDENTITY) return logit;
    else if constexpr (Op::SCORE == Score::sigmoid) return sigmoid(logit);
    else if constexpr (!SOFTMAX) return sqrt_softplus(below_infinity(logit));
    else if constexpr (NEEDS_TOTAL) return term_or_nan(logit) * inverse_total;
    else return term_or_nan(logit);
  }

  static INLINE Floats zero_for_nan(Floats score) { return KEEPS_NAN ? larger(score, splat(0.0f)) : score; }
  static INLINE Floats below_infinity(Floats x) {
    if constexpr (KEEPS_NAN) return x > LARGEST_FLOAT ? splat(LARGEST_FLOAT) : x;
    else return smaller(x, splat(LARGEST_FLOAT));
  }
  static INLINE Floats finite(Floats x) { return smaller(larger(x, splat(-LARGEST_FLOAT)), splat(LARGEST_FLOAT)); }
};

// The two best rank values in a part of a group. A NaN would spoil the second.
struct BestTwo {
  Floats first = splat(float_from(NEGATIVE_INFINITY_BITS)), second = first;

  INLINE void add(Floats value) { second = larger(second, smaller(first, value)), first = larger(value, first); }
  INLINE void add(BestTwo other) { second = larger(second, other.second), add(other.first); }

  template <class Op>
  INLINE Ints group_key() const { return key_of(Op::GROUPS_BY_PAIR ? without_nan(first + second) : first); }
};

}  // namespace routing
