// The best k tokens, for k up to LONGEST_LIST, from one read of the row. That read keeps only each chunk's peak. The
// winners lie in the k chunks with the best peaks, so one block then reads about k chunks again, from the cache.
#pragma once
#include "common/network.h"
#include "sample/gpu_search.h"

INLINE void prepare_survey() {
  UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) shared.peaks[i * THREADS + threadIdx.x] = LOWEST_INT;
  if (threadIdx.x < GROUPS) shared.list.group_peaks[threadIdx.x] = LOWEST_INT;
  if (threadIdx.x == 0) shared.peak = LOWEST_INT, shared.bound = ~LOWEST_INT, shared.count = 0;
}

// Gives the crew's first block the chunks' peaks, and every block the row's. Both are ready after the next sync.
template <class Row>
INLINE void survey(const Row& row, Crew crew) {
  constexpr int LOADS = 40 / Row::PER_VECTOR, TILE = LOADS * wave::SIZE;
  const float lowest = float_from(NEGATIVE_INFINITY_BITS);
  const int team = at_most(wave::SIZE, 1 << row.chunk_shift);
  float own_peak = lowest;

  NO_UNROLL for (int run = crew.thread_from_end(); run < row.loose_runs(); run += crew.threads()) {
    const auto loose = row.loose_run(run);
    UNROLL for (int i = 0; i < loose.SIZE; i++) own_peak = larger(loose.x[i], own_peak);
  }
  NO_UNROLL for (int tile = crew.wave() * TILE; tile < row.vectors; tile += crew.threads() * LOADS) {
    const int start = tile + wave::lane();
    Array<Vector, LOADS> loaded;
    UNROLL for (int i = 0; i < LOADS; i++) {
      loaded[i] = {~0u, ~0u, ~0u, ~0u};
      if (start + i * wave::SIZE < row.vectors) row.load(loaded[i], start + i * wave::SIZE);
    }
    Array<float, LOADS> peaks;
    UNROLL for (int i = 0; i < LOADS; i++) {
      peaks[i] = lowest;
      UNROLL for (int j = 0; j < Row::PER_VECTOR; j++) peaks[i] = larger(row.value(loaded[i], j), peaks[i]);
      own_peak = larger(own_peak, peaks[i]);
    }
    NO_UNROLL for (int distance = 1; distance < team; distance *= 2)
      UNROLL for (int i = 0; i < LOADS; i++) peaks[i] = larger(peaks[i], wave::exchange(peaks[i], distance));
    if ((wave::lane() & (team - 1)) != 0) continue;
    UNROLL for (int i = 0; i < LOADS; i++) {
      const int vector = start + i * wave::SIZE;
      if (vector >= row.vectors) continue;
      int* peak = &shared.peaks[vector >> row.chunk_shift];
      if (team == 1 << row.chunk_shift) *cluster::in_block(0, peak) = key_of(peaks[i]);
      else cluster::raise(0, peak, key_of(peaks[i]));
    }
  }
  const int wave_peak = wave::team_max<wave::SIZE>(key_of(own_peak));
  if (wave::lane() < crew.blocks) cluster::raise(wave::lane(), &shared.peak, wave_peak);
}

// Each chunk as one token, with its peak and its last index: its best token's key is at least that.
template <class Row>
struct Chunks {
  using Handful = ::Handful<PEAKS_PER_THREAD, 1>;
  Row row;
  Crew crew = Crew::alone();

  INLINE int last_index(int chunk) const {
    return row.first_index(at_most(row.vectors, (chunk + 1) << row.chunk_shift)) - 1;
  }

  template <class Visit>
  INLINE void for_each(bool, Visit visit) const {
    Handful handful;
    UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) {
      const int chunk = i * THREADS + threadIdx.x;
      handful.x[i] = value_of(shared.peaks[chunk]);  // NaN past the last chunk
      handful.first_indices[i] = last_index(chunk);
    }
    visit(handful);
  }

  // Lists those whose keys reach the floor, and returns their number. shared.count starts at 0.
  INLINE int list(Key floor) const {
    u32 passing = 0;
    UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++)
      passing |= u32(shared.peaks[i * THREADS + threadIdx.x] >= value_key_in(floor)) << i;
    NO_UNROLL for (; passing; passing &= passing - 1) {
      const int chunk = lowest_set_bit(passing) * THREADS + threadIdx.x;
      if (token_key(shared.peaks[chunk], last_index(chunk)) < floor) continue;
      const int slot = atomicAdd(&shared.count, 1);
      if (slot < SLOTS) shared.chunks[slot] = chunk;
    }
    __syncthreads();
    return shared.count;
  }
};

// The k-th largest of GROUPS peaks of groups of chunks. Few more than k chunks reach it while k is well below GROUPS.
INLINE int bound_for_few(int k) {
  constexpr int HELPERS = THREADS / GROUPS;
  int* group_peaks = shared.list.group_peaks;
  int own = LOWEST_INT;
  UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) own = larger(own, shared.peaks[i * THREADS + threadIdx.x]);
  atomicMax(&group_peaks[threadIdx.x % GROUPS], own);
  __syncthreads();
  const int peak = group_peaks[threadIdx.x / HELPERS];
  int above = 0;
  UNROLL for (int i = 0; i < GROUPS / 4; i += HELPERS) {
    const int4 others = reinterpret_cast<int4*>(group_peaks)[i + threadIdx.x % HELPERS];
    above += (others.x > peak) + (others.y > peak) + (others.z > peak) + (others.w > peak);
  }
  return wave::team_sum<HELPERS>(above) < k ? peak : ~LOWEST_INT;
}

// This thread's second largest peak. 2 * THREADS chunks reach the least of those.
INLINE int bound_for_many() {
  static_assert(2 * THREADS >= LONGEST_LIST);
  Array<int, PEAKS_PER_THREAD> own;
  UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) own[i] = shared.peaks[i * THREADS + threadIdx.x];
  return largest<2>(own)[1];
}

// After the survey, the first block sorts the best k keys that reach `floor` into the list. Returns their number.
template <class Row>
INLINE int shortlist(const Row& row, int k, Key floor) {
  const bool few = k <= GROUPS / 2;
  const int wave_bound = ~wave::team_max<wave::SIZE>(~(few ? bound_for_few(k) : bound_for_many()));
  if (wave::lane() == 0) atomicMin(&shared.bound, wave_bound);
  __syncthreads();
  Range range = {larger(floor, lowest_with(shared.bound)), highest_with(shared.peak)};

  // Ties and sorted rows let too many pass. Narrowing then finds an exact floor, among the chunks and then in them.
  const int slack = k / 4 + 96;
  const Chunks<Row> chunks = {row};
  int listed = few ? chunks.list(range.low) : MOST_CHUNKS;
  if (listed > k + slack) {
    range.low = floor_of_best(chunks, range, k, slack);
    if (threadIdx.x == 0) shared.count = 0;
    __syncthreads();
    listed = chunks.list(range.low);
  }
  const auto tokens = Tokens<Row>::of_chunks(row, listed);
  int count = gather(tokens, range, NO_KEYS);
  if (count > SLOTS) {
    range.low = floor_of_best(tokens, range, k, slack);
    count = gather(tokens, range, NO_KEYS);
  }
  sort_list(count);
  return at_most(k, count);
}
