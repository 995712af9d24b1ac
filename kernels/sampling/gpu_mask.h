// Writing a row with -inf for the tokens below a finite cutoff. The whole cluster takes part.
#pragma once
#include "sampling/gpu_row.h"

namespace sampling {

template <Dtype DTYPE>
INLINE uint4 masked(const Row<DTYPE, false>& row, Vector vector, int first_index, Key cutoff) {
  constexpr int PER_WORD = Row<DTYPE, false>::PER_WORD;
  constexpr u32 MASKED = negative_infinity_bits(DTYPE) * (PER_WORD == 2 ? 0x10001 : 1);
  if (!(row.max_of(vector) >= value_in(cutoff))) return {MASKED, MASKED, MASKED, MASKED};
  const auto fragment = row.fragment(vector, first_index);
  UNROLL for (int i = 0; i < fragment.SIZE; i++) {
    const u32 place = PER_WORD == 2 ? 0xffff << i % 2 * 16 : ~0u;
    u32& word = vector.words[i / PER_WORD];
    word = blend_bits(fragment.key(i) < cutoff ? place : 0, MASKED, word);
  }
  return {vector.words[0], vector.words[1], vector.words[2], vector.words[3]};
}

// A block that has the chunk maxima need not read the chunks that keep nothing.
template <Dtype DTYPE>
INLINE void store_masked(const Row<DTYPE, false>& row, char* out, i64 step, Key cutoff, bool has_chunk_maxima) {
  constexpr int LOADS = 4;
  const BlockGroup group = BlockGroup::whole_cluster();
  const bool aligned_alike = step == row.SIZE && (out - row.data) % sizeof(Vector) == 0;
  const int vectors = aligned_alike ? row.vectors : 0, in_vectors = vectors * row.PER_VECTOR;

  NO_UNROLL for (int start = group.thread(); start < vectors; start += LOADS * group.threads()) {
    Array<Vector, LOADS> loaded;
    UNROLL for (int i = 0; i < LOADS; i++) {
      const int vector = start + i * group.threads();
      const int chunk_max =
          has_chunk_maxima ? shared.chunk_maxima[at_most(vectors - 1, vector) >> row.chunk_shift] : shared.row_max;
      loaded[i].load_if(vector < vectors && chunk_max >= value_key_in(cutoff), row.address(vector));
    }
    UNROLL for (int i = 0; i < LOADS; i++) {
      const int vector = start + i * group.threads(), index = row.first_index(vector);
      if (vector < vectors) *reinterpret_cast<uint4*>(out + index * row.SIZE) = masked(row, loaded[i], index, cutoff);
    }
  }

  const auto index_of = [&](int single) { return single < row.head ? single : single + in_vectors; };
  NO_UNROLL for (int start = group.thread(); start < row.columns - in_vectors; start += 2 * LOADS * group.threads()) {
    Array<u32, 2 * LOADS> bits;
    UNROLL for (int i = 0; i < 2 * LOADS; i++) {
      const int index = index_of(start + i * group.threads());
      bits[i] = index < row.columns ? row.bits_at(index) : 0;
    }
    UNROLL for (int i = 0; i < 2 * LOADS; i++) {
      const int index = index_of(start + i * group.threads());
      const u32 result = row.key_of_bits(bits[i], index) >= cutoff ? bits[i] : negative_infinity_bits(DTYPE);
      if (index < row.columns) store_bits<DTYPE>(out + index * step, result);
    }
  }
}

}  // namespace sampling
