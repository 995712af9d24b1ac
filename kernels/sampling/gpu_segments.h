// What one wave makes of a scan's segments: the row's maximum and mass.
#pragma once
#include "sampling/gpu_scan.h"

namespace sampling {

// Sums of words overlap, where the steps of a tree would not.
INLINE u64 wave_mass(u64 mass) {
  const auto sum = [](u32 part) -> u64 { return wave::team_sum<wave::SIZE>(part); };
  return sum(mass & 0xffffff) + (sum(mass >> 24 & 0xffffff) << 24) + (sum(mass >> 48) << 48);
}

// Of a lane's consecutive segments.
using SegmentMasses = Array<u64, SEGMENTS_PER_LANE>;

INLINE u64 sum_of(const SegmentMasses& masses) {
  u64 sum = 0;
  UNROLL for (const u64 mass : masses.items) sum += mass;
  return sum;
}

// Only the first block has them.
struct Segments {
  Array<Segment, SEGMENTS_PER_LANE> own;
  int max = LOWEST_INT;  // the row's, as a key

  INLINE explicit Segments(bool raw = false) {
    UNROLL for (int i = 0; i < SEGMENTS_PER_LANE; i++) {
      own[i] = shared.list.scan.segments[raw][wave::lane() * SEGMENTS_PER_LANE + i];
      max = larger(max, own[i].max);
    }
    max = wave::team_max<wave::SIZE>(max);
  }

  INLINE int argmax() const {
    int first = MAX_COLUMNS;
    UNROLL for (int i = SEGMENTS_PER_LANE - 1; i >= 0; i--) first = select(own[i].max == max, own[i].count, first);
    return -wave::team_max<wave::SIZE>(-first);
  }

  INLINE int total_count() const {
    u32 count = 0;
    UNROLL for (const Segment& segment : own.items) count += segment.count;
    return wave::team_sum<wave::SIZE>(count);
  }

  // One whose best token has no mass has none.
  INLINE SegmentMasses masses(float inverse_temperature) const {
    const Weights weights(max, inverse_temperature);
    SegmentMasses masses;
    UNROLL for (int i = 0; i < SEGMENTS_PER_LANE; i++) {
      const float best = weights(value_of(own[i].max)) * MAX_MASS;
      masses[i] = best >= 1 ? best * own[i].weight : 0;
    }
    return masses;
  }

  INLINE u64 total_mass(float inverse_temperature) const { return wave_mass(sum_of(masses(inverse_temperature))); }
};

// Whether this is the wave that reads the segments, and that gets a row's result.
INLINE bool is_first_wave() { return is_first_block() && wave::uniform_index() == 0; }

}  // namespace sampling
