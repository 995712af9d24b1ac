// From a bracket to the list of winners. Items are marked in bitmaps, so that their order owes nothing to atomics.
#pragma once
#include "common/gpu_pick.h"
#include "common/selection/gpu_bracket.h"

namespace selection {

// A bit for each of a thread's items that is above the bracket, or in it.
struct Marks {
  u32 above = 0, inside = 0;

  template <Dtype DTYPE>
  static INLINE Marks of(const Tile& tile, Bracket bracket) {
    Marks marks;
    if (!tile.wave_has_items()) return marks;
    const float high = Keys<DTYPE>::value(bracket.high), below = Keys<DTYPE>::value(bracket.low - 1);
    UNROLL for (int i = PER_THREAD - 1; i >= 0; i--) {
      marks.above = 2 * marks.above + is_above(tile.x[i], high);
      marks.inside = 2 * marks.inside + is_above(tile.x[i], below);
    }
    if (bracket.low == Keys<DTYPE>::LOWEST) marks.inside = tile.existing();  // NaN is above nothing
    marks.inside &= ~marks.above;
    return marks;
  }

  INLINE Marks in_order() const {
    if constexpr (PER_THREAD > 16) return {Tile::transposed(above), Tile::transposed(inside)};
    const u32 both = Tile::transposed(above | inside << 16);
    return {both & 0xffff, both >> 16};
  }

  // Both counts in one word, so that they are added up together.
  INLINE u32 counts() const { return bit_count(above) | bit_count(inside) << 16; }
  static INLINE Counts unpack(u32 counts) { return {counts & 0xffff, counts >> 16}; }

  // For list_winners.
  INLINE Counts count_in_wave() const {
    const u32 sum = wave::team_sum<wave::SIZE>(counts());
    if (wave::lane() == 0) shared.wave_counts[wave::index()] = sum;
    return unpack(sum);
  }
};

// The counts of all the group's items, and of those in the blocks before this one.
struct Totals {
  Counts all, before;
  u32 inside_by_rank;  // each lane has a block's

  // The blocks may not write their counts or candidates again until the next barrier of the group.
  static INLINE Totals of(Counts in_wave, BlockGroup group) {
    const int lane = wave::lane();
    if (lane < 2) atomicAdd(lane ? &shared.counts.inside : &shared.counts.above, lane ? in_wave.inside : in_wave.above);
    group.sync_own_writes();
    if (group.blocks == 1) return {shared.counts};
    const Counts own = lane < group.blocks ? *cluster::in_block(lane, &shared.counts) : Counts{};
    const auto sum_if = [&](bool counts) -> Counts {
      return {wave::team_sum<wave::SIZE>(counts ? own.above : 0), wave::team_sum<wave::SIZE>(counts ? own.inside : 0)};
    };
    return {sum_if(true), sum_if(lane < group.rank), own.inside};
  }

  INLINE bool hold(u32 k) const { return all.above < k && k <= all.above + all.inside; }

