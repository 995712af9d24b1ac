// `gate` on a GPU: the projection and the router in one launch.
//
// One multiprocessor, or one cluster, would take too long to read the weight, so this is a split-K GEMM. Most blocks
// each multiply a slice of a tile, and write partial sums to global memory. The grid's last blocks, one for each token,
// poll for those, add them up and route. They wait only for blocks that were started first, and that never wait.
//
// The scratch memory is not initialised, so each partial sum carries a random 64-bit tag, which shows that it has been
// written. Its reader clears the tag, so that none is left for a later launch, or for a graph's next replay.
#pragma once
#include "fused/gpu_tiles.h"
#include "routing/gpu_team.h"

namespace fused {

using routing::tree_sum;

template <class Tile, class Picker, class Op, int LANES, int THREADS>
class Gate {
  static constexpr int COLUMNS = Op::EXPERTS + Op::SHARED_LOGITS, PAIRS = ceil_div(COLUMNS, 2);
  static constexpr int COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS), WAVES = THREADS / wave::SIZE;
  static constexpr int STEP = GROUP_LANES * DEPTH_RUN * WAVES;  // of the block, along a row
  static_assert(THREADS >= Tile::TOKENS * LANE_GROUPS);

 public:
  static INLINE void run(const Projection& job) {
    const u32 gemm_blocks = gridDim.x - job.rows;
    if (blockIdx.x < gemm_blocks) multiply(job);
    else route(job, blockIdx.x - gemm_blocks);
  }

 private:
  static INLINE PartialSums* partial_at(const Projection& job, u32 token, u32 slice, u32 pair) {
    return job.partials + (token * job.slices + slice) * PAIRS + pair;
  }

  static INLINE u64 tagged(u32 half_of_tag, float sum) { return u64(half_of_tag) << 32 | u32(bits_of(sum)); }

  static INLINE void multiply(const Projection& job) {
    const u32 first_pair = blockIdx.x % COLUMN_TILES * LANE_GROUPS, slice = blockIdx.x / COLUMN_TILES % job.slices;
    const u32 first_token = blockIdx.x / COLUMN_TILES / job.slices * Tile::TOKENS;
    const int tokens = job.rows - first_token;
    const u32 start = slice * job.slice_depth, end = min(start + job.slice_depth, job.depth);
    const u32 own_depth = (wave::index() * GROUP_LANES + lane_in_group()) * DEPTH_RUN;

    const char *weights[2], *hidden[Tile::LANE_TOKENS];
    UNROLL for (int i = 0; i < 2; i++) weights[i] = job.weight[min(2 * (first_pair + lane_group()) + i, COLUMNS - 1)];
    UNROLL for (int i = 0; i < Tile::LANE_TOKENS; i++) hidden[i] = job.logits[first_token + Tile::token(i)];
    // This thread writes the partial sums of one token and one pair of columns.
    const u32 token = threadIdx.x / LANE_GROUPS, pair = first_pair + threadIdx.x % LANE_GROUPS;
    PartialSums* partial = partial_at(job, first_token + token, slice, pair);

    NO_UNROLL for (u32 depth = start + own_depth; depth < end && first_token == 0; depth += STEP) {
      UNROLL for (int i = 0; i < 2; i++) prefetch(weights[i] + depth * (4 / Tile::Weight::PER_WORD));
    }
    await_previous_kernel(weights[0], weights[1], hidden[0], hidden[Tile::LANE_TOKENS - 1], partial, end);
    release_next_kernel_if(job.release_early);

    Tile tile;
    NO_UNROLL for (u32 first = start; first < end; first += Tile::STEPS_IN_FLIGHT * STEP) {
      typename Tile::Weight weight_runs[Tile::STEPS_IN_FLIGHT][2];
      typename Tile::Hidden hidden_runs[Tile::STEPS_IN_FLIGHT][Tile::LANE_TOKENS];
      UNROLL for (int step = 0; step < Tile::STEPS_IN_FLIGHT; step++) {
        const u32 depth = first + step * STEP + own_depth;
        UNROLL for (int i = 0; i < 2; i++) weight_runs[step][i].load_if(depth < end, weights[i], depth);
        UNROLL for (int i = 0; i < Tile::LANE_TOKENS; i++)
          hidden_runs[step][i].load_if(depth < end && Tile::token(i) < tokens, hidden[i], depth);
      }
      UNROLL for (int step = 0; step < Tile::STEPS_IN_FLIGHT; step++) {
        if (step == 0 || first + step * STEP < end) tile.add(weight_runs[step], hidden_runs[step], tokens);
      }
    }

    __shared__ PairOfSums of_waves[WAVES][Tile::TOKENS][LANE_GROUPS];
    tile.store(of_waves[wave::index()]);
    __syncthreads();
    if (token >= min(tokens, Tile::TOKENS) || pair >= PAIRS) return;
    Array<float, WAVES> parts[2];
    UNROLL for (int wave = 0; wave < WAVES; wave++) {
      const PairOfSums sums = of_waves[wave][token][threadIdx.x % LANE_GROUPS];
      parts[0][wave] = sums.columns[0], parts[1][wave] = sums.columns[1];
    }
    const float first = tree_sum(parts[0]), second = tree_sum(parts[1]);
    store_relaxed(partial->words, tagged(job.tag, first), tagged(job.tag >> 32, second));
  }

