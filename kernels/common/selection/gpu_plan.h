// How a block selects from its row. One wave works it out into shared memory: each instruction that all the waves
// ran would cost the block up to 16 cycles.
#pragma once
#include "common/selection/gpu_bins.h"
#include "common/selection/gpu_row.h"

namespace selection {

enum class Way {
  idle,    // the row is short, and the first block's
  all,     // it has k values or fewer, and is not read
  direct,  // gpu_direct.h, or else by levels
  levels,  // gpu_levels.h
  passes,  // gpu_passes.h
};

template <class Row>
struct alignas(16) Plan {
  Way way;
  BlockGroup blocks;
  int k;
  Level top;
  Sampling sampling;
  int slice;  // the places of each block but the last
  Row row;

  static INLINE Plan of(const Row& row, int k, bool may_be_direct) {
    const BlockGroup blocks = row.end > MIN_TILE ? BlockGroup::whole_cluster() : BlockGroup::single_block();
    const int share = ((row.end - 1) >> lowest_set_bit(u32(blocks.blocks))) + 1;
    const bool fits = share <= blockDim.x * PER_THREAD && at_most(share, k) <= MIN_TILE;
    Way way = fits || k <= MAX_PARENTS ? Way::levels : Way::passes;
    if (may_be_direct && fits && row.step == Row::SIZE) way = Way::direct;
    if (row.length() <= k) way = Way::all;
    if (cluster::rank() >= blocks.blocks) way = Way::idle;

    const bool is_chunked = way == Way::levels && !fits;
    const int shift = is_chunked ? chunk_shift(share) : 0;
    const int unit = larger(QUAD << shift, wave::SIZE * QUAD);
    Plan plan = {way, blocks, k, {shift}, Sampling::of(k, row.end >> shift, row.end), (share + unit - 1) & -unit, row};
    plan.top = plan.top_of(blocks.rank);
    return plan;
  }

  INLINE Level top_of(int rank) const {
    return {top.shift, larger(0, at_most(slice, row.end - rank * slice)), rank * slice};
  }
  INLINE Group group() const { return {blocks, k, wave::uniform_index()}; }
};

}  // namespace selection
