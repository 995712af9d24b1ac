// Clang's built-ins for AMD GPUs, after the ISA manuals. With these the product's own hip_*.h run on the host.
#pragma once
#include "common/base.h"
#include "machine.h"

// Forced inlining and unrolling would only slow the compiler.
#undef INLINE
#undef UNROLL
#undef NO_UNROLL
#define INLINE inline
#define UNROLL
#define NO_UNROLL
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

#define __builtin_amdgcn_workitem_id_x() emulator_place.thread
#define __builtin_amdgcn_workgroup_id_x() emulator_place.block
#define __builtin_amdgcn_workgroup_size_x() emulator_place.threads
#define __builtin_amdgcn_grid_size_x() (emulator_place.blocks * emulator_place.threads)
#define __builtin_amdgcn_fence(order, scope) \
  emulator_fence(__builtin_strcmp(scope, "workgroup") ? WAVE : BLOCK, order == __ATOMIC_RELEASE)
#define __builtin_amdgcn_wave_barrier() emulator_bare_barrier(WAVE)
#define __builtin_amdgcn_s_barrier() emulator_bare_barrier(BLOCK)

// Lanes may come here alone, so it cannot wait for the first.
inline int __builtin_amdgcn_readfirstlane(u32 word) {
  if (word != emulator_place.thread / WAVE_SIZE) emulator_fault("readfirstlane takes only the wave's number here");
  return word;
}

inline int own_lane() { return emulator_place.thread % WAVE_SIZE; }

inline u64 __builtin_amdgcn_ballot_w64(bool condition) { return emulator_ballot(condition); }
inline u32 __builtin_amdgcn_ballot_w32(bool condition) { return emulator_ballot(condition); }
inline int __builtin_amdgcn_readlane(int word, int lane) { return emulator_meet(word)[lane % WAVE_SIZE]; }
inline int __builtin_amdgcn_ds_bpermute(u32 address, int word) { return emulator_meet(word)[address / 4 % WAVE_SIZE]; }

inline int __builtin_amdgcn_update_dpp(int, int word, int control, int row_mask, int bank_mask, bool) {
  const int lane = own_lane(), row = lane & 0x30;
  const int* words = emulator_meet(word);
  if (row_mask == 0xf && bank_mask == 0xf) {
    if (control <= 0xff) return words[(lane & 0x3c) + (control >> 2 * (lane & 3) & 3)];           // quad_perm
    if (0x121 <= control && control <= 0x12f) return words[row + ((lane - (control & 15)) & 15)];  // row_ror
    if (control == 0x140) return words[row + 15 - (lane & 15)];                                   // row_mirror
    if (control == 0x141) return words[(lane & 0x38) + 7 - (lane & 7)];                           // row_half_mirror
  }
  emulator_fault("this DPP control is not emulated");
}

#ifndef __GFX9__
// A nibble for each lane of a row names its source in the other row.
inline int __builtin_amdgcn_permlanex16(int, int word, u32 low, u32 high, bool, bool) {
  return emulator_meet(word)[(~own_lane() & 16) + ((u64(high) << 32 | low) >> 4 * (own_lane() & 15) & 15)];
}
#endif

// The approximate functions flush subnormals. Here they are otherwise exact.
inline float flushed(float x) { return __builtin_fabsf(x) < SMALLEST_NORMAL_FLOAT ? x * 0 : x; }
inline float __builtin_amdgcn_exp2f(float x) { return flushed(__builtin_exp2f(x)); }
inline float __builtin_amdgcn_logf(float x) { return __builtin_log2f(flushed(x)); }
inline float __builtin_amdgcn_rcpf(float x) { return flushed(1 / flushed(x)); }
inline float __builtin_amdgcn_sqrtf(float x) { return __builtin_sqrtf(flushed(x)); }

// In IEEE mode v_max_f32 and v_min_f32 pass over a quiet NaN only.
constexpr u32 QUIET = 1 << 22;
inline bool is_signalling(float x) { return x != x && !(__builtin_bit_cast(u32, x) & QUIET); }
inline float __builtin_canonicalizef(float x) { return x == x ? x : __builtin_nanf(""); }
inline float extreme(float a, float b, bool takes_a) {
  if (a == a && b == b) return takes_a ? a : b;
  return is_signalling(a) || is_signalling(b) ? __builtin_nanf("") : a == a ? a : b;
}
inline float v_max_f32(float a, float b) { return extreme(a, b, a == b ? __builtin_signbit(b) : a > b); }
inline float v_min_f32(float a, float b) { return extreme(a, b, a == b ? __builtin_signbit(a) : a < b); }
#define __builtin_fmaxf v_max_f32
#define __builtin_fminf v_min_f32

template <class T>
inline T __atomic_fetch_max(T* cell, T value, int) {
  const T before = *cell;
  return *cell = before > value ? before : value, before;
}

template <class Parameter>
inline void call_with(void (*kernel)(Parameter), void* parameter) { kernel(*static_cast<Parameter*>(parameter)); }
