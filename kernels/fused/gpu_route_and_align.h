// `route_and_align` on a GPU, for up to 64 tokens.
//
// Every cluster routes all the rows for itself, and each of its blocks gets all the picks. A block then writes its own
// slice of the outputs: padding first, while the logits are loading, and then the positions that belong there.
// The time is that of the longest chain of instructions. So half of a block routes while the other half pads, and a
// last cluster, which has no slice, writes the weights and ids.
#pragma once
#include "fused/gpu_partial_sums.h"

namespace fused {

// A thread block's part of an output.
class OutputSlice {
  int* values;
  u32 total, length, first;

 public:
  INLINE OutputSlice(int* values, u32 total, u32 length)
      : values(values), total(total), length(length), first(blockIdx.x * length) {
    // They would use up AMD's scalar registers while the row is routed.
    keep_in_vgprs(this->values, this->total, this->length, first);
  }

  INLINE void fill(u32 thread, u32 threads, int value) const {
    NO_UNROLL for (u32 at = first + thread; at < min(first + length, total); at += threads) values[at] = value;
  }
  INLINE void store_if(bool condition, u32 at, int value) const {
    if (condition & (at - first < length)) values[at] = value;
  }
};

// A block has a power of two of threads, and a cluster two teams for each row. A gate's rows are staged.
template <class Picker, class Op, int LANES, int MAX_THREADS, int MAX_ROWS, routing::Layout LAYOUT>
class RouteAndAlign {
  static constexpr int WIDTH = Op::K + Op::SHARED_IDS, EXPERTS = MAX_ALIGNED<Op>;
  static constexpr int MAX_TEAMS = MAX_THREADS / 2 / LANES, WORDS = ceil_power_of_two(ceil_div(EXPERTS, 32));
  static constexpr int PER_LANE = ceil_div(EXPERTS, wave::SIZE), BINS = PER_LANE * wave::SIZE;
  static_assert(MAX_ROWS <= 64 && MAX_ROWS * WIDTH <= RoutedAlignment::MAX_POSITIONS && WIDTH <= LANES);
  using Team = routing::Team<Op, LANES, MAX_THREADS / 2, LAYOUT>;

  struct Shared {
    alignas(16) u32 counts[BINS], first_blocks[BINS];
    alignas(8) u32 tokens[BINS][2];    // a bit for each token that has the expert
    u32 used[WORDS];                   // a bit for each expert that has a token
    int picked[MAX_TEAMS * WIDTH];    // by this block's teams
    short experts[MAX_ROWS * WIDTH];  // of every position
  };

  const RoutedAlignment& job;
  Shared& shared;
  const experts::Alignment& out = job.alignment;
  const OutputSlice sorted{out.sorted, out.sorted_length, job.sorted_per_cta};
  const OutputSlice block_experts{out.block_experts, out.blocks, job.blocks_per_cta};
  const u32 half = blockDim.x / 2, teams = half / LANES;

  INLINE RouteAndAlign(const RoutedAlignment& job, Shared& shared) : job(job), shared(shared) {}

 public:
  static INLINE void run(const RoutedAlignment& job) {
    __shared__ Shared shared;
    NO_UNROLL for (u32 bin = threadIdx.x; bin < BINS; bin += blockDim.x)
      shared.counts[bin] = shared.tokens[bin][0] = shared.tokens[bin][1] = 0;
    if (threadIdx.x < WORDS) shared.used[threadIdx.x] = 0;
    __syncthreads();
    RouteAndAlign(job, shared).route();
  }

 private:
  static constexpr bool STAGED = LAYOUT == routing::Layout::staged;
  static INLINE StagedLogits<Op, MAX_TEAMS>& staged() {
    __shared__ StagedLogits<Op, MAX_TEAMS> logits;
    return logits;
  }
  static INLINE const char* own_staged_row() {
    if constexpr (STAGED) return staged().rows[threadIdx.x / LANES % MAX_TEAMS];
    else return nullptr;
  }

  INLINE void route() const {
    const u32 row = cluster::rank() * teams + threadIdx.x / LANES;
    const bool routes = threadIdx.x < half && row - wave::lane() / LANES < job.rows;  // the same for a whole wave
    Team team(job, row, own_staged_row(), STAGED ? u64(job.partial_sums) | job.slices : 0);
    team.writes_weights = blockIdx.x + cluster::size() >= gridDim.x;
    if constexpr (STAGED) {
      const int first_row = cluster::rank() * teams;
      staged().fill(job, first_row, min(int(teams), int(job.rows) - first_row), team.writes_weights);
      __syncthreads();
    }
    const bool has_pick = threadIdx.x < half && row < job.rows && team.lane < WIDTH;
    int pick = -1;  // which is skipped
    if (routes) {
      const typename Team::Picks picks = team.template pick<Picker>();
      if (team.writes_weights) team.store(picks);
      const int shared_id = routing::first_shared_id<Op>(job) + team.lane - Op::K;
      if (has_pick && !team.padded) pick = team.lane < Op::K ? picks.ids[0] : shared_id;
      if (out.experts.map) pick = out.experts.mapped(pick);
    } else if (threadIdx.x >= half) {
      sorted.fill(threadIdx.x - half, half, out.positions);
      block_experts.fill(threadIdx.x - half, half, -1);
    }
    if (team.writes_weights) return;
    if (MAX_ROWS <= MAX_TEAMS || cluster::size() == 1)
      return align<false, 1>(has_pick ? row * WIDTH + team.lane : out.positions, {pick});

    if (has_pick) shared.picked[threadIdx.x / LANES * WIDTH + team.lane] = pick;
    cluster::sync_own_writes();
    constexpr int PER_THREAD = ceil_div(cluster::MAX_SIZE * WIDTH, 2 * LANES);
    Array<int, PER_THREAD> experts;
    UNROLL for (int i = 0; i < PER_THREAD; i++) {
      const u32 position = threadIdx.x + i * blockDim.x, block = position / WIDTH >> lowest_set_bit(teams);
      int* picked = shared.picked + (position - block * teams * WIDTH);
      experts[i] = position < out.positions ? *cluster::in_block(block, picked) : -1;
    }
    align<true>(threadIdx.x, experts);
    cluster::wait();
  }

