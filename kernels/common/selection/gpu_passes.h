// The selection for more winners than a block can list: a slice is read again for each histogram, down to one key.
#pragma once
#include "common/selection/gpu_write.h"

namespace selection {

// Calls visit(place, key) in whole waves for the places from `first` on. Those outside the row get LOWEST_INT.
template <class Row, class Visit>
INLINE void for_each_key(const Row& row, int first, int end, Visit visit) {
  constexpr int LOADS = 8;
  NO_UNROLL for (int start = first; start < end; start += LOADS * wave::SIZE) {
    Array<u32, LOADS> bits;
    const int own = start + wave::lane();
    UNROLL for (int i = 0; i < LOADS; i++) bits[i] = row.bits_at(own + i * wave::SIZE);
    UNROLL for (int i = 0, place = own; i < LOADS; i++, place += wave::SIZE)
      visit(place, place >= row.head && place < end ? Keys<Row::DTYPE>::of(row.value(bits[i])) : LOWEST_INT);
  }
}

template <class Row, class Output>
INLINE void select_by_passes(const Row& row, const Level& slice, const Group& group, const Output& output) {
  const int run = ((slice.length >> lowest_set_bit(u32(group.waves()))) + wave::SIZE) & -wave::SIZE;
  const int first = slice.start + group.own_wave * run, end = at_most(slice.start + slice.length, first + run);
  Bracket bracket = Keys<Row::DTYPE>::all();
  NO_UNROLL while (!bracket.is_tie()) {
    const KeyBins bins(bracket);
    restart_count(group);
    for_each_key(row, first, end, [&](int, int key) { bins.count(key); });
    bracket = find_bracket<0>(group, [&](int bin, int count) { return bins.bracket(bin, count); });
  }

  Counts own = {};
  for_each_key(row, first, end, [&](int, int key) {
    own.above += key > bracket.low, own.inside += key == bracket.low;
  });
  own = {wave::team_sum<wave::SIZE>(own.above), wave::team_sum<wave::SIZE>(own.inside)};
  if (wave::lane() == 0) shared.long_wave_counts[group.own_wave] = own;
  count_in_block(own, group);
  const Share share = Share::of_tie(exchange(group, false), group.k);
  const Counts other = wave::lane() < group.own_wave ? shared.long_wave_counts[wave::lane()] : Counts{};
  const Counts before = {wave::team_sum<wave::SIZE>(other.above), wave::team_sum<wave::SIZE>(other.inside)};
  group.sync_own_writes();  // no block exits while another reads its counts

  int rank = share.first + share.winners_among(before), ties = share.ties - before.inside;
  NO_UNROLL for (int start = first; start < end; start += PER_THREAD * wave::SIZE) {
    u32 above = 0, tied = 0;
    for_each_key(row, start, at_most(end, start + PER_THREAD * wave::SIZE), [&](int place, int key) {
      const int bit = (place - start) / wave::SIZE;
      above |= u32(key > bracket.low) << bit, tied |= u32(key == bracket.low) << bit;
    });
    NO_UNROLL for (int place = start + wave::lane(); wave::any(above | tied); place += wave::SIZE) {
      const wave::Mask ties_here = wave::ballot(tied & 1);
      const bool wins = above & 1 || (tied & 1 && bit_count(ties_here & wave::lanes_below()) < ties);
      const wave::Mask winners = wave::ballot(wins);
      if (wins) {
        Array<int, 1> result = {place - row.head};
        output.translate(result), output.from(rank).store(bit_count(winners & wave::lanes_below()), result[0]);
      }
      rank += bit_count(winners), ties -= bit_count(ties_here), above /= 2, tied /= 2;
    }
  }
}

}  // namespace selection
