// moe_sum on a CPU. A tile of a row stays in the cache while its slots are added, in order.
#pragma once
#include <type_traits>

#include "common/cpu_simd.h"
#include "common/cpu_threads.h"
#include "experts/sum_call.h"

namespace experts {

// The compiler would fuse a product with the addition that follows, but only on some CPUs.
INLINE Floats rounded_product(Floats values, float weight) {
  values *= weight;
#ifdef __aarch64__
  asm("" : "+w"(values));
#elif defined(__FMA__)
  asm("" : "+v"(values));
#endif
  return values;
}

template <Dtype INPUT>
class RowTile {
 public:
  static constexpr int COLUMNS = 2048;

  static void add_up(const Summation& job, u32 row, i64 first) {
    RowTile tile(job.columns - first < COLUMNS ? job.columns - first : COLUMNS);
    for (int slot = 0; slot < job.slots; slot++) {
      const char* position = job.positions.at(row, slot);
      const int source = position ? load_id(position, job.wide_positions, job.sources) : slot;
      if (source < 0 || (job.ids.data && job.experts.at(job.ids.at(row, slot), job.wide_ids) < 0)) continue;
      const char* values = job.input.at(row, first) + source * job.source_step;
      if (!job.weights.data) tile.add<INPUT>(values, job.input.step);
      else tile.add<INPUT, true>(values, job.input.step, load_float(job.weights.at(row, slot), job.weight_dtype));
    }
    const char* addend = job.addend.at(row, first);
    if (job.addend_dtype == Dtype::float32) tile.add<Dtype::float32>(addend, job.addend.step);
    if (job.addend_dtype == Dtype::float16) tile.add<Dtype::float16>(addend, job.addend.step);
    if (job.addend_dtype == Dtype::bfloat16) tile.add<Dtype::bfloat16>(addend, job.addend.step);

    char* output = job.output[row] + first * size_of(job.output_dtype);
    if (job.output_dtype == INPUT) tile.store<INPUT>(output);
    else tile.store<Dtype::float32>(output);
  }

 private:
  template <Dtype DTYPE>
  using Stored = std::conditional_t<DTYPE == Dtype::float32, Words, Shorts>;

  const int columns, vectors = ceil_div(columns, WIDTH);
  Floats sums[COLUMNS / WIDTH];

  explicit RowTile(int columns) : columns(columns) {
    for (int v = 0; v < vectors; v++) sums[v] = Floats{};
  }

  template <Dtype DTYPE, bool WEIGHTED = false>
  void add(const char* values, i64 step, float weight = 1.0f) {
    constexpr int SIZE = size_of(DTYPE);
    const auto add_vector = [&](int v, const char* address) {
      const Floats decoded = load_floats<DTYPE>(address);
      sums[v] += WEIGHTED ? rounded_product(decoded, weight) : decoded;
    };
    const int whole = step == SIZE ? columns / WIDTH : 0;
    for (int v = 0; v < whole; v++) add_vector(v, values + v * WIDTH * SIZE);
    for (int v = whole; v < vectors; v++) {
      char staged[WIDTH * SIZE] = {};
      for (int i = 0; i < at_most(WIDTH, columns - v * WIDTH); i++)
        __builtin_memcpy(staged + i * SIZE, values + (v * WIDTH + i) * step, SIZE);
      add_vector(v, staged);
    }
  }

  template <Dtype DTYPE>
  void store(char* output) const {
    Stored<DTYPE> rounded[COLUMNS / WIDTH];
    for (int v = 0; v < vectors; v++) rounded[v] = __builtin_convertvector(round_to<DTYPE>(sums[v]), Stored<DTYPE>);
    __builtin_memcpy(output, rounded, columns * size_of(DTYPE));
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
