// The best k tokens, for k up to MAX_LIST_K, from one pass over the row, which keeps only the chunk maxima. The
// winners lie in the k chunks with the largest maxima, so only about k chunks are read again, from the cache.
#pragma once
#include "sampling/gpu_list.h"
#include "sampling/gpu_search.h"

namespace sampling {

INLINE void clear_chunk_maxima() {
  UNROLL for (int i = 0; i < CHUNKS_PER_THREAD; i++) shared.chunk_maxima[i * THREADS + threadIdx.x] = LOWEST_INT;
  if (threadIdx.x < GROUPS) shared.list.group_maxima[threadIdx.x] = LOWEST_INT;
  if (threadIdx.x == 0) {
    shared.row_max = shared.bound = LOWEST_INT;
    shared.chunk_count = shared.key_count = 0;
  }
}

// A reduce-scatter over teams of LANES lanes: result i of a team's lane l is the maximum of value i * LANES + l.
// Each step halves the values that a lane holds, so there are far fewer shuffles than a maximum for each would take.
template <int LANES, int DISTANCE = 1, int N>
INLINE auto team_maxima(const Array<float, N>& values) {
  if constexpr (DISTANCE == LANES) {
    return values;
  } else {
    const bool odd = wave::lane() & DISTANCE;
    Array<float, ceil_div(N, 2)> halved;
    UNROLL for (int i = 0; i < N; i += 2) {
      const float first = values[i], second = values[at_most(N - 1, i + 1)];
      halved[i / 2] = larger(odd ? second : first, wave::shuffle_xor(odd ? first : second, DISTANCE));
    }
    return team_maxima<LANES, 2 * DISTANCE>(halved);
  }
}

// Gives the first block the maxima of the chunks and of their groups, and every block the row's. They are ready after
// the next sync. Each block must have called clear_chunk_maxima(), and then arrived at the cluster's barrier.
template <class Row>
INLINE void find_chunk_maxima(const Row& row, BlockGroup group) {
  // With 44 values a lane, 8 blocks read 155,000 logits in one iteration, with waves to spare for read_params.
  constexpr int TEAM = Row::MIN_CHUNK, LOADS = ceil_div(44, Row::PER_VECTOR), TILE = LOADS * wave::SIZE;
  const float lowest = float_from(NEGATIVE_INFINITY_BITS);
  int own_max = key_of(lowest);

  NO_UNROLL for (int run = group.start_from_end() + wave::lane(); run < row.scalar_runs(); run += group.threads()) {
    own_max = larger(own_max, key_of(without_nan(row.max_of(row.scalar_vector(run)))));
  }
  bool waited = false;
  NO_UNROLL for (int tile = group.wave() * TILE; tile < row.vectors; tile += group.waves() * TILE) {
    const int start = tile + wave::lane();
    Array<Vector, LOADS> loaded;
    UNROLL for (int i = 0; i < LOADS; i++)
      loaded[i].load_if(i * wave::SIZE < row.vectors - start, row.address(start) + i * wave::SIZE * sizeof(Vector));
    if (!waited) cluster::wait(), waited = true;
    Array<float, LOADS> vector_maxima;
    UNROLL for (int i = 0; i < LOADS; i++) vector_maxima[i] = row.max_of(loaded[i]);
    const auto maxima = team_maxima<TEAM>(vector_maxima);
    UNROLL for (int i = 0; i < ceil_div(LOADS, TEAM); i++) {
      const int load = i * TEAM + wave::lane() % TEAM, vector = (start & -TEAM) + load * wave::SIZE;
      const int chunk_max = key_of(without_nan(maxima[i])), chunk = vector >> row.chunk_shift;
      own_max = larger(own_max, chunk_max);
      if (load >= LOADS || vector >= row.vectors) continue;
      cluster::atomic_max(0, &shared.chunk_maxima[chunk], chunk_max);
      cluster::atomic_max(0, &shared.list.group_maxima[u32(chunk) % GROUPS], chunk_max);
    }
  }
  if (!waited) cluster::wait();
  const int wave_max = wave::team_max<wave::SIZE>(own_max);
  if (wave::lane() < group.blocks) cluster::atomic_max(wave::lane(), &shared.row_max, wave_max);
}

// Each chunk as one token, with its maximum and its last index: its best token's key is at least that.
template <class Row>
struct Chunks {
  Row row;

  static INLINE int own(int i) { return i * THREADS + threadIdx.x; }
  INLINE int last_index(int chunk) const {
    return row.first_index(at_most(row.vectors, (chunk + 1) << row.chunk_shift)) - 1;
  }
  INLINE Key key(int i) const { return token_key(shared.chunk_maxima[own(i)], last_index(own(i))); }

  // A cutoff, from `minimum` up, that k chunks reach if any does, and at most `slack` more. By bisection.
  INLINE Key cutoff_of_best(Key minimum, int k, int slack) const {
    constexpr int VALUE_ROUNDS = 8;  // these bisect values, which is quick; later ones bisect keys, which must end
    int low = value_key_in(minimum), high = shared.row_max, above = 0;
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
  const int* maxima = shared.list.group_maxima;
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

// Gives every block the first one's chunks and cutoff. Returns the number of chunks.
INLINE int broadcast_chunks(Key& cutoff) {
  if (threadIdx.x == 0) shared.cutoff = cutoff;
  cluster::sync_own_writes();
  u64* chunks = reinterpret_cast<u64*>(shared.chunks) + threadIdx.x;
  if (cluster::rank() > 0 && threadIdx.x < SLOTS * sizeof(u16) / sizeof(u64)) *chunks = *cluster::in_block(0, chunks);
  cutoff = *cluster::in_block(0, &shared.cutoff);
  const int listed = *cluster::in_block(0, &shared.chunk_count);
  __syncthreads();
  return listed;
}

// The blocks that run select_top_k: the first alone, unless there is enough to read to be worth cluster barriers.
INLINE BlockGroup top_k_blocks(int k) {
  return k > 512 && cluster::size() > 1 ? BlockGroup::whole_cluster() : BlockGroup::single_block();
}

// After find_chunk_maxima, sorts the best k keys that reach `cutoff` into the first block's list, and returns their
// number. The other blocks get 0.
template <class Row>
INLINE int select_top_k(const Row& row, int k, Key cutoff) {
  const BlockGroup group = top_k_blocks(k);
  const bool is_first = cluster::rank() == 0;
  if (!is_first && group.blocks == 1) return 0;
  const int slack = k / 8 + 96;
  int listed = is_first ? list_chunks(row, k, slack, cutoff) : 0;
  if (group.blocks > 1) listed = broadcast_chunks(cutoff);

  const Tokens<Row> tokens = {row, true, listed, group};
  int count = gather(tokens, cutoff, tokens.are_few());
  if (count > SLOTS) {  // the chunks hold many winners each
    cutoff = bracket_rank(tokens, {cutoff, highest_with(shared.row_max)}, k, slack).range.low;
    clear_list();
    count = gather(tokens, cutoff);
  }
  if (!is_first) return 0;
  sort_list(count, {cutoff, highest_with(shared.row_max)});
  return at_most(k, count);
}

}  // namespace sampling
