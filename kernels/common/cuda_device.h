// All that GPU kernels use of CUDA itself: arithmetic, cross-lane instructions and launch ordering.
#pragma once
#include "common/base.h"

using Floats = float;  // code shared with the CPU works on vectors there
using Ints = int;

INLINE int bits_of(float x) { return __float_as_int(x); }
INLINE float float_from(int bits) { return __int_as_float(bits); }
INLINE double double_from(u64 bits) { return __longlong_as_double(bits); }
INLINE float splat(float x) { return x; }
INLINE int larger(int a, int b) { return max(a, b); }
INLINE i64 larger(i64 a, i64 b) { return max(a, b); }
INLINE float larger(float a, float b) { return fmaxf(a, b); }  // b if a is NaN
INLINE float smaller(float a, float b) { return fminf(a, b); }
INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
INLINE int lowest_set_bit(u32 bits) { return __ffs(bits) - 1; }
INLINE int lowest_set_bit(u64 bits) { return __ffsll(bits) - 1; }
INLINE int bit_count(u32 bits) { return __popc(bits); }
INLINE int bit_length(u32 bits) { return 32 - __clz(bits); }
INLINE int bit_length(u64 bits) { return 64 - __clzll(bits); }
INLINE u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }
INLINE float logarithm(float x) { return logf(x); }
INLINE float logarithm_of_1_plus(float x) { return log1pf(x); }

// The smaller of a and b, given the larger. Sorting saturates the pipe that min and max share, so this takes two
// multiply-adds on another. Their factor is a 1 that the compiler cannot see through: grids have one dimension.
INLINE int other_than(int larger, int a, int b) {
  asm("mad.lo.s32 %0, %0, %1, %2;" : "+r"(a) : "r"(gridDim.y), "r"(b));
  asm("mad.lo.s32 %0, %1, %2, %0;" : "+r"(a) : "r"(larger), "r"(-gridDim.y));
  return a;
}

INLINE float exponential(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}

INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float square_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float from_float16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

INLINE u16 to_float16(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

INLINE u16 to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const u32 bits = bits_of(x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
#endif
}

// (a & mask) | (b & ~mask) in one instruction; the compiler makes two of it when both are constants.
INLINE int blend_bits(int mask, int a, int b) {
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(a) : "r"(mask), "r"(a), "r"(b));
  return a;
}

// 1 if a < b, else 0, for numbers from 2^62 to 1.5 * 2^62. These order as doubles too, and on the GPUs that are quick
// at those the subtraction then takes one instruction, on a pipe of its own.
INLINE u32 is_below(u64 a, u64 b) {
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
  return u32(__double2hiint(double_from(a) - double_from(b))) >> 31;
#else
  return (a - b) >> 63;
#endif
}

// As one instruction, where nested conditionals would become branches.
INLINE int select(bool condition, int a, int b) {
  asm("{ .reg .pred p; setp.ne.s32 p, %1, 0; selp.b32 %0, %2, %3, p; }"
      : "=r"(a)
      : "r"(int(condition)), "r"(a), "r"(b));
  return a;
}

// list[START + index] for an index below COUNT, and some item of that range for any other. Registers cannot be indexed.
template <int START, int COUNT, int N>
INLINE int pick(const Array<int, N>& list, int index) {
  constexpr int HALF = ceil_power_of_two(COUNT) / 2;
  if constexpr (COUNT == 1) return list[START];
  else return select(index & HALF, pick<START + HALF, COUNT - HALF>(list, index), pick<START, HALF>(list, index));
}

