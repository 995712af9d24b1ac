// A wave's tile of the gate's product: COLUMNS rows of the weight by TOKENS hidden rows, summed in float32.
//
// The wave is eight groups of lanes. Group g has the weight's rows g, g + 8 and so on, and in each step its lanes take
// neighbouring runs of them.
#pragma once
#include "common/gpu_load.h"
#include "fused/jobs.h"

// Only cuda_device.h defines it, from sm_80 on.
template <Dtype DTYPE>
INLINE void multiply_tiles(float (&sums)[2][2], const u32* a_upper, const u32* a_lower, const u32* b);

namespace fused {

constexpr int GROUP_LANES = wave::SIZE / LANE_GROUPS;
INLINE int lane_group() { return wave::lane() / GROUP_LANES; }
INLINE int lane_in_group() { return wave::lane() % GROUP_LANES; }

// DEPTH_RUN values, still encoded, or zeros.
template <Dtype DTYPE>
struct DepthRun {
  static constexpr int SIZE = size_of(DTYPE), PER_WORD = 4 / SIZE, VECTORS = DEPTH_RUN / PER_WORD / 4;
  u32 words[VECTORS][4] = {};

  INLINE void load_if(bool exists, const char* start) {
    UNROLL for (int i = 0; i < VECTORS; i++) load_vector_if<VECTORS == 1>(exists, words[i], start + 16 * i);
  }
  INLINE float operator[](int i) const {
    return decode<DTYPE>(words[i / PER_WORD / 4][i / PER_WORD % 4], i % PER_WORD);
  }
};

// For any dtypes, on any GPU. A lane reads its run of every token.
template <Dtype HIDDEN, Dtype WEIGHT, int COLUMNS_, int TOKENS_>
struct ScalarTile {
  static constexpr int COLUMNS = COLUMNS_, TOKENS = TOKENS_, LANE_COLUMNS = COLUMNS / LANE_GROUPS, LANE_TOKENS = TOKENS;
  static constexpr int STEPS_IN_FLIGHT = (size_of(HIDDEN) + size_of(WEIGHT) > 4 ? 8 : 16) / TOKENS;
  using Hidden = DepthRun<HIDDEN>;
  using Weight = DepthRun<WEIGHT>;
  float sums[TOKENS][LANE_COLUMNS] = {};

  static INLINE int token(int i) { return i; }

  INLINE void add(const Weight (&weights)[LANE_COLUMNS], const Hidden (&hidden)[LANE_TOKENS], int tokens) {
    UNROLL for (int t = 0; t < TOKENS; t++) {
      if (t > 0 && t >= tokens) break;
      UNROLL for (int i = 0; i < DEPTH_RUN; i++) {
        UNROLL for (int c = 0; c < LANE_COLUMNS; c++)
          sums[t][c] = multiply_add(weights[c][i], hidden[t][i], sums[t][c]);
      }
    }
  }

  template <int PITCH>
  INLINE void store(float (*out)[PITCH]) const {
    UNROLL for (int t = 0; t < TOKENS; t++) {
      UNROLL for (int c = 0; c < LANE_COLUMNS; c++) {
        const float sum = wave::team_sum<GROUP_LANES>(sums[t][c]);
        if (lane_in_group() == 0) out[t][c * LANE_GROUPS + lane_group()] = sum;
      }
    }
  }
};

// For one 16-bit dtype, on tensor cores. A lane group reads every eighth token. A sum may take its terms in any order,
// so the runs are multiplied as they were loaded.
template <Dtype DTYPE, Dtype WEIGHT, int COLUMNS_, int TOKENS_>
struct TensorTile {
  static_assert(DTYPE == WEIGHT && size_of(DTYPE) == 2);
  static constexpr int COLUMNS = COLUMNS_, TOKENS = TOKENS_, STEPS_IN_FLIGHT = 4;
  static constexpr int LANE_COLUMNS = COLUMNS / LANE_GROUPS, LANE_TOKENS = TOKENS / LANE_GROUPS;
  using Hidden = DepthRun<DTYPE>;
  using Weight = Hidden;
  float sums[ceil_div(LANE_COLUMNS, 2)][LANE_TOKENS][2][2] = {};

  static INLINE int token(int i) { return i * LANE_GROUPS + lane_group(); }

  INLINE void add(const Weight (&weights)[LANE_COLUMNS], const Hidden (&hidden)[LANE_TOKENS], int) {
    UNROLL for (int word = 0; word < 4; word += 2) {
      UNROLL for (int c = 0; c < LANE_COLUMNS; c += 2) {
        const u32 *upper = *weights[c].words + word, *lower = *weights[at_most(LANE_COLUMNS - 1, c + 1)].words + word;
        UNROLL for (int t = 0; t < LANE_TOKENS; t++)
          multiply_tiles<DTYPE>(sums[c / 2][t], upper, lower, *hidden[t].words + word);
      }
    }
  }

  template <int PITCH>
  INLINE void store(float (*out)[PITCH]) const {
    UNROLL for (int c = 0; c < LANE_COLUMNS; c++) {
      UNROLL for (int t = 0; t < LANE_TOKENS; t++) {
        UNROLL for (int i = 0; i < 2; i++)
          out[t * LANE_GROUPS + 2 * lane_in_group() + i][c * LANE_GROUPS + lane_group()] = sums[c / 2][t][c % 2][i];
      }
    }
  }
};

}  // namespace fused
