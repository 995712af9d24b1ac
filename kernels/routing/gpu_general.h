// The GPU router for any E, k and groups: a block a row, with no memory but its own shared memory.
// For a small k it ranks the few candidates above a cutoff. Otherwise it takes PAGE ranks at a time: it finds the last
// one's key by radix selection, gathers the keys down to that and sorts them.
#pragma once
#include "common/gpu_block.h"
#include "routing/gpu_row.h"

namespace routing {

// Calls visit(expert) for this thread's experts, with several loads in flight.
template <int EXPERTS, int THREADS, class Visit>
INLINE void for_own_experts(Visit visit) {
  constexpr int IN_FLIGHT = at_most(8, ceil_div(EXPERTS, THREADS));
  NO_UNROLL for (int first = 0; first < EXPERTS; first += IN_FLIGHT * THREADS) {
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const int expert = first + i * THREADS + threadIdx.x;
      if (EXPERTS % (IN_FLIGHT * THREADS) == 0 || expert < EXPERTS) visit(expert);
    }
  }
}

// Puts the ids of the K best in order, or returns false if there are more candidates than threads.
// In each wave K / WAVES of the lanes' maxima reach the cutoff, so at least K keys do.
template <int EXPERTS, int K, int THREADS, class KeyOf>
INLINE bool sieve(KeyOf key_of_expert, int* winners) {
  __shared__ u64 candidates[THREADS];
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  int own_max = LOWEST_INT, cutoff;
  for_own_experts<EXPERTS, THREADS>([&](int expert) { own_max = larger(own_max, key_of_expert(expert)); });
  UNROLL for (int round = 0; round < ceil_div(K, THREADS / wave::SIZE); round++) {
    cutoff = wave::team_max<wave::SIZE>(own_max);
    if (own_max == cutoff) own_max = LOWEST_INT;
  }
  cutoff = ~block::max<THREADS>(~cutoff);
  for_own_experts<EXPERTS, THREADS>([&](int expert) {
    const int key = key_of_expert(expert);
    if (key < cutoff) return;
    if (const int slot = reserve_slots(&count, 1); slot < THREADS) candidates[slot] = LongKey::make(key, expert);
  });
  __syncthreads();
  if (count > THREADS) return false;
  if (threadIdx.x < count) {
    int rank = 0;
    for (int other = 0; other < count; other++) rank += candidates[other] > candidates[threadIdx.x];
    if (rank < K) winners[rank] = LongKey::id(candidates[threadIdx.x]);
  }
  __syncthreads();
  return true;
}

// Bit g of the result is set if group g is among the best.
template <class Op, int THREADS>
INLINE const u32* best_groups(const Row<Op>& row) {
  constexpr int GROUPS = Op::GROUPS, SIZE = Op::EXPERTS / GROUPS, WORDS = ceil_div(GROUPS, 32);
  // Few groups get a wave each, and their keys are stored. Many are small, and their keys are made on each use.
  constexpr bool FEW = GROUPS <= 1024;
  __shared__ int stored_keys[FEW ? GROUPS : 1];
  __shared__ u32 kept[WORDS];

  const auto best_of = [&](int group, int first, int step) {
    BestTwo best;
    for (int expert = group * SIZE + first; expert < (group + 1) * SIZE; expert += step) {
      best.add(value_of(row.key_of_expert(expert)));
    }
    return best;
  };
  for (int group = wave::index(); FEW && group < GROUPS; group += THREADS / wave::SIZE) {
    const BestTwo best = across_team<wave::SIZE>(best_of(group, wave::lane(), wave::SIZE));
    if (wave::lane() == 0) stored_keys[group] = best.group_key<Op>();
  }
  const auto key_of_group = [&](int group) {
    return LongKey::make(FEW ? stored_keys[group] : best_of(group, 0, 1).template group_key<Op>(), group);
  };
  for (int word = threadIdx.x; word < WORDS; word += THREADS) kept[word] = 0;
  const u64 cutoff = block::radix_select<THREADS, LongKey::BITS>(GROUPS, Op::TOP_GROUPS, key_of_group);
  for (int group = threadIdx.x; group < GROUPS; group += THREADS) {
    if (key_of_group(group) >= cutoff) atomicOr(&kept[group / 32], 1u << group % 32);
  }
  __syncthreads();
  return kept;
}

