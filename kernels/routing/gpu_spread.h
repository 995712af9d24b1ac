// The GPU router with the lowest latency for float32 keys: a block a row, and a thread for each expert.
// It is a sieve whose cutoff comes from the waves' maxima, so that no wave has many instructions. A group is a wave.
#pragma once
#include "routing/gpu_team.h"

namespace routing {

template <class Op>
class StoredLogit {
  const char* address;

 public:
  INLINE StoredLogit(const Batch& batch, u32 row, u32 column)
      : address(batch.logits[row] + column * batch.logit_step) {}
  INLINE u64 ready() const { return u64(address); }
  INLINE float load() const { return load_float<Op::LOGITS>(address); }
};

template <class Op>
class SpreadRow {
  static constexpr int K = Op::K, WAVES = ceil_div(Op::EXPERTS, wave::SIZE), THREADS = WAVES * wave::SIZE;
  static constexpr bool GROUPED = Op::GROUPS > 1;
  // A wave's bound is its best key, and where those would give a low cutoff also its second. A group's is its second.
  static constexpr int BOUNDS_PER_WAVE = !GROUPED && 4 * WAVES < 5 * K ? 2 : 1, BOUNDS = WAVES * BOUNDS_PER_WAVE;
  static constexpr u64 NO_KEY = 1ull << 62;  // below any other, and in the range that is_below() takes
  static_assert(!Op::HASHED && K <= wave::SIZE && BOUNDS <= wave::SIZE && (!GROUPED || Op::GROUPS == WAVES));
  // So many candidates are compared without a loop.
  static constexpr int LIKELY = at_most(wave::SIZE, ceil_div(2 * K + 4, 4) * 4);

  using Scorer = routing::Scorer<Op>;
  using Team = routing::Team<Op, wave::SIZE, wave::SIZE, Layout::spread>;
  static constexpr bool SCORES_LAST = Scorer::SOFTMAX && !Scorer::NEEDS_TOTAL;  // against the best pick

  struct Shared {
    alignas(16) u64 bound_keys[BOUNDS], candidates[THREADS];
    alignas(16) Array<float, K> winning_scores;
    FixedPointSum totals[WAVES];
    float scores[THREADS];
    int bounds[BOUNDS], row_maxima[WAVES], winners[K], count;
  };

 public:
  // `Logit` loads a thread's value, as StoredLogit does.
  template <class Logit, class Job>
  static INLINE void route(const Job& batch) {
    __shared__ Shared shared;
    if (threadIdx.x >= THREADS) return;
    shared.candidates[threadIdx.x] = NO_KEY;
    if (threadIdx.x == 0) shared.count = 0;
    const u32 expert = min(threadIdx.x, Op::EXPERTS - 1);
    const Logit own_logit(batch, blockIdx.x, expert);
    const char* own_bias = batch.bias + expert * batch.bias_step;
    Team team(batch, blockIdx.x, nullptr, own_logit.ready() | (Scorer::HAS_BIAS ? u64(own_bias) : 0));

    const float bias = Scorer::HAS_BIAS ? load_float<Op::BIAS>(own_bias) : 0.0f;
    const float logit = team.row.logit(own_logit.load(), bias);
    const bool exists = THREADS == Op::EXPERTS || threadIdx.x < Op::EXPERTS;
    if constexpr (Scorer::NEEDS_TOTAL) prepare_softmax(shared, team.row, logit, exists);
    const int key = exists ? team.row.key(logit, bias) : LOWEST_INT;
    const float score = SCORES_LAST ? logit : team.row.score(logit);

    publish_bounds(shared, key);
    __syncthreads();
    if (is_candidate(shared, key) & exists) {
      const int slot = reserve_slots(&shared.count, 1);
      shared.candidates[slot] = sort_key(key, expert), shared.scores[slot] = score;
    }
    __syncthreads();
    const int count = shared.count;
    if (wave::index() == 0) rank_own_candidate<LIKELY>(shared);
    release_next_kernel_if(count > 0);  // always true; delays the release
    if (__builtin_expect(count > wave::SIZE, false)) {
      if (wave::index() > 0) rank_own_candidate<0>(shared);
      __syncthreads();
    }
    if (wave::index() > 0) return;
    wave::sync();

    const int own = min(team.lane, K - 1);
    typename Team::Picks picks = {{shared.winners[own]}, {shared.winning_scores[own]}, tree_sum(shared.winning_scores)};
    if constexpr (SCORES_LAST) {
      team.row.set_row_max(shared.winning_scores[0]);
      picks.scores[0] = team.row.score(picks.scores[0]), picks.sum = team.sum(picks.scores);
    }
    team.store(team.placed(picks));
  }

