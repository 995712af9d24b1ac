// Top-k of a row that a team of lanes holds in registers.
//
// Each lane sorts its keys, tagged with their ids, into a queue. In each round the team's largest head wins, and its
// lane pops it. The tag replaces a 32-bit key's low bits, so ties in the remaining prefix are broken afterwards.
#pragma once
#include "common/gpu_pick.h"
#include "common/keys.h"
#include "common/network.h"

// Shifting registers costs an instruction a key, which the latency of a round hides if the team is a whole wave.
template <int DEPTH>
struct RegisterQueue {
  Array<int, DEPTH> keys;
  INLINE int head() const { return keys[0]; }
  INLINE void pop_if(bool won) {
    UNROLL for (int i = 0; i < DEPTH; i++) keys[i] = !won ? keys[i] : i + 1 < DEPTH ? keys[i + 1] : LOWEST_INT;
  }
};

// Shared memory costs the same at any depth. It is read one round ahead, to hide its latency.
template <int DEPTH, int MAX_THREADS>
struct SharedQueue {
  int first, second;
  const int* rest;
  INLINE explicit SharedQueue(const Array<int, DEPTH>& sorted) : first(sorted[0]), second(sorted[1]) {
    __shared__ int queued[DEPTH][MAX_THREADS];
    UNROLL for (int i = 0; i < DEPTH; i++) queued[i][threadIdx.x] = i + 2 < DEPTH ? sorted[i + 2] : LOWEST_INT;
    rest = &queued[0][threadIdx.x];
  }
  INLINE int head() const { return first; }
  INLINE void pop_if(bool won) {
    if (won) first = second, second = *rest, rest += MAX_THREADS;
  }
};

// EXACT says that only the upper half of a key counts, so that tagging loses nothing.
template <class LaneMap, int K, bool EXACT, int MAX_THREADS>
class Selection {
 public:
  static constexpr int LANES = LaneMap::LANES, PER_LANE = LaneMap::PER_LANE, SLOTS = ceil_div(K, LANES);
  using Tag = Tagged<EXACT ? 16 : ceil_log2(LANES * PER_LANE)>;
  using Keys = Array<int, PER_LANE>;
  static_assert(K <= 64 && PER_LANE <= MAX_UNROLLED);

  Array<int, SLOTS> winners;  // tagged; rank r is in slot r / LANES of lane r % LANES, and spare places repeat a rank
  int best;                   // rank 0 in every lane, if EXACT

  // read_keys_again() spares the registers that would hold the keys for the rare case that needs them.
  template <class ReadKeys>
  INLINE Selection(const Keys& keys, int lane, ReadKeys read_keys_again) {
    Keys tagged;
    UNROLL for (int i = 0; i < PER_LANE; i++) tagged[i] = Tag::make(keys[i], LaneMap::item_part(i));
    Array<int, DEPTH> sorted = largest<DEPTH>(tagged);
    UNROLL for (int i = 0; i < DEPTH; i++) sorted[i] ^= LaneMap::lane_part(lane);

    const Array<int, ROUNDS> ranked = merge_lanes(sorted);
    best = ranked[0];
    Array<bool, SLOTS> ties_next;
    distribute(ranked, lane, ties_next);
    bool any_tie = false;
    UNROLL for (int slot = 0; slot < SLOTS; slot++) any_tie |= ties_next[slot];
    if constexpr (!EXACT) {
      if (__builtin_expect(wave::any(any_tie), false)) break_ties(read_keys_again(), lane, ties_next);
    }
  }

 private:
  // One more round shows whether the last winner has the prefix of the first loser.
  static constexpr int ROUNDS = at_most(LaneMap::COLUMNS, EXACT ? K : K + 1), DEPTH = at_most(ROUNDS, PER_LANE);

  static INLINE bool same_prefix(int a, int b) { return ((a ^ b) & ~Tag::MASK) == 0; }

  static INLINE Array<int, ROUNDS> merge_lanes(const Array<int, DEPTH>& sorted) {
    if constexpr (DEPTH <= (LANES == wave::SIZE ? 12 : 4)) return merge_rounds(RegisterQueue<DEPTH>{sorted});
    else return merge_rounds(SharedQueue<DEPTH, MAX_THREADS>(sorted));
  }

  template <class Queue>
  static INLINE Array<int, ROUNDS> merge_rounds(Queue queue) {
    // Two more rounds and the scoring take about as long as the next kernel takes to start.
    constexpr int RELEASE_RANK = ROUNDS > 2 ? ROUNDS - 3 : 0;
    Array<int, ROUNDS> ranked;
    UNROLL for (int rank = 0; rank < ROUNDS; rank++) {
      ranked[rank] = wave::team_max<LANES>(queue.head());
      if constexpr (ROUNDS > 32) keep_in_vgprs(ranked[rank]);
      queue.pop_if(queue.head() == ranked[rank]);
      if (rank == RELEASE_RANK) release_next_kernel_if(ranked[rank] != LOWEST_INT);  // always true; delays the release
    }
    return ranked;
  }

  template <int SLOT = 0>
  INLINE void distribute(const Array<int, ROUNDS>& ranked, int lane, Array<bool, SLOTS>& ties_next) {
    constexpr int FIRST = SLOT * LANES, WITH_NEXT = at_most(LANES, ROUNDS - 1 - FIRST);
    winners[SLOT] = pick<FIRST, at_most(LANES, K - FIRST)>(ranked, lane);
    if constexpr (EXACT || WITH_NEXT == 0) ties_next[SLOT] = false;
    else ties_next[SLOT] = (lane < WITH_NEXT) & same_prefix(winners[SLOT], pick<FIRST + 1, WITH_NEXT>(ranked, lane));
    if constexpr (SLOT + 1 < SLOTS) distribute<SLOT + 1>(ranked, lane, ties_next);
  }

  // Picks each tied rank again, among the keys with its prefix, by their dropped bits and then by id.
  INLINE void break_ties(const Keys& keys, int lane, const Array<bool, SLOTS>& ties_next) {
    int dropped = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) dropped |= keys[i] ^ keys[i] >> 31;
    if (!wave::any(dropped & Tag::MASK)) return;  // true ties, as in rows of zeros and widened 16-bit logits

    u64 pairs = 0;  // bit r: ranks r and r + 1 have the same prefix
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      pairs |= u64(wave::team_ballot<LANES>(ties_next[slot])) << slot * LANES;
    }
    u64 tied_ranks = (pairs | pairs << 1) & ~0ull >> (64 - K);
    int limit = 0;
    NO_UNROLL while (wave::any(tied_ranks != 0)) {
      const int rank = tied_ranks ? lowest_set_bit(tied_ranks) : 0;
      if (!(pairs << 1 >> rank & 1)) limit = 1 << 2 * Tag::BITS;  // the first of a run
      const int coarse = wave::team_shuffle<LANES>(pick<0, SLOTS>(winners, rank / LANES), rank % LANES);
      Keys candidates;
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        const int fine =
            Tag::make((keys[i] & Tag::MASK) << Tag::BITS, LaneMap::item_part(i)) ^ LaneMap::lane_part(lane);
        candidates[i] = (same_prefix(keys[i], coarse) & (fine < limit)) ? fine : 0;
      }
      limit = wave::team_max<LANES>(largest<1>(candidates)[0]);
      UNROLL for (int slot = 0; slot < SLOTS; slot++) {
        if (tied_ranks && slot * LANES + lane == rank) winners[slot] = Tag::make(coarse, Tag::id(limit));
      }
      tied_ranks &= tied_ranks - 1;
    }
  }
};
