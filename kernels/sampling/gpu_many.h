// The best k tokens in order, for a k above MAX_FEW. One launch selects them, into the ids of the output. A bitonic
// network then sorts them there, as keys, so no scratch memory is needed. gpu_host.h launches its steps.
#pragma once
#include "common/selection/gpu_select.h"
#include "sampling/gpu_ranking.h"

namespace sampling {

struct SelectedIds {
  char* data;
  i64 step;

  INLINE bool is_plain() const { return true; }
  INLINE u32 origin() const { return 0; }
  template <int N>
  INLINE void translate(Array<int, N>&) const {}
  INLINE SelectedIds from(int rank) const { return {data + rank * step, step}; }
  INLINE void store(int rank, int index) const { *reinterpret_cast<i64*>(data + rank * step) = index; }
};

template <Dtype DTYPE>
INLINE void select_many(const Batch& batch) {
  using Row = selection::Row<DTYPE, true>;
  __shared__ selection::Plan<Row> plan;
  const u32 row = cluster::index();
  if (threadIdx.x == 0)
    plan = plan.of(Row::of(batch.logits[row], batch.logit_step, batch.columns, batch.negate), batch.options[TOP_K].number);
  __syncthreads();
  await_previous_kernel(true);
  release_next_kernel_if(batch.release_early);
  selection::select(plan, SelectedIds{batch.ids.at(row), batch.ids.step});
}

// A thread's keys in one round: three steps of the network, between places that differ in `bit` and the two below.
// The first step of a stage pairs each place with its mirror image. So every step puts the better key first, and the
// places past k can be left out.
struct Round {
  static constexpr Key NO_KEY = LOWEST_INT * PER_VALUE;
  int low_bit, first, mirror;
  Array<Key, KEYS_PER_THREAD> keys;

  INLINE Round(int thread, int bit, int stage) : low_bit(larger(0, bit - 2)) {
    const int below = (1 << low_bit) - 1;
    first = (thread & ~below) * KEYS_PER_THREAD | (thread & below), mirror = bit == stage - 1 ? below | LOWEST_INT : 0;
  }

  INLINE int place(int i) const { return first ^ i << low_bit ^ (i & 4 ? mirror & ~LOWEST_INT : 0); }

  template <int BIT, int PARTNER = BIT>
  INLINE void step() {
    UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) {
      const Key a = keys[i], b = keys[i ^ PARTNER];
      if (!(i & BIT)) keys[i] = a < b ? b : a, keys[i ^ PARTNER] = a < b ? a : b;
    }
  }

  INLINE void merge() { mirror ? step<4, 7>() : step<4>(), step<2>(), step<1>(); }
  INLINE void sort_halves() { step<1>(), step<2, 3>(), step<1>(); }
};

// The row and the run of its places that a block takes.
struct Run {
  int k, start;
  u32 row;
  Matrix ids;

  INLINE explicit Run(const Batch& batch) : k(batch.options[TOP_K].number) {
    const int shift = larger(0, batch.sort.stages - RUN_BITS);
    row = blockIdx.x >> shift, start = blockIdx.x - (row << shift) << RUN_BITS, ids = row_of(batch.ids, row);
    await_previous_kernel(ids.data, start);
    release_next_kernel_if(batch.release_early);
  }

  INLINE Key& operator[](int place) const { return *reinterpret_cast<Key*>(ids.at(0, place)); }
  INLINE Key key_or_none(int place) const { return place < k ? (*this)[place] : Round::NO_KEY; }
};

// A round whose places lie in different runs.
INLINE void merge_across_runs(const Batch& batch) {
  const Run run(batch);
  Round round(run.start / KEYS_PER_THREAD + threadIdx.x, batch.sort.bit, batch.sort.stage);
  UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) round.keys[i] = run.key_or_none(round.place(i));
  round.merge();
  UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++)
    if (round.place(i) < run.k) run[round.place(i)] = round.keys[i];
}

// All the stages that fit a run, or the rest of a later one, in shared memory. The last stage writes the results.
template <Dtype DTYPE>
INLINE void sort_runs(const Batch& batch) {
  __shared__ Key swizzled[1 << RUN_BITS];  // against bank conflicts
  const auto key_at = [&](int place) -> Key& { return swizzled[place ^ (place >> 3 & 15)]; };
  const Run run(batch);
  if (run.start >= run.k) return;
  const auto row = Row<DTYPE, false, true>::of(batch, batch.logits[run.row]);
  const bool is_first = batch.sort.stage <= RUN_BITS;

  Array<Key, KEYS_PER_THREAD> own;
  const auto own_place = [](int i) -> int { return i * blockDim.x + threadIdx.x; };
  UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) {
    const int place = at_most(run.k - 1, run.start + own_place(i));
    own[i] = is_first && run.k == row.columns ? place : run[place];  // a whole row needs no selection
  }
  if (is_first) {
    Array<u32, KEYS_PER_THREAD> bits;
    UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) bits[i] = row.bits_at(own[i]);
    UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++)
      own[i] = token_key(key_of(without_nan(row.ranked(decode<DTYPE>(bits[i])))), own[i]);
  }
  UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) key_at(own_place(i)) = run.start + own_place(i) < run.k ? own[i] : Round::NO_KEY;

  NO_UNROLL for (int stage = is_first ? 3 : batch.sort.stage; stage <= batch.sort.stage; stage++) {
    NO_UNROLL for (int bit = at_most(RUN_BITS, stage) - 1; bit >= 0; bit -= 3) {
      Round round(threadIdx.x, bit, stage);
      __syncthreads();
      UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) round.keys[i] = key_at(round.place(i));
      if (stage == 3) round.sort_halves();
      round.merge();
      UNROLL for (int i = 0; i < KEYS_PER_THREAD; i++) key_at(round.place(i)) = round.keys[i];
    }
  }
  __syncthreads();
  const Matrix values = row_of(batch.values, run.row);
  NO_UNROLL for (int place = threadIdx.x; place < at_most(1 << RUN_BITS, run.k - run.start); place += blockDim.x) {
    if (batch.sort.stage < batch.sort.stages) run[run.start + place] = key_at(place);
    else store_ranked(row, run.ids, values, run.start + place, key_at(place));
  }
}

}  // namespace sampling
