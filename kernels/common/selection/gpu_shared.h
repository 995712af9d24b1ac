// A block's shared memory. It stays below the 48 KB that every GPU gives a block by default.
#pragma once
#include "common/gpu_cluster.h"
#include "common/selection/sizes.h"

namespace selection {

constexpr int RADIX = 32, BINS = RADIX * RADIX;    // of a histogram
constexpr int SAMPLES = 32, MAX_CANDIDATES = 256;  // both are ranked by comparing all pairs

// The blocks that select k of a row.
struct Group : BlockGroup {
  int k;
  int own_wave;  // in a form that tells the compiler that branches on it do not split the wave

  INLINE int waves() const { return blockDim.x / wave::SIZE; }
  // Steps that do not grow with the tile take this many, or fewer.
  INLINE bool among_first(int threads) const { return own_wave < threads / wave::SIZE; }
};

// The values that the first histogram covers. scale * x + offset goes from 0 to 1 over them.
struct alignas(16) Span {
  float scale, offset, start, width;
};

// The keys from `low` to `high`, which about `count` items have. The k-th best is thought to be among them.
struct alignas(16) Bracket {
  int low, high, count;
  INLINE bool is_tie() const { return low >= high; }
};

// Of the items above a bracket, and in it.
struct alignas(8) Counts {
  u32 above, inside;
};

// Those of all the group's blocks, and of the blocks before this one.
struct alignas(16) Totals {
  Counts all, before;
};

struct Counters {
  Totals totals;
  Counts own;
  int listed;      // candidates of this block
  u32 won_before;  // candidates of the earlier blocks that have won
};

struct alignas(16) Shared {
  union {
    float maxima[MIN_TILE];  // of the chunks, until the threads hold them
    struct {
      u16 winners[MIN_TILE];                                           // their items' numbers, ascending
      u64 own_candidates[MAX_CANDIDATES], candidates[MAX_CANDIDATES];  // the items in the bracket
      u32 won[MAX_THREADS];                                            // a bit for each item
      union {
        u32 tied[MAX_THREADS];  // likewise
        int next_parents[MAX_PARENTS];
        Counts long_wave_counts[wave::SIZE];  // of gpu_passes.h
      };
    };
  };
  int parents[MAX_PARENTS];         // where this block's winning chunks of the level above start
  alignas(16) u32 bins[BINS], bin_sums[RADIX];  // the best values' come first
  float samples[SAMPLES];
  Span span;
  Bracket bracket;
  Counters counters;
  int first_item;               // the first thread's, which has no register to spare for it
  u32 wave_counts[wave::SIZE];  // Counts, in the two halves of a word
};

__shared__ Shared shared;

}  // namespace selection
