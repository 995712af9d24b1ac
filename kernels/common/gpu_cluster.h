// Cluster-wide collectives on shared memory.
#pragma once
#include "common/base.h"

// The blocks that cooperate on a step: a whole cluster, or one block.
struct BlockGroup {
  int blocks, rank;

  static INLINE BlockGroup whole_cluster() { return {cluster::size(), cluster::rank()}; }
  static INLINE BlockGroup single_block() { return {1, 0}; }
  // Waves alternate between the blocks, so that a short job is spread over all, and leaves the last waves idle.
  INLINE int wave() const { return wave::uniform_index() * blocks + rank; }
  INLINE void sync_own_writes() const { blocks > 1 ? cluster::sync_own_writes() : __syncthreads(); }
};

namespace cluster {

// The first block's copy of a shared word becomes `value`, once its mailbox is delivered and it has synchronised.
INLINE void send_to_first(Mailbox& mailbox, int* word, int value) {
  if (rank() == 0) *word = value;
  else send(0, mailbox, word, value);
}

// Sums the blocks' `values` into each. A block adds up its share in `scratch`, and then fetches the others' shares:
// writing to them would need a much slower barrier. The caller must wait() before it writes to `scratch`, or exits.
template <int THREADS, int COUNT>
INLINE void all_reduce_sum(u64* values, u64* scratch) {
  const int blocks = size();
  sync_own_writes();
  const int first = (wave::index() * blocks + rank()) * wave::SIZE + wave::lane();
  NO_UNROLL for (int i = first; i < COUNT; i += blocks * THREADS) {
    u64 sum = 0;
    NO_UNROLL for (int start = 0; start < blocks; start += MAX_SIZE)
      UNROLL for (int j = 0; j < MAX_SIZE; j++) sum += j < blocks ? *in_block(start + j, values + i) : 0;
    scratch[i] = sum;
  }
  sync_own_writes();
  static_assert(COUNT % THREADS == 0 && THREADS >= 2 * MAX_SIZE * wave::SIZE);
  const u64* share = in_block(wave::index() & (blocks - 1), scratch);
  Array<u64, COUNT / THREADS> sums;
  UNROLL for (int i = 0; i < COUNT / THREADS; i++) sums[i] = share[i * THREADS + threadIdx.x];
  UNROLL for (int i = 0; i < COUNT / THREADS; i++) values[i * THREADS + threadIdx.x] = sums[i];
  arrive_release();
  __syncthreads();
}

// Joins the blocks' lists, of `*count` items each, into every block's `joined` if it has room. Returns their total
// length, and synchronises the cluster before and after.
template <int THREADS, class T>
INLINE int concatenate(T* own, int* count, T* joined, int room) {
  const int blocks = size(), shift = lowest_set_bit(u32(blocks)), lane = wave::lane();
  const int source = wave::index() & (blocks - 1), part = wave::index() >> shift;
  sync_own_writes();
  const u32 length = lane < blocks ? *in_block(lane, count) : 0;
  const int start = wave::team_sum<wave::SIZE>(lane < source ? length : 0);
  const int total = wave::team_sum<wave::SIZE>(length);
  const int source_length = wave::team_shuffle<wave::SIZE>(total <= room ? length : 0, source);
  NO_UNROLL for (int i = part * wave::SIZE + lane; i < source_length; i += THREADS >> shift)
    joined[start + i] = *in_block(source, own + i);
  sync_own_writes();
  return total;
}

}  // namespace cluster
