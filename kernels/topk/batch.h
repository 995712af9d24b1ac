// What a routing kernel is given. The compile-time half is the struct Op, in templates/module_topk/op.j2.
#pragma once
#include "common/rows.h"

enum class Score { softmax, sigmoid };

// Where one row's results go, from some rank on.
struct Destination {
  float* weights;
  u32 *ids, *sources;
  u32 source, tokens;  // the first rank's value in `sources`, and the step to the next rank's
  bool wide_ids, zero_padded_weights;

  INLINE void store(int offset, int id, float weight, bool padded) const {
    weights[offset] = padded && zero_padded_weights ? 0.0f : weight;
    if (wide_ids) reinterpret_cast<i64*>(ids)[offset] = padded ? -1 : id;
    else ids[offset] = padded ? -1 : id;
    if (sources) sources[offset] = source + offset * tokens;
  }
};

struct Batch {
  Rows logits, weights, ids, sources, padding;  // `sources` is token_expert_indices
  const char* bias;
  i64 logit_step, bias_step;  // from one expert to the next
  u32 rows;
  u32 first_token, token_step, tokens;  // where the rows lie among all the call's tokens
  float scale;
  bool packed;  // every row of logits, and the bias, is contiguous and aligned for vector loads
  bool wide_ids, zero_padded_weights;
  bool release_early;  // let the next kernel start at once, rather than near this one's end

  INLINE Destination destination(u32 row, int rank = 0) const {
    return {reinterpret_cast<float*>(weights[row]) + rank,
            reinterpret_cast<u32*>(ids[row]) + (rank << wide_ids),
            sources.data ? reinterpret_cast<u32*>(sources[row]) + rank : nullptr,
            rank * tokens + first_token + row * token_step, tokens, wide_ids, zero_padded_weights};
  }
};

INLINE bool is_set(const char* flag) { return flag && *flag; }
