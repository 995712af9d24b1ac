// A block's shared memory. It stays below the 48 KB that every GPU gives a block by default.
#pragma once
#include "sampling/rules.h"

namespace sampling {

constexpr int WAVES = THREADS / wave::SIZE;
constexpr int CHUNKS_PER_THREAD = 10, MAX_CHUNKS = CHUNKS_PER_THREAD * THREADS;
constexpr int SLOTS_PER_THREAD = 3, SLOTS = SLOTS_PER_THREAD * THREADS;  // of a list, or bins of a histogram
constexpr int CELLS = 2 * SLOTS;                                         // of a histogram: bins times their copies
constexpr int GROUPS = 128;                                              // chunk c is in group c % GROUPS
constexpr int SHORT_LIST = 128, SPANS = 64, BUCKETS = 16 * SPANS;        // of a sort

// A range of keys, with the count or mass of the tokens above it and in it.
struct Bracket {
  Range range;
  u64 above, inside;
  INLINE bool spans(u64 target) const { return above < target && target <= above + inside; }
};

struct alignas(16) Shared {
  union {
    int chunk_maxima[MAX_CHUNKS];  // as keys
    u64 coarse[SLOTS];             // the cumulative mass by distance from the row's maximum
  };
  union {
    struct {
      u32 low[CELLS], high[CELLS];  // halves, since 64-bit atomics are slow here
    } cells;
    struct {
      Key keys[SLOTS];
      union {
        u64 cumulative[SLOTS];
        Key own_keys[SLOTS];  // this block's part of `keys`
        int group_maxima[GROUPS];
        struct {
          Key splitters[SPANS + 1];
          Key tree[SPANS];  // the same, with node n above 2n and 2n + 1, which avoids bank conflicts in a search
          int starts[BUCKETS + 1];
          u16 buckets[SLOTS];
        } sorting;
      };
    } list;
  };
  alignas(u64) u16 chunks[SLOTS];  // those that may hold winners
  Params params;
  Bracket brackets[2];
  int max_tokens[2];           // in those
  uint4 wave_parts[2][WAVES];  // of a sum or maximum, in even and odd rounds
  Key cutoff;
  u32 extremes[2], dummy;
  int row_max, bound, chunk_count, key_count;
};

__shared__ Shared shared;

}  // namespace sampling
