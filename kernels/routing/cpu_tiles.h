// The CPU router. A tile of WIDTH rows is transposed so that each vector lane routes one row, without branches.
// Every row thus gets the same instructions, wherever it lies in a batch.
#pragma once
#include <stdlib.h>

#include <type_traits>

#include "common/cpu_select.h"
#include "common/cpu_threads.h"
#include "routing/call.h"
#include "routing/placement.h"
#include "routing/scores.h"

namespace routing {

template <class Op, bool BY_NETWORK, bool GROUPS_BY_NETWORK>
struct Tile {
  using Scorer = routing::Scorer<Op>;
  static constexpr int E = Op::EXPERTS, K = Op::K, COLUMNS = E + Op::SHARED_LOGITS;
  static constexpr int GROUPS = Op::GROUPS, TOP_GROUPS = Op::TOP_GROUPS, GROUP_SIZE = E / GROUPS;
  static constexpr int SIZE = size_of(Op::LOGITS), PER_WORD = 4 / SIZE, SQUARE_COLUMNS = WIDTH * PER_WORD;
  static constexpr bool PAIRED = Scorer::SHORT_KEYS && BY_NETWORK && GROUPS == 1 && !Op::HASHED;
  static constexpr bool NEEDS_LOGITS = !PAIRED || Scorer::NEEDS_TOTAL || Op::SHARED_LOGITS;

  Floats logits[ceil_div(COLUMNS, SQUARE_COLUMNS) * SQUARE_COLUMNS], scores[K];
  std::conditional_t<PAIRED, PairSelection<E, K, Op::LOGITS>, Selection<E, K, Scorer::SHORT_KEYS, BY_NETWORK>> experts;
  Selection<GROUPS, TOP_GROUPS, false, GROUPS_BY_NETWORK> groups;

  INLINE void route(const Batch& batch, const float* bias, u32 first, int rows) {
    // Without groups the best logit is the first pick, and need not be searched for.
    constexpr bool MAX_IS_PICKED = !Scorer::RANKS_SCORES && !Op::HASHED && GROUPS == 1;
    Scorer scorer{batch};
    load(scorer, bias, first, rows);
    const auto prepare_softmax = [&](Floats row_max) {
      scorer.set_row_max(row_max);
      if constexpr (Scorer::NEEDS_TOTAL)
        scorer.set_total(sum<E>([&](int expert) { return scorer.term(logits[expert]); }));
    };
    if constexpr (Scorer::SOFTMAX && !MAX_IS_PICKED) prepare_softmax(row_maxima());

    if constexpr (Op::HASHED) {
      look_up(batch.hash, first, rows);
    } else {
      for (int expert = 0; expert < E && !PAIRED; expert++)
        experts.keys[expert] = scorer.key(logits[expert], splat(Scorer::RANKS_SCORES ? bias[expert] : 0));
      if constexpr (GROUPS > 1) drop_groups(rows);
      experts.select(rows);
    }

    if constexpr (Scorer::SOFTMAX && MAX_IS_PICKED) prepare_softmax(picked_logits(0));
    for (int rank = 0; rank < K; rank++) {
      const Ints ids = experts.ids[rank];
      if constexpr (Op::HASHED) scores[rank] = ids < 0 ? Floats{} : scorer.score(gather(logits, larger(ids, Ints{})));
      else scores[rank] = scorer.score(picked_logits(rank));
    }
    const Floats total = Op::RENORMALIZE ? sum<K>([&](int rank) { return scores[rank]; }) : Floats{};
    for (int rank = 0; rank < K; rank++) scores[rank] = scorer.weight(scores[rank], total);
    for (int column = E; column < COLUMNS; column++) logits[column] = scorer.shared_weight(logits[column]);
    store(batch, first, rows);
  }

 private:
  INLINE Floats picked_logits(int rank) const {
    if constexpr (PAIRED) return experts.values[rank];
    else return gather(logits, experts.ids[rank]);
  }

  INLINE Floats row_maxima() const {
    Floats row_max = splat(-LARGEST_FLOAT);
    for (int expert = 0; expert < E; expert++) row_max = larger(logits[expert], row_max);
    return row_max;
  }

  INLINE void look_up(const HashTable& hash, u32 first, int rows) {
    for (int rank = 0; rank < K; rank++) {
      experts.ids[rank] = Ints{};
      for (int row = 0; row < rows; row++) experts.ids[rank][row] = hash.expert(first + row, rank, E);
    }
  }

  // Ranks the experts of all but the best groups below any other.
  INLINE void drop_groups(int rows) {
    for (int group = 0; group < GROUPS; group++) {
      BestTwo best;
      for (int i = 0; i < GROUP_SIZE; i++) best.add(value_of(experts.keys[group * GROUP_SIZE + i]));
      groups.keys[group] = best.group_key<Op>();
    }
    groups.select(rows);
    const Ints last = groups.ids[TOP_GROUPS - 1], cutoff = gather(groups.keys, last);
    for (int group = 0; group < GROUPS; group++) {
      const Ints kept = (groups.keys[group] > cutoff) | ((groups.keys[group] == cutoff) & (group <= last));
      Ints* keys = experts.keys + group * GROUP_SIZE;
      for (int i = 0; i < GROUP_SIZE; i++) keys[i] = kept ? keys[i] : Ints{} + LOWEST_INT;
    }
  }

