// One pass over a row takes each segment's maximum and mass. Whatever follows reads only the segments that matter.
// Segments start at multiples of SEGMENT and are summed in a fixed order, so their masses depend on the values alone.
#pragma once
#include "sampling/cpu_cdf.h"

namespace sampling {

// The index at which the cumulative mass reaches a random fraction of `total`, the sum of `segment_masses`. These may
// be rounded, but must be 0 where all of a segment's own are. masses_at(first) gives WIDTH of those.
template <class MassesAt>
int draw_by_index(const u64* segment_masses, u64 total, u64 random_bits, MassesAt masses_at) {
  u64 wanted = fraction_of(total, random_bits), cumulative[SEGMENT], sum = 0;
  int segment = 0;
  while (segment_masses[segment] < wanted) wanted -= segment_masses[segment++];
  for (int first = 0; first < SEGMENT; first += WIDTH) {
    const Floats masses = masses_at(segment * SEGMENT + first);
    for (int i = 0; i < WIDTH; i++) cumulative[first + i] = sum += i64(masses[i]);
  }
  // Rescaled to the exact sum, so that no token gains or loses the difference.
  wanted = __uint128_t(wanted - 1) * sum / segment_masses[segment] + 1;
  return segment * SEGMENT + first_true(0, SEGMENT - 1, [&](int i) { return cumulative[i] >= wanted; });
}

template <class Row>
class Segments {
  const Row row;
  const Scratch& scratch;
  const int count = ceil_div(row.columns, SEGMENT);

 public:
  const Scale scale;
  const u64 row_mass;  // 0 without `weighs`, and for an empty row

  Segments(const Row& row, const Scratch& scratch, float inverse_temperature, bool weighs = true)
      : row(row), scratch(scratch), scale(key_of(read(inverse_temperature, weighs)), inverse_temperature),
        row_mass(weighs && !is_empty() ? weigh() : 0) {}

  // Whether nothing is above -inf.
  bool is_empty() const { return scale.row_max < value_key_in(LOWEST_FINITE_KEY); }

  int draw(u64 random_bits) const {
    const auto masses_at = [&](int first) { return masses_of(row.values(first), scale); };
    return draw_by_index(scratch.segment_masses, row_mass, random_bits, masses_at);
  }

  // Of the segments that have a value of at least `least`.
  u64 mass_reaching(float least) const {
    u64 mass = 0;
    for (int i = 0; i < count; i++) mass += scratch.segment_masses[i] & -u64(scratch.segment_maxima[i] >= least);
    return mass;
  }

  // Lists the keys of the values of at least `least`, which is finite. Returns their number, or stops past `most`.
  NO_INLINE int list(float least, int most) const {
    int listed = 0;
    for_each_vector_reaching(least, [&](int first, u32 lanes) {
      for (; lanes; lanes &= lanes - 1) scratch.keys[listed++] = key_at(row, first + __builtin_ctz(lanes));
      return listed <= most;
    });
    return listed;
  }

  int count_reaching(float least) const {
    if (least == NEGATIVE_INFINITY) return row.columns;
    int found = 0;
    for_each_vector_reaching(least, [&](int, u32 lanes) { return found += __builtin_popcount(lanes), true; });
    return found;
  }

 private:
  template <class Visit>
  INLINE void for_each_vector_reaching(float least, Visit goes_on) const {
    for (int group = 0; group < count; group += WIDTH) {
      for (u32 left = lane_bits(vector_at(scratch.segment_maxima + group) >= least); left; left &= left - 1) {
        const int start = (group + __builtin_ctz(left)) * SEGMENT;
        for (int first = start; first < at_most(row.columns, start + SEGMENT); first += WIDTH)
          if (!goes_on(first, lane_bits(row.values(first) >= least))) return;
      }
    }
  }

  // Returns the row's maximum. A segment's sum is taken against its own.
  NO_INLINE float read(float inverse_temperature, bool weighs) const {
    const Row row = this->row;  // copies that the stores cannot alias
    float *const maxima = scratch.segment_maxima, *const sums = scratch.segment_sums;
    const int last_group = (count - 1) / WIDTH * WIDTH;
    vector_at(maxima + last_group) = splat(NEGATIVE_INFINITY), vector_at(sums + last_group) = Floats{};
    float row_max = NEGATIVE_INFINITY;
    for_each_chunk(row.columns, SEGMENT, [&](int first, int) {
      Array<Floats, SEGMENT_VECTORS> x;
      if (row.is_packed(first + SEGMENT)) {
        UNROLL for (int i = 0; i < SEGMENT_VECTORS; i++) x[i] = row.packed(first + i * WIDTH);
      } else {
        NO_UNROLL for (int i = 0; i < SEGMENT_VECTORS; i++) x[i] = row.values(first + i * WIDTH);
      }
      Array<Floats, 4> chains;  // which hide the latency, and keep a sum's rounding errors small
      UNROLL for (int i = 0; i < SEGMENT_VECTORS; i++)
        chains[i % 4] = i < 4 ? without_nan(x[i]) : larger(x[i], chains[i % 4]);
      const float max = largest_lane(larger(larger(chains[0], chains[1]), larger(chains[2], chains[3])));
      maxima[first / SEGMENT] = max, sums[first / SEGMENT] = 0, row_max = larger(max, row_max);
      if (!weighs || max == NEGATIVE_INFINITY) return;
      const Scale own(key_of(max), inverse_temperature);
      UNROLL for (int i = 0; i < SEGMENT_VECTORS; i++) {
        const Floats masses = masses_of(x[i], own);
        chains[i % 4] = i < 4 ? masses : chains[i % 4] + masses;
      }
      sums[first / SEGMENT] = sum_of_lanes((chains[0] + chains[1]) + (chains[2] + chains[3]));
    });
    return row_max;
  }

  NO_INLINE u64 weigh() const {
    u64 total = 0;
    for (int group = 0; group < count; group += WIDTH) {
      const Floats best = masses_of(vector_at(scratch.segment_maxima + group), scale);
      const Floats masses = best >= 1.0f ? vector_at(scratch.segment_sums + group) * (1 / MAX_MASS) * best : Floats{};
      for (int i = 0; i < WIDTH; i++) total += scratch.segment_masses[group + i] = i64(masses[i]);
    }
    return total;
  }
};

}  // namespace sampling
