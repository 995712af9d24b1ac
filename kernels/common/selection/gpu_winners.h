// From a bracket to the list of winners. Items are marked in bitmaps, so that their order owes nothing to atomics.
#pragma once
#include "common/selection/gpu_bracket.h"
#include "common/selection/gpu_tile.h"

namespace selection {

INLINE Counts unpack(u32 counts) { return {counts & 0xffff, counts >> 16}; }

// A bit for each of a thread's items that is above the bracket, or in it.
struct Marks {
  u32 above = 0, inside = 0;

  template <Dtype DTYPE, int N>
  static INLINE Marks of(const Tile<N>& tile, Bracket bracket) {
    Marks marks;
    const float high = Keys<DTYPE>::value(bracket.high), below = Keys<DTYPE>::value(bracket.low - 1);
    UNROLL for (int i = N - 1; i >= 0; i--) {
      marks.above = 2 * marks.above + is_above(tile.x[i], high);
      marks.inside = 2 * marks.inside + is_above(tile.x[i], below);
    }
    keep_in_register(marks.above), keep_in_register(marks.inside);  // so that the two chains overlap
    if (bracket.low == Keys<DTYPE>::LOWEST) marks.inside = tile.existing();  // NaN is above nothing
    marks.inside &= ~marks.above;
    return marks;
  }

  // Also leaves them in shared.wave_counts.
  INLINE Counts count_in_wave(const Group& group) const {
    const u32 sum = wave::team_sum<wave::SIZE>(u32(bit_count(above) | bit_count(inside) << 16));
    if (wave::lane() == 0) shared.wave_counts[group.own_wave] = sum;
    return unpack(sum);
  }
};

// The items in the bracket, each tagged with its number in the group.
template <int N>
INLINE void list_candidates(const Tile<N>& tile, u32 inside, int slot, const Group& group) {
  const int first = group.rank * Tile<N>::size() + Tile<N>::item(0);
  NO_UNROLL while (inside) {
    const u32 i = bit_length(inside) - 1;
    Array<float, N> x = tile.x;
    UNROLL for (int half = N / 2; half > 0; half /= 2)
      UNROLL for (int j = 0; j < N / 2; j++) x[j] = j < half && i & half ? x[j + half] : x[j];
    u64 candidate = tagged(x[0], first + i + i / QUAD * (Tile<N>::STRIDE - QUAD));
    keep_in_registers(candidate);
    if (slot < MAX_CANDIDATES) shared.own_candidates[slot] = candidate;
    inside = ++slot < MAX_CANDIDATES ? inside ^ 1u << i : 0;
  }
}

INLINE void count_in_block(Counts in_wave, const Group& group) {
  u32* own = &(group.blocks > 1 ? shared.counters.own : shared.counters.totals.all).above;
  if (wave::lane() < 2) atomicAdd(own + wave::lane(), wave::lane() ? in_wave.inside : in_wave.above);
}

// Adds up the group's counts, and joins its candidates if they fit. A team of lanes fetches those of each block.
INLINE Totals exchange(const Group& group, bool has_candidates) {
  constexpr int TEAM = 16;
  Counters& counters = shared.counters;
  group.sync_own_writes();
  if (group.blocks == 1) return {counters.totals.all};

  if (group.own_wave * wave::SIZE < group.blocks * TEAM) {
    const int rank = threadIdx.x / TEAM, lane = threadIdx.x % TEAM;
    const u64* theirs = cluster::in_block(rank, shared.own_candidates);
    const u32 count = *cluster::in_block(rank, &counters.own.above + lane % 2);
    u64 candidate = theirs[lane];
    u32 before = 0;
    if (lane < (rank < group.rank ? 4 : 2)) before = atomicAdd(&counters.totals.all.above + lane, count);
    const int start = wave::team_shuffle<TEAM>(before, 1), length = wave::team_shuffle<TEAM>(count, 1);
    if (has_candidates && start + length <= MAX_CANDIDATES) {
      if (lane < length) shared.candidates[start + lane] = candidate;
      NO_UNROLL for (int i = lane + TEAM; i < length; i += TEAM) shared.candidates[start + i] = theirs[i];
    }
  }
  __syncthreads();
  return counters.totals;
}

// Counts the best `wanted` candidates as above the bracket, in shared.won and the counts of their waves.
template <int N>
INLINE void promote_best(int count, int wanted, const Group& group) {
  constexpr int TEAM = 8, ROUND = 4 * TEAM;
  const u64* candidates = group.blocks > 1 ? shared.candidates : shared.own_candidates;
  NO_UNROLL for (int first = group.own_wave * (wave::SIZE / TEAM); first < count; first += blockDim.x / TEAM) {
    const int slot = first + wave::lane() / TEAM, helper = wave::lane() % TEAM;
    const u64 own = candidates[slot];
    int better = 0;
    NO_UNROLL for (int start = 0; start < count; start += ROUND) {
      UNROLL for (int i = 0; i < ROUND; i += TEAM)
        better += (helper + i < count - start) & is_below(own, candidates[start + helper + i]);
    }
    better = wave::team_sum<TEAM>(better);
    const int item = number_in(own) - group.rank * Tile<N>::size();
    const bool wins = (helper == 0) & (slot < count) & (better < wanted);
    if (wins & (u32(item) < Tile<N>::size())) {
      atomicAdd(&shared.wave_counts[u32(item) / (N * wave::SIZE)], 1);
      atomicOr(&shared.won[Tile<N>::bit_of(item) / 32], 1u << Tile<N>::bit_of(item) % 32);
    }
    if (group.rank > 0) {
      const int earlier = bit_count(wave::ballot(wins & (item < 0)));
      if (wave::lane() == 0) atomicAdd(&shared.counters.won_before, earlier);
    }
  }
  __syncthreads();
}

// What a block is to list.
struct Share {
  int first;  // its first winner's rank
  int ties;   // how many of its items in the bracket win, which are the first ones. It may have fewer