  // Short runs in float, added up with Kahan's correction: a plain sum of 65,536 terms would drift.
  template <int COUNT, class Term>
  static INLINE Floats sum(Term term) {
    Floats total = {}, excess = {};
    for (int start = 0; start < COUNT; start += 16) {
      Floats run = -excess;
      for (int i = start; i < at_most(COUNT, start + 16); i++) run += term(i);
      const Floats next = total + run;
      excess = magnitude(next) <= LARGEST_FLOAT ? next - total - run : Floats{};
      total = next;
    }
    return total;
  }

  // Lanes past the last row repeat it.
  INLINE void load(const Scorer& scorer, const float* bias, u32 first, int rows) {
    constexpr bool SECOND_PASS = Op::CAPPED || Op::BIAS_ON_LOGITS;  // then Scorer::logit is too long to unroll
    constexpr int LOADED_PAIRS = at_most(ceil_div(E, 2), WIDTH);
    constexpr int LOADED_LOGITS = NEEDS_LOGITS ? at_most(COLUMNS, SQUARE_COLUMNS) : 0;
    const Batch& batch = scorer.batch;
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
      if constexpr (PAIRED) {
        UNROLL for (int i = 0; i < LOADED_PAIRS; i++)
          if (!Op::SHARED_LOGITS || start < E) experts.set_keys(start + 2 * i, square[i]);
      }
      UNROLL for (int i = 0; i < LOADED_LOGITS; i++) {
        const Floats stored = decode<Op::LOGITS>(square[i / PER_WORD], i % PER_WORD);
        logits[start + i] = SECOND_PASS ? stored : scorer.logit(stored, Floats{});
      }
    }
    for (int column = 0; SECOND_PASS && column < COLUMNS; column++)
      logits[column] = scorer.logit(logits[column], splat(Op::BIAS_ON_LOGITS && column < E ? bias[column] : 0));
  }

  template <class Vector, int RUNS>
  static INLINE void transpose_ranks(const Vector* ranks, Words (&rows)[WIDTH][RUNS]) {
    for (int run = 0; run < RUNS; run++) {
      Array<Words, WIDTH> square;
      UNROLL for (int i = 0; i < WIDTH; i++) square[i] = (Words)ranks[at_most(K - 1, run * WIDTH + i)];
      transpose(square);
      UNROLL for (int row = 0; row < WIDTH; row++) rows[row][run] = square[row];
    }
  }

  INLINE void store(const Batch& batch, u32 first, int rows) const {
    // Whole rows are much quicker to store than single values.
    constexpr bool BY_ROWS = !Op::PLACED && 2 < K && K <= 64;
    Words weight_rows[WIDTH][BY_ROWS ? ceil_div(K, WIDTH) : 1], id_rows[WIDTH][BY_ROWS ? ceil_div(K, WIDTH) : 1];
    if constexpr (BY_ROWS) transpose_ranks(scores, weight_rows), transpose_ranks(experts.ids, id_rows);

    for (int row = 0; row < rows; row++) {
      const Destination out = batch.destination(first + row);
      const bool padded = batch.is_padding<Op>(first + row);
      if (BY_ROWS && !padded) {
        __builtin_memcpy(out.weights, weight_rows[row], K * 4);
        if (!out.wide_ids) __builtin_memcpy(out.ids, id_rows[row], K * 4);
        else for (int rank = 0; rank < K; rank++) reinterpret_cast<i64*>(out.ids)[rank] = experts.ids[rank][row];
        if (out.has_sources) for (int rank = 0; rank < K; rank++) out.sources[rank] = out.source + rank * out.tokens;
      } else {
        for (int rank = 0; rank < K; rank++) {
          const int id = place<Op>(batch, first + row, experts.ids[rank][row]);
          out.store(rank, id, scores[rank][row], padded);
          add_to_load<Op>(batch, id, padded, load_record_flag<Op>(batch));
        }
      }
      for (int shared = 0; shared < Op::SHARED; shared++) {
        const float weight = Op::SHARED_LOGITS ? logits[E + shared][row] : batch.shared_weight;
        out.store_shared<Op>(K + shared, first_shared_id<Op>(batch) + shared, weight, padded);
      }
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

template <class Op, bool BY_NETWORK, bool GROUPS_BY_NETWORK, class Args>
int route_on_cpu(const Args& args) {
  using Tile = routing::Tile<Op, BY_NETWORK, GROUPS_BY_NETWORK>;
  constexpr int TASK_ROWS = ceil_div(VALUES_PER_TASK, Op::EXPERTS * WIDTH) * WIDTH;
  constexpr int BIAS_BYTES = ceil_div(Op::EXPERTS, WIDTH) * sizeof(Floats);

  const auto run = [&](const Batch& batch) {
    const int tasks = ceil_div(batch.rows, TASK_ROWS), workers = at_most(args.threads, tasks);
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
  const Call<Op, Args> call(args, args.logits);
  return call.check(kDLCPU) && call.for_each_batch(run) ? 0 : -1;
}

}  // namespace routing
