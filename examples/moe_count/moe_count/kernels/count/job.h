#pragma once
#include "common/rows.h"

namespace count {
struct Job {
  const char* ids;
  i64 *counts, length;
  bool wide_ids, release_early;  // Variant::launch sets the second

  INLINE int expert_at(i64 i, int experts) const { return load_id(ids + i * (4 << wide_ids), wide_ids, experts); }
};
}  // namespace count
