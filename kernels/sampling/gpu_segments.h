// What the first block makes of a scan's segments: the row's maximum and mass, and a draw by index, which picks a
// segment and reads only that one again.
#pragma once
#include "sampling/gpu_scan.h"

namespace sampling {

// A thread's mass, that of the threads before it, and that of all.
struct Share {
  u64 own, before, total;
  INLINE bool holds(u64 target) const { return before < target && target <= before + own; }
};

// Sums of words overlap, where the steps of a tree would not.
INLINE u64 wave_mass(u64 mass) {
  const auto sum = [](u32 part) -> u64 { return wave::team_sum<wave::SIZE>(part); };
  return sum(mass & 0xffffff) + (sum(mass >> 24 & 0xffffff) << 24) + (sum(mass >> 48) << 48);
}

// The whole block calls it, with rounds that alternate. Threads from `count` on have no mass.
NO_INLINE Share share_of(u64 own, int count, int round) {
  u64* parts = reinterpret_cast<u64*>(shared.wave_parts[round % 2]);
  const u64 before = wave::index() * wave::SIZE < count ? wave::exclusive_sum(own) : 0;
  if (wave::lane() == wave::SIZE - 1) parts[wave::index()] = before + own;
  __syncthreads();
  const u64 part = wave::lane() < WAVES ? parts[wave::lane()] : 0;
  return {own, before + wave_mass(wave::lane() < wave::index() ? part : 0), wave_mass(part)};
}

struct Segments {
  const Segment* all;
  int count;

  // Each wave finds it for itself, as a key.
  INLINE int max() const {
    int own = LOWEST_INT;
    UNROLL for (int i = 0; i < MAX_SEGMENTS; i += wave::SIZE) own = larger(own, at(i + wave::lane()).max);
    return wave::team_max<wave::SIZE>(own);
  }

  // The first token with that maximum.
  INLINE int argmax(int max) const {
    int first = MAX_COLUMNS;
    UNROLL for (int i = 0; i < MAX_SEGMENTS; i += wave::SIZE) {
      const Segment& segment = at(i + wave::lane());
      first = at_most(first, segment.max == max ? segment.count : MAX_COLUMNS);
    }
    return -wave::team_max<wave::SIZE>(-first);
  }

  INLINE int total_count() const {
    u32 own = 0;
    UNROLL for (int i = 0; i < MAX_SEGMENTS; i += wave::SIZE) own += i + wave::lane() < count ? at(i + wave::lane()).count : 0;
    return wave::team_sum<wave::SIZE>(own);
  }

  // Thread i gets segment i's. One whose best token has no mass has none.
  INLINE Share masses(const Weights& weights, int round) const {
    const Segment& segment = at(threadIdx.x);
    const float best = weights(value_of(segment.max)) * MAX_MASS;
    return share_of(threadIdx.x < count && best >= 1 ? u64(best * segment.weight) : 0, count, round);
  }

 private:
  INLINE const Segment& at(int i) const { return all[at_most(count - 1, i)]; }
};

template <class Row>
INLINE Segments segments_of(const Row& row, bool raw = false) {
  return {shared.list.scan.segments[raw], row.segments()};
}

// A segment's mass is a sum of floats. This moves a target within it to the same place in its tokens' exact sum.
INLINE u64 rescaled(u64 target, u64 mass, u64 exact) {
  const i64 moved = target + i64(i64(exact - mass) * (target * reciprocal(mass)));
  return min(larger(moved, 1ll), i64(exact));
}

// The key at which the cumulative mass, by index, reaches the random fraction, or `otherwise` if no token has any.
// `segments` is the result of round 0. masses_of(fragment) gives the masses of its first quad.
template <class Row, class Masses>
INLINE Key draw_by_index(const Row& row, const Share& segments, u64 random_bits, Key otherwise, Masses masses_of) {
  auto& pick = shared.pick;
  if (segments.total == 0) return otherwise;
  int tokens = TILE << row.shift();
  if (const u64 target = fraction_of(segments.total, random_bits); segments.holds(target))
    pick = {int(threadIdx.x) * tokens, target - segments.before, segments.own, otherwise};

  // Each round gives every thread an equal part, until those are quads. Rows of usual lengths take one.
  NO_UNROLL for (int round = 1; tokens > QUAD; round++) {
    __syncthreads();
    const int part = larger(QUAD, tokens / THREADS), first = pick.first + threadIdx.x * part;
    const u64 picked_target = pick.target, picked_mass = pick.mass;
    Array<u64, QUAD> masses = {};
    Array<float, QUAD> x = {};
    u64 own = 0;
    NO_UNROLL for (int i = 0; i < part && threadIdx.x * part < tokens; i += QUAD) {
      const Fragment fragment = row.read_quad(first + i);
      masses = masses_of(fragment);
      UNROLL for (int j = 0; j < QUAD; j++) own += masses[j], x[j] = fragment.x[j];
    }
    const Share share = share_of(own, tokens / QUAD, round);
    if (share.total == 0) return otherwise;
    if (const u64 target = rescaled(picked_target, picked_mass, share.total); share.holds(target)) {
      pick.first = first, pick.target = target - share.before, pick.mass = own;
      u64 before = share.before;
      UNROLL for (int j = 0; j < QUAD; before += masses[j++])
        if (before < target) pick.key = token_key(key_of(x[j]), first + j);
    }
    tokens = part;
  }
  __syncthreads();
  return pick.key;
}

}  // namespace sampling
