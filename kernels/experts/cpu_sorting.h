// moe_sorting on a CPU.
#pragma once
#include "experts/cpu_align.h"
#include "experts/sorting_call.h"

namespace experts {

template <class Args>
int sorting_on_cpu(const Args& args) {
  const SortingCall<Args> call(args);
  if (!call.check(kDLCPU)) return -1;
  Sorting job = call.sorting();
  job.cut_to_num_tokens();
  if (job.zeroed_length) __builtin_memset(job.zeroed, 0, job.zeroed_length * sizeof(u16));
  return sort_on_cpu(job);
}

}  // namespace experts
