// A block's shared memory. It stays below the 48 KB that every GPU gives a block by default.
#pragma once
#include "common/gpu_cluster.h"
#include "common/selection/sizes.h"

namespace selection {

constexpr int WAVES = THREADS / wave::SIZE, QUAD = 4;
constexpr int MAX_PARENTS = TILE / QUAD;            // the largest k for which chunks are selected first
constexpr int RADIX = 32, BINS = RADIX * RADIX;     // of a histogram
constexpr int SAMPLES = 64, MAX_CANDIDATES = 256;  // that are ranked by comparing all pairs

// The keys from `low` to `high`, of which about `count` items have one. The k-th best is thought to be among them.
struct alignas(16) Bracket {
  int low, high, count;
  INLINE bool is_tie() const { return low >= high; }
};

// Of the items above a bracket, and in it.
struct alignas(8) Counts {
  u32 above, inside;
};

struct alignas(16) Shared {
  union {
    float maxima[TILE];  // of the chunks, until the threads hold them
    struct {
      u16 winners[TILE];  // their items' numbers, ascending
      u64 own_candidates[MAX_CANDIDATES], candidates[MAX_CANDIDATES];  // the items in the bracket
      u32 won[THREADS];                                                // a bit for each of a thread's items
    };
  };
  int parents[MAX_PARENTS];  // where this block's winning chunks of the level above start
  u32 bins[BINS], bin_sums[RADIX];
  u64 samples[SAMPLES];
  float sorted_samples[SAMPLES];
  Bracket bracket;
  Counts counts;
  u32 wave_counts[WAVES];  // the same, in the two halves of a word
  int listed;              // candidates of this block
  u32 won_before;          // candidates of the earlier blocks that have won
};

__shared__ Shared shared;

}  // namespace selection
