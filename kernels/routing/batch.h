// What a routing kernel is given. Its compile-time parameters are the struct Op of templates/routing/op.j2.
#pragma once
#include "common/rows.h"

namespace routing {

enum class Score { softmax, sigmoid, sqrtsoftplus, identity };

// Where one row's results go, from some rank on.
struct Destination {
  float* weights;
  u32 *ids, *sources;
  u32 source, tokens;  // the first rank's value in `sources`, and the step to the next rank's
  bool has_sources, wide_ids, zero_padded_weights;

  INLINE void store(int offset, int id, float weight, bool padded) const {
    weights[offset] = padded && zero_padded_weights ? 0.0f : weight;
    if (wide_ids) reinterpret_cast<i64*>(ids)[offset] = padded ? -1 : id;
    else ids[offset] = padded ? -1 : id;
    if (has_sources) sources[offset] = source + offset * tokens;
  }

  template <class Op>
  INLINE void store_shared(int offset, int id, float weight, bool padded) const {
    if constexpr (Op::SHARED_IDS > 0) store(offset, id, weight, padded);
    else weights[offset] = weight;
  }
};

// Hash routing: each token id has a row of experts.
struct HashTable {
  Rows token_ids, experts;
  i64 step;  // from one rank to the next
  u32 vocabulary;
  bool wide_token_ids, wide_experts;

  // -1 if the token or the expert is out of range.
  INLINE int expert(u32 row, int rank, int count) const {
    const int token = load_id(token_ids[row], wide_token_ids, vocabulary);
    return token < 0 ? -1 : load_id(experts[token] + rank * step, wide_experts, count);
  }
};

// The physical experts that hold each expert. `load` and `record` may be null.
struct Placement {
  Rows replicas, counts, load;
  const char* record;
  i64 replica_step;  // from one replica to the next
  u32 max_replicas, num_physical;
  bool wide_replicas, wide_counts, wide_load;
};

struct Batch {
  Rows logits, weights, ids, sources, padding;  // `sources` is token_expert_indices
  char *bias, *num_valid;
  i64 logit_step, bias_step;    // from one expert to the next
  i64 first_token, token_step;  // where the rows lie among all the call's tokens
  u32 rows, tokens;
  // These are read after the wait for the previous kernel. Next to `rows`, they are in the cache by then.
  float scale;
  bool packed;         // every row of logits, and the bias, is contiguous and aligned for vector loads
  bool release_early;  // let the next kernel start at once, rather than near this one's end
  bool wide_ids, zero_padded_weights;

  bool wide_num_valid;
  float cap, inverse_cap;
  float shared_weight;  // of shared experts that have no logits
  HashTable hash;
  Placement placement;

  INLINE i64 token(u32 row) const { return first_token + row * token_step; }

  template <class Op>
  INLINE bool is_padding(u32 row) const {
    const bool flagged = padding.data && *padding[row];
    if constexpr (!Op::COUNTED) return flagged;
    const int* words = reinterpret_cast<const int*>(num_valid);
    const u64 high = wide_num_valid ? words[1] : words[0] >> 31;
    return flagged | (token(row) >= i64(high << 32 | u32(words[0])));
  }

  INLINE Destination destination(u32 row, int rank = 0) const {
    return {reinterpret_cast<float*>(weights[row]) + rank,
            reinterpret_cast<u32*>(ids[row]) + (rank << wide_ids),
            reinterpret_cast<u32*>(sources[row]) + rank,
            rank * tokens + u32(token(row)), tokens, sources.data != nullptr, wide_ids, zero_padded_weights};
  }
};

}  // namespace routing
