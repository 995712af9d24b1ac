// Loading and storing quads: four consecutive items of a row, from an index that is a multiple of four. Every dtype
// and layout gives a thread the same tokens, so sums of floats come out the same for all.
#pragma once
#include "common/gpu_load.h"

namespace sampling {

constexpr int QUAD = 4;
constexpr int QUADS = 4;  // that a thread takes at a time
using Firsts = Array<int, QUADS>;  // each one's first index

// Still encoded.
template <Dtype DTYPE>
struct Quad {
  static constexpr int SIZE = size_of(DTYPE), WORDS = SIZE, PER_WORD = QUAD / WORDS, BYTES = QUAD * SIZE;
  u32 words[WORDS];

  static INLINE bool are_packed(const char* row, i64 step) {
    return step == SIZE && reinterpret_cast<u64>(row) % BYTES == 0;
  }

  // Otherwise its bits are all ones, which is NaN in every dtype.
  INLINE void load_if(bool condition, const char* address) {
    UNROLL for (u32& word : words) word = ~0u;
    load_vector_if(condition, words, address);
  }
  INLINE float operator[](int i) const { return decode<DTYPE>(words[i / PER_WORD], i % PER_WORD); }
  INLINE void set(int i, u32 bits) { words[i / PER_WORD] = i % PER_WORD ? words[i / PER_WORD] | bits << 16 : bits; }

  INLINE void store(char* row, i64 step, int first, int columns) const {
    if (are_packed(row, step) && first + QUAD <= columns) {
      struct alignas(BYTES) Aligned { Quad quad; };
      *reinterpret_cast<Aligned*>(row + u32(first * SIZE)) = {*this};
      return;
    }
    UNROLL for (int i = 0; i < QUAD; i++)
      if (first + i < columns) store_bits<DTYPE>(row + (first + i) * step, words[i / PER_WORD] >> i % PER_WORD * 16);
  }
};

// From any layout. Past the row's end all bits are ones.
template <Dtype DTYPE>
INLINE Array<Quad<DTYPE>, QUADS> load_quads(const char* row, i64 step, int columns, const Firsts& firsts) {
  Array<Quad<DTYPE>, QUADS> quads;
  bool are_whole = Quad<DTYPE>::are_packed(row, step);
  UNROLL for (int q = 0; q < QUADS; q++) are_whole &= u32(columns - 1 - firsts[q]) >= QUAD - 1;
  if (are_whole) {
    UNROLL for (int q = 0; q < QUADS; q++) quads[q].load_if(firsts[q] < columns, row + u32(firsts[q] * size_of(DTYPE)));
    return quads;
  }
  UNROLL for (int q = 0; q < QUADS; q++) {
    UNROLL for (int i = 0; i < QUAD; i++) {
      const u32 bits = load_bits<DTYPE>(row + at_most(columns - 1, firsts[q] + i) * step);
      quads[q].set(i, firsts[q] + i < columns ? bits : ~0u >> (32 - 8 * size_of(DTYPE)));
    }
  }
  return quads;
}

}  // namespace sampling
