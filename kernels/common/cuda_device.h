// All that GPU kernels use of NVIDIA's hardware. hip_device.h has the same functions for AMD's.
#pragma once
#include "common/gpu_portable.h"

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
INLINE i64 smaller(i64 a, i64 b) { return min(a, b); }
INLINE float absolute(float x) { return fabsf(x); }
INLINE float saturate(float x) { return __saturatef(x); }  // from 0 to 1, and 0 for NaN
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
INLINE int smaller_given_larger(int larger, int a, int b) {
  asm("mad.lo.s32 %0, %0, %1, %2;" : "+r"(a) : "r"(gridDim.y), "r"(b));
  asm("mad.lo.s32 %0, %1, %2, %0;" : "+r"(a) : "r"(larger), "r"(-gridDim.y));
  return a;
}

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float exponential(float x) { return power_of_two(x * LOG2_E); }

INLINE float binary_logarithm(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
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
  return portable::to_bfloat16(bits_of(x), x == x);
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

// Two 16-bit floats in a word, with NaN turned into -inf and -0.0 into 0.0.
template <Dtype DTYPE>
INLINE u32 canonical_pair(u32 pair) {
#if __CUDA_ARCH__ >= 800
  constexpr bool BFLOAT = DTYPE == Dtype::bfloat16;
  constexpr u32 BOTH = 0x10001, LOWEST = negative_infinity_bits(DTYPE) * BOTH, ONE = (BFLOAT ? 0x3f80 : 0x3c00) * BOTH;
  if (BFLOAT) asm("max.bf16x2 %0, %0, %1; fma.rn.bf16x2 %0, %0, %2, %3;" : "+r"(pair) : "r"(LOWEST), "r"(ONE), "r"(0));
  else asm("max.f16x2 %0, %0, %1; fma.rn.f16x2 %0, %0, %2, %3;" : "+r"(pair) : "r"(LOWEST), "r"(ONE), "r"(0));
  return pair;
#else
  return portable::canonical_pair<DTYPE>(pair);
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

// Data that is read once, and so is not kept in L1.
INLINE void load_streaming(u32 (&words)[4], const char* address) {
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address));
}

INLINE void load_streaming(u32 (&words)[2], const char* address) {
  asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(address));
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

INLINE void load_vector_if(bool condition, u32 (&words)[2], const char* address) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %3, 0; @p ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(words[0]), "+r"(words[1])
               : "l"(address), "r"(int(condition)));
}

template <Dtype DTYPE>
INLINE void load_bits_if(bool condition, u32& bits, const char* address) {
#define LOAD(TYPE)                                                                    \
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p ld.global" TYPE " %0, [%1]; }" \
               : "+r"(bits)                                                           \
               : "l"(address), "r"(int(condition)))
  if constexpr (DTYPE == Dtype::float32) LOAD(".u32");
  else LOAD(".u16");
#undef LOAD
}

// A load that bypasses L1, and so may come before the wait for the previous kernel. It may then be out of date.
INLINE int peek_if(bool condition, const int* address, int otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p ld.relaxed.gpu.global.L1::no_allocate.s32 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(address), "r"(int(condition)));
  return otherwise;
}

// Brings memory into L2. That cache is never stale, so this may come before the wait for the previous kernel.
INLINE void prefetch(const char* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

// The same for a run of whole, aligned vectors. Older GPUs start no kernel early, and so gain nothing.
INLINE void prefetch_bytes(const char* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(address), "r"(bytes));
#endif
}

#if __CUDA_ARCH__ >= 800
// On the tensor cores, which only NVIDIA's layer offers: sums[16 x 8] += a[16 x 16] * b[8 x 16]^T, in 16-bit floats.
// The four lanes from 4 * r on hold rows r and r + 8 of a and of the sums, and row r of b. Each has four values of a
// row, two to a word, and lane l has the sums' columns 2 * (l % 4) and the next.
template <Dtype DTYPE>
INLINE void multiply_tiles(float (&sums)[2][2], const u32* a_upper, const u32* a_lower, const u32* b) {
#define MULTIPLY(TYPE)                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                       \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
      : "+f"(sums[0][0]), "+f"(sums[0][1]), "+f"(sums[1][0]), "+f"(sums[1][1])             \
      : "r"(a_upper[0]), "r"(a_lower[0]), "r"(a_upper[1]), "r"(a_lower[1]), "r"(b[0]), "r"(b[1]))
  if constexpr (DTYPE == Dtype::bfloat16) MULTIPLY("bf16");
  else MULTIPLY("f16");
#undef MULTIPLY
}
#endif

// As one predicated instruction; the compiler would make two.
INLINE u32 set_bit_if(bool condition, u32 bits, int bit) {
  asm("{ .reg .pred p; setp.ne.s32 p, %1, 0; @p or.b32 %0, %0, %2; }"
      : "+r"(bits)
      : "r"(int(condition)), "r"(1 << bit));
  return bits;
}

// 1 if a > b, else 0, unless a is 0.0 and b is -0.0. A NaN comes out of the subtraction positive, and gives 0.
// Counting these takes two pipes, where comparing and adding would both use one.
INLINE u32 is_above(float a, float b) { return u32(bits_of(b - a)) >> 31; }

// atomicAdd on a shared counter, for when few lanes take part. Given one address for all, the compiler would first
// add up the lanes, which takes longer. It cannot see that threadIdx.y is 0.
INLINE int reserve_slots(int* counter, int count) { return atomicAdd(counter + threadIdx.y, count); }

// With programmatic dependent launch a kernel starts while its predecessor still runs. Before this call it may write
// no global memory and trust none, and whatever it computes is free. The compiler would move the wait to the top, so
// the wait depends on `ready`: the values to compute first. If they are all zero, it does not wait.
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

// Stops the compiler from recomputing a value at each use, which it would do however long that takes.
INLINE void keep_in_register(int& value) { asm volatile("" : "+r"(value)); }
INLINE void keep_in_register(u32& value) { asm volatile("" : "+r"(value)); }
template <class T>
INLINE void keep_in_register(T*& global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
}

// Has a whole struct loaded by this point.
template <class T>
INLINE void keep_in_registers(T& value) {
  UNROLL for (int i = 0; i < sizeof(T) / sizeof(u64); i++) asm volatile("" : "+l"(reinterpret_cast<u64*>(&value)[i]));
}

template <class... Values>
INLINE void keep_in_vgprs(Values&...) {}  // see hip_device.h

// Shared memory beyond a block's default 48 KB, which its launch asks for.
template <class T>
INLINE T& extra_shared() {
  extern __shared__ uint4 extra_memory[];
  return *reinterpret_cast<T*>(extra_memory);
}

// Makes the compiler read memory again, rather than keep earlier loads in registers.
INLINE void compiler_barrier() { asm volatile("" ::: "memory"); }

// The compiler keeps all that it derives from the thread's index for later. In a kernel with few registers to spare
// that spills, unless the index looks new at each use.
#ifdef FEW_REGISTERS
struct ThreadIndex {
  u32 x;
};
INLINE ThreadIndex thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return {index};
}
#define threadIdx thread_index()
#endif

#include "common/cuda_wave.h"
#if __CUDA_ARCH__ >= 900
#include "common/cuda_cluster.h"
#else
#include "common/gpu_no_cluster.h"
#endif
