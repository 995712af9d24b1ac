// The routing maths, for every backend. Logits reach it with NaN already turned into -inf.
#pragma once
#include "common/keys.h"
#include "topk/batch.h"

INLINE Floats sigmoid(Floats logit) { return reciprocal(1.0f + exponential(-logit)); }

// The factor that makes scores add up to one. A subnormal sum has no finite one, and counts as zero.
INLINE Floats normalizer(Floats sum) { return sum >= SMALLEST_NORMAL_FLOAT ? reciprocal(sum) : splat(0.0f); }

template <class Op>
struct Scorer {
  static constexpr bool SOFTMAX = Op::SCORE == Score::softmax, BIASED = Op::BIAS != Dtype::none;
  // Without a bias the picks need no scores, and renormalising cancels the softmax's sum over the row.
  static constexpr bool NEEDS_TOTAL = SOFTMAX && (BIASED || !Op::RENORMALIZE);
  static constexpr bool SHORT_KEYS = !BIASED && Op::LOGITS != Dtype::float32;  // a key and an id fit 32 bits

  Floats peak, inverse_total;  // of the row, for softmax

  // A finite peak keeps infinities from meeting in term().
  INLINE void set_peak(Floats logit) { peak = smaller(larger(logit, splat(-LARGEST_FLOAT)), splat(LARGEST_FLOAT)); }
  INLINE void set_total(Floats sum_of_terms) { inverse_total = normalizer(sum_of_terms); }
  INLINE Floats term(Floats logit) const { return exponential(smaller(logit, splat(LARGEST_FLOAT)) - peak); }

  INLINE Floats score(Floats logit) const {
    if constexpr (!SOFTMAX) return sigmoid(logit);
    else if constexpr (NEEDS_TOTAL) return term(logit) * inverse_total;
    else return term(logit);
  }

  INLINE Ints key(Floats logit, Floats bias) const { return key_of(BIASED ? without_nan(score(logit) + bias) : logit); }
};
