// Top-k on a CPU, of WIDTH rows at once: each vector lane holds one row.
#pragma once
#include "common/cpu_simd.h"
#include "common/keys.h"
#include "common/network.h"

// Keys are taken in runs. Their array is a whole number of runs long, and filled up with LOWEST_INT.
constexpr int run_length(int k) { return k <= 8 ? 8 : ceil_power_of_two(k); }

// The K largest of key(0) to key(E - 1), descending: each run is sorted, then merged into the best so far.
template <int E, int K, class Vector, class Key>
INLINE Array<Vector, K> running_largest(Key key) {
  constexpr int RUN = run_length(K);
  Array<Vector, K> best;
  for (int i = 0; i < K; i++) best[i] = Vector{} + LOWEST_INT;
  NO_UNROLL for (int start = 0; start < E; start += RUN) {
    Array<Vector, K + RUN> candidates;
    UNROLL for (int i = 0; i < K; i++) candidates[i] = best[i];
    UNROLL for (int i = 0; i < RUN; i++) candidates[K + i] = key(start + i);
    best = largest<K, K>(candidates);
  }
  return best;
}

// For small k. SHORT says that the keys are widened 16-bit floats, whose low bits are spare.
template <int E, int K, bool SHORT>
INLINE void select_by_network(const Ints* keys, Ints* ids) {
  constexpr int SPARE_BITS = 13;
  if constexpr (SHORT && E <= 1 << SPARE_BITS) {
    using Tag = Tagged<SPARE_BITS>;
    const auto best = running_largest<E, K, Ints>([&](int column) { return Tag::make(keys[column], Ints{} + column); });
    for (int rank = 0; rank < K; rank++) ids[rank] = Tag::id(best[rank]);
  } else {
    // The id becomes the fraction of a double, since only AVX-512 has a maximum of 64-bit integers.
    constexpr double ID_UNIT = 0x1p-16, ROUNDER = 0x1.8p52 * ID_UNIT;  // adding ROUNDER puts it in the low bits
    using Longs = i64 __attribute__((vector_size(sizeof(Doubles))));
    NO_UNROLL for (int half = 0; half < 2; half++) {
      const auto best = running_largest<E, K, Doubles>([&](int column) {
        const HalfInts key = reinterpret_cast<const HalfInts*>(keys + column)[half];
        return widen(key) - column * ID_UNIT;
      });
      for (int rank = 0; rank < K; rank++) {
        const HalfInts low_bits = __builtin_convertvector((Longs)(ROUNDER - best[rank]), HalfInts);
        reinterpret_cast<HalfInts*>(ids + rank)[half] = low_bits & 0xffff;
      }
    }
  }
}

// For any k, a row at a time. `scratch` has room for E values. A module that calls it includes cpu_select_sorting.h.
template <int E, int K>
void select_by_sorting(const Ints* keys, Ints* ids, int rows, i64* scratch);

// keys[e] holds column e's key for each row, and ids[r] receives each row's rank r.
template <int E, int K, bool SHORT, bool BY_NETWORK>
struct Selection {
  static constexpr int PADDED = ceil_div(E, run_length(K)) * run_length(K);
  Ints keys[PADDED], ids[K];
  i64 scratch[BY_NETWORK ? 1 : E];

  INLINE void select(int rows) {
    for (int spare = E; spare < PADDED; spare++) keys[spare] = Ints{} + LOWEST_INT;
    if constexpr (BY_NETWORK) select_by_network<E, K, SHORT>(keys, ids);
    else select_by_sorting<E, K>(keys, ids, rows, scratch);
  }
};

// For a small k of 16-bit floats as they are stored. Two keys are made at once, and a key gives its value back.
template <int E, int K, Dtype DTYPE>
struct PairSelection {
  static constexpr int PADDED = ceil_div(E, run_length(K)) * run_length(K);
  using Pairs = short __attribute__((vector_size(sizeof(Words))));
  Ints keys[PADDED + 2 * WIDTH], ids[K];  // with room for the rest of a last load
  Floats values[K];

  // The words hold this column and the next.
  INLINE void set_keys(int column, Words words) {
    const Pairs infinite = (Pairs)(Words{} + (negative_infinity_bits(DTYPE) & 0x7fff) * 0x10001);
    const Pairs size = (Pairs)(words & 0x7fff7fff), negative = (Pairs)words >> 15;
    const Words both = (Words)(size > infinite ? -infinite : (size ^ negative) - negative);
    keys[column] = (Ints)(both << 16) + (0xffff - column);
    keys[column + 1] = (Ints)(both & 0xffff0000u) + (0xfffe - column);
  }

  INLINE void select(int) {
    for (int spare = E; spare < PADDED; spare++) keys[spare] = Ints{} + LOWEST_INT;
    const auto best = running_largest<E, K, Ints>([&](int column) { return keys[column]; });
    for (int rank = 0; rank < K; rank++) {
      const Ints key = best[rank] >> 16;
      ids[rank] = Tagged<16>::id(best[rank]);
      values[rank] = decode<DTYPE>((Words)(key < 0 ? 0x8000 - key : key), 0);
    }
  }
};

// Lane r of the result is lane r of columns[ids[r]].
template <class Vector>
INLINE Vector gather(const Vector* columns, Ints ids) {
  Vector picked = {};
  UNROLL for (int row = 0; row < WIDTH; row++) picked[row] = columns[ids[row]][row];
  return picked;
}