  // If the bracket is one tie, how many of this block's items in it win.
  INLINE int ties_wanted(int k) const { return larger(0, int(k - all.above - before.inside)); }
  INLINE int first_rank_in_tie(int k) const { return before.above + min(before.inside, k - all.above); }
};

// Each is tagged with its item's number in the group.
INLINE void list_candidates(const Tile& tile, u32 inside, BlockGroup group) {
  Array<int, PER_THREAD> bits;
  UNROLL for (int i = 0; i < PER_THREAD; i++) bits[i] = bits_of(tile.x[i]);
  int slot = inside ? reserve_slots(&shared.listed, bit_count(inside)) : MAX_CANDIDATES;
  NO_UNROLL while (inside && slot < MAX_CANDIDATES) {
    const int i = bit_length(inside) - 1;
    shared.own_candidates[slot++] = tagged(float_from(pick<0, PER_THREAD>(bits, i)), group.rank * TILE + Tile::item(i));
    inside ^= 1u << i;
  }
}

// Copies all blocks' candidates to shared.candidates.
INLINE void fetch_candidates(BlockGroup group, const Totals& totals) {
  NO_UNROLL for (int rank = wave::uniform_index(); rank < group.blocks; rank += WAVES) {
    const int start = wave::team_sum<wave::SIZE>(wave::lane() < rank ? totals.inside_by_rank : 0);
    const int count = wave::team_shuffle<wave::SIZE>(totals.inside_by_rank, rank);
    NO_UNROLL for (int i = wave::lane(); i < count; i += wave::SIZE)
      shared.candidates[start + i] = *cluster::in_block(rank, shared.own_candidates + i);
  }
  __syncthreads();
}

// Counts the best `wanted` candidates as above the bracket, in shared.won and the counts of their waves.
INLINE void promote_best(const u64* candidates, int count, int wanted, BlockGroup group) {
  constexpr int TEAM = 4, ROUND = 4 * TEAM;
  NO_UNROLL for (int first = wave::uniform_index() * (wave::SIZE / TEAM); first < count; first += THREADS / TEAM) {
    const int slot = first + wave::lane() / TEAM, helper = wave::lane() % TEAM;
    const u64 own = candidates[slot];
    int better = 0;
    NO_UNROLL for (int start = helper; start < count; start += ROUND)
      UNROLL for (int i = 0; i < ROUND; i += TEAM) better += start + i < count ? is_below(own, candidates[start + i]) : 0;
    better = wave::team_sum<TEAM>(better);
    const int item = number_in(own) - group.rank * TILE;
    const bool wins = (helper == 0) & (slot < count) & (better < wanted);
    if (wins & (item < 0)) atomicAdd(&shared.won_before, 1);
    if (wins & (u32(item) < TILE)) {
      atomicAdd(&shared.wave_counts[u32(item) / (PER_THREAD * wave::SIZE)], 1);
      atomicOr(&shared.won[u32(item) / PER_THREAD], 1u << u32(item) % PER_THREAD);
    }
  }
  __syncthreads();
}

// Fills shared.winners with the items above the bracket and the first few in it, and returns their number. The marks
// are in order, and the block has synchronised since it counted them. `ties` is left with how many more are wanted.
INLINE int list_winners(Marks marks, int& ties) {
  const u32 of_wave = wave::lane() < WAVES ? shared.wave_counts[wave::lane()] : 0;
  const Counts all = Marks::unpack(wave::team_sum<wave::SIZE>(of_wave));
  const u32 earlier_waves = wave::team_sum<wave::SIZE>(wave::lane() < wave::index() ? of_wave : 0);
  const Counts before = Marks::unpack(earlier_waves + wave::exclusive_sum(marks.counts()));
  u32 won = marks.above;
  if (int own_ties = ties - int(before.inside); own_ties > 0)
    NO_UNROLL for (u32 rest = marks.inside; rest && own_ties--; rest &= rest - 1) won |= rest & -rest;

  u16* last = shared.winners + before.above + min(before.inside, u32(ties)) + bit_count(won);
  NO_UNROLL while (won) {
    const int i = bit_length(won) - 1;
    *--last = threadIdx.x * PER_THREAD + i, won ^= 1u << i;
  }
  __syncthreads();
  const int taken = at_most(ties, all.inside);
  ties -= taken;
  return all.above + taken;
}

// This block's winners: how many shared.winners has, and how many the blocks before it have.
struct Winners {
  int first, count;
};

// The best k of the group's tiles. The bins are clear. A group of several blocks must then wait at its barrier.
template <Dtype DTYPE>
NO_INLINE Winners select_in_tile(Tile tile, BlockGroup group, int k, Span span) {
  Bracket bracket = guess_bracket<DTYPE>(tile, group, k, span);
  Marks marks;
  Totals totals;
  for (;;) {
    NO_UNROLL while (!bracket.is_tie() && bracket.count > MAX_CANDIDATES)
      bracket = narrow<DTYPE>(bracket, group, k, [&](auto visit) { visit(tile); });
    marks = Marks::of<DTYPE>(tile, bracket);
    const Counts in_wave = marks.count_in_wave();
    const Marks ordered = marks.in_order();
    if (!bracket.is_tie()) list_candidates(tile, marks.inside, group);
    marks = ordered, shared.won[threadIdx.x] = ordered.above;
    totals = Totals::of(in_wave, group);
    if (!totals.hold(k)) bracket = Keys<DTYPE>::all();  // the guess was wrong
    else if (bracket.is_tie() || totals.all.inside <= MAX_CANDIDATES) break;
    else bracket.count = totals.all.inside;
  }

  int first = totals.first_rank_in_tie(k), ties = totals.ties_wanted(k);
  if (group.blocks > 1) {
    if (!bracket.is_tie()) fetch_candidates(group, totals);
    cluster::arrive_relaxed();
  }
  if (!bracket.is_tie()) {
    promote_best(group.blocks > 1 ? shared.candidates : shared.own_candidates, totals.all.inside, k - totals.all.above, group);
    marks = {shared.won[threadIdx.x]}, first = totals.before.above + shared.won_before, ties = 0;
  }
  return {first, list_winners(marks, ties)};
}

}  // namespace selection
