// ragged_topk on a GPU. A cluster takes a row, and how many of its blocks work follows from the row's length.
#pragma once
#include "common/selection/gpu_select.h"
#include "sparse/window.h"

namespace sparse {

template <Dtype DTYPE>
INLINE void ragged_topk(const Job& job) {
  const u32 row = cluster::index();
  const NumberLoad load(job, row, wave::lane() % NUMBERS);  // a lane for each, so that they overlap
  await_previous_kernel(job.out[row], load.address, load.otherwise);
  const Window window(job, row, [own = load.number()](int which) { return wave::team_shuffle<wave::SIZE>(own, which); });
  release_next_kernel_if(job.release_early);
  const u32 threads = cluster::size() * selection::THREADS, own = cluster::rank() * selection::THREADS + threadIdx.x;
  NO_UNROLL for (u32 rank = window.length + own; rank < job.k; rank += threads) window.store(rank, -1);
  selection::select(selection::Row<DTYPE>::of(window.scores(), job.step, window.length), job.k, window);
}

}  // namespace sparse
