// Cluster-wide collectives on shared memory.
#pragma once
#include "common/base.h"

namespace cluster {

// The first block's copy of a shared word becomes `value`, once its mailbox is delivered and it has synchronised.
INLINE void send_to_first(Mailbox& mailbox, int* word, int value) {
  if (rank() == 0) *word = value;
  else send(0, mailbox, word, value);
}

// These two synchronise the cluster before and after, and leave the result in every block.
template <int THREADS>
INLINE void all_reduce_sum(u64* values, int count) {
  const int blocks = size();
  sync_own_writes();
  const int first = (wave::index() * blocks + rank()) * wave::SIZE + wave::lane();
  NO_UNROLL for (int i = first; i < count; i += blocks * THREADS) {
    u64 sum = 0;
    NO_UNROLL for (int start = 0; start < blocks; start += MAX_SIZE)
      UNROLL for (int j = 0; j < MAX_SIZE; j++) sum += j < blocks ? *in_block(start + j, values + i) : 0;
    NO_UNROLL for (int block = 0; block < blocks; block++) *in_block(block, values + i) = sum;
  }
  sync();
}

// Joins the blocks' lists, of `*count` items each, into `joined` if it has room. Returns their total length.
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