  // A thread has the experts of some positions, which lie blockDim.x apart.
  template <bool IN_CLUSTER, int N>
  INLINE void align(u32 first_position, const Array<int, N>& experts) const {
    const bool has_work = wave::any(first_position < out.positions);
    UNROLL for (int i = 0; i < N; i++) count_position(first_position + i * blockDim.x, experts[i]);
    __syncthreads();
    if constexpr (IN_CLUSTER) cluster::arrive_relaxed();

    if (job.one_block_per_expert) {  // then an expert's block is its rank among those that are used
      if (!has_work) return;
      const u32 own = bit_count(shared.used[wave::lane() % WORDS]), before = wave::exclusive_sum<WORDS>(own);
      UNROLL for (int i = 0; i < N; i++) {
        const u32 position = first_position + i * blockDim.x, expert = max(experts[i], 0);
        const u32 in_word = bit_count(shared.used[expert / 32] & ~(~0u << expert % 32));
        const u32 block = wave::team_shuffle<WORDS>(before, expert / 32) + in_word;
        scatter(position, experts[i], block, earlier_tokens(position, expert), 0);
      }
      if (blockIdx.x == 0 && threadIdx.x == WORDS - 1) *out.padded_total = (before + own) * out.block_size;
      return;
    }

    if (wave::index() == blockDim.x / wave::SIZE - 1) find_first_blocks();
    Array<u32, N> ranks;
    UNROLL for (int i = 0; i < N; i++)
      ranks[i] = experts[i] < 0 ? 0 : rank(first_position + i * blockDim.x, experts[i]);
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++) {
      const u32 first_block = shared.first_blocks[max(experts[i], 0)];
      scatter(first_position + i * blockDim.x, experts[i], first_block, ranks[i], job.blocks_for(ranks[i]));
    }
  }

  INLINE void count_position(u32 position, int expert) const {
    const u32 token = position / WIDTH;
    if (!job.one_block_per_expert && position < out.positions) shared.experts[position] = expert;
    if (expert < 0) return;
    atomicOr(&shared.tokens[expert][token / 32], 1u << token % 32);
    if (job.one_block_per_expert) atomicOr(&shared.used[expert / 32], 1u << expert % 32);
    else atomicAdd(&shared.counts[expert], 1);
  }

  // The expert's earlier positions have `begun` so many blocks.
  INLINE void scatter(u32 position, int expert, u32 first_block, u32 rank, u32 begun) const {
    sorted.store_if(expert >= 0, first_block * out.block_size + rank, position);
    block_experts.store_if((expert >= 0) & (begun * out.block_size == rank), first_block + begun, expert);
  }

  // By one wave.
  INLINE void find_first_blocks() const {
    const int first = wave::lane() * PER_LANE;
    Array<u32, PER_LANE + 1> before = {};
    UNROLL for (int i = 0; i < PER_LANE; i++) before[i + 1] = before[i] + job.blocks_for(shared.counts[first + i]);
    const u32 start = wave::exclusive_sum(before[PER_LANE]);
    UNROLL for (int i = 0; i < PER_LANE; i++) shared.first_blocks[first + i] = start + before[i];
    if (blockIdx.x == 0 && wave::lane() == wave::SIZE - 1)
      *out.padded_total = (start + before[PER_LANE]) * out.block_size;
  }

  INLINE u32 count_tokens(int expert, u64 among) const {
    const u32 low = shared.tokens[expert][0], high = MAX_ROWS > 32 ? shared.tokens[expert][1] : 0;
    return bit_count(low & u32(among)) + bit_count(high & u32(among >> 32));
  }

  INLINE u32 earlier_tokens(u32 position, int expert) const {
    return count_tokens(expert, ~(~0ull << position / WIDTH % 64));
  }

  // How many earlier positions have the expert.
  INLINE u32 rank(u32 position, int expert) const {
    if (__builtin_expect(count_tokens(expert, ~0ull) == shared.counts[expert], true))
      return earlier_tokens(position, expert);
    // A hash table, a placement or the map has given some token this expert twice.
    u32 earlier = 0;
    NO_UNROLL for (u32 other = 0; other < position; other++) earlier += shared.experts[other] == expert;
    return earlier;
  }
};

}  // namespace fused
