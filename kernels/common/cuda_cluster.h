// Thread block clusters (sm_90 and later): blocks that run at once and can access each other's shared memory.
#pragma once
#include "common/base.h"

namespace cluster {

constexpr int MAX_SIZE = 8;  // on every such GPU. Sampling takes 16 where it can

INLINE int size() { return __clusterSizeInBlocks(); }
INLINE int rank() { return __clusterRelativeBlockRank(); }
// The size is a power of two. The compiler derives %clusterid through a float, which holds only 24 bits.
INLINE u32 index() { return blockIdx.x >> lowest_set_bit(u32(size())); }

// A split barrier: arrive, then wait. It releases only this block's writes to its own shared memory, which is much
// quicker than releasing all.
INLINE void arrive_release() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
#else
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}
// Arrives and releases nothing. It lets the other blocks exit, once this one has finished reading their memory.
INLINE void arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same shared variable in the block of that rank.
template <class T>
INLINE T* in_block(int rank, T* own) { return static_cast<T*>(__cluster_map_shared_rank(own, rank)); }

INLINE void sync_own_writes() { arrive_release(), wait(); }

// Counts the words that other blocks send to this one's shared memory. Neither side needs a fence, and a sender need
// not wait, so it is much quicker than a barrier. A mailbox serves once. It is opened before a barrier, which the
// senders pass too.
using Mailbox = u64;

INLINE u32 shared_address(const void* own) { return __cvta_generic_to_shared(own); }

INLINE void open(Mailbox& mailbox) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
               :
               : "r"(shared_address(&mailbox))
               : "memory");
}

// To the same word and mailbox in another block.
INLINE void send(int rank, Mailbox& mailbox, int* word, int value) {
  asm volatile(
      "{ .reg .u32 word, mailbox; mapa.shared::cluster.u32 word, %0, %2; mapa.shared::cluster.u32 mailbox, %1, %2;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [word], %3, [mailbox]; }"
      :
      : "r"(shared_address(word)), "r"(shared_address(&mailbox)), "r"(rank), "r"(value)
      : "memory");
}

// All threads of the cluster call it, with the number of words that their block is sent in all.
INLINE void deliver(Mailbox& mailbox, int words) {
  if (words == 0) return;
  const u32 address = shared_address(&mailbox);
  if (threadIdx.x == 0)
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(address), "r"(4 * words) : "memory");
  for (int done = 0; !done;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0; "
                 "selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address)
                 : "memory");
  }
}

}  // namespace cluster
