// ragged_topk on a CPU. A thread takes a row at a time.
#pragma once
#include "common/cpu_batch.h"
#include "common/selection/cpu_select.h"
#include "sparse/call.h"
#include "sparse/window.h"

namespace sparse {

template <Dtype DTYPE>
void select_row(const Job& job, u32 row, const selection::Scratch& scratch) {
  const Window window = Window::of(job, row, [&](int which) {
    const NumberLoad load(job, row, which);
    return load.number(load.words());
  });
  selection::select(CpuRow<DTYPE>{window.scores, job.step, window.length}, job.k, scratch);
  const int winners = at_most(job.k, window.length);
  for (int rank = 0; rank < winners; rank++) {
    Array<int, 1> result = {scratch.positions[rank]};
    Results<const Window&>{job.table, window}.translate(result);
    window.out[rank] = result[0];
  }
  for (int rank = winners; rank < job.k; rank++) window.out[rank] = -1;
}

template <Dtype DTYPE, class Args>
int ragged_topk_on_cpu(const Args& args) {
  return for_each_job<DTYPE>(args, kDLCPU, [&](const Job& job, int rows) {
    const i64 bytes = selection::Scratch::words(job.columns) * sizeof(int);
    return for_each_row(args.threads, rows, larger(job.columns, job.k), bytes, [&](int row, char* memory) {
      select_row<DTYPE>(job, row, {reinterpret_cast<int*>(memory), job.columns});
    });
  });
}

}  // namespace sparse
