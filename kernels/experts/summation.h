// What the kernels of moe_sum are given.
#pragma once
#include "common/divisor.h"
#include "experts/batch.h"

namespace experts {

// Rows whose values lie `step` bytes apart.
struct StridedRows : Rows {
  i64 step;
  INLINE const char* at(u32 row, i64 column) const { return (*this)[row] + column * step; }
};

// A row's slot adds its weight times one of the row's sources. That is the slot's own, or the one that its position
// names: all rows then have the same sources, and the input's stride is 0. What a plain sum reads comes first.
struct Summation {
  StridedRows input;
  Rows output;
  i64 source_step;
  Divisor threads_per_row;
  u32 rows;
  int slots;
  bool release_early;

  bool wide_ids, wide_positions;
  bool packed;  // every source, and every row of the addend and the output, is made of whole, aligned 16-byte vectors
  StridedRows ids, weights, positions, addend;
  ExpertMap experts;
  i64 columns;
  u32 sources;
  Dtype output_dtype, weight_dtype, addend_dtype;
};

constexpr int SLOTS_AT_ONCE = 8;  // whose loads a GPU thread has in flight

}  // namespace experts
