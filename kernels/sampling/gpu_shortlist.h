// The best k tokens, for k up to LONGEST_LIST, from one read of the row. That read keeps only each chunk's peak. The
// winners lie in the k chunks with the best peaks, so only about k chunks are read again, from the cache.
#pragma once
#include "sampling/gpu_list.h"
#include "sampling/gpu_search.h"

namespace sampling {

INLINE void prepare_survey() {
  UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) shared.peaks[i * THREADS + threadIdx.x] = LOWEST_INT;
  if (threadIdx.x < GROUPS) shared.list.group_peaks[threadIdx.x] = LOWEST_INT;
  if (threadIdx.x == 0) {
    shared.peak = shared.bound = LOWEST_INT;
    shared.chunk_count = shared.key_count = 0;
  }
}

// The maxima over teams of LANES lanes, shared out: result i of a team's lane l is that of value i * LANES + l.
// Each step halves the values that a lane holds, so there are far fewer exchanges than a maximum for each would take.
template <int LANES, int DISTANCE = 1, int N>
INLINE auto team_maxima(const Array<float, N>& values) {
  if constexpr (DISTANCE == LANES) {
    return values;
  } else {
    const bool odd = wave::lane() & DISTANCE;
    Array<float, ceil_div(N, 2)> halved;
    UNROLL for (int i = 0; i < N; i += 2) {
      const float first = values[i], second = values[at_most(N - 1, i + 1)];
      halved[i / 2] = larger(odd ? second : first, wave::exchange(odd ? first : second, DISTANCE));
    }
    return team_maxima<LANES, 2 * DISTANCE>(halved);
  }
}

// Gives the crew's first block the peaks of the chunks and of their groups, and every block the row's.
// They are ready after the next sync. Each block has published its prepare_survey().
template <class Row>
INLINE void survey(const Row& row, Crew crew) {
  // With 44 values a lane, 8 blocks read 155,000 logits in one turn and have waves to spare for the request.
  constexpr int TEAM = Row::LEAST_CHUNK, LOADS = ceil_div(44, Row::PER_VECTOR), TILE = LOADS * wave::SIZE;
  const float lowest = float_from(NEGATIVE_INFINITY_BITS);
  int own_peak = key_of(lowest);

  NO_UNROLL for (int run = crew.start_from_end() + wave::lane(); run < row.loose_runs(); run += crew.threads()) {
    own_peak = larger(own_peak, key_of(without_nan(row.peak(row.loose_vector(run)))));
  }
  bool awaited = false;
  NO_UNROLL for (int tile = crew.wave() * TILE; tile < row.vectors; tile += crew.waves() * TILE) {
    const int start = tile + wave::lane();
    Array<Vector, LOADS> loaded;
    UNROLL for (int i = 0; i < LOADS; i++)
      loaded[i].load_if(i * wave::SIZE < row.vectors - start, row.address(start) + i * wave::SIZE * sizeof(Vector));
    if (!awaited) cluster::await_others(), awaited = true;
    Array<float, LOADS> vector_peaks;
    UNROLL for (int i = 0; i < LOADS; i++) vector_peaks[i] = row.peak(loaded[i]);
    const auto peaks = team_maxima<TEAM>(vector_peaks);
    UNROLL for (int i = 0; i < ceil_div(LOADS, TEAM); i++) {
      const int load = i * TEAM + wave::lane() % TEAM, vector = (start & -TEAM) + load * wave::SIZE;
      const int peak = key_of(without_nan(peaks[i])), chunk = vector >> row.chunk_shift;
      own_peak = larger(own_peak, peak);
      if (load >= LOADS || vector >= row.vectors) continue;
      cluster::raise(0, &shared.peaks[chunk], peak);
      cluster::raise(0, &shared.list.group_peaks[u32(chunk) % GROUPS], peak);
    }
  }
  if (!awaited) cluster::await_others();
  const int wave_peak = wave::team_max<wave::SIZE>(own_peak);
  if (wave::lane() < crew.blocks) cluster::raise(wave::lane(), &shared.peak, wave_peak);
}

