// `route_and_align` on a GPU, for up to 64 tokens.
//
// Every cluster routes all the rows for itself, and each of its blocks learns all the picks. A block then writes its
// own share of the outputs: padding first, while the logits are on their way, and then the positions that land there.
// The time is that of the longest chain of instructions, so half of a block routes and the other half does the rest.
#pragma once
#include "fused/jobs.h"
#include "topk/gpu_team.h"

// A block's part of an output.
class OwnShare {
  int* values;
  u32 first, length;

 public:
  INLINE OwnShare(int* values, u32 whole, u32 share)
      : values(values), first(min(blockIdx.x * share, whole)), length(min(share, whole - first)) {
    hold_in_each_lane(this->values, first, length);  // they would crowd AMD's scalar registers while the row is routed
  }

  INLINE void fill(u32 thread, int threads, int value) const {
    NO_UNROLL for (u32 at = thread; at < length; at += threads) values[first + at] = value;
  }
  INLINE void store_if(bool condition, u32 at, int value) const {
    if (condition & (at - first < length)) values[at] = value;
  }
};

template <class Picker, class Op, int LANES, int THREADS, int MOST_ROWS>
class RouteAndAlign {
  static constexpr int WIDTH = Op::K + Op::SHARED_IDS, EXPERTS = Op::EXPERTS + Op::SHARED_IDS;
  static constexpr int HALF = THREADS / 2, TEAMS = HALF / LANES, BLOCK_POSITIONS = TEAMS * WIDTH;
  static constexpr int PER_THREAD = ceil_div(MOST_ROWS * WIDTH, THREADS);  // positions
  static constexpr int PER_LANE = ceil_div(EXPERTS, wave::SIZE), BINS = PER_LANE * wave::SIZE;
  static_assert(MOST_ROWS <= 64 && MOST_ROWS * WIDTH <= RoutedAlignment::MOST_POSITIONS);
  using Team = ::Team<Op, LANES, HALF, Layout::any>;

  struct Shared {
    alignas(16) u32 counts[BINS], first_blocks[BINS];
    alignas(8) u32 tokens[BINS][2];    // a bit for each token that has the expert
    int picked[BLOCK_POSITIONS];       // by this block's teams; -1 is skipped
    short experts[MOST_ROWS * WIDTH];  // of every position
  };

 public:
  static INLINE void run(const RoutedAlignment& job) {
    __shared__ Shared shared;
    const Alignment& out = job.alignment;
    const OwnShare sorted{out.sorted, out.sorted_length, job.sorted_share};
    const OwnShare block_experts{out.block_experts, out.blocks, job.blocks_share};
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
      shared.counts[bin] = shared.tokens[bin][0] = shared.tokens[bin][1] = 0;

    const bool in_cluster = MOST_ROWS > TEAMS && cluster::size() > 1;
    const u32 row = cluster::rank() * TEAMS + threadIdx.x / LANES;
    const bool routes = threadIdx.x < HALF && row - wave::lane() / LANES < job.rows;  // the same for a whole wave
    Team team(job, row);
    typename Team::Picks picks;
    if (routes) {
      picks = team.template pick<Picker>();
      list(out.experts, team, picks, shared.picked + threadIdx.x / LANES * WIDTH);
    } else if (threadIdx.x >= HALF) {
      sorted.fill(threadIdx.x - HALF, HALF, out.positions);
      block_experts.fill(threadIdx.x - HALF, HALF, -1);
    }
    if (in_cluster) cluster::sync_own_writes();
    else __syncthreads();

    const u32 first_position = THREADS - 1 - threadIdx.x;
    Array<int, PER_THREAD> experts;
    UNROLL for (int i = 0; i < PER_THREAD; i++) {
      const u32 position = first_position + i * THREADS;
      int* picked = shared.picked + position % BLOCK_POSITIONS;
      if (position >= out.positions) experts[i] = -1;
      else experts[i] = in_cluster ? *cluster::in_block(position / BLOCK_POSITIONS, picked) : *picked;
    }
    UNROLL for (int i = 0; i < PER_THREAD; i++) {
      const u32 position = first_position + i * THREADS;
      if (position < out.positions) tally(shared, position, experts[i]);
    }
    __syncthreads();
    if (in_cluster) cluster::let_others_leave();

    if (wave::index() == HALF / wave::SIZE) find_first_blocks(job, shared);
    if (routes && cluster::index() == 0) team.store(picks);
    Array<u32, PER_THREAD> ranks;
    UNROLL for (int i = 0; i < PER_THREAD; i++)
      ranks[i] = experts[i] < 0 ? 0 : rank_of(shared, first_position + i * THREADS, experts[i]);
    __syncthreads();

    UNROLL for (int i = 0; i < PER_THREAD; i++) {
      if (experts[i] < 0) continue;
      const u32 first_block = shared.first_blocks[experts[i]], begun = job.blocks_for(ranks[i]);
      sorted.store_if(true, first_block * out.block_size + ranks[i], first_position + i * THREADS);
      block_experts.store_if(begun * out.block_size == ranks[i], first_block + begun, experts[i]);
    }
    if (in_cluster) cluster::await_others();
  }

 private:
  static INLINE void list(const Experts& experts, const Team& team, const typename Team::Picks& picks, int* picked) {
    const auto put = [&](int rank, int id) { picked[rank] = team.padded ? -1 : experts.map ? experts.mapped(id) : id; };
    UNROLL for (int slot = 0; slot < Team::SLOTS; slot++) {
      if (slot * LANES + team.lane < Op::K) put(slot * LANES + team.lane, picks.ids[slot]);
    }
    for (int i = team.lane; i < Op::SHARED_IDS; i += LANES) put(Op::K + i, Op::EXPERTS + i);
  }

  static INLINE void tally(Shared& shared, u32 position, int expert) {
    const u32 token = position / WIDTH;
    shared.experts[position] = expert;
    if (expert < 0) return;
    atomicAdd(&shared.counts[expert], 1);
    atomicOr(&shared.tokens[expert][token / 32], 1u << token % 32);
  }

  // By one wave.
  static INLINE void find_first_blocks(const RoutedAlignment& job, Shared& shared) {
    const int first = wave::lane() * PER_LANE;
    Array<u32, PER_LANE + 1> before = {};
    UNROLL for (int i = 0; i < PER_LANE; i++) before[i + 1] = before[i] + job.blocks_for(shared.counts[first + i]);
    const u32 start = wave::sum_before(before[PER_LANE]);
    UNROLL for (int i = 0; i < PER_LANE; i++) shared.first_blocks[first + i] = start + before[i];
    if (blockIdx.x == 0 && wave::lane() == wave::SIZE - 1)
      *job.alignment.padded_total = (start + before[PER_LANE]) * job.alignment.block_size;
  }

  // How many earlier positions have the expert.
  static INLINE u32 rank_of(const Shared& shared, u32 position, int expert) {
    const u32 low = shared.tokens[expert][0], high = MOST_ROWS > 32 ? shared.tokens[expert][1] : 0;
    const u64 earlier = (u64(high) << 32 | low) & ((1ull << position / WIDTH) - 1);
    if (__builtin_expect(bit_count(low) + bit_count(high) == shared.counts[expert], true))
      return bit_count(u32(earlier)) + bit_count(u32(earlier >> 32));
    // A hash table or the map has given some token this expert twice.
    u32 rank = 0;
    NO_UNROLL for (u32 other = 0; other < position; other++) rank += shared.experts[other] == expert;
    return rank;
  }
};
