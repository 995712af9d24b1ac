// Loading and storing quads: four consecutive items of a row, from an index that is a multiple of four. Every dtype
// and layout gives a thread the same tokens, so sums of floats come out the same for all.
#pragma once
#include "common/gpu_load.h"
#include "common/gpu_pick.h"

namespace sampling {

constexpr int QUAD = 4;

// Where a thread's quads begin. Constant offsets become part of the load instructions.
template <int N>
struct QuadStarts {
  int base;
  Array<int, N> offsets;

  INLINE int operator[](int q) const { return base + offsets[q]; }
  INLINE int picked(int q) const { return base + pick<0, N>(offsets, q); }  // where q is no constant

  // A lane's, where its wave takes consecutive quads from token `start` on.
  static INLINE QuadStarts from(int start) {
    QuadStarts starts = {start + wave::lane() * QUAD};
    UNROLL for (int q = 0; q < N; q++) starts.offsets[q] = q * wave::SIZE * QUAD;
    return starts;
  }
};

// Whether each whole quad of a row is one aligned vector.
template <Dtype DTYPE>
INLINE bool has_packed_quads(const char* row, i64 step) {
  return step == size_of(DTYPE) && reinterpret_cast<u64>(row) % (QUAD * size_of(DTYPE)) == 0;
}

// A thread's quads, still encoded, so that their loads can stay under way. Past the row's end all words are FILL.
template <Dtype DTYPE, int N, u32 FILL = ~0u>  // which is NaN in every dtype
struct Quads {
  static constexpr int SIZE = size_of(DTYPE), PER_WORD = sizeof(u32) / SIZE;
  u32 words[N][QUAD / PER_WORD];

  // As vectors. No quad may lie across the row's end.
  INLINE void load(const char* row, int columns, const QuadStarts<N>& starts) {
    const char* base = row + u32(starts.base * SIZE);
    UNROLL for (int q = 0; q < N; q++) {
      UNROLL for (u32& word : words[q]) word = FILL;
      load_vector_if(starts.offsets[q] < columns - starts.base, words[q], base + u32(starts.offsets[q] * SIZE));
    }
  }

  // Whole quads of a contiguous row.
  INLINE void load_unaligned(const char* row, const QuadStarts<N>& starts) {
    const char* base = row + u32(starts.base * SIZE);
    UNROLL for (int q = 0; q < N; q++)
      UNROLL for (int i = 0; i < QUAD; i++) set(q, i, load_bits<DTYPE>(base + (starts.offsets[q] + i) * SIZE));
  }

  INLINE void load_singly(const char* row, i64 step, int columns, const QuadStarts<N>& starts) {
    UNROLL for (int q = 0; q < N; q++) {
      const char* address = row + starts[q] * step;
      UNROLL for (int i = 0; i < QUAD; i++, address += step) {
        u32 bits = FILL >> (32 - 8 * SIZE);
        keep_in_register(address);
        load_bits_if<DTYPE>(starts.offsets[q] + i < columns - starts.base, bits, address);
        set(q, i, bits);
      }
    }
  }

  INLINE void load_any(const char* row, i64 step, int columns, const QuadStarts<N>& starts) {
    bool packed = has_packed_quads<DTYPE>(row, step);
    UNROLL for (int q = 0; q < N; q++) packed &= u32(columns - 1 - starts[q]) >= QUAD - 1;
    if (packed) load(row, columns, starts);
    else load_singly(row, step, columns, starts);
  }

  INLINE Array<float, N * QUAD> decoded() const {
    Array<float, N * QUAD> x;
    UNROLL for (int i = 0; i < N * QUAD; i++) x[i] = decode<DTYPE>(words[i / QUAD][i % QUAD / PER_WORD], i % PER_WORD);
    return x;
  }

 private:
  INLINE void set(int q, int i, u32 bits) {
    u32& word = words[q][i / PER_WORD];
    word = i % PER_WORD ? word | bits << 16 : bits;
  }
};

// Those of its items that lie in the row.
template <Dtype DTYPE>
INLINE void store_quad(char* row, i64 step, int columns, int first, const Array<u32, QUAD>& bits) {
  constexpr int SIZE = size_of(DTYPE);
  if (has_packed_quads<DTYPE>(row, step) && first + QUAD <= columns) {
    struct alignas(QUAD * SIZE) Vector { u32 words[SIZE]; } vector;
    UNROLL for (int i = 0; i < SIZE; i++) vector.words[i] = SIZE == 4 ? bits[i] : bits[2 * i] | bits[2 * i + 1] << 16;
    *reinterpret_cast<Vector*>(row + u32(first * SIZE)) = vector;
    return;
  }
  UNROLL for (int i = 0; i < QUAD; i++)
    if (first + i < columns) store_bits<DTYPE>(row + (first + i) * step, bits[i]);
}

}  // namespace sampling