// Each chunk as one token, with its peak and its last index: its best token's key is at least that.
template <class Row>
struct Chunks {
  Row row;

  static INLINE int own(int i) { return i * THREADS + threadIdx.x; }
  INLINE int last_index(int chunk) const {
    return row.first_index(at_most(row.vectors, (chunk + 1) << row.chunk_shift)) - 1;
  }
  INLINE Key key(int i) const { return token_key(shared.peaks[own(i)], last_index(own(i))); }

  // A floor, from `least` up, that k chunks reach if any does, and at most `slack` more. By bisection.
  INLINE Key floor_of_best(Key least, int k, int slack) const {
    constexpr int EVEN_TURNS = 8;  // they halve the values, which is quick; the later ones the keys, which is sure
    int low = value_key_in(least), high = shared.peak, above = 0;
    NO_UNROLL for (int turn = 0; low < high; turn++) {
      const int middle = turn < EVEN_TURNS ? key_of(0.5f * value_of(low) + 0.5f * value_of(high)) : low / 2 + high / 2;
      const Split split = split_at(at_most(high, larger(low + 1, middle)), turn);
      if (split.reaching < k) high = split.below, above = split.reaching;
      else if (low = split.from; split.reaching <= k + slack) return lowest_with(low);
    }
    return floor_in_tie(larger(least, lowest_with(low)), k - above);
  }

  // Lists those whose keys reach the floor, and returns their number.
  INLINE int list(Key floor) const {
    u32 passing = 0;
    UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++)
      if (shared.peaks[own(i)] >= value_key_in(floor)) passing |= 1 << i;
    if (index_in(floor) < row.columns - 1) {  // the floor cuts through a tie
      NO_UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) passing &= ~(u32(key(i) < floor) << i);
    }
    int slot = passing ? take_slots(&shared.chunk_count, bit_count(passing)) : 0;
    NO_UNROLL for (; passing && slot < SLOTS; passing &= passing - 1)
      shared.chunks[slot++] = own(lowest_set_bit(passing));
    __syncthreads();
    return shared.chunk_count;
  }

 private:
  // How many peaks reach a value, and the nearest on each side of it.
  struct Split {
    int reaching, from, below;
  };

  static INLINE Split split_at(int value, int turn) {
    u32 reaching = 0, nearest = ~0u, farthest = 0;  // going up from the value, and around
    UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) {
      const int peak = shared.peaks[own(i)];
      reaching += peak >= value;
      nearest = min(nearest, u32(peak) - value), farthest = max(farthest, u32(peak) - value);
    }
    const auto of_wave = [](uint4 part) -> uint4 {
      return {wave::team_sum<wave::SIZE>(part.x), wave::largest(part.y), wave::largest(part.z)};
    };
    uint4* parts = shared.wave_parts[turn % 2];
    const uint4 part = of_wave({reaching, ~nearest, farthest});
    if (wave::lane() == 0) parts[wave::index()] = part;
    __syncthreads();
    const uint4 all = of_wave(wave::lane() < WAVES ? parts[wave::lane()] : uint4{});
    return {int(all.x), int(value + ~all.y), int(value + all.z)};
  }

  // The key of the `rank`-th chunk whose peak is the floor's value, or the floor if there are fewer.
  INLINE Key floor_in_tie(Key floor, int rank) const {
    const int first = threadIdx.x * PEAKS_PER_THREAD;
    u32 tied = 0;
    UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) tied |= (shared.peaks[first + i] == value_key_in(floor)) << i;
    if (threadIdx.x == 0) shared.floor = floor;
    add_up({u64(bit_count(tied))}, SLOTS, shared.list.running);
    const int later = int(shared.list.running[threadIdx.x * SLOTS_PER_THREAD]) - rank;
    if (0 <= later && later < bit_count(tied)) {
      NO_UNROLL while (bit_count(tied) > later + 1) tied &= tied - 1;
      shared.floor = token_key(value_key_in(floor), last_index(first + lowest_set_bit(tied)));
    }
    __syncthreads();
    return shared.floor;
  }
};