// Two 16-bit floats in a word, with NaN turned into -inf and -0.0 into 0.0.
template <Dtype DTYPE>
INLINE u32 canonical_pair(u32 pair) {
  constexpr bool BFLOAT = DTYPE == Dtype::bfloat16;
  constexpr u32 BOTH = 0x10001, INF = BFLOAT ? 0x7f80 : 0x7c00, SIGN = 0x8000;
#if __CUDA_ARCH__ >= 800
  constexpr u32 LOWEST = (SIGN | INF) * BOTH, ONE = (BFLOAT ? 0x3f80 : 0x3c00) * BOTH;
  if (BFLOAT) asm("max.bf16x2 %0, %0, %1; fma.rn.bf16x2 %0, %0, %2, %3;" : "+r"(pair) : "r"(LOWEST), "r"(ONE), "r"(0));
  else asm("max.f16x2 %0, %0, %1; fma.rn.f16x2 %0, %0, %2, %3;" : "+r"(pair) : "r"(LOWEST), "r"(ONE), "r"(0));
  return pair;
#else
  const auto canonical = [](u32 half) { return (half & ~SIGN) > INF ? SIGN | INF : half == SIGN ? 0 : half; };
  return canonical(pair >> 16) << 16 | canonical(pair & 0xffff);
#endif
}

// Each half of the word filled with its sign bit.
INLINE u32 pair_signs(u32 pair) {
  asm("prmt.b32 %0, %0, 0, 0xbb99;" : "+r"(pair));
  return pair;
}

// Sixteen aligned bytes. The hint has L2 fetch their neighbours too, which speeds up rows that come from DRAM.
INLINE void load_vector(u32 (&words)[4], const char* address) {
#if __CUDA_ARCH__ >= 800
  asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address));
#else
  const uint4 vector = *reinterpret_cast<const uint4*>(address);
  words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
#endif
}

// As one predicated instruction, where the compiler would branch around each load. STREAMING data is not kept in L1.
template <bool STREAMING = true>
INLINE void load_vector_if(bool condition, u32 (&words)[4], const char* address) {
#define LOAD(HINT)                                                                                           \
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %5, 0; @p ld.global" HINT ".v4.u32 {%0, %1, %2, %3}, [%4]; }" \
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])                              \
               : "l"(address), "r"(int(condition)))
  if constexpr (STREAMING) LOAD(".L1::no_allocate");
  else LOAD("");
#undef LOAD
}

// As one predicated instruction; the compiler would make two.
INLINE u32 set_bit_if(bool condition, u32 bits, int bit) {
  asm("{ .reg .pred p; setp.ne.s32 p, %1, 0; @p or.b32 %0, %0, %2; }"
      : "+r"(bits)
      : "r"(int(condition)), "r"(1 << bit));
  return bits;
}

// 1 if a > b, else 0, unless a is 0.0 and b is -0.0. A NaN comes out of the subtraction positive, and gives 0.
// Counting these takes two pipes, where comparing and adding would queue for one.
INLINE u32 is_above(float a, float b) { return u32(bits_of(b - a)) >> 31; }

// atomicAdd on a shared counter, for when few lanes take part. Given one address for all, the compiler would first
// add up the lanes, which takes longer. It cannot see that threadIdx.y is 0.
INLINE int take_slots(int* counter, int count) { return atomicAdd(counter + threadIdx.y, count); }

// With programmatic dependent launch a kernel starts while its predecessor still runs. It may touch no global
// memory before this call, and whatever it computes before it is free. Left alone, the compiler would move the wait
// to the top; so the wait is made to depend on the values to have `ready`, which must not all be zero.
template <class... Values>
INLINE void await_previous_kernel(Values... ready) {
#if __CUDA_ARCH__ >= 900
  if ((u64(ready) | ...) != 0) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel on the stream start, if it was launched that way; it still waits for this one's results.
// The compiler moves this as early as the condition is known.
INLINE void release_next_kernel_if(bool condition) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p griddepcontrol.launch_dependents; }" : : "r"(int(condition)));
#endif
}

// Keeps a value in registers. The compiler would rather work it out again at each use, however long that takes.
INLINE void pin(int& value) { asm volatile("" : "+r"(value)); }
template <class T>
INLINE void pin(T*& global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
}

