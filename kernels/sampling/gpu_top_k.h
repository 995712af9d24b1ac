// The best k tokens, for k up to MAX_LIST_K, from the chunk maxima of a scan. The winners lie in the k chunks with the
// largest maxima, so only about k chunks are read again, from the cache.
#pragma once
#include "sampling/gpu_list.h"
#include "sampling/gpu_scan.h"
#include "sampling/gpu_search.h"

namespace sampling {

// Each chunk as one token, with its maximum and its last index: its best token's key is at least that.
template <class Row>
struct Chunks {
  Row row;

  static INLINE int own(int i) { return i * THREADS + threadIdx.x; }
  INLINE int last_index(int chunk) const { return at_most(row.columns, (chunk + 1) * MIN_CHUNK << row.shift()) - 1; }
  INLINE Key key(int i) const { return token_key(shared.chunk_maxima[own(i)], last_index(own(i))); }

  // A cutoff, from `minimum` up, that k chunks reach if any does, and at most `slack` more. By bisection.
  INLINE Key cutoff_of_best(Key minimum, int k, int slack) const {
    constexpr int VALUE_ROUNDS = 8;  // these bisect values, which is quick; later ones bisect keys, which must end
    int low = value_key_in(minimum), high = shared.summary.row_max, above = 0;
    NO_UNROLL for (int round = 0; low < high; round++) {
      const int middle =
          round < VALUE_ROUNDS ? key_of(0.5f * value_of(low) + 0.5f * value_of(high)) : low / 2 + high / 2;
      const Split split = split_at(at_most(high, larger(low + 1, middle)), round);
      if (split.reaching < k) high = split.below, above = split.reaching;
      else if (low = split.from; split.reaching <= k + slack) return lowest_with(low);
    }
    return cutoff_in_tie(larger(minimum, lowest_with(low)), k - above);
  }

  // Lists those whose keys reach the cutoff, and returns their number.
  INLINE int list(Key cutoff) const {
    u32 passing = 0;
    UNROLL for (int i = 0; i < CHUNKS_PER_THREAD; i++)
      if (shared.chunk_maxima[own(i)] >= value_key_in(cutoff)) passing |= 1 << i;
    if (index_in(cutoff) < row.columns - 1) {  // the cutoff lies within a tie
      NO_UNROLL for (int i = 0; i < CHUNKS_PER_THREAD; i++) passing &= ~(u32(key(i) < cutoff) << i);
    }
    int slot = passing ? reserve_slots(&shared.chunk_count, bit_count(passing)) : 0;
    NO_UNROLL for (; passing && slot < SLOTS; passing &= passing - 1)
      shared.chunks[slot++] = own(lowest_set_bit(passing));
    __syncthreads();
    return shared.chunk_count;
  }

 private:
  // How many maxima reach a value, and the nearest on each side of it.
  struct Split {
    int reaching, from, below;
  };

  static INLINE Split split_at(int value, int round) {
    u32 reaching = 0, nearest = ~0u, farthest = 0;  // going up from the value, and around
    UNROLL for (int i = 0; i < CHUNKS_PER_THREAD; i++) {
      const int chunk_max = shared.chunk_maxima[own(i)];
      reaching += chunk_max >= value;
      nearest = min(nearest, u32(chunk_max) - value), farthest = max(farthest, u32(chunk_max) - value);
    }
    const auto of_wave = [](uint4 part) -> uint4 {
      return {wave::team_sum<wave::SIZE>(part.x), wave::unsigned_max(part.y), wave::unsigned_max(part.z)};
    };
    uint4* parts = shared.wave_parts[round % 2];
    const uint4 part = of_wave({reaching, ~nearest, farthest});
    if (wave::lane() == 0) parts[wave::index()] = part;
    __syncthreads();
    const uint4 all = of_wave(wave::lane() < WAVES ? parts[wave::lane()] : uint4{});
    return {int(all.x), int(value + ~all.y), int(value + all.z)};
  }

