// The gate's first launch: a split-K GEMM for few tokens.
//
// One multiprocessor, or one cluster, would take too long to read the weight. So a block multiplies one slice of a
// tile, and writes its partial sums for the router's launch to add up. No block waits for another.
// The time is mostly latency: a thread has all its loads in flight at once, and their addresses ready before the wait.
#pragma once
#include "fused/gpu_tiles.h"
#include "routing/gpu_team.h"

namespace fused {

template <class Tile, int COLUMNS, int THREADS>
class SliceOfTile {
  static constexpr int COLUMN_TILES = ceil_div(COLUMNS, Tile::COLUMNS), WAVES = THREADS / wave::SIZE;
  static constexpr int STEP = GROUP_LANES * DEPTH_RUN * WAVES;  // of the block, along a row
  static constexpr int STEPS = Tile::STEPS_IN_FLIGHT, HALF = ceil_div(STEPS, 2);
  static constexpr int TOKENS_AT_ONCE = THREADS / Tile::COLUMNS;  // whose sums the block writes
  using Hidden = typename Tile::Hidden;
  using Weight = typename Tile::Weight;

  const SlicedProjection& job;
  const u32 tile_number = job.slices.quotient(blockIdx.x), slice = blockIdx.x - tile_number * job.slices.value;
  const u32 first_column = tile_number % COLUMN_TILES * Tile::COLUMNS, start = slice * job.slice_depth;
  const u32 first_token = tile_number / COLUMN_TILES * Tile::TOKENS;
  const int tokens = min(job.rows - first_token, Tile::TOKENS), length = min(job.slice_depth, job.depth - start);
  const int own_depth = (wave::index() * GROUP_LANES + lane_in_group()) * DEPTH_RUN;
  const char *weights[Tile::LANE_COLUMNS], *hidden[Tile::LANE_TOKENS];
  Tile tile;

 public:
  INLINE explicit SliceOfTile(const SlicedProjection& job) : job(job) {}

  // `of_waves` has each wave's sums by token and column.
  template <int MAX_TOKENS, int PITCH>
  INLINE void multiply(float (&of_waves)[WAVES][MAX_TOKENS][PITCH]) {
    // The previous kernel may still write the weight, so it is only brought to the L2. Two waves ask for it: all of
    // them at once were slower on Hopper.
    UNROLL for (int first = 0; first < Tile::COLUMNS; first += 2) {
      if (wave::lane() == 0 && wave::index() < 2 && first_token == 0)
        prefetch_bytes(weight_row(first + wave::index()) + start * Weight::SIZE, length * Weight::SIZE);
    }
    UNROLL for (int i = 0; i < Tile::LANE_COLUMNS; i++) {
      weights[i] = weight_row(i * LANE_GROUPS + lane_group()) + (start + own_depth) * Weight::SIZE;
      keep_in_register(weights[i]);
    }
    UNROLL for (int i = 0; i < Tile::LANE_TOKENS; i++)
      hidden[i] = job.hidden[first_token + Tile::token(i)] + (start + own_depth) * Hidden::SIZE;

    // This thread will write one column of some tokens. The first slice adds the bias.
    const int own_token = threadIdx.x / Tile::COLUMNS, own_column = threadIdx.x % Tile::COLUMNS;
    const bool writes = own_token < TOKENS_AT_ONCE && first_column + own_column < COLUMNS;
    const Dtype bias_dtype = writes && slice == 0 ? job.linear_bias_dtype : Dtype::none;
    const char* bias_address = job.linear_bias[first_column + own_column];
    float* out = job.partial_sums + partial_index<COLUMNS>(first_token + own_token, slice, first_column + own_column);
    keep_in_register(out);
    await_previous_kernel(weights[0], weights[Tile::LANE_COLUMNS - 1], hidden[0], hidden[Tile::LANE_TOKENS - 1], out,
                          bias_address, length);
    release_next_kernel_if(job.release_early);

    AnyFloat bias;
    bias.load_if(true, bias_dtype, bias_address);
    // Most slices take one pass, or half of one. A loop around the first would slow it.
    if (length <= HALF * STEP) {
      add_steps<HALF>(0);
    } else {
      add_steps<STEPS>(0);
      NO_UNROLL for (int first = STEPS * STEP; first < length; first += STEPS * STEP) add_steps<STEPS>(first);
    }
    tile.store(of_waves[wave::index()]);
    __syncthreads();

    UNROLL for (int first = 0; first < Tile::TOKENS; first += TOKENS_AT_ONCE) {
      if (!writes || first + own_token >= tokens) return;
      Array<float, WAVES> parts;
      UNROLL for (int wave = 0; wave < WAVES; wave++) parts[wave] = of_waves[wave][first + own_token][own_column];
      out[partial_index<COLUMNS>(first, 0, 0)] = routing::tree_sum(parts) + bias.value(bias_dtype);
    }
  }

 private:
  INLINE const char* weight_row(u32 column) const { return job.weight[min(first_column + column, COLUMNS - 1)]; }

  template <int N>
  INLINE void add_steps(int first) {
    Weight weight_runs[N][Tile::LANE_COLUMNS];
    Hidden hidden_runs[N][Tile::LANE_TOKENS];
    UNROLL for (int step = 0; step < N; step++) {
      const int depth = first + step * STEP;
      const bool exists = depth < length - own_depth;
      UNROLL for (int i = 0; i < Tile::LANE_COLUMNS; i++)
        weight_runs[step][i].load_if(exists, weights[i] + depth * Weight::SIZE);
      UNROLL for (int i = 0; i < Tile::LANE_TOKENS; i++)
        hidden_runs[step][i].load_if(exists && Tile::token(i) < tokens, hidden[i] + depth * Hidden::SIZE);
    }
    UNROLL for (int step = 0; step < N; step++) tile.add(weight_runs[step], hidden_runs[step], tokens);
  }
};

// Few tokens get a smaller tile, which adds in the same order.
template <template <Dtype, Dtype, int, int> class Tile, class Tiling, Dtype HIDDEN, Dtype WEIGHT, int COLUMNS,
          int THREADS>
INLINE void project(const SlicedProjection& job) {
  constexpr int TILE_COLUMNS = tile_columns<Tiling>(COLUMNS), FEW = Tiling::FEW_TOKENS, MANY = Tiling::TOKENS;
  __shared__ float of_waves[THREADS / wave::SIZE][MANY][TILE_COLUMNS + 4];  // padded against bank conflicts
  if (job.rows <= FEW) SliceOfTile<Tile<HIDDEN, WEIGHT, TILE_COLUMNS, FEW>, COLUMNS, THREADS>(job).multiply(of_waves);
  else SliceOfTile<Tile<HIDDEN, WEIGHT, TILE_COLUMNS, MANY>, COLUMNS, THREADS>(job).multiply(of_waves);
}

}  // namespace fused
