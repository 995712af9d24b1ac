// The best k tokens in order, for a k above MAX_FEW. One launch selects them into the output's ids, and a second sorts
// them there in runs. A bitonic network then merges any more than one, in place. gpu_host.h launches the steps.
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
  const u32 number = cluster::index();
  const Row row = Row::of(batch.logits[number], batch.logit_step, batch.columns, batch.negate);
  if (threadIdx.x == 0) plan = plan.of(row, batch.options[TOP_K].number, false);
  __syncthreads();
  await_previous_kernel(true);
  release_next_kernel_if(batch.release_early);
  selection::select(plan, SelectedIds{batch.ids.at(number), batch.ids.step});
}

// A block's 2^BITS places of a row's ids, which hold keys between the launches.
template <Dtype DTYPE, int BITS>
struct Places {
  static constexpr Key NO_KEY = LOWEST_INT * PER_VALUE;
  const Batch& batch;
  const int k = batch.options[TOP_K].number, shift = larger(0, batch.sort.stages - BITS);
  const u32 number = blockIdx.x >> shift;
  const int start = (blockIdx.x - (number << shift)) << BITS, count = at_most(1 << BITS, k - start);
  const Row<DTYPE, false, true> row = row.of(batch, batch.logits[number]);
  const Matrix ids = row_of(batch.ids, number);

  INLINE explicit Places(const Batch& batch) : batch(batch) {
    await_previous_kernel(ids.data, start);
    release_next_kernel_if(batch.release_early);
  }

  INLINE Key& operator[](int place) const { return *reinterpret_cast<Key*>(ids.at(0, place)); }
  INLINE Key key_or_none(int place) const { return place < k ? (*this)[place] : NO_KEY; }

  // The last stage writes the results.
  template <class KeyAt>
  INLINE void store(KeyAt key_at) const {
    const Matrix values = row_of(batch.values, number);
    NO_UNROLL for (int i = threadIdx.x; i < count; i += blockDim.x) {
      if (batch.sort.stage < batch.sort.stages) (*this)[start + i] = key_at(i);
      else store_ranked(row, ids, values, start + i, key_at(i));
    }
  }
};

template <Dtype DTYPE>
INLINE void sort_runs(const Batch& batch) {
  constexpr int PER_THREAD = (1 << RUN_BITS) / THREADS;
  const Places<DTYPE, RUN_BITS> run(batch);
  if (run.count <= 0) return;
  Array<int, PER_THREAD> indices;
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    const int place = run.start + at_most(run.count - 1, i * THREADS + threadIdx.x);
    indices[i] = run.k == batch.columns ? place : run[place];  // a whole row needs no selection
  }
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    const float x = without_nan(run.row.ranked(decode<DTYPE>(run.row.bits_at(indices[i]))));
    shared.list.keys[i * THREADS + threadIdx.x] = token_key(key_of(x), indices[i]);
  }
  __syncthreads();
  sort_list(run.count, {LOWEST_KEY, highest_with(key_of(-float_from(NEGATIVE_INFINITY_BITS)))});
  run.store([](int i) { return shared.list.keys[i]; });
}

// A thread's keys in three steps of the network, between places that differ in `bit` and the two below it.
// The first step of a stage pairs each place with its mirror image. So every step puts the better key first, and the
// places past k can be left out.
struct Round {
  const int low_bit, first;
  const bool mirrors;
  Array<Key, MERGED_PER_THREAD> keys;

  INLINE Round(int thread, int bit, int stage)
      : low_bit(larger(0, bit - 2)),
        first((thread >> low_bit << (low_bit + 3)) + (thread & (1 << low_bit) - 1)),
        mirrors(bit == stage - 1) {}

  INLINE int place(int i) const { return first ^ i << low_bit ^ (i & 4 && mirrors ? (4 << low_bit) - 1 : 0); }

  // Mirrored keys are loaded backwards, and so are put in the opposite order.
  INLINE void merge() {
    UNROLL for (int distance = 4; distance > 0; distance /= 2) {
      UNROLL for (int i = 0; i < MERGED_PER_THREAD; i++) {
        const Key a = keys[i], b = keys[i ^ distance];
        const bool swaps = (a < b) != (i & 4 && mirrors);
        if (!(i & distance)) keys[i] = swaps ? b : a, keys[i ^ distance] = swaps ? a : b;
      }
    }
  }
};

// One round, whose places lie farther apart than a block's.
template <Dtype DTYPE>
INLINE void merge_across_blocks(const Batch& batch) {
  const Places<DTYPE, MERGE_BITS> places(batch);
  Round round(places.start / MERGED_PER_THREAD + threadIdx.x, batch.sort.bit, batch.sort.stage);
  UNROLL for (int i = 0; i < MERGED_PER_THREAD; i++) round.keys[i] = places.key_or_none(round.place(i));
  round.merge();
  UNROLL for (int i = 0; i < MERGED_PER_THREAD; i++)
    if (round.place(i) < places.k) places[round.place(i)] = round.keys[i];
}

// The stages that fit a block, or the rest of a later one.
template <Dtype DTYPE>
INLINE void merge_in_block(const Batch& batch) {
  __shared__ Key swizzled[1 << MERGE_BITS];  // against bank conflicts
  const auto key_at = [&](int place) -> Key& { return swizzled[place ^ (place >> 3 & 15)]; };
  const Places<DTYPE, MERGE_BITS> places(batch);
  if (places.count <= 0) return;
  Array<Key, MERGED_PER_THREAD> own;
  UNROLL for (int i = 0; i < MERGED_PER_THREAD; i++)
    own[i] = places.key_or_none(places.start + i * blockDim.x + threadIdx.x);
  UNROLL for (int i = 0; i < MERGED_PER_THREAD; i++) key_at(i * blockDim.x + threadIdx.x) = own[i];

  const int last = batch.sort.stage;
  NO_UNROLL for (int stage = last <= MERGE_BITS ? RUN_BITS + 1 : last; stage <= last; stage++) {
    NO_UNROLL for (int bit = at_most(MERGE_BITS, stage) - 1; bit >= 0; bit -= 3) {
      Round round(threadIdx.x, bit, stage);
      __syncthreads();
      UNROLL for (int i = 0; i < MERGED_PER_THREAD; i++) round.keys[i] = key_at(round.place(i));
      round.merge();
      UNROLL for (int i = 0; i < MERGED_PER_THREAD; i++) key_at(round.place(i)) = round.keys[i];
    }
  }
  __syncthreads();
  places.store(key_at);
}

}  // namespace sampling
