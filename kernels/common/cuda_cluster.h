// Thread block clusters (sm_90 and later): blocks that run at once and can access each other's shared memory.
#pragma once
#include "common/base.h"

namespace cluster {

constexpr int MAX_SIZE = 8;

INLINE int size() { return __clusterSizeInBlocks(); }
INLINE int rank() { return __clusterRelativeBlockRank(); }
// The size is a power of two. The compiler derives %clusterid through a float, which holds only 24 bits.
INLINE u32 index() { return blockIdx.x >> lowest_set_bit(u32(size())); }
INLINE void sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// A split barrier: arrive, then wait. It is much quicker than sync(), but releases only this block's writes to its
// own shared memory.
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

INLINE void atomic_max(int rank, int* own, int value) {
  asm volatile("{ .reg .u32 at; mapa.shared::cluster.u32 at, %0, %1; red.cluster.shared::cluster.max.s32 [at], %2; }"
               :
               : "r"(u32(__cvta_generic_to_shared(own))), "r"(rank), "r"(value)
               : "memory");
}

INLINE void sync_own_writes() { arrive_release(), wait(); }

}  // namespace cluster