constexpr int FEW = 100;  // a k for which the groups give a bound that is close enough

// Sets shared.bound to a value that k of the groups reach, and few more: each wave tries a few of their peaks.
INLINE void bound_for_few(int k) {
  constexpr int PER_LANE = GROUPS / wave::SIZE, TRIES = 4, TRIED_EVERY = GROUPS / (TRIES * WAVES);
  const int* peaks = shared.list.group_peaks;
  const int* tried = peaks + wave::index() * TRIES * TRIED_EVERY;
  u32 counts = 0;  // a byte for each try
  UNROLL for (int i = 0; i < TRIES; i++)
    UNROLL for (int j = 0; j < PER_LANE; j++)
      if (peaks[wave::lane() * PER_LANE + j] >= tried[i * TRIED_EVERY]) counts += 1 << 8 * i;
  counts = wave::team_sum<wave::SIZE>(counts);
  if (wave::lane() < TRIES && (counts >> 8 * wave::lane() & 0xff) >= k)
    atomicMax(&shared.bound, tried[wave::lane() * TRIED_EVERY]);
  __syncthreads();
}

// Lists the chunks that hold the best k keys, and few others. Returns their number, and raises the floor to theirs.
template <class Row>
INLINE int list_chunks(const Row& row, int k, int slack, Key& floor) {
  const Chunks<Row> chunks = {row};
  if (k <= FEW) {
    bound_for_few(k);
    floor = larger(floor, lowest_with(shared.bound));
    const int listed = chunks.list(floor);
    if (listed <= 2 * k + slack) return listed;  // else ties or crowded winners have let too many pass
  }
  floor = chunks.floor_of_best(floor, k, slack);
  if (threadIdx.x == 0) shared.chunk_count = 0;
  __syncthreads();
  return chunks.list(floor);
}

// Gives every block the first one's chunks and floor. Returns the number of chunks.
INLINE int share_chunks(Key& floor) {
  if (threadIdx.x == 0) shared.floor = floor;
  cluster::sync_own_writes();
  u64* chunks = reinterpret_cast<u64*>(shared.chunks) + threadIdx.x;
  if (cluster::rank() > 0 && threadIdx.x < SLOTS * sizeof(u16) / sizeof(u64)) *chunks = *cluster::in_block(0, chunks);
  floor = *cluster::in_block(0, &shared.floor);
  const int listed = *cluster::in_block(0, &shared.chunk_count);
  __syncthreads();
  return listed;
}

// The blocks that make a shortlist: the first alone, unless there is enough to read to repay the cluster's barriers.
INLINE Crew shortlisters(int k) { return k > 512 && cluster::size() > 1 ? Crew::whole_cluster() : Crew::alone(); }

// After the survey, sorts the best k keys that reach `floor` into the first block's list, and returns their number.
// The other blocks get 0.
template <class Row>
INLINE int shortlist(const Row& row, int k, Key floor) {
  const Crew crew = shortlisters(k);
  const bool leads = cluster::rank() == 0;
  if (!leads && crew.blocks == 1) return 0;
  const int slack = k / 8 + 96;
  int listed = leads ? list_chunks(row, k, slack, floor) : 0;
  if (crew.blocks > 1) listed = share_chunks(floor);

  const Tokens<Row> tokens = {row, true, listed, crew};
  int count = gather(tokens, floor, tokens.are_few());
  if (count > SLOTS) {  // the chunks hold many winners each
    floor = bracket_rank(tokens, {floor, highest_with(shared.peak)}, k, slack).range.low;
    clear_list();
    count = gather(tokens, floor);
  }
  if (!leads) return 0;
  sort_list(count, {floor, highest_with(shared.peak)});
  return at_most(k, count);
}

}  // namespace sampling
