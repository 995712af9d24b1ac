// Top-k of float32 merits that a wave holds in registers, with no step for each rank.
//
// At least K merits reach the K-th largest of the lanes' peaks, and as a rule not many more do. Those candidates
// are listed, one for each lane, and each finds its rank by counting the better ones.
#pragma once
#include "common/keys.h"

// Only LIVE_LANES of the lanes may hold winners.
template <class Deal, int K, int LIVE_LANES, int MOST_THREADS>
class Sieve {
  static constexpr int LANES = wave::SIZE, PER_LANE = Deal::PER_LANE, CAPACITY = 64;
  static_assert(K <= CAPACITY && PER_LANE <= 32);

 public:
  using Merits = Array<float, PER_LANE>;
  struct Candidate {
    int key;
    float score;
  };
  struct alignas(8) Winner {
    int id;
    float score;
  };

  // Bit i of `eligible` says that merits[i] may win, and `peak` is the best of those. NaN counts as -inf.
  // The live lanes have the `place`s below LIVE_LANES.
  INLINE Sieve(const Merits& merits, u32 eligible, float peak, int place) {
    const float floor = larger(kth_peak(peak, place), -LARGEST_FLOAT);  // NaN cannot pass, so neither may -inf
    u32 passed = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) passed = set_bit_if(merits[i] >= floor, passed, i);
    passed &= eligible;
    count = wave::team_sum<LANES>(u32(bit_count(passed)));
    if (__builtin_expect(count < K || count > CAPACITY, false)) list_by_rounds(merits, eligible);
    else list(passed);
    wave::sync();
    release_next_kernel_if(count > 0);  // true, but not known sooner
  }

  // describe(id) gives a Candidate. Its score is only carried along.
  template <class Describe>
  INLINE void rank(Describe describe) {
    if (CAPACITY == LANES || count <= LANES) rank_candidates<1>(describe);
    else rank_candidates<CAPACITY / LANES>(describe);
    wave::sync();
  }

  INLINE Winner winner(int rank) const { return lists.winners[rank]; }

 private:
  struct Lists {
    alignas(16) float peaks[LANES];
    alignas(16) u64 keys[CAPACITY];
    int ids[CAPACITY];
    Winner winners[K];
  };
  static INLINE Lists& own_lists() {
    __shared__ Lists of_waves[MOST_THREADS / LANES];
    return of_waves[wave::index()];
  }

  Lists& lists = own_lists();
  const int lane = wave::lane();
  int count;  // of candidates

  INLINE int id_of(int item) const { return Deal::lane_part(lane) + Deal::item_part(item); }

  // The sign of a difference is counted, since a comparison and an addition would queue for the same pipe.
  // A miscount among infinities is harmless: the floor is only a guess, which the number of candidates confirms.
  INLINE float kth_peak(float peak, int place) {
    if (place < LIVE_LANES) lists.peaks[place] = peak;
    wave::sync();
    Array<u32, 2> above = {};
    UNROLL for (int i = 0; i < LIVE_LANES; i++) above[i % 2] += u32(bits_of(peak - lists.peaks[i])) >> 31;
    return value_of(~wave::team_max<LANES>(above[0] + above[1] < K ? ~key_of(peak) : LOWEST_INT));
  }

  INLINE void list(u32 passed) {
    int listed = 0;
    NO_UNROLL do {
      const u32 lanes = wave::team_ballot<LANES>(passed != 0);
      const int item = bit_length(passed) - 1;
      if (passed) lists.ids[listed + bit_count(lanes & wave::lanes_below())] = id_of(item), passed ^= 1u << item;
      listed += bit_count(lanes);
    } while (listed < count);
  }

  // For ties, and for winners that crowd into a few lanes: each round lists the best that is left.
  INLINE void list_by_rounds(const Merits& merits, u32 eligible) {
    Array<int, PER_LANE> keys;
    UNROLL for (int i = 0; i < PER_LANE; i++) keys[i] = eligible >> i & 1 ? key_of(without_nan(merits[i])) : LOWEST_INT;
    NO_UNROLL for (count = 0; count < K; count++) {
      int best = keys[0], item = 0;
      UNROLL for (int i = 1; i < PER_LANE; i++) item = keys[i] > best ? i : item, best = larger(best, keys[i]);
      const int id = -wave::team_max<LANES>(best == wave::team_max<LANES>(best) ? -id_of(item) : LOWEST_INT);
      const bool won = best != LOWEST_INT && id == id_of(item);
      if (won) lists.ids[count] = id;
      UNROLL for (int i = 0; i < PER_LANE; i++) keys[i] = won && i == item ? LOWEST_INT : keys[i];
    }
  }

  template <int SLOTS, class Describe>
  INLINE void rank_candidates(Describe describe) {
    constexpr int STEP = 4, USUAL = SLOTS > 1 ? LANES + STEP : at_most(LANES, ceil_div(K + K / 2, STEP) * STEP);
    Array<Winner, SLOTS> own;
    Array<u64, SLOTS> keys;
    Array<int, SLOTS> ranks = {};
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      const int at = slot * LANES + lane, id = lists.ids[min(at, count - 1)];
      const Candidate candidate = describe(id);
      own[slot] = {id, candidate.score};
      // Spare places rank below all, and so past K.
      lists.keys[at] = keys[slot] = at < count ? u64(u32(candidate.key ^ LOWEST_INT)) << 32 | u32(~id) : 0;
    }
    wave::sync();
    const auto compare_with = [&](int first) {
      UNROLL for (int i = 0; i < STEP; i++) {
        UNROLL for (int slot = 0; slot < SLOTS; slot++) ranks[slot] += lists.keys[first + i] > keys[slot];
      }
    };
    UNROLL for (int first = 0; first < USUAL; first += STEP) compare_with(first);
    NO_UNROLL for (int first = USUAL; first < count; first += STEP) compare_with(first);
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      if (ranks[slot] < K) lists.winners[ranks[slot]] = own[slot];
    }
  }
};
