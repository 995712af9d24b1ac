// What the kernels of topk, sample and mask_logits are given.
#pragma once
#include "common/rows.h"

namespace sampling {

enum class Operator { topk, sample, mask_logits };

// What `sample` gives beside the token.
enum class Report { logprob, raw_logprob, probability };

// A number, or a tensor with one for each row.
struct Option {
  enum Type { float64, float32, float16, bfloat16, int64, int32 };
  Rows values;
  u64 number;
  Type type;

  INLINE u64 bits(u32 row) const {
    if (!values.data) return number;
    if (type == float64 || type == int64) return *reinterpret_cast<const u64*>(values[row]);
    if (type == float32 || type == int32) return *reinterpret_cast<const u32*>(values[row]);
    return *reinterpret_cast<const u16*>(values[row]);
  }
};

// ENTROPY is one number from the caller's generator, which stands in for a negative seed.
enum { TEMPERATURE, TOP_K, TOP_P, MIN_P, SEED, OFFSET, ENTROPY, OPTIONS };

struct Batch {
  Rows logits;
  Rows values, ids;  // topk's results; the logprobs and tokens; or the masked logits alone
  i64 logit_step, value_step;  // from one column to the next
  i64 first_row, row_step;     // where the rows lie among all the call's
  u32 rows;
  int columns;
  int part_shift;  // on a GPU, 2^part_shift clusters share the ranks of a row's topk
  Option options[OPTIONS];
  Report report;
  bool negate;         // rank the smallest first
  bool release_early;  // let the next kernel start at once
};

constexpr int THREADS = 512;  // of a GPU block

}  // namespace sampling
