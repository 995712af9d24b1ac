// Types and helpers for every backend. Device code has no standard library, so none is used here.
#pragma once

#if defined(__HIP__)
#define INLINE __attribute__((device, always_inline)) inline
#define NO_INLINE INLINE  // a call would need a stack, in scratch memory
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define INLINE __device__ __forceinline__
#define NO_INLINE __device__ __noinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#else
#define INLINE inline __attribute__((always_inline))
#define NO_INLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 1024")
#define NO_UNROLL _Pragma("GCC unroll 1")
#endif

using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

enum class Dtype { none, float32, float16, bfloat16 };

constexpr float LARGEST_FLOAT = 0x1.fffffep127f;
constexpr float SMALLEST_NORMAL_FLOAT = 0x1p-126f;
constexpr float LOG2_E = 1.44269504f;
constexpr int LARGEST_INT = 0x7fffffff, LOWEST_INT = -LARGEST_INT - 1;
constexpr int NEGATIVE_INFINITY_BITS = -0x800000;

INLINE constexpr int size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }
INLINE constexpr u32 negative_infinity_bits(Dtype dtype) {
  return dtype == Dtype::float32 ? NEGATIVE_INFINITY_BITS : dtype == Dtype::bfloat16 ? 0xff80 : 0xfc00;
}
INLINE constexpr int at_most(int limit, int n) { return n < limit ? n : limit; }
INLINE constexpr int ceil_div(int n, int divisor) { return (n + divisor - 1) / divisor; }
INLINE constexpr int ceil_log2(int n) {
  int bits = 0;
  while (1 << bits < n) bits++;
  return bits;
}
INLINE constexpr int ceil_power_of_two(int n) { return 1 << ceil_log2(n); }

template <Dtype DTYPE>
INLINE u32 load_bits(const char* address) {
  if constexpr (DTYPE == Dtype::float32) return *reinterpret_cast<const u32*>(address);
  else return *reinterpret_cast<const u16*>(address);
}

template <Dtype DTYPE>
INLINE void store_bits(char* address, u32 bits) {
  if constexpr (DTYPE == Dtype::float32) *reinterpret_cast<u32*>(address) = bits;
  else *reinterpret_cast<u16*>(address) = bits;
}

// An array that is passed by value. It stays in registers while every index is a constant.
template <class T, int N>
struct Array {
  T items[N];
  INLINE T& operator[](int i) { return items[i]; }
  INLINE const T& operator[](int i) const { return items[i]; }
};
