// The gate's product on a CPU, for few tokens and a 16-bit weight, which is widened in registers as it is read.
// Each logit has one vector of sums wherever its tile lies, so its bits do not depend on the batch.
#pragma once
#include <stdlib.h>

#include "common/cpu_simd.h"
#include "common/cpu_threads.h"
#include "fused/call.h"

namespace fused {

// The values from `first` on, and zeros past the row's end.
template <Dtype DTYPE>
Floats load_rest(const char* row, u32 first, u32 length) {
  char staged[WIDTH * size_of(DTYPE)] = {};
  __builtin_memcpy(staged, row + u64(first) * size_of(DTYPE), at_most(WIDTH, length - first) * size_of(DTYPE));
  return load_floats<DTYPE>(staged);
}

template <Dtype WEIGHT, Dtype LOGITS>
struct ColumnTile {
  // Sixteen registers hold their sums, the columns' values and one token's.
  static constexpr int COLUMNS = 3, MAX_TOKENS = 4;

  const Projection& job;
  const Floats* hidden;  // widened, and padded to whole vectors
  char* logits;
  u32 all_columns, first_column;

  void multiply() const {
    u32 token = 0;
    for (; token + MAX_TOKENS <= job.rows; token += MAX_TOKENS) multiply<MAX_TOKENS>(token);
    if (job.rows & 2) multiply<2>(token);
    if (job.rows & 1) multiply<1>(job.rows - 1);
  }

  template <int TOKENS>
  INLINE void multiply(u32 first_token) const {
    const u64 vectors = ceil_div(job.depth, WIDTH), whole = job.depth / WIDTH;
    const Floats* rows = hidden + first_token * vectors;
    const char* weights[COLUMNS];
    UNROLL for (int c = 0; c < COLUMNS; c++) weights[c] = job.weight[at_most(all_columns - 1, first_column + c)];

    Floats sums[TOKENS][COLUMNS] = {};
    const auto add = [&](u64 v, auto load) __attribute__((always_inline)) {
      Floats values[COLUMNS];
      UNROLL for (int c = 0; c < COLUMNS; c++) values[c] = load(c);
      UNROLL for (int t = 0; t < TOKENS; t++) {
        UNROLL for (int c = 0; c < COLUMNS; c++)
          sums[t][c] = multiply_add(values[c], rows[t * vectors + v], sums[t][c]);
      }
    };
    Floats rest[COLUMNS];  // loaded first, since a call would take the sums out of their registers
    UNROLL for (int c = 0; c < COLUMNS; c++) rest[c] = load_rest<WEIGHT>(weights[c], whole * WIDTH, job.depth);
    for (u64 v = 0; v < whole; v++)
      add(v, [&](int c) { return load_floats<WEIGHT>(weights[c] + v * WIDTH * size_of(WEIGHT)); });
    if (whole < vectors) add(whole, [&](int c) { return rest[c]; });

    float totals[TOKENS][COLUMNS];
    UNROLL for (int t = 0; t < TOKENS; t++) {
      UNROLL for (int c = 0; c < COLUMNS; c++) totals[t][c] = sum_of_lanes(sums[t][c]);
    }
    for (int t = 0; t < TOKENS; t++) store(first_token + t, totals[t]);
  }

  NO_INLINE void store(u32 token, const float (&totals)[COLUMNS]) const {
    for (int c = 0; c < at_most(COLUMNS, all_columns - first_column); c++) {
      const u32 column = first_column + c;
      const float bias = job.linear_bias.data ? load_float(job.linear_bias[column], job.linear_bias_dtype) : 0.0f;
      const u32 bits = round_to<LOGITS>(splat(totals[c] + bias))[0];
      store_bits<LOGITS>(logits + (u64(token) * all_columns + column) * size_of(LOGITS), bits);
    }
  }
};

// It writes only the logits, which Python has made and then routes.
template <Dtype HIDDEN, Dtype WEIGHT, Dtype LOGITS, class Args>
int project_on_cpu(const Args& args, TVMFFIAny* result) {
  using Tile = ColumnTile<WEIGHT, LOGITS>;
  const ProjectionCall<HIDDEN, WEIGHT, Args> call(args);
  Projection job = {};
  if (!call.check(kDLCPU)) return -1;
  if (!call.is_one_product(job)) return 0;

  const u64 vectors = ceil_div(job.depth, WIDTH);
  Floats* hidden = static_cast<Floats*>(aligned_alloc(sizeof(Floats), job.rows * vectors * sizeof(Floats)));
  if (!hidden) return fail("MemoryError", "no memory for %u hidden rows of %u values", job.rows, job.depth), -1;
  for (u32 row = 0; row < job.rows; row++) {
    Floats* widened = hidden + row * vectors;
    for (u64 v = 0; v + 1 < vectors; v++)
      widened[v] = load_floats<HIDDEN>(job.hidden[row] + v * WIDTH * size_of(HIDDEN));
    widened[vectors - 1] = load_rest<HIDDEN>(job.hidden[row], (vectors - 1) * WIDTH, job.depth);
  }
  const u32 columns = args.weight.size(0);
  const double worthwhile = 1 + double(job.rows) * columns * vectors / VALUES_PER_TASK;
  const int workers = worthwhile < args.threads ? worthwhile : args.threads;
  parallel_for(workers, ceil_div(columns, Tile::COLUMNS), [&](int, u32 tile) {
    Tile{job, hidden, args.logits.data(), columns, tile * Tile::COLUMNS}.multiply();
  });
  free(hidden);
  return served(result, true);
}

}  // namespace fused
