// The CPU router. A tile of WIDTH rows is transposed so that each vector lane routes one row, without branches.
// Every row thus meets the same instructions, wherever it lies in a batch.
#pragma once
#include <stdlib.h>

#include "common/cpu_select.h"
#include "common/cpu_threads.h"
#include "topk/call.h"
#include "topk/scores.h"

template <class Op, bool BY_NETWORK>
struct Tile {
  using Scorer = ::Scorer<Op>;
  static constexpr int E = Op::EXPERTS, K = Op::K, COLUMNS = E + Op::SHARED;
  static constexpr int SIZE = size_of(Op::LOGITS), PER_WORD = 4 / SIZE, SQUARE_COLUMNS = WIDTH * PER_WORD;
  static constexpr int PADDED_KEYS = ceil_div(E, run_length(K)) * run_length(K);

  Floats logits[ceil_div(COLUMNS, SQUARE_COLUMNS) * SQUARE_COLUMNS], scores[K];
  Ints keys[PADDED_KEYS], ids[K];
  i64 scratch[BY_NETWORK ? 1 : E];

  INLINE void route(const Batch& batch, const float* bias, u32 first, int rows) {
    load(batch, first, rows);
    Scorer scorer;
    const auto prepare_softmax = [&](Floats peak) {
      scorer.set_peak(peak);
      if constexpr (Scorer::NEEDS_TOTAL)
        scorer.set_total(sum<E>([&](int expert) { return scorer.term(logits[expert]); }));
    };
    if constexpr (Scorer::SOFTMAX && Scorer::BIASED) prepare_softmax(largest_logits());
    for (int expert = 0; expert < E; expert++)
      keys[expert] = scorer.key(logits[expert], splat(Scorer::BIASED ? bias[expert] : 0));
    for (int spare = E; spare < PADDED_KEYS; spare++) keys[spare] = Ints{} + LOWEST_INT;

    if constexpr (BY_NETWORK) select_by_network<E, K, Scorer::SHORT_KEYS>(keys, ids);
    else select_by_sorting<E, K>(keys, ids, rows, scratch);

    if constexpr (Scorer::SOFTMAX && !Scorer::BIASED) prepare_softmax(picked_logits(0));
    for (int rank = 0; rank < K; rank++) scores[rank] = scorer.score(picked_logits(rank));
    const Floats factor = Op::RENORMALIZE ? normalizer(sum<K>([&](int rank) { return scores[rank]; })) : splat(1.0f);
    for (int rank = 0; rank < K; rank++) scores[rank] = scores[rank] * factor * batch.scale;
    for (int column = E; column < COLUMNS; column++) logits[column] = sigmoid(logits[column]);
    store(batch, first, rows);
  }

 private:
  INLINE Floats largest_logits() const {
    Floats peak = logits[0];
    for (int expert = 1; expert < E; expert++) peak = larger(peak, logits[expert]);
    return peak;
  }

  INLINE Floats picked_logits(int rank) const {
    Floats picked = {};
    UNROLL for (int row = 0; row < WIDTH; row++) picked[row] = logits[ids[rank][row]][row];
    return picked;
  }

  // Short runs in float, added up with Kahan's correction: a plain sum of 65,536 terms would drift.
  template <int COUNT, class Term>
  static INLINE Floats sum(Term term) {
    Floats total = {}, excess = {};
    for (int start = 0; start < COUNT; start += 16) {
      Floats run = -excess;
      for (int i = start; i < at_most(COUNT, start + 16); i++) run += term(i);
      const Floats next = total + run;
      excess = next - total - run;
      total = next;
    }
    return total;
  }

