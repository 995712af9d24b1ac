// A wave's tile of the gate's product: TILE_COLUMNS rows of the weight by TOKENS hidden rows, summed in float32.
//
// The wave is eight groups of lanes. Each group has a pair of the weight's rows, and in each step its lanes take
// neighbouring runs of them.
#pragma once
#include "common/gpu_load.h"
#include "fused/jobs.h"

// Only cuda_device.h defines it, from sm_80 on.
template <Dtype DTYPE>
INLINE void multiply_tiles(float (&sums)[2][2], const u32* a_upper, const u32* a_lower, const u32* b);

namespace fused {

constexpr int LANE_GROUPS = TILE_COLUMNS / 2, GROUP_LANES = wave::SIZE / LANE_GROUPS;
INLINE int lane_group() { return wave::lane() / GROUP_LANES; }
INLINE int lane_in_group() { return wave::lane() % GROUP_LANES; }

struct alignas(8) PairOfSums {
  float columns[2];
};

// DEPTH_RUN values, still encoded, or zeros.
template <Dtype DTYPE>
struct DepthRun {
  static constexpr int PER_WORD = 4 / size_of(DTYPE), VECTORS = DEPTH_RUN / PER_WORD / 4;
  u32 words[VECTORS][4] = {};

  INLINE void load_if(bool exists, const char* row, u32 depth) {
    const char* start = row + depth * size_of(DTYPE);
    UNROLL for (int i = 0; i < VECTORS; i++) load_vector_if<VECTORS == 1>(exists, words[i], start + 16 * i);
  }
  INLINE float operator[](int i) const {
    return decode<DTYPE>(words[i / PER_WORD / 4][i / PER_WORD % 4], i % PER_WORD);
  }
};

// For any dtypes, on any GPU. A lane reads its run of every token.
template <Dtype HIDDEN, Dtype WEIGHT>
struct ScalarTile {
  static constexpr int TOKENS = SCALAR_TILE_TOKENS, LANE_TOKENS = TOKENS;
  static constexpr int STEPS_IN_FLIGHT = size_of(HIDDEN) + size_of(WEIGHT) > 4 ? 1 : 2;
  using Hidden = DepthRun<HIDDEN>;
  using Weight = DepthRun<WEIGHT>;
  PairOfSums sums[TOKENS] = {};

  static INLINE int token(int i) { return i; }

  INLINE void add(const Weight (&weights)[2], const Hidden (&hidden)[LANE_TOKENS], int tokens) {
    UNROLL for (int t = 0; t < TOKENS; t++) {
      if (t > 0 && t >= tokens) break;
      UNROLL for (int i = 0; i < DEPTH_RUN; i++) {
        UNROLL for (int c = 0; c < 2; c++)
          sums[t].columns[c] = multiply_add(weights[c][i], hidden[t][i], sums[t].columns[c]);
      }
    }
  }

  INLINE void store(PairOfSums (&out)[TOKENS][LANE_GROUPS]) {
    UNROLL for (int t = 0; t < TOKENS; t++) {
      UNROLL for (float& sum : sums[t].columns) sum = wave::team_sum<GROUP_LANES>(sum);
      if (lane_in_group() == 0) out[t][lane_group()] = sums[t];
    }
  }
};

// For one 16-bit dtype, on tensor cores. A lane group reads two tokens. A sum may take its terms in any order, so the
// runs are multiplied as they were loaded.
template <Dtype DTYPE, Dtype WEIGHT>
struct TensorTile {
  static_assert(DTYPE == WEIGHT && size_of(DTYPE) == 2);
  static constexpr int TOKENS = TENSOR_TILE_TOKENS, LANE_TOKENS = TOKENS / LANE_GROUPS, STEPS_IN_FLIGHT = 4;
  using Hidden = DepthRun<DTYPE>;
  using Weight = Hidden;
  float sums[LANE_TOKENS][2][2] = {};

  static INLINE int token(int i) { return i * LANE_GROUPS + lane_group(); }

  INLINE void add(const Weight (&weights)[2], const Hidden (&hidden)[LANE_TOKENS], int) {
    UNROLL for (int word = 0; word < 4; word += 2) {
      UNROLL for (int i = 0; i < LANE_TOKENS; i++) {
        multiply_tiles<DTYPE>(sums[i], *weights[0].words + word, *weights[1].words + word, *hidden[i].words + word);
      }
    }
  }

  INLINE void store(PairOfSums (&out)[TOKENS][LANE_GROUPS]) const {
    UNROLL for (int i = 0; i < LANE_TOKENS; i++) {
      UNROLL for (int j = 0; j < 2; j++)
        out[i * LANE_GROUPS + 2 * lane_in_group() + j][lane_group()] = {sums[i][0][j], sums[i][1][j]};
    }
  }
};

}  // namespace fused
