// Blocks that run at once and can reach each other's shared memory. They came with sm_90.
#pragma once
#include "common/base.h"

namespace cluster {

constexpr int LARGEST = 8;

INLINE int size() { return __clusterSizeInBlocks(); }
INLINE int rank() { return __clusterRelativeBlockRank(); }
// The size is a power of two. The compiler derives %clusterid through a float, which holds only 24 bits.
INLINE u32 index() { return blockIdx.x >> lowest_set_bit(u32(size())); }
INLINE void sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The halves of a much quicker sync, which is enough if each block has written only its own shared memory.
INLINE void publish_own_writes() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
#else
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}
// In its place, once this block has all that it will read of the others' memory.
INLINE void let_others_leave() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void await_others() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

template <class T>
INLINE T* in_block(int rank, T* own) { return static_cast<T*>(__cluster_map_shared_rank(own, rank)); }

// An atomic maximum.
INLINE void raise(int rank, int* own, int value) {
  asm volatile("{ .reg .u32 at; mapa.shared::cluster.u32 at, %0, %1; red.cluster.shared::cluster.max.s32 [at], %2; }"
               :
               : "r"(u32(__cvta_generic_to_shared(own))), "r"(rank), "r"(value)
               : "memory");
}

INLINE void sync_own_writes() { publish_own_writes(), await_others(); }

}  // namespace cluster
