// Writing a whole filtered row on the CPU, as logits or as probabilities.
#pragma once
#include "sampling/cpu_filter.h"

namespace sampling {

// Stores bits_of_kept(first, values), as an OUTPUT, for the tokens that reach the cutoff, and DROPPED for the others.
template <Dtype OUTPUT, u32 DROPPED, class Row, class BitsOfKept>
INLINE void store_row(const Row row, Key cutoff, char* out, i64 step, BitsOfKept bits_of_kept) {
  constexpr int SIZE = size_of(OUTPUT), RUN = 64;
  for (int start = 0; start < row.columns; start += RUN) {
    const int end = at_most(row.columns, start + RUN);
    const bool is_packed = step == SIZE && end == start + RUN;
    if (is_packed && key_of(row.max_of(start, end)) < value_key_in(cutoff)) {
      UNROLL for (int i = 0; i < RUN; i++) store_bits<OUTPUT>(out + start * SIZE + i * SIZE, DROPPED);
      continue;
    }
    for (int first = start; first < end; first += WIDTH) {
      const Floats x = row.values(first);
      const Words bits = reaches(x, first, cutoff) ? bits_of_kept(first, x) : Words{} + DROPPED;
      if (is_packed) {
        const auto packed = __builtin_convertvector(bits, std::conditional_t<SIZE == 4, Words, Shorts>);
        __builtin_memcpy(out + first * SIZE, &packed, sizeof packed);
      } else {
        for (int i = 0; i < at_most(WIDTH, end - first); i++) store_bits<OUTPUT>(out + (first + i) * step, bits[i]);
      }
    }
  }
}

template <Dtype DTYPE>
void store_masked(const Row<DTYPE> row, Key cutoff, char* out, i64 step) {
  store_row<DTYPE, negative_infinity_bits(DTYPE)>(row, cutoff, out, step, [&](int first, Floats) {
    return row.words(first);
  });
}

// Of tokens that are kept.
INLINE Floats probs_of(Floats x, const Distribution& distribution) {
  return exponential(distribution.scale.exponent(x)) * (MAX_MASS / distribution.kept.mass);
}

template <class Row>
NO_INLINE void store_probs(const Row& row, const Distribution distribution, char* out, i64 step) {
  store_row<Dtype::float32, 0>(row, distribution.kept.cutoff, out, step, [&](int, Floats x) {
    return (Words)probs_of(x, distribution);
  });
}

// A token from max(p - q, 0), or -1 if that is empty.
template <class Row>
int draw_from_residual(const Row& row, const Distribution& p, FloatRow q, u64 random_bits, const Scratch& scratch) {
  float* const masses = scratch.masses;
  const int segments = ceil_div(row.columns, SEGMENT);
  store_probs(row, p, reinterpret_cast<char*>(masses), sizeof(float));
  std::fill(masses + row.columns, masses + segments * SEGMENT, 0.0f);
  const float whole = p.kept.mass;
  u64 total = 0;
  for (int segment = 0; segment < segments; segment++) {
    Floats sums = {};
    for (int first = segment * SEGMENT; first < at_most(row.columns, (segment + 1) * SEGMENT); first += WIDTH) {
      const Floats residual = (vector_at(masses + first) - larger(q.values(first), Floats{})) * whole;
      sums += vector_at(masses + first) = residual >= 1.0f ? residual : Floats{};
    }
    total += scratch.segment_masses[segment] = i64(sum_of_lanes(sums));
  }
  const auto masses_at = [&](int first) { return vector_at(masses + first); };
  return total ? draw_by_index(scratch.segment_masses, total, random_bits, masses_at) : -1;
}

}  // namespace sampling
