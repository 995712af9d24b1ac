// What the fused kernels are given: a router's batch, and the step before or after it.
#pragma once
#include "experts/batch.h"
#include "routing/batch.h"

namespace fused {

// The gate's product is cut into tiles of TILE_COLUMNS columns of the logits by a few tokens, and each tile's sum over
// the hidden size into up to MAX_SLICES slices. A lane loads DEPTH_RUN values of a row at once.
constexpr int TILE_COLUMNS = 16, MAX_SLICES = 8, DEPTH_RUN = 8;
constexpr int SCALAR_TILE_TOKENS = 8, TENSOR_TILE_TOKENS = 16;

// A slice's sums for two columns, passed from the block that made them to the one that routes the token.
// Each word has a float in its low half, and half of the tag (see gpu_gate.h) in its high half.
struct alignas(16) PartialSums {
  u64 words[2];
};

// For `gate`. The batch's `logits` are the hidden rows.
struct Projection : routing::Batch {
  Rows weight;
  char* logits_out;  // contiguous; null if not wanted
  const char* linear_bias;
  i64 linear_bias_step;
  Dtype linear_bias_dtype;
  PartialSums* partials;  // [rows][slices][pairs of columns]
  u64 tag;
  u32 depth, slices, slice_depth;  // `depth` is the hidden size
};

// For `route_and_align`.
struct RoutedAlignment : routing::Batch {
  bool one_block_per_expert;  // no token has an expert twice, and no expert needs a second block
  experts::Alignment alignment;
  u32 sorted_per_cta, blocks_per_cta;  // how much of those two outputs each thread block writes
  u32 round_up, inverse;               // for dividing by the block size

  // As Alignment::blocks_for, in one multiplication. It is exact for counts up to MAX_POSITIONS.
  static constexpr u32 MAX_POSITIONS = 1 << 14;
  INLINE void divide_by(u32 block_size) {
    round_up = at_most(MAX_POSITIONS, block_size) - 1;
    inverse = (1u << 31) / (round_up + 1) + 1;
  }
  INLINE u32 blocks_for(u32 count) const { return u64(count + round_up) * inverse >> 31; }
};

}  // namespace fused