  // Lanes past the last row repeat it.
  INLINE void load(const Batch& batch, u32 first, int rows) {
    const i64 step = batch.logit_step;
    for (int start = 0; start < COLUMNS; start += SQUARE_COLUMNS) {
      const int columns = at_most(SQUARE_COLUMNS, COLUMNS - start);
      const auto source = [&](int row) { return batch.logits[first + at_most(rows - 1, row)] + start * step; };
      // The next tile: hardware prefetchers do not follow this pattern.
      UNROLL for (int row = 0; row < WIDTH; row++) __builtin_prefetch(source(row) + WIDTH * batch.logits.stride);
      Array<Words, WIDTH> square;
      if (step == SIZE && columns == SQUARE_COLUMNS) {
        UNROLL for (int row = 0; row < WIDTH; row++) __builtin_memcpy(&square[row], source(row), sizeof(Words));
      } else {
        alignas(Words) char staged[WIDTH][sizeof(Words)] = {};
        for (int row = 0; row < rows; row++) {
          if (step == SIZE) __builtin_memcpy(staged[row], source(row), COLUMNS % SQUARE_COLUMNS * SIZE);
          else for (int i = 0; i < columns; i++) __builtin_memcpy(staged[row] + i * SIZE, source(row) + i * step, SIZE);
        }
        UNROLL for (int row = 0; row < WIDTH; row++) __builtin_memcpy(&square[row], staged[row], sizeof(Words));
      }
      transpose(square);
      UNROLL for (int i = 0; i < at_most(COLUMNS, SQUARE_COLUMNS); i++)
        logits[start + i] = without_nan(decode<Op::LOGITS>(square[i / PER_WORD], i % PER_WORD));
    }
  }

  INLINE void store(const Batch& batch, u32 first, int rows) const {
    for (int row = 0; row < rows; row++) {
      const Destination out = batch.destination(first + row);
      const bool padded = is_set(batch.padding[first + row]);
      for (int rank = 0; rank < K; rank++) out.store(rank, ids[rank][row], scores[rank][row], padded);
      for (int shared = 0; shared < Op::SHARED; shared++) out.weights[K + shared] = logits[E + shared][row];
    }
  }
};

template <class Op>
void widen_bias(const Batch& batch, float* bias) {
  for (int start = 0; start < Op::EXPERTS; start += WIDTH) {
    u32 staged[WIDTH] = {};
    for (int i = 0; i < at_most(WIDTH, Op::EXPERTS - start); i++)
      __builtin_memcpy(staged + i, batch.bias + (start + i) * batch.bias_step, size_of(Op::BIAS));
    Words words;
    __builtin_memcpy(&words, staged, sizeof words);
    *reinterpret_cast<Floats*>(bias + start) = decode<Op::BIAS>(words, 0);
  }
}

// The argument after the Call's own is torch's thread count.
template <class Op, bool BY_NETWORK>
int route_on_cpu(const TVMFFIAny* args) {
  using Tile = ::Tile<Op, BY_NETWORK>;
  constexpr int TASK_ROWS = ceil_div(VALUES_PER_TASK, Op::EXPERTS * WIDTH) * WIDTH;
  constexpr int BIAS_BYTES = ceil_div(Op::EXPERTS, WIDTH) * sizeof(Floats);

  const auto run = [&](const Batch& batch) {
    const int tasks = ceil_div(batch.rows, TASK_ROWS), workers = at_most(args[Call<Op>::ARGUMENTS].v_int64, tasks);
    Tile* tiles = static_cast<Tile*>(aligned_alloc(sizeof(Floats), workers * sizeof(Tile) + BIAS_BYTES));
    if (!tiles) return fail("MemoryError", "no memory for %d tiles of %zu bytes", workers, sizeof(Tile));
    float* bias = reinterpret_cast<float*>(tiles + workers);
    if constexpr (Op::BIAS != Dtype::none) widen_bias<Op>(batch, bias);
    parallel_for(workers, tasks, [&](int worker, int task) {
      const int end = at_most(batch.rows, (task + 1) * TASK_ROWS);
      for (int first = task * TASK_ROWS; first < end; first += WIDTH)
        tiles[worker].route(batch, bias, first, at_most(WIDTH, end - first));
    });
    free(tiles);
    return true;
  };
  const Call<Op> call(args);
  return call.check(kDLCPU) && call.for_each_batch(run) ? 0 : -1;
}
