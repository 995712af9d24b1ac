// moe_sum on a CPU. A tile of a row stays in the cache while its slots are added, in order.
#pragma once
#include <type_traits>

#include "common/cpu_simd.h"
#include "common/cpu_threads.h"
#include "experts/call.h"

namespace experts {

template <Dtype DTYPE>
class RowTile {
  static constexpr int SIZE = size_of(DTYPE);
  using Stored = std::conditional_t<SIZE == 4, Words, Shorts>;

 public:
  static constexpr int COLUMNS = 2048;

  static void add_up(const Summation& job, u32 row, i64 first) {
    const int columns = job.columns - first < COLUMNS ? job.columns - first : COLUMNS;
    const int whole = job.column_step == SIZE ? columns / WIDTH : 0, vectors = ceil_div(columns, WIDTH);
    Floats sums[COLUMNS / WIDTH];
    for (int v = 0; v < vectors; v++) sums[v] = Floats{};
    for (int slot = 0; slot < job.slots; slot++) {
      if (job.ids.data && job.experts.at(job.address_of_id(row, slot), job.wide_ids) < 0) continue;
      const char* values = job.input[row] + slot * job.slot_step + first * job.column_step;
      for (int v = 0; v < whole; v++) sums[v] += load(values + v * sizeof(Stored));
      for (int v = whole; v < vectors; v++) {
        char staged[sizeof(Stored)] = {};
        for (int i = 0; i < at_most(WIDTH, columns - v * WIDTH); i++)
          __builtin_memcpy(staged + i * SIZE, values + (v * WIDTH + i) * job.column_step, SIZE);
        sums[v] += load(staged);
      }
    }
    Stored rounded[COLUMNS / WIDTH];
    for (int v = 0; v < vectors; v++) rounded[v] = __builtin_convertvector(round_to<DTYPE>(sums[v]), Stored);
    __builtin_memcpy(job.output[row] + first * SIZE, rounded, columns * SIZE);
  }

 private:
  static INLINE Floats load(const char* address) {
    Stored stored;
    __builtin_memcpy(&stored, address, sizeof stored);
    return decode<DTYPE>(widen(stored), 0);
  }
};

template <Dtype DTYPE, class Args>
int sum_on_cpu(const Args& args) {
  const auto run = [&](const Summation& job) {
    constexpr int COLUMNS = RowTile<DTYPE>::COLUMNS;
    const i64 tiles = (job.columns + COLUMNS - 1) / COLUMNS, threads = args.threads;
    const double worthwhile = 1 + double(job.rows) * job.columns * job.slots / VALUES_PER_TASK;
    parallel_for(worthwhile < threads ? worthwhile : threads, job.rows * tiles,
                 [&](int, i64 task) { RowTile<DTYPE>::add_up(job, task / tiles, task % tiles * COLUMNS); });
    return true;
  };
  const SumCall<DTYPE, Args> call(args);
  return call.check(kDLCPU) && call.for_each_batch(run) ? 0 : -1;
}

}  // namespace experts
