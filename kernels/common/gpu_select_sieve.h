// Top-k of float32 values that a team of lanes holds in registers, with no step for each rank.
//
// At least K values reach the K-th largest of the lanes' maxima, and as a rule not many more do. Those candidates
// are listed, one for each lane, and each finds its rank by counting the better ones.
#pragma once
#include "common/keys.h"
#include "common/network.h"

// Only ACTIVE_LANES of the lanes may hold winners. With IDS_ONLY a candidate's key is read from the row again, which
// takes fewer instructions than listing it, but more time when latency counts.
template <class LaneMap, int K, int ACTIVE_LANES, int MAX_THREADS, bool IDS_ONLY>
class Sieve {
  static constexpr int LANES = LaneMap::LANES, PER_LANE = LaneMap::PER_LANE, CAPACITY = 2 * LANES;
  static_assert(K <= CAPACITY && PER_LANE <= 32);

 public:
  // Few active lanes would give a low cutoff, so each then contributes its second best as well.
  static constexpr int MAXIMA_PER_LANE = ACTIVE_LANES < 2 * K && 2 * ACTIVE_LANES <= LANES ? 2 : 1;
  static constexpr int MAXIMA = ACTIVE_LANES * MAXIMA_PER_LANE;
  using Values = Array<float, PER_LANE>;

  // NaN counts as -inf. A lane is active if its `place` is below ACTIVE_LANES. Values past the row's end cannot win.
  INLINE Sieve(const Values& values, const Array<float, 2>& best_two, int place) {
    keep_in_register(lane_part);
    if (lane == 0) lists.count = 0;
    const float cutoff = below_kth_maximum(best_two, place);
    list(values, place < ACTIVE_LANES ? cutoff : INFINITE);
    count = lists.count;
    if (__builtin_expect(wave::any(count < K || count > CAPACITY), false)) list_by_rounds(values, place < ACTIVE_LANES);
    release_next_kernel_if(count > 0);  // always true; delays the release
  }

  // The row's scores are worked out while the ranks are counted.
  template <class Row>
  INLINE void rank(const Row& row) {
    if (__builtin_expect(wave::any(count > LANES), K > LANES * 5 / 8)) rank_candidates<2>(row);
    else rank_candidates<1>(row);
    wave::sync();
  }

  INLINE int id(int rank) const { return lists.ids[rank]; }
  INLINE const Array<float, K>& scores() const { return lists.scores; }

 private:
  struct alignas(8) Entry {
    int id;
    float value;
  };
  struct Lists {
    alignas(16) float maxima[LANES];
    alignas(16) u64 sort_keys[CAPACITY];
    alignas(16) Array<float, K> scores;  // of the winners
    Entry candidates[CAPACITY];
    int ids[K], count;
  };
  static INLINE Lists& own_lists() {
    __shared__ Lists of_teams[MAX_THREADS / LANES];
    return of_teams[threadIdx.x / LANES];
  }

  const float INFINITE = -float_from(NEGATIVE_INFINITY_BITS);
  Lists& lists = own_lists();
  const int lane = threadIdx.x % LANES;
  int lane_part = LaneMap::lane_part(lane);
  int count;  // of candidates

  // Candidates are listed by this, which is quicker to make than the id.
  INLINE int unswizzled(int item) const { return lane_part + LaneMap::item_part(item); }

  // The cutoff. It is an estimate, which the number of candidates confirms.
  INLINE float below_kth_maximum(const Array<float, 2>& best_two, int place) {
    if (place < ACTIVE_LANES)
      UNROLL for (int i = 0; i < MAXIMA_PER_LANE; i++) lists.maxima[place * MAXIMA_PER_LANE + i] = best_two[i];
    wave::sync();
    if (MAXIMA < K) return -INFINITE;
    const float own = MAXIMA == LANES && MAXIMA_PER_LANE == 1 ? best_two[0] : lists.maxima[lane % MAXIMA];
    Array<u32, 2> above = {};
    UNROLL for (int i = 0; i < MAXIMA; i++) above[i % 2] += is_above(lists.maxima[i], own);
    const int below = key_of(without_nan(value_of(key_of(own) - 2)));  // two steps get from 0.0 past -0.0
    return value_of(~wave::team_max<LANES>(select(above[0] + above[1] < K, ~below, LOWEST_INT)));
  }