// Makes the compiler read memory again, rather than keep earlier loads in registers.
INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// A team is LANES neighbouring lanes, a power of two. All lanes of the wave must make these calls together.
namespace wave {

constexpr int SIZE = 32;

INLINE int lane() { return threadIdx.x % SIZE; }
INLINE int index() { return threadIdx.x / SIZE; }  // in the block
INLINE u32 lanes_below() { return (1u << lane()) - 1; }
INLINE void sync() { __syncwarp(); }  // orders the lanes' accesses to shared memory
INLINE bool any(bool condition) { return __any_sync(~0u, condition); }

template <class T>
INLINE T exchange(T value, int distance) { return __shfl_xor_sync(~0u, value, distance); }

template <int LANES, class T>
INLINE T team_read(T value, int lane) { return __shfl_sync(~0u, value, lane, LANES); }

// Bit i is the condition of the team's lane i.
template <int LANES>
INLINE u32 team_ballot(bool condition) {
  return __ballot_sync(~0u, condition) >> (threadIdx.x % SIZE & -LANES) & ~0u >> (SIZE - LANES);
}

template <int LANES>
INLINE int team_max(int value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (LANES == SIZE) return __reduce_max_sync(~0u, value);
  if constexpr (LANES == SIZE / 2) {  // two whole-wave reductions overlap, where four shuffles would not
    const bool upper = threadIdx.x & LANES;
    const int lower_max = __reduce_max_sync(~0u, upper ? LOWEST_INT : value);
    const int upper_max = __reduce_max_sync(~0u, upper ? value : LOWEST_INT);
    return upper ? upper_max : lower_max;
  }
#endif
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) value = max(value, exchange(value, distance));
  return value;
}

INLINE u32 largest(u32 value) { return team_max<SIZE>(value ^ LOWEST_INT) ^ LOWEST_INT; }

template <int LANES, class T>
INLINE T team_sum(T value) {
  UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) value += exchange(value, distance);
  return value;
}

#if __CUDA_ARCH__ >= 800
template <>
INLINE u32 team_sum<SIZE, u32>(u32 value) { return __reduce_add_sync(~0u, value); }
#endif

// The sum over the lanes below this one.
template <class T>
INLINE T sum_before(T value) {
  T before = 0;
  UNROLL for (int distance = 1; distance < SIZE; distance *= 2) {
    const T other = exchange(value, distance);
    if (lane() & distance) before += other;
    value += other;
  }
  return before;
}

}  // namespace wave

// The first number from `first` on that passes a test which, once passed, stays passed; `last` is taken to pass.
// The lanes of a wave call it together, and each tests a number.
template <class Test>
INLINE int first_passing(int first, int last, Test passes) {
  NO_UNROLL while (first < last) {
    const u32 span = u32(last) - u32(first), step = span / wave::SIZE + 1, offset = wave::lane() * step + step - 1;
    const u32 skipped = step * bit_count(wave::team_ballot<wave::SIZE>(offset < span && !passes(int(first + offset))));
    last = first + min(span, skipped + step - 1);
    first += skipped;
  }
  return first;
}

// Blocks that run at once and can reach each other's shared memory. Before sm_90 a cluster is one block.
namespace cluster {

constexpr int LARGEST = 8;

#if __CUDA_ARCH__ >= 900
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
#else
INLINE int size() { return 1; }
INLINE int rank() { return 0; }
INLINE u32 index() { return blockIdx.x; }
INLINE void sync() { __syncthreads(); }
INLINE void publish_own_writes() { __syncthreads(); }
INLINE void await_others() {}

template <class T>
INLINE T* in_block(int, T* own) { return own; }
INLINE void raise(int, int* own, int value) { atomicMax(own, value); }
#endif

INLINE void sync_own_writes() { publish_own_writes(), await_others(); }

}  // namespace cluster
