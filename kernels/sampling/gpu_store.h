// Writing a whole row: the logits or probabilities of the tokens that reach a cutoff. The whole cluster takes part.
#pragma once
#include "sampling/gpu_row.h"

namespace sampling {

// `bits_of_kept(x)` gives an output's bits, and the other tokens get `dropped`.
// A block that has the chunk maxima need not read the chunks that keep nothing.
template <Dtype OUT, class Row, class Bits>
INLINE void store_row(const Row& row, char* out, i64 step, Key cutoff, bool has_chunk_maxima, u32 dropped,
                      Bits bits_of_kept) {
  constexpr int SPAN = Fragment::SIZE * wave::SIZE;
  const BlockGroup group = BlockGroup::whole_cluster();
  const int shift = row.shift() + ceil_log2(MIN_CHUNK);
  NO_UNROLL for (int start = group.wave() * SPAN; start < row.columns; start += group.blocks * WAVES * SPAN) {
    const Firsts firsts = Firsts::from(start);
    bool may_keep = cutoff != NO_KEYS.low;
    if (has_chunk_maxima) {
      int max = LOWEST_INT;
      UNROLL for (int q = 0; q < QUADS; q++) max = larger(max, shared.chunk_maxima[firsts[q] >> shift]);
      may_keep &= max >= value_key_in(cutoff);
    }
    Array<Array<u32, QUAD>, QUADS> bits;
    UNROLL for (int i = 0; i < Fragment::SIZE; i++) bits[i / QUAD][i % QUAD] = dropped;
    if (wave::any(may_keep)) {
      const Fragment fragment = row.read(firsts);
      UNROLL for (int i = 0; i < Fragment::SIZE; i++)
        bits[i / QUAD][i % QUAD] = fragment.reaches(i, cutoff) ? bits_of_kept(fragment.x[i]) : dropped;
    }
    UNROLL for (int q = 0; q < QUADS; q++) store_quad<OUT>(out, step, row.columns, firsts[q], bits[q]);
  }
}

}  // namespace sampling