  // The key of the `rank`-th chunk whose maximum is the cutoff's value, or the cutoff if there are fewer.
  INLINE Key cutoff_in_tie(Key cutoff, int rank) const {
    const int first = threadIdx.x * CHUNKS_PER_THREAD;
    u32 tied = 0;
    UNROLL for (int i = 0; i < CHUNKS_PER_THREAD; i++)
      tied |= (shared.chunk_maxima[first + i] == value_key_in(cutoff)) << i;
    if (threadIdx.x == 0) shared.cutoff = cutoff;
    cumsum({u64(bit_count(tied))}, SLOTS, shared.list.cumulative);
    const int later = int(shared.list.cumulative[threadIdx.x * SLOTS_PER_THREAD]) - rank;
    if (0 <= later && later < bit_count(tied)) {
      NO_UNROLL while (bit_count(tied) > later + 1) tied &= tied - 1;
      shared.cutoff = token_key(value_key_in(cutoff), last_index(first + lowest_set_bit(tied)));
    }
    __syncthreads();
    return shared.cutoff;
  }
};

constexpr int SMALL_K = 100;  // a k for which the groups of chunks give a bound that is close enough

// Sets shared.bound to a value that k of the groups reach, and few more: each wave tries a few of their maxima.
INLINE void bound_for_small_k(int k) {
  constexpr int PER_LANE = GROUPS / wave::SIZE, TRIES = 4, TRIED_EVERY = GROUPS / (TRIES * WAVES);
  const int* maxima = shared.list.scan.group_maxima;
  const int* tried = maxima + wave::index() * TRIES * TRIED_EVERY;
  u32 counts = 0;  // a byte for each try
  UNROLL for (int i = 0; i < TRIES; i++)
    UNROLL for (int j = 0; j < PER_LANE; j++)
      if (maxima[wave::lane() * PER_LANE + j] >= tried[i * TRIED_EVERY]) counts += 1 << 8 * i;
  counts = wave::team_sum<wave::SIZE>(counts);
  if (wave::lane() < TRIES && (counts >> 8 * wave::lane() & 0xff) >= k)
    atomicMax(&shared.bound, tried[wave::lane() * TRIED_EVERY]);
  __syncthreads();
}

// Lists the chunks that hold the best k keys, and few others. Returns their number, and raises the cutoff to theirs.
template <class Row>
INLINE int list_chunks(const Row& row, int k, int slack, Key& cutoff) {
  const Chunks<Row> chunks = {row};
  int own_max = LOWEST_INT;
  UNROLL for (int i = 0; i < CHUNKS_PER_THREAD; i++) own_max = larger(own_max, shared.chunk_maxima[chunks.own(i)]);
  atomicMax(&shared.list.scan.group_maxima[threadIdx.x % GROUPS], own_max);
  __syncthreads();
  if (k <= SMALL_K) {
    bound_for_small_k(k);
    cutoff = larger(cutoff, lowest_with(shared.bound));
    const int listed = chunks.list(cutoff);
    if (listed <= 2 * k + slack) return listed;  // else ties, or winners in few groups, let too many pass
  }
  cutoff = chunks.cutoff_of_best(cutoff, k, slack);
  if (threadIdx.x == 0) shared.chunk_count = 0;
  __syncthreads();
  return chunks.list(cutoff);
}

// Gives every block the first one's chunks, cutoff and maximum. Returns the number of chunks.
INLINE int broadcast_chunks(Key& cutoff) {
  if (threadIdx.x == 0) shared.cutoff = cutoff;
  cluster::sync_own_writes();
  u64* chunks = reinterpret_cast<u64*>(shared.chunks) + threadIdx.x;
  if (cluster::rank() > 0 && threadIdx.x < SLOTS * sizeof(u16) / sizeof(u64)) *chunks = *cluster::in_block(0, chunks);
  int& row_max = shared.summary.row_max;
  if (cluster::rank() > 0 && threadIdx.x == THREADS - 1) row_max = *cluster::in_block(0, &row_max);
  cutoff = *cluster::in_block(0, &shared.cutoff);
  const int listed = *cluster::in_block(0, &shared.chunk_count);
  __syncthreads();
  return listed;
}

constexpr int MAX_SINGLE_BLOCK_K = 512;  // beyond it there is enough to read to be worth cluster barriers

// Sorts the best k keys that reach `cutoff` into the first block's list, and returns their number. The other blocks
// get 0. The first block's first thread has set shared.summary.
template <class Row>
INLINE int select_top_k(const Row& row, int k, Key cutoff) {
  const bool is_shared = k > MAX_SINGLE_BLOCK_K && cluster::size() > 1;
  if (!is_first_block() && !is_shared) return 0;
  const int slack = k / 8 + 96;
  int listed = is_first_block() ? list_chunks(row, k, slack, cutoff) : 0;
  if (is_shared) listed = broadcast_chunks(cutoff);

  const Tokens<Row> tokens = {row, listed, is_shared ? BlockGroup::whole_cluster() : BlockGroup::single_block()};
  const Key highest = highest_with(shared.summary.row_max);  // list_chunks has synchronised
  int count = gather(tokens, cutoff);
  if (count > SLOTS) {  // the chunks hold many winners each
    cutoff = bracket_rank(tokens, {cutoff, highest}, k, slack).range.low;
    clear_list();
    count = gather_many(tokens, cutoff);
  }
  if (!is_first_block()) return 0;
  sort_list(count, {cutoff, highest});
  return at_most(k, count);
}

}  // namespace sampling
