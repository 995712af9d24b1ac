// Top-k of a row that a team of lanes holds in registers.
//
// Each lane sorts its tagged keys into a queue. Each round, the team's largest head wins and its lane moves up.
// A tag costs a 32-bit key its low bits, so winners that then look equal are settled afterwards with those bits.
#pragma once
#include "common/gpu_pick.h"
#include "common/keys.h"
#include "common/network.h"

// Shifting registers costs an instruction a key, which a lone wave has time for while it waits for a round.
template <int DEPTH>
struct RegisterQueue {
  Array<int, DEPTH> keys;
  INLINE int head() const { return keys[0]; }
  INLINE void pop_if(bool won) {
    UNROLL for (int i = 0; i < DEPTH; i++) keys[i] = !won ? keys[i] : i + 1 < DEPTH ? keys[i + 1] : LOWEST_INT;
  }
};

// Shared memory costs the same at any depth. It is read one round ahead, to hide its latency.
template <int DEPTH, int MOST_THREADS>
struct SharedQueue {
  int first, second;
  const int* rest;
  INLINE explicit SharedQueue(const Array<int, DEPTH>& sorted) : first(sorted[0]), second(sorted[1]) {
    __shared__ int waiting[DEPTH][MOST_THREADS];
    UNROLL for (int i = 0; i < DEPTH; i++) waiting[i][threadIdx.x] = i + 2 < DEPTH ? sorted[i + 2] : LOWEST_INT;
    rest = &waiting[0][threadIdx.x];
  }
  INLINE int head() const { return first; }
  INLINE void pop_if(bool won) {
    if (won) first = second, second = *rest, rest += MOST_THREADS;
  }
};

// EXACT says that only the upper half of a key counts, so that tagging loses nothing.
template <class Deal, int K, bool EXACT, int MOST_THREADS>
class Selection {
 public:
  static constexpr int LANES = Deal::LANES, PER_LANE = Deal::PER_LANE, SLOTS = ceil_div(K, LANES);
  using Tag = Tagged<EXACT ? 16 : ceil_log2(LANES * PER_LANE)>;
  using Keys = Array<int, PER_LANE>;
  static_assert(K <= 64 && PER_LANE <= LONGEST_UNROLLED);

  Array<int, SLOTS> winners;  // tagged; rank r is in slot r / LANES of lane r % LANES, and spare places repeat a rank
  int best;                   // rank 0 in every lane, if EXACT

  // read_keys_again() spares the registers that would hold the keys for the rare case that needs them.
  template <class ReadKeys>
  INLINE Selection(const Keys& keys, int lane, ReadKeys read_keys_again) {
    Keys tagged;
    UNROLL for (int i = 0; i < PER_LANE; i++) tagged[i] = Tag::make(keys[i], Deal::item_part(i));
    Array<int, DEPTH> sorted = largest<DEPTH>(tagged);
    UNROLL for (int i = 0; i < DEPTH; i++) sorted[i] ^= Deal::lane_part(lane);

    const Array<int, ROUNDS> ranked = merge_lanes(sorted);
    best = ranked[0];
    Array<bool, SLOTS> like_next;
    deal_out(ranked, lane, like_next);
    bool doubt = false;
    UNROLL for (int slot = 0; slot < SLOTS; slot++) doubt |= like_next[slot];
    if constexpr (!EXACT) {
      if (__builtin_expect(wave::any(doubt), false)) settle(read_keys_again(), lane, like_next);
    }
  }

 private:
  // One more round shows whether the last winner looks equal to the first loser.
  static constexpr int ROUNDS = at_most(Deal::COLUMNS, EXACT ? K : K + 1), DEPTH = at_most(ROUNDS, PER_LANE);

  static INLINE bool look_equal(int a, int b) { return ((a ^ b) & ~Tag::MASK) == 0; }

  static INLINE Array<int, ROUNDS> merge_lanes(const Array<int, DEPTH>& sorted) {
    if constexpr (DEPTH <= (LANES == wave::SIZE ? 12 : 4)) return play_rounds(RegisterQueue<DEPTH>{sorted});
    else return play_rounds(SharedQueue<DEPTH, MOST_THREADS>(sorted));
  }

  template <class Queue>
  static INLINE Array<int, ROUNDS> play_rounds(Queue queue) {
    // Two more rounds and the scoring take about as long as the next kernel takes to start.
    constexpr int RELEASE_RANK = ROUNDS > 2 ? ROUNDS - 3 : 0;
    Array<int, ROUNDS> ranked;
    UNROLL for (int rank = 0; rank < ROUNDS; rank++) {
      ranked[rank] = wave::team_max<LANES>(queue.head());
      if constexpr (ROUNDS > 32) hold_in_each_lane(ranked[rank]);
      queue.pop_if(queue.head() == ranked[rank]);
      if (rank == RELEASE_RANK) release_next_kernel_if(ranked[rank] != LOWEST_INT);  // true, but not known sooner
    }
    return ranked;
  }

  template <int SLOT = 0>
  INLINE void deal_out(const Array<int, ROUNDS>& ranked, int lane, Array<bool, SLOTS>& like_next) {
    constexpr int FIRST = SLOT * LANES, WITH_NEXT = at_most(LANES, ROUNDS - 1 - FIRST);
    winners[SLOT] = pick<FIRST, at_most(LANES, K - FIRST)>(ranked, lane);
    if constexpr (EXACT || WITH_NEXT == 0) like_next[SLOT] = false;
    else like_next[SLOT] = (lane < WITH_NEXT) & look_equal(winners[SLOT], pick<FIRST + 1, WITH_NEXT>(ranked, lane));
    if constexpr (SLOT + 1 < SLOTS) deal_out<SLOT + 1>(ranked, lane, like_next);
  }

  // Picks each doubtful rank again, among the keys that look like it, by their dropped bits and then by id.
  INLINE void settle(const Keys& keys, int lane, const Array<bool, SLOTS>& like_next) {
    int dropped = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) dropped |= keys[i] ^ keys[i] >> 31;
    if (!wave::any(dropped & Tag::MASK)) return;  // true ties, as in rows of zeros and widened 16-bit logits

    u64 pairs = 0;  // bit r: ranks r and r + 1 look equal
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      pairs |= u64(wave::team_ballot<LANES>(like_next[slot])) << slot * LANES;
    }
    u64 doubtful = (pairs | pairs << 1) & ~0ull >> (64 - K);
    int ceiling = 0;
    NO_UNROLL while (wave::any(doubtful != 0)) {
      const int rank = doubtful ? lowest_set_bit(doubtful) : 0;
      if (!(pairs << 1 >> rank & 1)) ceiling = 1 << 2 * Tag::BITS;  // the first of a run
      const int coarse = wave::team_read<LANES>(pick<0, SLOTS>(winners, rank / LANES), rank % LANES);
      Keys open;
      UNROLL for (int i = 0; i < PER_LANE; i++) {
        const int fine = Tag::make((keys[i] & Tag::MASK) << Tag::BITS, Deal::item_part(i)) ^ Deal::lane_part(lane);
        open[i] = (look_equal(keys[i], coarse) & (fine < ceiling)) ? fine : 0;
      }
      ceiling = wave::team_max<LANES>(largest<1>(open)[0]);
      UNROLL for (int slot = 0; slot < SLOTS; slot++) {
        if (doubtful && slot * LANES + lane == rank) winners[slot] = Tag::make(coarse, Tag::id(ceiling));
      }
      doubtful &= doubtful - 1;
    }
  }
};
