// The best k tokens, for k up to LONGEST_LIST, from one read of the row. That read keeps only each chunk's peak. The
// winners lie in the k chunks with the best peaks, so one block then reads about k chunks again, from the cache.
#pragma once
#include "common/network.h"
#include "sample/gpu_search.h"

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
// They are ready after the next sync.
template <class Row>
INLINE void survey(const Row& row, Crew crew) {
  constexpr int TEAM = Row::LEAST_CHUNK, LOADS = 48 / Row::PER_VECTOR, TILE = LOADS * wave::SIZE;
  const float lowest = float_from(NEGATIVE_INFINITY_BITS);
  int own_peak = key_of(lowest);

  NO_UNROLL for (int run = crew.thread_from_end(); run < row.loose_runs(); run += crew.threads()) {
    own_peak = larger(own_peak, key_of(without_nan(row.peak(row.loose_vector(run)))));
  }
  NO_UNROLL for (int tile = crew.wave() * TILE; tile < row.vectors; tile += crew.waves() * TILE) {
    const int start = tile + wave::lane();
    Array<Vector, LOADS> loaded;
    UNROLL for (int i = 0; i < LOADS; i++)
      load_vector_if(i * wave::SIZE < row.vectors - start, loaded[i].words, row.address(start) + i * wave::SIZE * sizeof(Vector));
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

  // The highest floor in the range that k chunks reach, or a lower one that at most `slack` more reach. By bisection.
  INLINE Key floor_of_best(Range range, int k, int slack) const {
    Array<Key, PEAKS_PER_THREAD> keys;
    UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) keys[i] = key(i);
    Key tried = range.low;
    NO_UNROLL for (int turn = 0; range.low < range.high; turn ^= 1) {
      u32 reaching = 0;
      UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) reaching += keys[i] >= tried;
      reaching = wave::team_sum<wave::SIZE>(reaching);
      if (wave::lane() == 0) shared.wave_counts[turn][wave::index()] = reaching;
      __syncthreads();
      reaching = wave::team_sum<wave::SIZE, u32>(wave::lane() < WAVES ? shared.wave_counts[turn][wave::lane()] : 0);
      if (reaching < k) range.high = tried - 1;
      else range.low = tried;
      if (reaching - k <= slack) break;
      tried = range.high - range.width() / 2;
    }
    return range.low;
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
    NO_UNROLL for (; passing && slot < SLOTS; passing &= passing - 1) shared.chunks[slot++] = own(lowest_set_bit(passing));
    __syncthreads();
    return shared.chunk_count;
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

// A value that 2 * THREADS chunks reach: the least of the threads' second largest peaks.
INLINE int bound_for_many() {
  static_assert(2 * THREADS >= LONGEST_LIST);
  Array<int, PEAKS_PER_THREAD> own;
  UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) own[i] = shared.peaks[i * THREADS + threadIdx.x];
  return ~block::max<THREADS>(~largest<2>(own)[1]);
}

// After the survey, the first block sorts the best k keys that reach `floor` into the list. Returns their number.
template <class Row>
INLINE int shortlist(const Row& row, int k, Key floor) {
  const int slack = k / 8 + 96;
  const Chunks<Row> chunks = {row};
  Range range = {floor, highest_with(shared.peak)};
  int listed = MOST_CHUNKS;
  if (k <= FEW) {
    bound_for_few(k);
    range.low = larger(floor, lowest_with(shared.bound));
    listed = chunks.list(range.low);
  } else {
    range.low = larger(floor, lowest_with(bound_for_many()));
  }
  // Ties and clustered winners let too many pass. Narrowing then raises the floor, among the chunks and then in them.
  if (listed > 2 * k + slack) {
    range.low = chunks.floor_of_best(range, k, slack);
    if (threadIdx.x == 0) shared.chunk_count = 0;
    __syncthreads();
    listed = chunks.list(range.low);
  }
  const Tokens<Row> tokens = {row, true, listed};
  int count;
  NO_UNROLL while ((count = gather(tokens, range.low)) > SLOTS) {
    range.low = bracket_rank(tokens, range, k, slack).range.low;
    clear_list();
  }
  sort_list(count);
  return at_most(k, count);
}
