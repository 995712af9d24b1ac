// The positions of a row's best k values, ascending, for any k. Ties go to the lower position.
//
// The blocks of a cluster hold a slice each in registers, and agree on the k-th best. A longer row is first cut into
// chunks. Its winners lie in the k chunks with the best maxima, so the same selection picks those, and then among
// their parts. Each block keeps its own winners throughout, which is why they stay in order.
#pragma once
#include "common/selection/gpu_winners.h"

namespace selection {

// Calls output.store(rank, output.translate(position_of(i))) for each winner. A translation may load from memory.
template <class Output, class PositionOf>
INLINE void write(const Output& output, Winners winners, PositionOf position_of) {
  constexpr int AT_ONCE = 4;
  const int first = wave::index() * AT_ONCE * wave::SIZE + wave::lane();
  NO_UNROLL for (int start = first; start < winners.count; start += AT_ONCE * THREADS) {
    Array<int, AT_ONCE> results;
    UNROLL for (int i = 0; i < AT_ONCE; i++) results[i] = position_of(at_most(winners.count - 1, start + i * wave::SIZE));
    output.translate(results);
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      if (start + i * wave::SIZE < winners.count) output.store(winners.first + start + i * wave::SIZE, results[i]);
  }
}

// How the row is cut, alike in all blocks.
struct Slices {
  int places, shift, length;

  INLINE Slices(int places, BlockGroup group, int k) : places(places), shift(0) {
    const int share = (places - 1 >> lowest_set_bit(u32(group.blocks))) + 1;
    if (share > TILE && k <= MAX_PARENTS) shift = larger(ceil_log2(QUAD), bit_length(u32(share - 1) / TILE));
    const int unit = larger(QUAD << shift, wave::SIZE * QUAD);
    length = share + unit - 1 & -unit;
  }
  INLINE Level level(int rank) const { return {shift, larger(0, at_most(length, places - rank * length)), rank * length}; }
};

// Keeps the winning chunks as parents, and cuts each into as many items as a tile has room for.
INLINE Level descend(const Level& level, int count, int k) {
  Array<int, MAX_PARENTS / THREADS> starts = {};
  UNROLL for (int i = 0, slot = threadIdx.x; i < MAX_PARENTS / THREADS; i++, slot += THREADS)
    if (slot < count) starts[i] = level.place(shared.winners[slot] << level.shift);
  __syncthreads();
  UNROLL for (int i = 0; i < MAX_PARENTS / THREADS; i++) shared.parents[i * THREADS + threadIdx.x] = starts[i];
  __syncthreads();
  const int shift = level.shift - (ceil_log2(TILE) - bit_length(u32(k - 1)));
  return {shift <= 0 ? 0 : larger(ceil_log2(QUAD), shift), count << level.shift, 0, level.shift};
}

// One of SAMPLES items of the top level that are evenly spread, for each of the first threads.
template <class Row>
INLINE float sample_value(const Row& row) {
  const int place = row.head + (2 * threadIdx.x + 1) * u32(row.end - row.head) / (2 * SAMPLES);
  u32 bits = 0;
  load_bits_if<Row::DTYPE>(threadIdx.x < SAMPLES, bits, row.origin + place * row.step);
  return row.value(bits);
}

INLINE float sample_maximum(const Slices& slices, BlockGroup group) {
  if (threadIdx.x >= SAMPLES) return 0;
  const int rank = threadIdx.x & group.blocks - 1, items = slices.level(rank).items();
  return *cluster::in_block(rank, shared.maxima + (2 * threadIdx.x + 1) * items / (2 * SAMPLES));
}

template <class Row>
NO_INLINE Tile read_tile(Row row, Level level, int offset) { return Tile::of_values(row, {0, level.length, level.start}, offset); }

// With more winners than parents can list, a long slice is read again for each histogram, down to a single key.
template <class Row, class Output>
INLINE void select_by_passes(const Row& row, const Level& level, BlockGroup group, int k, const Output& output) {
  constexpr Dtype DTYPE = Row::DTYPE;
  int offset;
  const auto for_each_tile = [&](auto visit) {
    NO_UNROLL for (offset = 0; offset < level.length; offset += TILE) visit(read_tile(row, level, offset));
  };
  Bracket bracket = Keys<DTYPE>::all();
  NO_UNROLL while (!bracket.is_tie()) bracket = narrow<DTYPE>(bracket, group, k, for_each_tile);

  Counts in_wave = {};
  for_each_tile([&](const Tile& tile) {
    const Counts more = Marks::of<DTYPE>(tile, bracket).count_in_wave();
    in_wave.above += more.above, in_wave.inside += more.inside;
  });
  const Totals totals = Totals::of(in_wave, group);
  int first = totals.first_rank_in_tie(k), ties = totals.ties_wanted(k);
  group.sync_own_writes();  // no block exits while another reads its counts

  for_each_tile([&](const Tile& tile) {
    const Marks marks = Marks::of<DTYPE>(tile, bracket);
    marks.count_in_wave();
    __syncthreads();
    const int count = list_winners(marks.in_order(), ties);
    write(output, {first, count}, [&](int i) { return level.start + offset + shared.winners[i] - row.head; });
    first += count;
  });
}

// Goes down through the levels of chunks, and returns the level of values.
template <class Row>
INLINE Level select_chunks(const Row& row, const Slices& slices, BlockGroup group, int k, Span& span) {
  Level level = slices.level(group.rank);
  NO_UNROLL do {
    find_maxima(row, level);
    clear_bins();
    if (level.parent_shift) {
      __syncthreads();
    } else {
      group.sync_own_writes();
      span = span_of_samples(sample_maximum(slices, group), k, row.end >> level.shift, row.end);
    }
    const Winners winners = select_in_tile<Row::DTYPE>(Tile::of_maxima(level), group, k, span);
    if (group.blocks > 1) cluster::wait();
    level = descend(level, winners.count, k);
  } while (level.shift);
  return level;
}

// `span` is known unless this is the top level.
template <class Row, class Output>
INLINE void select_values(const Row& row, const Level& level, BlockGroup group, int k, Span span, const Output& output) {
  const bool is_top = !level.parent_shift;
  const float sample = is_top ? sample_value(row) : 0;
  const Tile tile = Tile::of_values(row, level);
  clear_bins();
  if (is_top) span = span_of_samples(sample, k, row.end, row.end);
  else __syncthreads();
  const Winners winners = select_in_tile<Row::DTYPE>(tile, group, k, span);
  write(output, winners, [&](int i) { return level.place(shared.winners[i]) - row.head; });
  if (group.blocks > 1) cluster::wait();
}

// All threads of a cluster call it. A row of k values or fewer is not read.
template <class Row, class Output>
INLINE void select(const Row& row, int k, const Output& output) {
  if (row.end - row.head <= k) {
    if (cluster::rank() == 0) write(output, {0, row.end - row.head}, [](int i) { return i; });
    return;
  }
  BlockGroup group = BlockGroup::single_block();
  Level level = {0, row.end};
  Span span = {};
  if (row.end > TILE) {
    group = BlockGroup::whole_cluster();
    const Slices slices(row.end, group, k);
    level = slices.level(group.rank);
    if (slices.length >> slices.shift > TILE) return select_by_passes(row, level, group, k, output);
    if (slices.shift) level = select_chunks(row, slices, group, k, span);
  }
  if (cluster::rank() < group.blocks) select_values(row, level, group, k, span, output);
}

}  // namespace selection
