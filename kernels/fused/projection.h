// The gate's product for few tokens, for every backend: what its kernels are given.
#pragma once
#include "common/rows.h"

namespace fused {

// logits = hidden @ weight.T + linear_bias. The rows of both factors are contiguous.
struct Projection {
  Rows hidden, weight;
  Rows linear_bias;  // a value for each column, or null
  Dtype linear_bias_dtype;
  u32 rows, depth;  // tokens, and the hidden size
};

}  // namespace fused
