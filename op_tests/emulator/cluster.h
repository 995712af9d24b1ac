// Stands in for kernels/common/cuda_cluster.h and the tensor cores, so that the kernels' paths for sm_90 run too.
#pragma once

namespace cluster {

constexpr int MAX_SIZE = 8;

inline int size() { return emulator_place.cluster; }
inline int rank() { return emulator_place.block % size(); }
inline u32 index() { return emulator_place.block / size(); }
inline void arrive_release() { emulator_barrier(CLUSTER, true, false); }
inline void arrive_relaxed() { arrive_release(); }
inline void wait() { emulator_barrier(CLUSTER, false, true); }
inline void sync_own_writes() { emulator_barrier(CLUSTER); }

template <class T>
inline T* in_block(int rank, T* own) { return static_cast<T*>(emulator_in_block(rank, own)); }

using Mailbox = u64;  // the words that it has got
inline void open(Mailbox& mailbox) { mailbox = 0; }
inline void send(int rank, Mailbox& mailbox, int* word, int value) {
  if (rank == cluster::rank()) emulator_fault("a block sent a word to itself");
  *in_block(rank, word) = value, ++*in_block(rank, &mailbox);
}
inline void deliver(Mailbox& mailbox, int words) {
  if (size() > 1) emulator_barrier(CLUSTER, true, words > 0);
  if (words && mailbox != words) emulator_fault("a mailbox got another number of words than it waited for");
}

}  // namespace cluster

template <Dtype DTYPE>
float half_of(u32 word, int half) {
  const u16 bits = word >> 16 * half;
  return DTYPE == Dtype::float16 ? __builtin_bit_cast(_Float16, bits) : __builtin_bit_cast(float, u32(bits) << 16);
}

// mma.m16n8k16, as cuda_device.h describes it.
template <Dtype DTYPE>
void multiply_tiles(float (&sums)[2][2], const u32* a_upper, const u32* a_lower, const u32* b) {
  const int lane = own_lane();
  for (int word = 0; word < 2; word++) {
    const u32 own[] = {a_upper[word], a_lower[word], b[word]};
    int all[3][32];
    for (int i = 0; i < 3; i++) __builtin_memcpy(all[i], emulator_meet(own[i]), sizeof all[i]);
    for (int i = 0; i < 32; i++) {
      const int row = i & 1, column = i >> 1 & 1, half = i >> 2 & 1, holder = i >> 3;
      const float left = half_of<DTYPE>(all[row][lane / 4 * 4 + holder], half);
      sums[row][column] += left * half_of<DTYPE>(all[2][(lane % 4 * 2 + column) * 4 + holder], half);
    }
  }
}
