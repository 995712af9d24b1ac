#include "count/job.h"

namespace count {
template <int EXPERTS>
INLINE void run(const Job& job) {  // one block, with a histogram in shared memory
  __shared__ u32 counts[EXPERTS];
  for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counts[expert] = 0;
  await_previous_kernel(job.counts);
  release_next_kernel_if(job.release_early);
  __syncthreads();
  for (i64 i = threadIdx.x; i < job.length; i += blockDim.x)
    if (const int expert = job.expert_at(i, EXPERTS); expert >= 0) atomicAdd(&counts[expert], 1u);
  __syncthreads();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) job.counts[expert] = counts[expert];
}
}  // namespace count