 private:
  static INLINE void prepare_softmax(Shared& shared, Scorer& scorer, float logit, bool exists) {
    const int wave_max = wave::team_max<wave::SIZE>(key_of(larger(logit, -LARGEST_FLOAT)));
    if (wave::lane() == 0) shared.row_maxima[wave::index()] = wave_max;
    __syncthreads();
    scorer.set_row_max(value_of(wave::team_max<wave::SIZE>(shared.row_maxima[wave::lane() % WAVES])));
    FixedPointSum own;
    own.add(exists ? scorer.term(logit) : 0.0f);
    own = {wave::team_sum<wave::SIZE>(own.high), wave::team_sum<wave::SIZE>(own.low)};
    if (wave::lane() == 0) shared.totals[wave::index()] = own;
    __syncthreads();
    own = wave::lane() < WAVES ? shared.totals[wave::lane()] : FixedPointSum{};
    scorer.set_total(own.team_total<wave::SIZE>());
  }

  static INLINE u64 sort_key(int key, int id) { return NO_KEY | LongKey::make(key, id); }

  // How many of the first N keys, and of any others before `count`, are above this one.
  template <int N>
  static INLINE u32 rank_of(u64 own, const u64* keys, int count = N) {
    Array<u32, 4> above = {};
    UNROLL for (int i = 0; i < N; i++) above[i % 4] += is_below(own, keys[i]);
    NO_UNROLL for (int first = N; first < count; first += 4) {
      UNROLL for (int i = 0; i < 4; i++) above[i] += is_below(own, keys[first + i]);
    }
    return above[0] + above[1] + above[2] + above[3];
  }

  static INLINE void publish_bounds(Shared& shared, int key) {
    Array<int, 2> best = {wave::team_max<wave::SIZE>(key)};
    if constexpr (GROUPED || BOUNDS_PER_WAVE == 2) {
      const int of_rest = wave::team_max<wave::SIZE>(select(key == best[0], LOWEST_INT, key));
      best[1] = bit_count(wave::ballot(key == best[0])) > 1 ? best[0] : of_rest;
    }
    if (wave::lane() > 0) return;
    UNROLL for (int i = 0; i < BOUNDS_PER_WAVE; i++) {
      const int at = wave::index() * BOUNDS_PER_WAVE + i;
      const int rank_key = GROUPED ? BestTwo{value_of(best[0]), value_of(best[1])}.group_key<Op>() : best[i];
      shared.bound_keys[at] = sort_key(rank_key, at), shared.bounds[at] = best[GROUPED ? 1 : i];
    }
  }

  // The cutoff is the lowest of the K best bounds, or of the best groups'. Each wave finds it for itself.
  static INLINE bool is_candidate(const Shared& shared, int key) {
    constexpr int KEPT = GROUPED ? Op::TOP_GROUPS : K;
    constexpr bool HAS_CUTOFF = (GROUPED ? 2 * KEPT : BOUNDS) >= K;
    const int at = wave::lane() % BOUNDS, bound = shared.bounds[at];
    const bool kept = rank_of<BOUNDS>(shared.bound_keys[at], shared.bound_keys) < KEPT;
    const int cutoff = HAS_CUTOFF ? ~wave::team_max<wave::SIZE>(select(kept, ~bound, LOWEST_INT)) : LOWEST_INT;
    return (!GROUPED || wave::ballot(kept) >> wave::index() & 1) & (key >= cutoff);
  }

  template <int UNROLLED>
  static INLINE void rank_own_candidate(Shared& shared) {
    const u64 own = shared.candidates[threadIdx.x];
    const float score = shared.scores[threadIdx.x];
    const u32 rank = rank_of<UNROLLED>(own, shared.candidates, shared.count);
    if (rank < K) shared.winners[rank] = LongKey::id(own), shared.winning_scores[rank] = score;
  }
};

}  // namespace routing
