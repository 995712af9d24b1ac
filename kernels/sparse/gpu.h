// ragged_topk on a GPU. A cluster takes a row, and how its blocks select follows from the row's length.
#pragma once
#include "common/selection/gpu_direct.h"
#include "common/selection/gpu_select.h"
#include "sparse/window.h"

namespace sparse {

// A row's numbers are seldom the previous kernel's work. So a block that may start early plans on what it reads before
// that has ended, and reads them again beside the first scores. If they have changed, it starts anew.
template <Dtype DTYPE>
INLINE void ragged_topk(const Job& job) {
  enum { PLANNER, CHECKER };  // the first waves
  using Row = selection::Row<DTYPE>;
  __shared__ int numbers[NUMBERS];
  __shared__ bool is_stale;
  __shared__ Window window;
  __shared__ selection::Plan<Row> plan;
  const Results<const Window&> results = {job.table, window};
  const u32 row = cluster::index(), which = wave::lane() % NUMBERS;  // a lane for each, so that their loads overlap

  NO_UNROLL for (bool is_guess = blockIdx.x < selection::RESIDENT_BLOCKS;; is_guess = false) {
    const int own_wave = wave::uniform_index();
    NumberLoad load;
    if (own_wave <= CHECKER) load = NumberLoad(job, row, which);
    if (own_wave == PLANNER) {
      if (!is_guess) await_previous_kernel(true);
      const int own = load.number(load.words());
      if (wave::lane() < NUMBERS) numbers[which] = own;
      const Window found = Window::of(job, row, [&](int lane) { return wave::team_shuffle<wave::SIZE>(own, lane); });
      const auto planned = plan.of(Row::of(found.scores, job.step, found.length), job.k, true);
      if (wave::lane() == 0) plan = planned;
    }
    __syncthreads();
    if (threadIdx.x == blockDim.x - 1) window = Window::of(job, row, [&](int each) { return numbers[each]; });

    const auto guess_holds = [&](NumberLoad::Words words) {
      release_next_kernel_if(job.release_early);
      if (own_wave == CHECKER) {
        const bool has_changed = wave::any(load.number(words) != numbers[which]);
        if (wave::lane() == 0) is_stale = has_changed;
      }
      __syncthreads();
      return !is_stale;
    };
    if (plan.way == selection::Way::direct) {
      selection::Direct<Row> direct(plan);
      direct.await_previous_kernel();
      const NumberLoad::Words words = load.words();
      direct.start();
      if (!guess_holds(words)) continue;
      if (direct.finish(results)) return;
    } else {
      await_previous_kernel(true);
      if (!guess_holds(load.words())) continue;
    }
    break;
  }
  const u32 threads = cluster::size() * blockDim.x, thread = cluster::rank() * blockDim.x + threadIdx.x;
  NO_UNROLL for (u32 rank = window.length + thread; rank < job.k; rank += threads) window.out[rank] = -1;
  selection::select(plan, results);
}

}  // namespace sparse
