// From the blocks' histograms to a bracket around the k-th best item.
#pragma once
#include "common/selection/gpu_bins.h"

namespace selection {

// The block must synchronise before it counts.
INLINE void clear_counters() {
  if (threadIdx.x < BINS / QUAD) reinterpret_cast<uint4*>(shared.bins)[threadIdx.x] = {};
  if (threadIdx.x < sizeof(Counters) / sizeof(uint4)) reinterpret_cast<uint4*>(&shared.counters)[threadIdx.x] = {};
}

INLINE void restart_count(const Group& group) {
  group.sync_own_writes();  // all have read the last counters
  clear_counters();
  __syncthreads();
}

// Each lane's counter, of RADIX, summed over the group's blocks. Eight lanes read those of one block, and the wave
// those of ROUND blocks at once, which take a register each.
template <int ROUND>
INLINE u32 sum_over(const Group& group, const u32* counters) {
  constexpr int TEAM = RADIX / QUAD;
  const int lane = wave::lane() % RADIX;
  if (group.blocks == 1) return counters[lane];
  const uint4* own = reinterpret_cast<const uint4*>(counters) + lane % TEAM;
  uint4 sum = {};
  int read = 0;  // a smaller cluster is read several times over, which needs no branch
  NO_UNROLL do {
    Array<uint4, ROUND / QUAD> quads;
    UNROLL for (int i = 0; i < ROUND / QUAD; i++, read += QUAD)
      quads[i] = *cluster::in_block((read + lane / TEAM) & (group.blocks - 1), own);
    UNROLL for (const uint4 quad : quads.items) sum = {sum.x + quad.x, sum.y + quad.y, sum.z + quad.z, sum.w + quad.w};
  } while (ROUND < MAX_BLOCKS && read < group.blocks);
  const auto fold = [&](u32 lower, u32 upper, int bit) {
    return (lane & bit ? upper : lower) + wave::shuffle_xor(lane & bit ? lower : upper, bit);
  };
  const u32 even = fold(sum.x, sum.z, 2 * TEAM), odd = fold(sum.y, sum.w, 2 * TEAM);
  const u32 total = wave::team_shuffle<RADIX>(fold(even, odd, TEAM), lane % QUAD * TEAM + lane / QUAD);
  return total * at_most(ROUND, group.blocks) / ROUND;
}

// Gives every thread bracket_of(bin, count) for the bin of the group's k-th best item. One wave finds the right RADIX
// bins first and then the one, so that little crosses between the blocks. A thread holds N items meanwhile.
template <int N, class BracketOf>
INLINE Bracket find_bracket(const Group& group, BracketOf bracket_of) {
  constexpr int TEAM = RADIX / QUAD, ROUND = N < PER_THREAD ? MAX_BLOCKS : MAX_BLOCKS / 2;
  __syncthreads();
  if (group.among_first(BINS / QUAD)) {
    uint4& quad = reinterpret_cast<uint4*>(shared.bins)[threadIdx.x];
    const uint4 own = quad;
    const u32 through = wave::inclusive_sum<TEAM>(own.x + own.y + own.z + own.w);
    quad = {through - own.w - own.z - own.y, through - own.w - own.z, through - own.w, through};
    if (threadIdx.x % TEAM == TEAM - 1) shared.bin_sums[threadIdx.x / TEAM] = through;
  }
  group.sync_own_writes();
  if (group.own_wave == 0) {
    const int lane = wave::lane() % RADIX, sum = sum_over<ROUND>(group, shared.bin_sums);
    const int running = wave::inclusive_sum<RADIX>(sum);
    const int part = bit_count(wave::team_ballot<RADIX>(running < group.k)), bin = part * RADIX + lane;
    const int wanted = group.k - wave::team_shuffle<RADIX>(running - sum, part);
    const int through = sum_over<ROUND>(group, shared.bins + part * RADIX);
    const int other = wave::team_shuffle<RADIX>(through, lane - 1), before = lane ? other : 0;
    const Bracket bracket = bracket_of(bin, through - before);
    if (before < wanted && wanted <= through && wave::lane() < RADIX) shared.bracket = bracket;
  }
  __syncthreads();
  return shared.bracket;
}

}  // namespace selection