  static INLINE void route(const Projection& job, u32 token) {
    constexpr int SIZE = size_of(Op::LOGITS);
    __shared__ struct alignas(16) { char bytes[2 * PAIRS * SIZE]; } logits;
    using Team = routing::Team<Op, LANES, wave::SIZE, routing::Layout::staged>;
    Team team(job, threadIdx.x < LANES ? token : job.rows, logits.bytes);

    UNROLL for (int first = 0; first < PAIRS; first += THREADS) {
      const u32 pair = first + threadIdx.x;
      if (pair >= PAIRS) break;
      const float biases[] = {linear_bias(job, 2 * pair), linear_bias(job, min(2 * pair + 1, COLUMNS - 1))};
      const PairOfSums sums = sum_slices(job, token, pair);
      UNROLL for (int i = 0; i < 2; i++)
        store_bits<Op::LOGITS>(logits.bytes + (2 * pair + i) * SIZE, round_to<Op::LOGITS>(sums.columns[i] + biases[i]));
    }
    __syncthreads();
    if (wave::index() == 0) return team.store(team.template pick<Picker>());

    // Meanwhile the other waves clear the tags, and write the logits.
    constexpr int OTHERS = THREADS - wave::SIZE;
    const u32 other = threadIdx.x - wave::SIZE;
    NO_UNROLL for (u32 i = other; i < job.slices * PAIRS; i += OTHERS)
      store_relaxed(partial_at(job, token, 0, i)->words, 0, 0);
    NO_UNROLL for (u32 column = other; column < COLUMNS && job.logits_out; column += OTHERS) {
      const u32 bits = load_bits<Op::LOGITS>(logits.bytes + column * SIZE);
      store_bits<Op::LOGITS>(job.logits_out + (token * COLUMNS + column) * SIZE, bits);
    }
  }

  static INLINE PairOfSums sum_slices(const Projection& job, u32 token, u32 pair) {
    const u64 empty[] = {tagged(job.tag, 0.0f), tagged(job.tag >> 32, 0.0f)};
    PartialSums partials[MAX_SLICES];
    UNROLL for (PartialSums& partial : partials) partial = {empty[0], empty[1]};
    u32 pending;
    do {
      UNROLL for (int slice = 0; slice < MAX_SLICES; slice++) {
        if (slice < job.slices) load_relaxed(partials[slice].words, partial_at(job, token, slice, pair)->words);
      }
      pending = 0;
      UNROLL for (const PartialSums& partial : partials)
        pending |= ((partial.words[0] ^ empty[0]) | (partial.words[1] ^ empty[1])) >> 32;
    } while (pending);

    PairOfSums sums;
    UNROLL for (int i = 0; i < 2; i++) {
      Array<float, MAX_SLICES> parts;
      UNROLL for (int slice = 0; slice < MAX_SLICES; slice++) parts[slice] = float_from(partials[slice].words[i]);
      sums.columns[i] = tree_sum(parts);
    }
    return sums;
  }

  static INLINE float linear_bias(const Projection& job, u32 column) {
    const char* address = job.linear_bias + column * job.linear_bias_step;
    if (job.linear_bias_dtype == Dtype::none) return 0.0f;
    if (job.linear_bias_dtype == Dtype::float32) return load_float<Dtype::float32>(address);
    const u32 bits = load_bits<Dtype::float16>(address);
    return job.linear_bias_dtype == Dtype::float16 ? decode<Dtype::float16>(bits) : decode<Dtype::bfloat16>(bits);
  }
};

}  // namespace fused
