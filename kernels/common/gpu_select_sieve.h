// Top-k of float32 merits that a team of lanes holds in registers, with no step for each rank.
//
// At least K merits reach the K-th largest of the lanes' peaks, and as a rule not many more do. Those candidates
// are listed, one for each lane, and each finds its rank by counting the better ones.
#pragma once
#include "common/keys.h"
#include "common/network.h"

// Only LIVE_LANES of the lanes may hold winners. With IDS_ONLY a candidate's key is read from the row again, which
// takes fewer instructions than listing it, but more time for a lone wave.
template <class Deal, int K, int LIVE_LANES, int MOST_THREADS, bool IDS_ONLY>
class Sieve {
  static constexpr int LANES = Deal::LANES, PER_LANE = Deal::PER_LANE, CAPACITY = 2 * LANES;
  static_assert(K <= CAPACITY && PER_LANE <= 32);

 public:
  // Few live lanes would set a low floor, so each then offers its second best as well.
  static constexpr int PEAKS = LIVE_LANES < 2 * K && 2 * LIVE_LANES <= LANES ? 2 : 1, OFFERED = LIVE_LANES * PEAKS;
  using Merits = Array<float, PER_LANE>;

  // NaN counts as -inf. Merits that do not exist, and all of a lane whose `place` is not below LIVE_LANES, cannot win.
  INLINE Sieve(const Merits& merits, const Array<float, 2>& best_two, int place) {
    pin(lane_part);
    if (lane == 0) lists.count = 0;
    const float floor = below_kth_peak(best_two, place);
    list(merits, place < LIVE_LANES ? floor : INFINITE);
    count = lists.count;
    if (__builtin_expect(wave::any(count < K || count > CAPACITY), false)) list_by_rounds(merits, place < LIVE_LANES);
    release_next_kernel_if(count > 0);  // true, but not known sooner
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
    alignas(16) float peaks[LANES];
    alignas(16) u64 ordinals[CAPACITY];
    alignas(16) Array<float, K> scores;  // of the winners
    Entry candidates[CAPACITY];
    int ids[K], count;
  };
  static INLINE Lists& own_lists() {
    __shared__ Lists of_teams[MOST_THREADS / LANES];
    return of_teams[threadIdx.x / LANES];
  }

  const float INFINITE = -float_from(NEGATIVE_INFINITY_BITS);
  Lists& lists = own_lists();
  const int lane = threadIdx.x % LANES;
  int lane_part = Deal::lane_part(lane);
  int count;  // of candidates

  // Candidates are listed by this, which is quicker to make than the id.
  INLINE int unstaggered(int item) const { return lane_part + Deal::item_part(item); }

  // Only a guess, which the number of candidates confirms.
  INLINE float below_kth_peak(const Array<float, 2>& best_two, int place) {
    if (place < LIVE_LANES) UNROLL for (int i = 0; i < PEAKS; i++) lists.peaks[place * PEAKS + i] = best_two[i];
    wave::sync();
    if (OFFERED < K) return -INFINITE;
    const float own = OFFERED == LANES && PEAKS == 1 ? best_two[0] : lists.peaks[lane % OFFERED];
    Array<u32, 2> above = {};
    UNROLL for (int i = 0; i < OFFERED; i++) above[i % 2] += is_above(lists.peaks[i], own);
    const int below = key_of(without_nan(value_of(key_of(own) - 2)));  // two steps get from 0.0 past -0.0
    return value_of(~wave::team_max<LANES>(select(above[0] + above[1] < K, ~below, LOWEST_INT)));
  }

  // Lists the merits above the floor, in any order. Those that do not exist are NaN or -inf, and so never are.
  INLINE void list(const Merits& merits, float floor) {
    Array<int, PER_LANE + 1> before = {};
    UNROLL for (int i = 0; i < PER_LANE; i++) before[i + 1] = before[i] + is_above(merits[i], floor);
    const int start = before[PER_LANE] ? atomicAdd(&lists.count, before[PER_LANE]) : 0;
    if (start + before[PER_LANE] > CAPACITY) floor = INFINITE;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      if (!(merits[i] > floor)) continue;
      Entry& entry = (lists.candidates + start)[before[i]];
      if constexpr (IDS_ONLY) entry.id = unstaggered(i);
      else entry = {unstaggered(i), merits[i]};
    }
    wave::sync();
  }

  // For ties, and for winners that crowd into a few lanes: each round lists the best that is left.
  INLINE void list_by_rounds(const Merits& merits, bool live) {
    Array<int, PER_LANE> keys;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      keys[i] = live && Deal::exists(i, lane) ? key_of(without_nan(merits[i])) : LOWEST_INT;
    }
    wave::sync();
    NO_UNROLL for (count = 0; count < K; count++) {
      const int best = wave::team_max<LANES>(largest<1>(keys)[0]);
      Array<int, PER_LANE> inverted_ids;
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        inverted_ids[i] = keys[i] == best ? ~Deal::staggered(unstaggered(i)) : LOWEST_INT;
      }
      const int id = ~wave::team_max<LANES>(largest<1>(inverted_ids)[0]);
      if (lane == 0) lists.candidates[count] = {Deal::staggered(id), value_of(best)};
      UNROLL for (int i = 0; i < PER_LANE; i++) keys[i] = inverted_ids[i] == ~id ? LOWEST_INT : keys[i];
    }
    wave::sync();
  }

  // Distinct, and in the range that is_below() takes.
  static INLINE u64 ordinal(int key, int id) { return 1ull << 62 | LongKey::make(key, id); }

  template <int SLOTS, class Row>
  INLINE void rank_candidates(const Row& row) {
    // So many are compared without a loop. Fewer peaks let more through.
    constexpr int STEP = 4, LIKELY = (ceil_div(2 * K, STEP) + (OFFERED < 3 * K)) * STEP;
    constexpr int USUAL = SLOTS > 1 ? LANES + STEP : at_most(LANES, LIKELY);
    Array<Entry, SLOTS> own;
    Array<u64, SLOTS> ordinals;
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      const int at = slot * LANES + lane;
      own[slot] = lists.candidates[min(at, count - 1)];
      own[slot].id = Deal::staggered(own[slot].id);
      const int listed = IDS_ONLY ? row.key_of_expert(own[slot].id) : key_of(own[slot].value);
      const int key = select(at < count, listed, LOWEST_INT);  // spare entries rank past K
      lists.ordinals[at] = ordinals[slot] = ordinal(key, own[slot].id);
      own[slot].value = row.score_of(own[slot].id);
    }
    wave::sync();

    Array<int, SLOTS> ranks = {};
    const auto compare_with = [&](int first) {
      UNROLL for (int i = 0; i < STEP; i++) {
        const u64 other = lists.ordinals[first + i];
        UNROLL for (int slot = 0; slot < SLOTS; slot++) ranks[slot] += is_below(ordinals[slot], other);
      }
    };
    UNROLL for (int first = 0; first < USUAL; first += STEP) compare_with(first);
    NO_UNROLL for (int first = USUAL; first < at_most(SLOTS * LANES, count); first += STEP) compare_with(first);
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      if (ranks[slot] < K) lists.ids[ranks[slot]] = own[slot].id, lists.scores[ranks[slot]] = own[slot].value;
    }
  }
};
