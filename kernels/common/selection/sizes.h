// The sizes that the selection and its launcher share.
#pragma once
#include "common/base.h"

namespace selection {

// The items that a thread holds in registers. Those of a block are a tile. Fewer leave the compiler room to overlap
// their instructions, which counts where a row has a multiprocessor to itself.
constexpr int PER_THREAD = 32, DIRECT_PER_THREAD = 16;
constexpr int MIN_THREADS = 256, MAX_THREADS = 1024, MAX_BLOCKS = 16;
constexpr int MIN_TILE = MIN_THREADS * PER_THREAD;  // also the most chunks, and winners, that a block can list
constexpr int QUAD = 4, MAX_PARENTS = MIN_TILE / QUAD;  // the largest k for which chunks are selected first
constexpr int MULTIPROCESSORS = 132;                    // of the GPUs that clusters were measured on
constexpr int RESIDENT_BLOCKS = 2 * MULTIPROCESSORS;    // of 512 threads

// Chunks of 2^shift values are few enough for a block with this share of a row.
INLINE constexpr int chunk_shift(int share) {
  return ceil_log2(ceil_div(share < QUAD * MIN_TILE ? QUAD * MIN_TILE : share, MIN_TILE));
}

}  // namespace selection
