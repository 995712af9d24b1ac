// What the fused GPU kernels are given: the gate's product, and a router's batch with the steps around it.
#pragma once
#include "common/divisor.h"
#include "experts/batch.h"
#include "fused/projection.h"
#include "routing/batch.h"

namespace fused {

template <class Op>
constexpr int columns_of = Op::EXPERTS + Op::SHARED_LOGITS;  // the logits

// The gate's product is cut into tiles of a few columns and tokens, and each tile's sum over the hidden size into up to
// MAX_SLICES slices. A wave loads LANE_GROUPS rows of the weight at once, and a lane DEPTH_RUN values of a row.
constexpr int MAX_SLICES = 8, LANE_GROUPS = 8, DEPTH_RUN = 8;
struct ScalarTiling {
  static constexpr int FEW_TOKENS = 2, TOKENS = 8, MAX_COLUMNS = 16;
};
struct TensorTiling {
  static constexpr int FEW_TOKENS = 8, TOKENS = 16, MAX_COLUMNS = 32;
};

// About sixteen tiles, whose slices fill a large GPU. Each reads the hidden rows anew.
template <class Tiling>
INLINE constexpr int tile_columns(int columns) {
  return at_most(Tiling::MAX_COLUMNS, (columns < 64 ? 1 : (columns + 64) / 128) * LANE_GROUPS);
}

// The partial sums are [tokens][MAX_SLICES][columns, padded to whole vectors].
template <int COLUMNS>
INLINE constexpr u32 partial_index(u32 token, u32 slice, u32 column) {
  return (token * MAX_SLICES + slice) * (ceil_div(COLUMNS, 4) * 4) + column;
}

struct SlicedProjection : Projection {
  float* partial_sums;
  Divisor slices;
  u32 slice_depth;
  bool release_early;
};

// Behind the gate's GEMM, a router adds up these in place of reading `logits`.
struct SummedBatch : routing::Batch {
  const float* partial_sums;
  char* logits_out;  // contiguous; null if not wanted
  u32 slices;
};

// How many experts `route_and_align` has room for. A placement's number is only known at run time.
template <class Op>
constexpr int MAX_ALIGNED = Op::PLACED ? at_most(1024, Op::EXPERTS * 3 / 2 + 32 + Op::SHARED_IDS)
                                       : Op::EXPERTS + Op::SHARED_IDS;

// For `route_and_align`, also behind the gate's GEMM.
struct RoutedAlignment : SummedBatch {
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
