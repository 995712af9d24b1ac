// moe_sorting on a GPU: the CTAs of moe_align, and after them those that clear the experts' output.
#pragma once
#include "experts/gpu_align.h"
#include "experts/sorting.h"

namespace experts {

// In whole vectors, but for the values before the first and after the last.
INLINE void clear(u16* values, u64 length, u64 thread, u64 threads) {
  constexpr u32 PER_VECTOR = sizeof(uint4) / sizeof(u16);
  const u64 head = min(length, -reinterpret_cast<u64>(values) % sizeof(uint4) / sizeof(u16));
  const u64 vectors = (length - head) / PER_VECTOR, tail = head + vectors * PER_VECTOR;
  NO_UNROLL for (u64 v = thread; v < vectors; v += threads) reinterpret_cast<uint4*>(values + head)[v] = uint4{};
  if (thread < head) values[thread] = 0;
  if (tail + thread < length) values[tail + thread] = 0;
}

template <int THREADS>
INLINE void sort_and_clear(Sorting job) {
  const u32 sorting_ctas = job.scatter_ctas + job.pad_ctas;
  await_previous_kernel(job.block_size);
  if (blockIdx.x < sorting_ctas) {
    job.cut_to_num_tokens();
    Aligner<THREADS, Sorting>::run(job);
  } else {
    release_next_kernel_if(job.release_early);
    const u32 thread = (blockIdx.x - sorting_ctas) * THREADS + threadIdx.x;
    clear(job.zeroed, job.zeroed_length, thread, (gridDim.x - sorting_ctas) * THREADS);
  }
}

}  // namespace experts
