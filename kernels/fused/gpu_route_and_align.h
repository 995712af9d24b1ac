// `route_and_align` on a GPU, for up to 64 tokens.
//
// Every cluster routes all the rows for itself, and each of its blocks learns all the picks. A block then writes its
// own share of the outputs: padding first, while the logits are on their way, and then the positions that land there.
#pragma once
#include "common/gpu_block.h"
#include "fused/jobs.h"
#include "topk/gpu_team.h"

template <class Picker, class Op, int LANES, int THREADS, int MOST_ROWS>
class RouteAndAlign {
  static constexpr int WIDTH = Op::K + Op::SHARED_IDS, EXPERTS = Op::EXPERTS + Op::SHARED_IDS;
  static constexpr int TEAMS = THREADS / LANES, BLOCK_POSITIONS = TEAMS * WIDTH;
  static constexpr int PER_THREAD = ceil_div(MOST_ROWS * WIDTH, THREADS);  // positions
  static constexpr int PER_SCANNER = at_most(8, ceil_div(EXPERTS, wave::SIZE));  // experts
  static constexpr int BINS = ceil_div(EXPERTS, PER_SCANNER * wave::SIZE) * PER_SCANNER * wave::SIZE;
  static_assert(MOST_ROWS <= 64 && MOST_ROWS * WIDTH <= RoutedAlignment::MOST_POSITIONS);
  using Team = ::Team<Op, LANES, THREADS, Layout::any>;

  struct Shared {
    alignas(16) u32 counts[BINS], block_ends[BINS];
    alignas(8) u32 tokens[BINS][2];  // a bit for each token that has the expert
    int picked[BLOCK_POSITIONS];     // by this block's teams; -1 is skipped
    short experts[MOST_ROWS * WIDTH];  // of every position
  };

 public:
  static INLINE void run(const RoutedAlignment& job) {
    __shared__ Shared shared;
    const Alignment& out = job.alignment;
    const Share sorted{out.sorted, out.sorted_length, job.sorted_share};
    const Share block_experts{out.block_experts, out.blocks, job.blocks_share};
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
      shared.counts[bin] = shared.tokens[bin][0] = shared.tokens[bin][1] = 0;
    }

    const u32 row = cluster::rank() * TEAMS + threadIdx.x / LANES;
    Team team(job, row);
    sorted.fill(out.positions);
    block_experts.fill(-1);
    typename Team::Picks picks;
    const bool routes = row - wave::lane() / LANES < job.rows;  // or the whole wave is spare
    if (routes) {
      picks = team.template pick<Picker>();
      list(job, team, picks, shared.picked + threadIdx.x / LANES * WIDTH);
    }
    if (cluster::size() > 1) cluster::sync_own_writes();
    else __syncthreads();

    Array<int, PER_THREAD> experts;
    UNROLL for (int i = 0; i < PER_THREAD; i++) {
      const u32 position = i * THREADS + threadIdx.x;
      int* picked = shared.picked + position % BLOCK_POSITIONS;
      experts[i] = -1;
      if (position < out.positions) experts[i] = MOST_ROWS > TEAMS ? *cluster::in_block(position / BLOCK_POSITIONS, picked) : *picked;
    }
    if (routes && cluster::index() == 0) team.store(picks);
    UNROLL for (int i = 0; i < PER_THREAD; i++) {
      const u32 position = i * THREADS + threadIdx.x, token = position / WIDTH;
      if (position < out.positions) shared.experts[position] = experts[i];
      if (experts[i] < 0) continue;
      atomicAdd(&shared.counts[experts[i]], 1);
      atomicOr(&shared.tokens[experts[i]][token / 32], 1u << token % 32);
    }
    __syncthreads();
    if (cluster::size() > 1) cluster::publish_own_writes();  // the others may leave, since this block has their picks

    Array<u32, PER_SCANNER> blocks = {};
    if (threadIdx.x * PER_SCANNER < BINS) {
      UNROLL for (int i = 0; i < PER_SCANNER; i++) blocks[i] = job.blocks_for(shared.counts[threadIdx.x * PER_SCANNER + i]);
    }
    block::running_sums<THREADS>(blocks, BINS, shared.block_ends);

    UNROLL for (int i = 0; i < PER_THREAD; i++) {
      if (experts[i] < 0) continue;
      const u32 position = i * THREADS + threadIdx.x, count = shared.counts[experts[i]];
      const u32 first_block = shared.block_ends[experts[i]] - job.blocks_for(count);
      const u32 rank = rank_of(shared, position, experts[i], count);
      sorted.store(first_block * out.block_size + rank, position);
      if (job.blocks_for(rank + 1) > job.blocks_for(rank)) block_experts.store(first_block + job.blocks_for(rank), experts[i]);
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) *out.padded_total = shared.block_ends[BINS - 1] * out.block_size;
    if (cluster::size() > 1) cluster::await_others();
  }

 private:
  // This block's part of an output.
  class Share {
    int* values;
    u32 first, end;

   public:
    INLINE Share(int* values, u32 length, u32 share)
        : values(values), first(min(blockIdx.x * share, length)), end(min(first + share, length)) {}

    INLINE void fill(int value) const {
      NO_UNROLL for (u32 at = first + threadIdx.x; at < end; at += THREADS) values[at] = value;
    }
    INLINE void store(u32 at, int value) const {
      if (at - first < end - first) values[at] = value;
    }
  };

  static INLINE void list(const RoutedAlignment& job, const Team& team, const typename Team::Picks& picks, int* picked) {
    const Experts& experts = job.alignment.experts;
    const auto put = [&](int rank, int id) {
      if (team.padded) id = -1;
      picked[rank] = experts.map ? experts.mapped(id) : id;
    };
    UNROLL for (int slot = 0; slot < Team::SLOTS; slot++) {
      if (slot * LANES + team.lane < Op::K) put(slot * LANES + team.lane, picks.ids[slot]);
    }
    for (int i = team.lane; i < Op::SHARED_IDS; i += LANES) put(Op::K + i, Op::EXPERTS + i);
  }

  // How many earlier positions have the expert.
  static INLINE u32 rank_of(const Shared& shared, u32 position, int expert, u32 count) {
    const u32 low = shared.tokens[expert][0], high = MOST_ROWS > 32 ? shared.tokens[expert][1] : 0;
    const u64 earlier = (u64(high) << 32 | low) & ((1ull << position / WIDTH) - 1);
    if (bit_count(low) + bit_count(high) == count) return bit_count(u32(earlier)) + bit_count(u32(earlier >> 32));
    // A hash table or the map has given some token this expert twice.
    u32 rank = 0;
    NO_UNROLL for (u32 other = 0; other < position; other++) rank += shared.experts[other] == expert;
    return rank;
  }
};
