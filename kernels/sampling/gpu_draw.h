// Drawing by index: the first wave picks a segment, and its block reads only that one again.
#pragma once
#include "sampling/gpu_segments.h"

namespace sampling {

constexpr Key NO_PICK = LOWEST_KEY;

// The first wave calls it. Sets shared.pick to the segment in which the cumulative mass reaches the random fraction,
// and returns the total.
template <class Row>
INLINE u64 pick_segment(const Row& row, const SegmentMasses& masses, u64 random_bits) {
  const u64 own = sum_of(masses), total = wave_mass(own), target = fraction_of(total, random_bits);
  u64 left = target - wave::exclusive_sum(own), mass = masses[0];
  const bool holds = left - 1 < own;
  int segment = wave::lane() * SEGMENTS_PER_LANE;
  UNROLL for (int i = 1; i < SEGMENTS_PER_LANE; i++)
    if (left > mass) left -= mass, mass = masses[i], segment++;
  if (holds) shared.pick = {segment * TILE << row.shift(), left, mass, NO_PICK};
  if (total == 0) shared.pick = {0, 0, 0, NO_PICK};
  return total;
}

// A segment's mass is a sum of floats. This moves a target within it to the same place in its tokens' exact sum.
INLINE u64 rescaled(u64 target, u64 mass, u64 exact) {
  const i64 moved = target + i64(i64(exact - mass) * (target * reciprocal(mass)));
  return min(larger(moved, 1ll), i64(exact));
}

// The key at which the cumulative mass reaches shared.pick's target, or NO_PICK if no token has any. The first block
// calls it, once it has synchronised after pick_segment. masses_of(quad) gives the masses of a Quad.
template <class Row, class Masses>
INLINE Key draw_in_segment(const Row& row, Masses masses_of) {
  auto& pick = shared.pick;
  u64* wave_masses = reinterpret_cast<u64*>(shared.wave_parts);
  const int own_wave = wave::uniform_index();
  // Each round gives the threads equal parts, until those are quads. Rows of usual lengths take one.
  NO_UNROLL for (int tokens = TILE << row.shift(); tokens > QUAD; tokens = tokens / THREADS) {
    const int part = larger(QUAD, tokens / THREADS), first = pick.first + threadIdx.x * part;
    const u64 picked_target = pick.target, picked_mass = pick.mass;
    const bool takes_part = own_wave * wave::SIZE * part < tokens;
    Array<u64, QUAD> masses = {};
    Quad quad = {};
    u64 own = 0, before = 0;
    if (takes_part) {
      NO_UNROLL for (int i = 0; i < part && threadIdx.x * part < tokens; i += QUAD) {
        masses = masses_of(quad = row.read_quad(first + i));
        UNROLL for (const u64 mass : masses.items) own += mass;
      }
      before = wave::exclusive_sum(own);
    }
    if (wave::lane() == wave::SIZE - 1) wave_masses[own_wave] = before + own;
    __syncthreads();
    if (takes_part) {
      const u64 of_wave = wave::lane() < WAVES ? wave_masses[wave::lane()] : 0, total = wave_mass(of_wave);
      before += wave_mass(wave::lane() < own_wave ? of_wave : 0);
      u64 left = rescaled(picked_target, picked_mass, total) - before;
      if (picked_mass && left - 1 < own) {
        pick.first = first, pick.target = left, pick.mass = own;
        Key key = quad.key(0);
        UNROLL for (int i = 1; i < QUAD; i++)
          if (i64(left -= masses[i - 1]) > 0) key = quad.key(i);
        pick.key = key;
      }
    }
    __syncthreads();
  }
  return pick.key;
}

}  // namespace sampling
