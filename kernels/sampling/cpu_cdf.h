// Cumulative distributions (Cdf in rules.h) on the CPU.
#pragma once
#include "sampling/cpu_row.h"

namespace sampling {

// One thread's working memory, for one row at a time. Most calls touch little of it.
struct Scratch {
  Key *keys, *chunks;
  float* masses;
  int* bins;

  static i64 places(int columns) { return ceil_div(columns, WIDTH) * WIDTH; }
  static i64 bytes(int columns) { return places(columns) * (2 * sizeof(Key) + sizeof(float) + sizeof(int)); }

  Scratch(char* memory, int columns)
      : keys(reinterpret_cast<Key*>(memory)), chunks(keys + places(columns)),
        masses(reinterpret_cast<float*>(chunks + places(columns))),
        bins(reinterpret_cast<int*>(masses + places(columns))) {}
};

// Compiled once, so that fused multiply-adds cannot give a token different masses in different places.
NO_INLINE inline Floats masses_of(Floats exponents) { return exponential(exponents) * MAX_MASS; }

// The Cdf of sorted keys, at most MAX_LIST_K.
inline SortedCdf cdf_of_list(const Key* keys, int count, const Scale& scale, u64* cumulative) {
  u64 sum = 0;
  for (int first = 0; first < count; first += WIDTH) {
    Floats x;
    for (int i = 0; i < WIDTH; i++) x[i] = value_in(keys[at_most(count - 1, first + i)]);
    const Floats masses = masses_of(scale.exponent(x));
    for (int i = 0; i < at_most(WIDTH, count - first); i++) cumulative[first + i] = sum += i64(masses[i]);
  }
  return {keys, cumulative, count};
}

// The Cdf of a whole row. A histogram by exponent leaves one bin to search.
template <class Row>
struct RowCdf {
  static constexpr int BINS_PER_NAT = 64, BINS = NATS_WITH_MASS * BINS_PER_NAT + 1;
  const Row& row;
  const Scale& scale;
  const Scratch& scratch;
  u64 histogram[BINS];

  NO_INLINE u64 total_mass(Key cutoff) {
    for (int first = 0; first < row.columns; first += WIDTH) {
      const Floats x = row.values(first);
      const Floats exponents = reaches(x, first, cutoff) ? scale.exponent(x) : splat(-LARGEST_FLOAT);
      *reinterpret_cast<Floats*>(scratch.masses + first) = masses_of(exponents);
      const Floats bins = smaller(exponents * -float(BINS_PER_NAT), splat(BINS - 1));
      *reinterpret_cast<Ints*>(scratch.bins + first) = __builtin_convertvector(bins, Ints);
    }
    std::fill_n(histogram, BINS, 0);
    u64 total = 0;
    for (int i = 0; i < row.columns; i++) {
      histogram[scratch.bins[i]] += mass_at(i);
      total += mass_at(i);
    }
    return total;
  }

  NO_INLINE Prefix search(u64 mass, u64 = 0) const {
    u64 above = 0;
    int bin = 0, count = 0;
    while (above + histogram[bin] < mass) above += histogram[bin++];
    Key* keys = scratch.keys;
    for (int i = 0; i < row.columns; i++)
      if (scratch.bins[i] == bin && mass_at(i)) keys[count++] = row.key_at(i);
    while (count > 1) {
      const int half = count / 2;
      partition_top_k(keys, count, half);
      u64 front = 0;
      for (int i = 0; i < half; i++) front += mass_at(index_in(keys[i]));
      if (above + front >= mass) count = half;
      else above += front, keys += half, count -= half;
    }
    return {keys[0], above + mass_at(index_in(keys[0]))};
  }

 private:
  INLINE u64 mass_at(int index) const { return i64(scratch.masses[index]); }
};

}  // namespace sampling
