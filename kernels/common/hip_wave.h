// AMD's cross-lane instructions. cuda_wave.h says what they do, and gpu_wave.h has the rules for calling them.
// Instinct cards (gfx9) run waves of 64 lanes, and Radeons waves of 32. Either is made of rows of 16.
#pragma once
#include "common/base.h"

namespace wave {

#if defined(__GFX9__)
constexpr int SIZE = 64;
using Mask = u64;
INLINE Mask ballot(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }
#elif defined(__GFX11__) || defined(__GFX12__)
constexpr int SIZE = 32;
using Mask = u32;
INLINE Mask ballot(bool condition) { return __builtin_amdgcn_ballot_w32(condition); }
#else
#error "no wave size is known for this arch"
#endif

INLINE int lane() { return threadIdx.x % SIZE; }
// As a scalar, so that what follows from it takes no vector registers.
INLINE int index() { return __builtin_amdgcn_readfirstlane(threadIdx.x / SIZE); }
INLINE int uniform_index() { return index(); }
INLINE bool any(bool condition) { return ballot(condition) != 0; }

INLINE void sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// Permutations within a row (DPP), named by the bits of the lane number that they flip. They fold into the next
// instruction, where a trip through the crossbar of shared memory takes tens of cycles.
enum Flip {
  FLIP_1 = 0xb1,   // quad_perm:[1,0,3,2]
  FLIP_2 = 0x4e,   // quad_perm:[2,3,0,1]
  FLIP_3 = 0x1b,   // quad_perm:[3,2,1,0]
  FLIP_7 = 0x141,  // row_half_mirror
  FLIP_8 = 0x128,  // row_ror:8
};

template <int FLIP>
INLINE int flipped(int word) { return __builtin_amdgcn_update_dpp(0, word, FLIP, 0xf, 0xf, true); }

INLINE int word_of_lane(int word, int lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, word); }

INLINE int shuffle_xor_word(int word, int distance) {
  if (distance == 1) return flipped<FLIP_1>(word);
  if (distance == 2) return flipped<FLIP_2>(word);
  if (distance == 4) return flipped<FLIP_3>(flipped<FLIP_7>(word));
  if (distance == 8) return flipped<FLIP_8>(word);
#ifdef __GFX9__
  return word_of_lane(word, lane() ^ distance);
#else
  return __builtin_amdgcn_permlanex16(word, word, 0x76543210, 0xfedcba98, false, false);
#endif
}

template <class T, class Move>
INLINE T by_words(T value, Move move) {
  auto words = __builtin_bit_cast(Array<int, sizeof(T) / 4>, value);
  UNROLL for (int& word : words.items) word = move(word);
  return __builtin_bit_cast(T, words);
}

template <class T>
INLINE T shuffle_xor(T value, int distance) {
  return by_words(value, [&](int word) { return shuffle_xor_word(word, distance); });
}

template <int LANES, class T>
INLINE T team_shuffle(T value, int source) {
  return by_words(value, [&](int word) { return word_of_lane(word, (lane() & -LANES) | (source & (LANES - 1))); });
}

// A whole wave's rows are joined on the scalar unit.
template <int LANES, class Combine>
INLINE int reduce(int value, Combine combine) {
  if constexpr (LANES > 1) value = combine(value, flipped<FLIP_1>(value));
  if constexpr (LANES > 2) value = combine(value, flipped<FLIP_2>(value));
  if constexpr (LANES > 4) value = combine(value, flipped<FLIP_7>(value));
  if constexpr (LANES > 8) value = combine(value, flipped<FLIP_8>(value));
  if constexpr (LANES < SIZE) return LANES > 16 ? combine(value, shuffle_xor_word(value, 16)) : value;
  int whole = __builtin_amdgcn_readlane(value, 0);
  UNROLL for (int first = 16; first < SIZE; first += 16)
    whole = combine(whole, __builtin_amdgcn_readlane(value, first));
  return whole;
}

template <int LANES>
INLINE int team_max(int value) { return reduce<LANES>(value, [](int a, int b) { return larger(a, b); }); }

template <int LANES>
INLINE u32 inclusive_sum(u32 value) {
  u32 through = value;
  UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
    const u32 other = shuffle_xor(value, distance);
    through += lane() & distance ? other : 0, value += other;
  }
  return through;
}

INLINE constexpr bool reduces(int) { return true; }
template <int LANES>
INLINE u32 reduce_sum(u32 value) { return reduce<LANES>(value, [](u32 a, u32 b) { return a + b; }); }

}  // namespace wave

#include "common/gpu_wave.h"
