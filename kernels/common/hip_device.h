// All that GPU kernels use of AMD's hardware. cuda_device.h says what each function does, where its name does not.
#pragma once
#include "common/gpu_portable.h"
#include "common/hip_language.h"

using Floats = float;
using Ints = int;

INLINE int bits_of(float x) { return __builtin_bit_cast(int, x); }
INLINE float float_from(int bits) { return __builtin_bit_cast(float, bits); }
INLINE double double_from(u64 bits) { return __builtin_bit_cast(double, bits); }
INLINE float splat(float x) { return x; }
INLINE int larger(int a, int b) { return max(a, b); }
INLINE i64 larger(i64 a, i64 b) { return max(a, b); }
// A maximum passes over a quiet NaN, but returns a signalling one. The compiler drops this where there can be none.
INLINE float quiet(float x) { return __builtin_canonicalizef(x); }
INLINE float larger(float a, float b) { return __builtin_fmaxf(quiet(a), quiet(b)); }
INLINE float smaller(float a, float b) { return __builtin_fminf(quiet(a), quiet(b)); }
INLINE i64 smaller(i64 a, i64 b) { return min(a, b); }
INLINE float absolute(float x) { return __builtin_fabsf(x); }
INLINE float saturate(float x) { return smaller(larger(x, 0.0f), 1.0f); }
INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE int lowest_set_bit(u32 bits) { return bits ? __builtin_ctz(bits) : -1; }
INLINE int lowest_set_bit(u64 bits) { return bits ? __builtin_ctzll(bits) : -1; }
INLINE int bit_count(u32 bits) { return __builtin_popcount(bits); }
INLINE int bit_count(u64 bits) { return __builtin_popcountll(bits); }
INLINE int bit_length(u32 bits) { return bits ? 32 - __builtin_clz(bits) : 0; }
INLINE int bit_length(u64 bits) { return bits ? 64 - __builtin_clzll(bits) : 0; }
INLINE u64 high_product(u64 a, u64 b) { return __uint128_t(a) * b >> 64; }

// These flush subnormals, as on NVIDIA.
INLINE float power_of_two(float x) { return __builtin_amdgcn_exp2f(x); }
INLINE float exponential(float x) { return power_of_two(x * LOG2_E); }
INLINE float binary_logarithm(float x) { return __builtin_amdgcn_logf(x); }
INLINE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
INLINE float square_root(float x) { return __builtin_amdgcn_sqrtf(x); }

INLINE float logarithm(float x) { return __builtin_logf(x); }
// The quotient makes up for the rounding of the sum.
INLINE float logarithm_of_1_plus(float x) {
  const float sum = 1.0f + x;
  return sum == 1.0f ? x : logarithm(sum) * (x / (sum - 1.0f));
}

INLINE float from_float16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
INLINE u16 to_float16(float x) { return __builtin_bit_cast(u16, _Float16(x)); }
INLINE u16 to_bfloat16(float x) { return portable::to_bfloat16(bits_of(x), x == x); }
using portable::canonical_pair;
INLINE u32 pair_signs(u32 pair) { return (pair >> 15 & 0x10001) * 0xffff; }

INLINE int smaller_given_larger(int, int a, int b) { return min(a, b); }
INLINE int blend_bits(int mask, int a, int b) { return (a & mask) | (b & ~mask); }
INLINE u32 is_below(u64 a, u64 b) { return a < b; }
INLINE u32 is_above(float a, float b) { return a > b; }
INLINE int select(bool condition, int a, int b) { return condition ? a : b; }
INLINE u32 set_bit_if(bool condition, u32 bits, int bit) { return bits | u32(condition) << bit; }
INLINE int reserve_slots(int* counter, int count) { return atomicAdd(counter, count); }

template <int N>
INLINE void load_vector(u32 (&words)[N], const char* address) {
  struct alignas(4 * N) Vector { u32 words[N]; };
  const Vector vector = *reinterpret_cast<const Vector*>(address);
  UNROLL for (int i = 0; i < N; i++) words[i] = vector.words[i];
}

template <int N>
INLINE void load_streaming(u32 (&words)[N], const char* address) { load_vector(words, address); }

template <bool STREAMING = true, int N>
INLINE void load_vector_if(bool condition, u32 (&words)[N], const char* address) {
  if (condition) load_vector(words, address);
}

template <Dtype DTYPE>
INLINE void load_bits_if(bool condition, u32& bits, const char* address) {
  if (condition) bits = load_bits<DTYPE>(address);
}

INLINE int peek_if(bool condition, const int* address, int otherwise) { return condition ? *address : otherwise; }

// Moves wave-uniform values to vector registers, where the scalar ones would not hold all that is derived from them.
// It is volatile, so that what is derived is not hoisted out of a loop either.
template <class... Values>
INLINE void keep_in_vgprs(Values&... values) {
  ([](auto& value) { asm volatile("" : "+v"(value)); }(values), ...);
}

template <class T>
INLINE T& extra_shared() {
  __shared__ T memory;
  return memory;
}

INLINE void compiler_barrier() { asm volatile("" ::: "memory"); }

// A kernel starts once its predecessor has ended, so these have nothing to do.
template <class... Values>
INLINE void await_previous_kernel(Values...) {}
INLINE void release_next_kernel_if(bool) {}
INLINE void prefetch(const char*) {}
INLINE void prefetch_bytes(const char*, u32) {}
template <class T>
INLINE void keep_in_register(T&) {}
template <class T>
INLINE void keep_in_registers(T&) {}

#include "common/gpu_no_cluster.h"
#include "common/hip_wave.h"
