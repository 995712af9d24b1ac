// The parts of HIP that the kernels use, from clang's built-ins. ROCm's headers would take seconds to compile.
#pragma once
#include "common/base.h"

#ifdef __HIP__
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(THREADS, ...) __attribute__((amdgpu_flat_work_group_size(1, THREADS)))
#endif
#define __grid_constant__

struct Dimension {
  u32 x;
};

// The compiler keeps each comparison with the thread's index for later, in scalar registers. A long kernel runs out
// of those, unless the index looks new at each use.
INLINE u32 thread_index() {
  u32 index = __builtin_amdgcn_workitem_id_x();
#if defined(LONG_KERNEL) && defined(__HIP__)
  asm volatile("" : "+v"(index));
  __builtin_assume(index < 1024);
#endif
  return index;
}
#define threadIdx (Dimension{thread_index()})
#define blockIdx (Dimension{__builtin_amdgcn_workgroup_id_x()})
#define blockDim (Dimension{__builtin_amdgcn_workgroup_size_x()})
#define gridDim (Dimension{__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x()})

struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};

// For integers. As in CUDA, a signed and an unsigned one are compared as unsigned.
template <class A, class B, class T = decltype(A() + B())>
INLINE T min(A a, B b) { return T(a) < T(b) ? T(a) : T(b); }
template <class A, class B, class T = decltype(A() + B())>
INLINE T max(A a, B b) { return T(a) > T(b) ? T(a) : T(b); }

// The kernels use atomics on shared memory alone, where scopes make no difference.
template <class T>
INLINE T atomicAdd(T* cell, decltype(T()) value) { return __atomic_fetch_add(cell, value, __ATOMIC_RELAXED); }
template <class T>
INLINE T atomicOr(T* cell, decltype(T()) value) { return __atomic_fetch_or(cell, value, __ATOMIC_RELAXED); }
template <class T>
INLINE T atomicExch(T* cell, decltype(T()) value) { return __atomic_exchange_n(cell, value, __ATOMIC_RELAXED); }
template <class T>
INLINE T atomicMax(T* cell, decltype(T()) value) { return __atomic_fetch_max(cell, value, __ATOMIC_RELAXED); }

INLINE void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
