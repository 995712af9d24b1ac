// Clusters, for a GPU that has none: each is one block. cuda_cluster.h says what these do.
#pragma once
#include "common/base.h"

namespace cluster {

constexpr int MAX_SIZE = 1;

INLINE int size() { return 1; }
INLINE int rank() { return 0; }
INLINE u32 index() { return blockIdx.x; }
INLINE void arrive_release() { __syncthreads(); }
INLINE void arrive_relaxed() {}
INLINE void wait() {}
INLINE void sync_own_writes() { __syncthreads(); }

template <class T>
INLINE T* in_block(int, T* own) { return own; }

using Mailbox = u64;
INLINE void open(Mailbox&) {}
INLINE void send(int, Mailbox&, int*, int) {}
INLINE void deliver(Mailbox&, int) {}

}  // namespace cluster
