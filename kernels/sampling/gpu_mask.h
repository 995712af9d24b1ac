// Writing a row with -inf for the tokens below a finite floor. The whole cluster takes part.
#pragma once
#include "sampling/gpu_row.h"

namespace sampling {

template <Dtype DTYPE>
INLINE uint4 masked(const Row<DTYPE, false>& row, Vector vector, int first_index, Key floor) {
  constexpr int PER_WORD = Row<DTYPE, false>::PER_WORD;
  constexpr u32 MASKED = negative_infinity_bits(DTYPE) * (PER_WORD == 2 ? 0x10001 : 1);
  if (!(row.peak(vector) >= value_in(floor))) return {MASKED, MASKED, MASKED, MASKED};
  const auto handful = row.handful(vector, first_index);
  UNROLL for (int i = 0; i < handful.SIZE; i++) {
    const u32 place = PER_WORD == 2 ? 0xffff << i % 2 * 16 : ~0u;
    u32& word = vector.words[i / PER_WORD];
    word = blend_bits(handful.key(i) < floor ? place : 0, MASKED, word);
  }
  return {vector.words[0], vector.words[1], vector.words[2], vector.words[3]};
}

// A block that has the survey's peaks at hand need not read the chunks that keep nothing.
template <Dtype DTYPE>
INLINE void store_masked(const Row<DTYPE, false>& row, char* out, i64 step, Key floor, bool has_peaks) {
  constexpr int LOADS = 4;
  const Crew crew = Crew::whole_cluster();
  const bool aligned_alike = step == row.SIZE && (out - row.data) % sizeof(Vector) == 0;
  const int vectors = aligned_alike ? row.vectors : 0, in_vectors = vectors * row.PER_VECTOR;

  NO_UNROLL for (int start = crew.thread(); start < vectors; start += LOADS * crew.threads()) {
    Array<Vector, LOADS> loaded;
    UNROLL for (int i = 0; i < LOADS; i++) {
      const int vector = start + i * crew.threads();
      const int peak = has_peaks ? shared.peaks[at_most(vectors - 1, vector) >> row.chunk_shift] : shared.peak;
      loaded[i].load_if(vector < vectors && peak >= value_key_in(floor), row.address(vector));
    }
    UNROLL for (int i = 0; i < LOADS; i++) {
      const int vector = start + i * crew.threads(), index = row.first_index(vector);
      if (vector < vectors) *reinterpret_cast<uint4*>(out + index * row.SIZE) = masked(row, loaded[i], index, floor);
    }
  }

  const auto index_of = [&](int single) { return single < row.head ? single : single + in_vectors; };
  NO_UNROLL for (int start = crew.thread(); start < row.columns - in_vectors; start += 2 * LOADS * crew.threads()) {
    Array<u32, 2 * LOADS> bits;
    UNROLL for (int i = 0; i < 2 * LOADS; i++) {
      const int index = index_of(start + i * crew.threads());
      bits[i] = index < row.columns ? row.bits_at(index) : 0;
    }
    UNROLL for (int i = 0; i < 2 * LOADS; i++) {
      const int index = index_of(start + i * crew.threads());
      const u32 result = row.key_of_bits(bits[i], index) >= floor ? bits[i] : negative_infinity_bits(DTYPE);
      if (index < row.columns) store_bits<DTYPE>(out + index * step, result);
    }
  }
}

}  // namespace sampling