  static INLINE Share of_tie(Totals totals, int k) {
    const int ties = k - totals.all.above, before = totals.before.inside;
    return {int(totals.before.above) + at_most(ties, before), larger(0, ties - before)};
  }
  INLINE int winners_among(Counts counts) const { return counts.above + at_most(ties, counts.inside); }
};

// A block's: the first one's rank, and their number.
struct Winners {
  int first, count;
};

// A wave's part of shared.winners, from a word of the bitmaps for each lane.
template <int N>
INLINE void list_in_wave(int items, Counts before, Share share) {
  const int first = threadIdx.x * 32;
  u32 won = first < items ? Tile<N>::load_word(shared.won) : 0;
  if (share.ties > 0) {
    const u32 tied = first < items ? Tile<N>::load_word(shared.tied) : 0;
    int spare = before.inside + wave::inclusive_sum<wave::SIZE>(bit_count(tied)) - share.ties;
    u32 kept = spare < bit_count(tied) ? tied : 0;
    NO_UNROLL for (; kept && spare > 0; spare--) kept ^= 1u << (bit_length(kept) - 1);
    won |= kept;
  }
  const int of_earlier_lanes = wave::inclusive_sum<wave::SIZE>(bit_count(won)) - bit_count(won);
  u16* next = shared.winners + share.winners_among(before) + of_earlier_lanes;
  NO_UNROLL for (; won; next += QUAD) {
    UNROLL for (int i = 0; i < QUAD; i++, won &= won - 1) {
      int item = first + bit_length(won & -won) - 1;
      keep_in_register(item);  // or each store would get a branch
      if (won) next[i] = item;
    }
  }
}

// Fills shared.winners, once the block has synchronised since it counted.
template <int N>
INLINE Winners list_marked(int items, Share share, const Group& group) {
  const u32 of_wave = wave::lane() * wave::SIZE * N < items ? shared.wave_counts[wave::lane()] : 0;
  const int count = share.winners_among(unpack(wave::team_sum<wave::SIZE>(of_wave)));
  if (Tile<32>::reaches_wave(group, items)) {
    const bool is_earlier = wave::lane() < group.own_wave * (32 / N);
    list_in_wave<N>(items, unpack(wave::team_sum<wave::SIZE>(is_earlier ? of_wave : 0)), share);
  }
  __syncthreads();
  return {share.first, count};
}

// What the group's tiles say of a bracket.
template <int N>
struct Verdict {
  bool is_tie;
  int items;
  Totals totals;

  template <Dtype DTYPE>
  static INLINE Verdict of(const Tile<N>& tile, Bracket bracket, const Group& group) {
    if (Tile<N>::reaches_wave(group, tile.end)) {
      const Marks marks = Marks::of<DTYPE>(tile, bracket);
      const u32 candidates = bracket.is_tie() ? 0 : marks.inside;
      const int slot = candidates ? reserve_slots(&shared.counters.listed, bit_count(candidates)) : 0;
      count_in_block(marks.count_in_wave(group), group);
      Tile<N>::store_bits(shared.won, marks.above);
      if (bracket.is_tie()) Tile<N>::store_bits(shared.tied, marks.inside);
      list_candidates(tile, candidates, slot, group);
    }
    return {bracket.is_tie(), tile.end, exchange(group, !bracket.is_tie())};
  }

  INLINE bool holds(int k) const { return k - 1 - totals.all.above < totals.all.inside; }
  INLINE bool is_final(int k) const { return holds(k) & (is_tie | (totals.all.inside <= MAX_CANDIDATES)); }

  // After any other, makes shared.bracket hold the k-th best.
  template <Dtype DTYPE>
  INLINE void leave_bracket(int k) const {
    if (!holds(k) && threadIdx.x == 0) shared.bracket = Keys<DTYPE>::all();
  }

  // After a final one. A group of several blocks must then wait at its barrier.
  INLINE Winners list_winners(const Group& group) const {
    if (group.blocks > 1) cluster::arrive_relaxed();
    Share share = Share::of_tie(totals, group.k);
    if (!is_tie) {
      promote_best<N>(totals.all.inside, group.k - totals.all.above, group);
      share = {group.rank > 0 ? int(totals.before.above + shared.counters.won_before) : 0, 0};
    }
    return list_marked<N>(items, share, group);
  }
};

}  // namespace selection
