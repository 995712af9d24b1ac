// The CPU kernels of topk, sample and mask_logits. A thread takes a row at a time.
#pragma once
#include <stdlib.h>

#include "common/cpu_threads.h"
#include "sampling/call.h"
#include "sampling/cpu_cdf.h"

namespace sampling {

template <Dtype DTYPE>
struct Job {
  const Batch& batch;
  const u32 number;
  const Scratch scratch;
  const Row<DTYPE> row{batch, number};

  void topk() const {
    const int k = sorted_best(batch.options[TOP_K].number, LOWEST_KEY);
    for (int rank = 0; rank < k; rank++) {
      const int index = index_in(scratch.keys[rank]);
      reinterpret_cast<i64*>(batch.ids[number])[rank] = index;
      store_bits<DTYPE>(batch.values[number] + rank * row.SIZE, row.bits_at(index));
    }
  }

  void sample() const {
    const Params params = read_params();
    const bool has_token = with_cdf(params, [&](auto& cdf, Key cutoff, const Scale& scale) {
      const Draw draw = filter_and_draw(cdf, cutoff, scale, params);
      if (batch.report != Report::raw_logprob) return store_token(batch, number, draw, scale);
      const Scale raw(scale.row_max, 1);
      store_token(batch, number, {draw.key, RowCdf<Row<DTYPE>>{row, raw, scratch}.total_mass(LOWEST_FINITE_KEY)}, raw);
    });
    if (!has_token) store_failure(batch, number);
  }

  void mask_logits() const {
    const Params params = read_params();
    Key kept = LOWEST_FINITE_KEY;
    with_cdf(params, [&](auto& cdf, Key cutoff, const Scale& scale) {
      kept = filter(cdf, cutoff, scale, params, false).cutoff;
    });
    store_masked(kept);
  }

 private:
  void store_masked(Key cutoff) const {
    constexpr int SIZE = size_of(DTYPE), RUN = 64;
    constexpr u32 MASKED = negative_infinity_bits(DTYPE);
    const Row<DTYPE> row = this->row;  // a copy that the stores cannot alias
    char* const out = batch.values[number];
    const i64 step = batch.value_step;
    for (int first = 0; first < row.columns; first += RUN) {
      const int end = at_most(row.columns, first + RUN);
      if (step == SIZE && end == first + RUN && row.max_of(first, end) < value_in(cutoff)) {
        UNROLL for (int i = 0; i < RUN; i++) store_bits<DTYPE>(out + first * SIZE + i * SIZE, MASKED);
        continue;
      }
      for (int start = first; start < end; start += WIDTH) {
        const Ints stays = reaches(row.values(start), start, cutoff);
        for (int i = start; i < at_most(end, start + WIDTH); i++)
          store_bits<DTYPE>(out + i * step, MASKED ^ ((MASKED ^ row.bits_at(i)) & stays[i - start]));
      }
    }
  }

  Params read_params() const {
    u64 bits[OPTIONS];
    for (int option = 0; option < OPTIONS; option++) bits[option] = batch.options[option].bits(number);
    return {batch, number, bits};
  }

  int sorted_best(int k, Key cutoff) const {
    const int count = select_top_k(row, k, cutoff, scratch.keys, scratch.chunks);
    std::sort(scratch.keys, scratch.keys + count, std::greater<>());
    return count;
  }

  // Calls use(cdf, the cutoff that top-k sets, scale), unless nothing is above -inf.
  template <class Use>
  bool with_cdf(const Params& params, Use use) const {
    const Key* keys = scratch.keys;
    if (params.top_k <= MAX_LIST_K) {
      const int count = sorted_best(params.top_k, LOWEST_FINITE_KEY);
      if (count == 0) return false;
      const Scale scale(value_key_in(keys[0]), params.inverse_temperature);
      u64 cumulative[MAX_LIST_K];
      SortedCdf cdf = cdf_of_list(keys, count, scale, cumulative);
      use(cdf, keys[count - 1], scale);
      return true;
    }
    const int row_max = key_of(row.max_of(0, row.columns));
    if (row_max < value_key_in(LOWEST_FINITE_KEY)) return false;
    Key cutoff = LOWEST_FINITE_KEY;
    if (params.top_k < row.columns)
      cutoff = *std::min_element(keys, keys + select_top_k(row, params.top_k, cutoff, scratch.keys, scratch.chunks));
    const Scale scale(row_max, params.inverse_temperature);
    RowCdf<Row<DTYPE>> cdf = {row, scale, scratch};
    use(cdf, cutoff, scale);
    return true;
  }
};

template <Operator OPERATOR, Dtype DTYPE, class Args>
int select_on_cpu(const Args& args) {
  const auto run = [&](const Batch& batch) {
    const int task_rows = ceil_div(VALUES_PER_TASK, batch.columns), tasks = ceil_div(batch.rows, task_rows);
    const int workers = at_most(args.threads, tasks);
    const i64 bytes = Scratch::bytes(batch.columns);
    char* memory = static_cast<char*>(aligned_alloc(sizeof(Floats), workers * bytes));
    if (!memory) return fail("MemoryError", "no memory for %d threads' %lld bytes", workers, bytes);
    parallel_for(workers, tasks, [&](int worker, int task) {
      for (int row = task * task_rows; row < at_most(batch.rows, (task + 1) * task_rows); row++) {
        const Job<DTYPE> job = {batch, u32(row), {memory + worker * bytes, batch.columns}};
        if constexpr (OPERATOR == Operator::topk) job.topk();
        else if constexpr (OPERATOR == Operator::sample) job.sample();
        else job.mask_logits();
      }
    });
    free(memory);
    return true;
  };
  const Call<OPERATOR, DTYPE, Args> call(args);
  return call.check(kDLCPU) && call.for_each_batch(run) ? 0 : -1;
}

}  // namespace sampling