  // Lists the values above the cutoff, in any order. Those past the row's end are NaN or -inf, and so never are.
  INLINE void list(const Values& values, float cutoff) {
    Array<int, PER_LANE + 1> before = {};
    UNROLL for (int i = 0; i < PER_LANE; i++) before[i + 1] = before[i] + is_above(values[i], cutoff);
    const int start = before[PER_LANE] ? atomicAdd(&lists.count, before[PER_LANE]) : 0;
    if (start + before[PER_LANE] > CAPACITY) cutoff = INFINITE;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      if (!(values[i] > cutoff)) continue;
      Entry& entry = (lists.candidates + start)[before[i]];
      if constexpr (IDS_ONLY) entry.id = unswizzled(i);
      else entry = {unswizzled(i), values[i]};
    }
    wave::sync();
  }

  // The slow path, for ties and for winners that lie in a few lanes: each round lists the best that is left.
  INLINE void list_by_rounds(const Values& values, bool active) {
    Array<int, PER_LANE> keys;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      keys[i] = active && LaneMap::exists(i, lane) ? key_of(without_nan(values[i])) : LOWEST_INT;
    }
    wave::sync();
    NO_UNROLL for (count = 0; count < K; count++) {
      const int best = wave::team_max<LANES>(largest<1>(keys)[0]);
      Array<int, PER_LANE> inverted_ids;
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        inverted_ids[i] = keys[i] == best ? ~LaneMap::swizzled(unswizzled(i)) : LOWEST_INT;
      }
      const int id = ~wave::team_max<LANES>(largest<1>(inverted_ids)[0]);
      if (lane == 0) lists.candidates[count] = {LaneMap::swizzled(id), value_of(best)};
      UNROLL for (int i = 0; i < PER_LANE; i++) keys[i] = inverted_ids[i] == ~id ? LOWEST_INT : keys[i];
    }
    wave::sync();
  }

  // Distinct, and in the range that is_below() takes.
  static INLINE u64 sort_key(int key, int id) { return 1ull << 62 | LongKey::make(key, id); }

  template <int SLOTS, class Row>
  INLINE void rank_candidates(const Row& row) {
    // So many are compared without a loop. Fewer maxima give more candidates.
    constexpr int STEP = 4, LIKELY = (ceil_div(2 * K, STEP) + (MAXIMA < 3 * K)) * STEP;
    constexpr int UNROLLED = SLOTS > 1 ? LANES + STEP : at_most(LANES, LIKELY);
    Array<Entry, SLOTS> own;
    Array<u64, SLOTS> sort_keys;
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      const int at = slot * LANES + lane;
      own[slot] = lists.candidates[min(at, count - 1)];
      own[slot].id = LaneMap::swizzled(own[slot].id);
      const int listed = IDS_ONLY ? row.key_of_expert(own[slot].id) : key_of(own[slot].value);
      const int key = select(at < count, listed, LOWEST_INT);  // spare entries rank past K
      lists.sort_keys[at] = sort_keys[slot] = sort_key(key, own[slot].id);
      own[slot].value = row.score_of(own[slot].id);
    }
    wave::sync();

    Array<int, SLOTS> ranks = {};
    const auto compare_with = [&](int first) {
      UNROLL for (int i = 0; i < STEP; i++) {
        const u64 other = lists.sort_keys[first + i];
        UNROLL for (int slot = 0; slot < SLOTS; slot++) ranks[slot] += is_below(sort_keys[slot], other);
      }
    };
    UNROLL for (int first = 0; first < UNROLLED; first += STEP) compare_with(first);
    NO_UNROLL for (int first = UNROLLED; first < at_most(SLOTS * LANES, count); first += STEP) compare_with(first);
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      if (ranks[slot] < K) lists.ids[ranks[slot]] = own[slot].id, lists.scores[ranks[slot]] = own[slot].value;
    }
  }
};