// Calls take(rank, id) for each of the K best, on thread rank % THREADS.
template <class Op, int THREADS, class Take>
INLINE void for_each_winner(const Row<Op>& row, Take take) {
  constexpr int E = Op::EXPERTS, K = Op::K, PAGE = at_most(4096, ceil_power_of_two(K));
  __shared__ u64 page[PAGE];
  __shared__ int gathered;
  const int thread = threadIdx.x;

  const u32* kept = nullptr;
  if constexpr (Op::GROUPS > 1) kept = best_groups<Op, THREADS>(row);
  const auto short_key = [&](int expert) {
    const int group = expert / (E / Op::GROUPS);
    const bool eligible = Op::GROUPS == 1 || kept[group / 32] >> group % 32 & 1;
    return eligible ? row.key_of_expert(expert) : LOWEST_INT;
  };
  if constexpr (K <= THREADS / 4) {
    __shared__ int winners[K];
    if (sieve<E, K, THREADS>(short_key, winners)) {
      if (thread < K) take(thread, winners[thread]);
      return;
    }
  }

  const auto key_of_expert = [&](int expert) { return LongKey::make(short_key(expert), expert); };
  u64 limit = ~0ull;
  for (int done = 0; done < K; done += PAGE) {
    const int count = at_most(PAGE, K - done);
    if (thread == 0) gathered = 0;
    for (int i = count + thread; i < PAGE; i += THREADS) page[i] = 0;
    const u64 cutoff = block::radix_select<THREADS, LongKey::BITS>(E, done + count, key_of_expert);
    for (int expert = thread; expert < E; expert += THREADS) {
      const u64 key = key_of_expert(expert);
      if (cutoff <= key && key < limit) page[atomicAdd(&gathered, 1)] = key;
    }
    block::sort<THREADS>(page);
    for (int i = thread; i < count; i += THREADS) take(done + i, LongKey::id(page[i]));
    __syncthreads();
    limit = cutoff;
  }
}

template <class Op, int THREADS>
INLINE void route_general(const Batch& batch) {
  constexpr int E = Op::EXPERTS, K = Op::K;
  const int thread = threadIdx.x;
  Row<Op> row(batch, batch.logits[blockIdx.x]);
  await_previous_kernel(row.values);
  release_next_kernel_if(batch.release_early);

  if constexpr (Scorer<Op>::SOFTMAX) {
    float own_max = -LARGEST_FLOAT;
    for_own_experts<E, THREADS>([&](int expert) { own_max = larger(row.logit_of(expert), own_max); });
    row.set_row_max(value_of(block::max<THREADS>(key_of(own_max))));
  }
  if constexpr (Scorer<Op>::NEEDS_TOTAL) {
    double total = 0;  // a float would drift over a thread's hundreds of terms
    for_own_experts<E, THREADS>([&](int expert) { total += row.term(row.logit_of(expert)); });
    row.set_total(block::sum<THREADS>(total));
  }

  // The output holds the scores until their sum is known.
  const bool padded = batch.is_padding<Op>(blockIdx.x);
  const Destination out = batch.destination(blockIdx.x);
  double own_sum = 0;
  const auto take = [&](int rank, int id) {
    const float score = row.score_of(id);
    own_sum += score;
    const int placed = place<Op>(batch, blockIdx.x, id);
    out.store(rank, placed, score, padded);
    add_to_load<Op>(batch, placed, padded, load_record_flag<Op>(batch));
  };
  if constexpr (Op::HASHED) {
    for (int rank = thread; rank < K; rank += THREADS) take(rank, batch.hash.expert(blockIdx.x, rank, E));
  } else {
    for_each_winner<Op, THREADS>(row, take);
  }
  const float sum = Op::RENORMALIZE ? block::sum<THREADS>(own_sum) : 0.0f;
  if (!(padded && batch.zero_padded_weights)) {
    for (int rank = thread; rank < K; rank += THREADS) out.weights[rank] = row.weight(out.weights[rank], sum);
  }
  row.store_shared_experts(batch.destination(blockIdx.x, thread), thread, THREADS, padded);
}

}  // namespace routing
