// The host's half: it checks the tensors as CountArgs.check does, and then runs the job.
#pragma once
#include "common/leading_dims.h"
#include "count/job.h"

namespace count {
template <class Run>
int checked(const Args& args, int experts, Run run) {
  const Tensor &ids = args.ids, &counts = args.counts;
  const bool fits = counts.dims() == 1 && counts.size(0) == experts && counts.is_contiguous();
  const bool ok = ids.check_id_dtype() && ids.check_memory(ids) && counts.check_memory(ids) &&
                  counts.check_dtype(counts.holds(kDLInt, 64), "torch.int64") && counts.check_apart_from(ids) &&
                  (ids.elements() < 1ll << 32 || ids.refuse("ValueError", "shape", "have fewer than 2^32 elements")) &&
                  (fits || counts.refuse("ValueError", "shape", "be contiguous, with shape [%d]", experts));
  Job job = {ids.data(), reinterpret_cast<i64*>(counts.data()), ids.elements(), ids.is_wide()};
  return ok && run(job) ? 0 : -1;
}
}  // namespace count
