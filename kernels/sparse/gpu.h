// ragged_topk on a GPU. A cluster takes a row, and how many of its blocks work follows from the row's length.
#pragma once
#include "common/selection/gpu_direct.h"
#include "common/selection/gpu_select.h"
#include "sparse/window.h"

namespace sparse {

// A row's numbers are seldom the previous kernel's work. So a block that may start early plans on what it reads before
// that has ended, and reads them again beside the first scores. If they have changed, it starts anew.
template <Dtype DTYPE>
INLINE void ragged_topk(const Job& job) {
  constexpr int EARLY_BLOCKS = 264;  // later ones seldom start before the previous kernel ends
  using Row = selection::Row<DTYPE>;
  __shared__ int numbers[NUMBERS];
  __shared__ bool is_stale;
  __shared__ Window window;
  __shared__ selection::Plan<Row> plan;
  const Results<const Window&> results = {job.table, window};
  const u32 row = cluster::index(), which = wave::lane() % NUMBERS;  // a lane for each, so that their loads overlap

  NO_UNROLL for (bool is_guess = blockIdx.x < EARLY_BLOCKS;; is_guess = false) {
    const int own_wave = wave::uniform_index();
    NumberLoad load;
    int guess = 0;
    if (own_wave == 0) {
      load = NumberLoad(job, row, which);
      if (!is_guess) await_previous_kernel(true);
      guess = load.number(load.words());
      if (wave::lane() < NUMBERS) numbers[which] = guess;
      const Window found = Window::of(job, row, [&](int lane) { return wave::team_shuffle<wave::SIZE>(guess, lane); });
      const auto planned = selection::Plan<Row>::of(Row::of(found.scores, job.step, found.length), job.k, true);
      if (wave::lane() == 0) plan = planned;
    }
    __syncthreads();
    NumberLoad::Words words = {};
    const auto read_again = [&] {
      if (is_guess) words = load.words();
    };
    // The last wave has the least to do.
    const auto guess_holds = [&] {
      release_next_kernel_if(job.release_early);
      if (threadIdx.x == blockDim.x - 1) window = Window::of(job, row, [&](int which) { return numbers[which]; });
      if (own_wave == 0) {
        const bool has_changed = is_guess && wave::any(load.number(words) != guess);
        if (wave::lane() == 0) is_stale = has_changed;
      }
      __syncthreads();
      return !is_stale;
    };
    if (plan.way == selection::Way::direct) {
      selection::Direct<Row> direct(plan);
      direct.await_previous_kernel();
      direct.start(read_again);
      if (!guess_holds()) continue;
      if (direct.finish(results)) return;
    } else {
      await_previous_kernel(true);
      if (own_wave == 0) read_again();
      if (!guess_holds()) continue;
    }
    break;
  }
  const u32 threads = cluster::size() * blockDim.x, thread = cluster::rank() * blockDim.x + threadIdx.x;
  NO_UNROLL for (u32 rank = window.length + thread; rank < job.k; rank += threads) window.out[rank] = -1;
  selection::select(plan, results);
}

}  // namespace sparse
