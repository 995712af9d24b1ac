// A block's shared memory. It stays below the 48 KB that every GPU gives a block by default.
#pragma once
#include "sampling/rules.h"

namespace sampling {

constexpr int WAVES = THREADS / wave::SIZE;
constexpr int CHUNKS_PER_THREAD = 10, MAX_CHUNKS = CHUNKS_PER_THREAD * THREADS;
constexpr int MAX_SEGMENTS = MAX_CHUNKS / wave::SIZE;                    // each has a chunk for each lane
constexpr int SEGMENTS_PER_LANE = (MAX_SEGMENTS + wave::SIZE - 1) / wave::SIZE;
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

// What a scan takes from the row, besides each segment's maximum.
struct alignas(16) Plan {
  enum { CHUNK_MAXIMA = 1, WEIGHTS = 2, ARGMAX = 4, RANK = 8, SKIPS_ROW = 16, HAS_RAW_SCAN = 32 };
  u32 flags;
  float inverse_temperature;  // of the weights
  float ranked;               // RANK counts the logits that reach this one
};

// What it finds in a segment.
struct alignas(16) Segment {
  int max;       // as a key
  float weight;  // the sum of its tokens', where that maximum has 1
  int count;     // for ARGMAX, the index of the first token with it

  static INLINE Segment empty() { return {value_key_in(LOWEST_KEY), 0, 0}; }
};

// What the first block tells the others before they help to filter, and once the filters are known.
struct Summary {
  int row_max;  // as a key
  int shortlisted;
  u64 row_mass;  // if the plan has weights
  Key min_p;

  INLINE bool is_empty() const { return row_max < value_key_in(LOWEST_FINITE_KEY); }
};
struct Outcome {
  Prefix kept;
  int row_max;
  int rejects;  // whether verify draws from the residual
};

enum { SCAN_MAIL, SUMMARY_MAIL, OUTCOME_MAIL, RESIDUAL_MAIL, MAILBOXES };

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
        struct {
          Segment segments[2][SEGMENTS_PER_LANE * wave::SIZE];  // the second are of the untouched logits
          int group_maxima[GROUPS];
        } scan;
        struct {
          Key splitters[SPANS + 1];
          Key tree[SPANS];  // the same, with node n above 2n and 2n + 1, which avoids bank conflicts in a search
          int starts[BUCKETS + 1];
          u16 buckets[SLOTS];
        } sorting;
      };
    } list;
  };
  union {
    alignas(u64) u16 chunks[SLOTS];  // those that may hold winners
    struct {
      int first;
      u64 target, mass;
      Key key;
    } pick;  // of a draw by index
  };
  union {
    uint4 wave_parts[2][WAVES];  // of a sum or maximum, in even and odd rounds
    struct {
      Bracket brackets[2];
      int max_tokens[2];  // in those
    };
  };
  Plan plan;
  Params params;
  Place place;  // verify's, for which the registers have no room during the scan
  u64 seed_options[PLAIN_OPTIONS - SEED];
  Summary summary;
  struct {
    int row_max;
    u64 mass;
  } raw;  // of the untouched logits
  Outcome outcome;
  cluster::Mailbox mailboxes[MAILBOXES];
  struct {
    int token;
    float prob;
    u64 random_bits;
  } draft;  // that verify checks, or token_logprobs' token
  Key cutoff;
  u32 extremes[2], dummy;
  int bound, chunk_count, key_count;
};

__shared__ Shared shared;

INLINE bool is_first_block() { return cluster::rank() == 0; }

// Gives every block the first one's `message`, which its first thread has written.
template <class Message>
INLINE void announce(Message& message, int mailbox) {
  constexpr int WORDS = sizeof(Message) / sizeof(int), TEAM = ceil_power_of_two(WORDS);
  int* words = reinterpret_cast<int*>(&message);
  const int rank = threadIdx.x / TEAM + 1, word = threadIdx.x % TEAM;
  __syncthreads();
  if (is_first_block() && rank < cluster::size() && word < WORDS)
    cluster::send(rank, shared.mailboxes[mailbox], words + word, words[word]);
  cluster::deliver(shared.mailboxes[mailbox], is_first_block() ? 0 : WORDS);
}

}  // namespace sampling
