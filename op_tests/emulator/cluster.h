// Stands in for kernels/common/cuda_cluster.h, so that the kernels' paths for clusters run too.
#pragma once

namespace cluster {

constexpr int LARGEST = 8;

inline int size() { return emulator_place.cluster; }
inline int rank() { return emulator_place.block % size(); }
inline u32 index() { return emulator_place.block / size(); }
inline void publish_own_writes() { emulator_barrier(CLUSTER, true, false); }
inline void await_others() { emulator_barrier(CLUSTER, false, true); }
inline void sync_own_writes() { emulator_barrier(CLUSTER); }
inline void sync() { emulator_barrier(CLUSTER); }

template <class T>
inline T* in_block(int rank, T* own) { return static_cast<T*>(emulator_in_block(rank, own)); }
inline void raise(int rank, int* own, int value) { __atomic_fetch_max(in_block(rank, own), value, 0); }

}  // namespace cluster
