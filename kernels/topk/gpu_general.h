// The GPU router for any E and k: a block a row, with no memory but its own shared memory.
// It finds the key of the next PAGE-th rank by radix selection, gathers the keys down to it and sorts them.
#pragma once
#include "common/gpu_block.h"
#include "common/gpu_load.h"
#include "topk/scores.h"

template <class Op, int THREADS>
INLINE void route_general(const Batch& batch) {
  using Scorer = ::Scorer<Op>;
  constexpr int E = Op::EXPERTS, K = Op::K, PAGE = at_most(4096, ceil_power_of_two(K));
  constexpr int ID_BITS = 16, ID_MASK = (1 << ID_BITS) - 1, KEY_BITS = 32 + ID_BITS;
  __shared__ u64 page[PAGE];
  __shared__ int gathered;

  const int thread = threadIdx.x;
  const u32 row = blockIdx.x;
  const auto logit_of = [&](int expert) {
    return without_nan(load_float<Op::LOGITS>(batch.logits[row] + expert * batch.logit_step));
  };
  await_previous_kernel(batch.logits[row]);
  release_next_kernel_if(batch.release_early);

  Scorer scorer;
  if constexpr (Scorer::SOFTMAX) {
    int peak = LOWEST_INT;
    for (int expert = thread; expert < E; expert += THREADS) peak = larger(peak, key_of(logit_of(expert)));
    scorer.set_peak(value_of(block::max<THREADS>(peak)));
  }
  if constexpr (Scorer::NEEDS_TOTAL) {
    double total = 0;  // a float would drift over a thread's hundreds of terms
    for (int expert = thread; expert < E; expert += THREADS) total += scorer.term(logit_of(expert));
    scorer.set_total(block::sum<THREADS>(float(total)));
  }
  const auto key_of_expert = [&](int expert) {
    const float bias = Scorer::BIASED ? load_float<Op::BIAS>(batch.bias + expert * batch.bias_step) : 0.0f;
    return u64(u32(scorer.key(logit_of(expert), bias) ^ LOWEST_INT)) << ID_BITS | (expert ^ ID_MASK);
  };

  const bool padded = is_set(batch.padding[row]);
  const Destination out = batch.destination(row);
  double sum = 0;
  u64 ceiling = ~0ull;
  for (int done = 0; done < K; done += PAGE) {
    const int count = at_most(PAGE, K - done);
    if (thread == 0) gathered = 0;
    for (int i = count + thread; i < PAGE; i += THREADS) page[i] = 0;
    const u64 floor = block::threshold<THREADS, KEY_BITS>(E, done + count, key_of_expert);
    for (int expert = thread; expert < E; expert += THREADS) {
      const u64 key = key_of_expert(expert);
      if (floor <= key && key < ceiling) page[atomicAdd(&gathered, 1)] = key;
    }
    block::sort<THREADS>(page);
    for (int i = thread; i < count; i += THREADS) {
      const int id = ~page[i] & ID_MASK;
      const float score = scorer.score(logit_of(id));
      sum += score;
      out.store(done + i, id, Op::RENORMALIZE ? score : score * batch.scale, padded);
    }
    __syncthreads();
    ceiling = floor;
  }
  if constexpr (Op::RENORMALIZE) {
    const float factor = normalizer(block::sum<THREADS>(float(sum)));
    if (!(padded && batch.zero_padded_weights)) {
      for (int rank = thread; rank < K; rank += THREADS) out.weights[rank] = out.weights[rank] * factor * batch.scale;
    }
  }
  for (int shared = thread; shared < Op::SHARED; shared += THREADS) {
    out.weights[K + shared] = sigmoid(logit_of(E + shared));
  }
}
