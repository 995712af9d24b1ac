// One row, read from memory an expert at a time. Every GPU router does so for its picks.
#pragma once
#include "common/gpu_load.h"
#include "routing/placement.h"
#include "routing/scores.h"

namespace routing {

template <class Op>
struct Row : Scorer<Op> {
  using Scorer<Op>::batch;
  const char* values;
  i64 logit_step, bias_step;

  INLINE Row(const Batch& batch, const char* values, bool packed = false, bool packed_bias = false)
      : Scorer<Op>{batch}, values(values), logit_step(packed ? size_of(Op::LOGITS) : batch.logit_step),
        bias_step(packed_bias ? size_of(Op::BIAS) : batch.bias_step) {}

  INLINE float stored(u32 column) const { return load_float<Op::LOGITS>(values + column * logit_step); }
  INLINE float bias_of(u32 expert) const {
    return Scorer<Op>::HAS_BIAS ? load_float<Op::BIAS>(batch.bias + expert * bias_step) : 0.0f;
  }
  INLINE float logit_of(int expert) const { return this->logit(stored(expert), bias_of(expert)); }
  INLINE int key_of_expert(int expert) const { return this->key(logit_of(expert), bias_of(expert)); }

  // A hash table may give no expert.
  INLINE float score_of(int expert) const { return Op::HASHED && expert < 0 ? 0.0f : this->score(logit_of(expert)); }

  // `out` starts at rank `thread`, and `threads` of them share the work.
  INLINE void store_shared_experts(const Destination& out, int thread, int threads, bool padded) const {
    for (int first = 0; first + thread < Op::SHARED; first += threads) {
      const int shared = first + thread, column = Op::EXPERTS + shared;
      float weight = batch.shared_weight;
      if constexpr (Op::SHARED_LOGITS > 0) weight = this->shared_weight(this->logit(stored(column), 0.0f));
      out.store_shared<Op>(Op::K + first, first_shared_id<Op>(batch) + shared, weight, padded);
    }
  }
};

// The best two of all that a team's lanes hold.
template <int LANES>
INLINE BestTwo across_team(BestTwo best) {
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
    best.add(BestTwo{wave::shuffle_xor(best.first, distance), wave::shuffle_xor(best.second, distance)});
  }
  return best;
}

}  // namespace routing
