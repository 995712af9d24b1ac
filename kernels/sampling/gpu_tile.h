// A tile: the tokens that a wave of the scan holds at a time.
#pragma once
#include "sampling/gpu_row.h"

namespace sampling {

// A token's probability as a multiple of that of the logit `max_key`. It is 0 for NaN and at most 1.
struct Weights {
  float half_max, factor;

  INLINE Weights(int max_key, float inverse_temperature) {
    const Scale scale(max_key, inverse_temperature);
    half_max = scale.half_max, factor = scale.factor * LOG2_E;
  }
  INLINE float operator()(float x) const { return saturate(power_of_two(multiply_add(x, 0.5f, -half_max) * factor)); }
  INLINE u64 mass(float x) const { return (*this)(x) * MAX_MASS; }
};

// A reduce-scatter over teams of as many lanes as there are values: lane l of a team gets the maximum of value l.
// Each step halves the values that a lane holds, so there are far fewer shuffles than a maximum for each would take.
template <int DISTANCE = 1, int N>
INLINE float team_maxima(const Array<float, N>& values) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    const bool odd = wave::lane() & DISTANCE;
    Array<float, N / 2> halved;
    UNROLL for (int i = 0; i < N; i += 2) {
      const float first = values[i], second = values[i + 1];
      halved[i / 2] = larger(odd ? second : first, wave::shuffle_xor(odd ? first : second, DISTANCE));
    }
    return team_maxima<2 * DISTANCE>(halved);
  }
}

// A lane's part of a tile. Its values may be NaN.
struct Tile {
  static constexpr int SIZE = MIN_CHUNK, LOADS = SIZE / QUAD;
  Array<float, SIZE> x;
  Array<float, LOADS> quad_maxima;
  int max;  // the whole tile's, as a key

  // Of value i from the lane's first.
  static INLINE constexpr int offset(int i) { return i / QUAD * QUAD * wave::SIZE + i % QUAD; }
  // Each team of 8 lanes holds 8 chunks of 32 tokens. This is the place in the tile of one of them, for each lane.
  static INLINE int own_chunk() { return offset(wave::lane() % LOADS * QUAD) + wave::lane() / LOADS * MIN_CHUNK; }

  INLINE void find_maxima() {
    UNROLL for (int i = 0; i < SIZE; i++) quad_maxima[i / QUAD] = i % QUAD ? larger(x[i], quad_maxima[i / QUAD]) : x[i];
    float own_max = float_from(NEGATIVE_INFINITY_BITS);
    UNROLL for (int q = 0; q < LOADS; q++) own_max = larger(quad_maxima[q], own_max);
    max = wave::team_max<wave::SIZE>(key_of(own_max));
  }

  // The place in the tile of the first token with the maximum.
  INLINE int argmax() const {
    int first = TILE;
    UNROLL for (int i = SIZE - 1; i >= 0; i--) first = select(x[i] == value_of(max), offset(i), first);
    return -wave::team_max<wave::SIZE>(-first - wave::lane() * QUAD);
  }

  INLINE float weight(const Weights& weights) const {
    Array<float, QUAD> sums;
    UNROLL for (int i = 0; i < SIZE; i++) sums[i % QUAD] = i < QUAD ? weights(x[i]) : sums[i % QUAD] + weights(x[i]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  INLINE int count_from(float value) const {
    int count = 0;
    UNROLL for (int i = 0; i < SIZE; i++) count += x[i] >= value;
    return count;
  }
};

// Within each team of 8 lanes, lane l gets the l-th four bits of every lane's word.
INLINE u32 transpose_nibbles(u32 word) {
  UNROLL for (int distance = 1; distance < 8; distance *= 2) {
    const u32 lower = distance == 1 ? 0x0f0f0f0f : distance == 2 ? 0x00ff00ff : 0x0000ffff;
    const u32 other = wave::shuffle_xor(word, distance);
    word = wave::lane() & distance ? blend_bits(lower, other >> 4 * distance, word)
                                   : blend_bits(lower, word, other << 4 * distance);
  }
  return word;
}

// Has L2 fetch a tile, which a wave reads next.
template <class Row>
INLINE void prefetch_tile(const Row& row, int start) {
  constexpr int SIZE = size_of(Row::DTYPE);
  // A branch by lane here would make ptxas take all that follows the scan's first loads as divergent, and slow it.
  const int index = at_most(row.columns - 1, start + wave::lane() * MIN_CHUNK);
  if (row.step == SIZE) prefetch(row.data + u32(index * SIZE));
}

// Reads tiles in two steps, so that one's loads are under way while the wave works on another.
template <class Row>
struct TileReader {
  using Starts = QuadStarts<Tile::LOADS>;
  const Row& row;
  int packed;  // the tokens before this one come as vectors
  Quads<Row::DTYPE, Tile::LOADS> logits;
  Counts<Tile::LOADS> counts;
  MaskBits words;

  INLINE explicit TileReader(const Row& row)
      : row(row), packed(row.columns % QUAD ? row.columns & -TILE : row.columns) {
    if (!has_packed_quads<Row::DTYPE>(row.data, row.step)) packed = 0;
  }

  INLINE void start_logits(int start) {
    logits.load(row.data, packed, Starts::from(start));
    if (start >= packed) prefetch_tile(row, start);
  }

  // Once set_edits' results are visible.
  INLINE void start_edits(int start) {
    const EditState& state = edit_state();
    words = MaskBits::load_word(start + Tile::own_chunk(), row.columns);
    counts.load(state.edits.counts, has_packed_counts(start) ? counted(row.columns) : 0, Starts::from(start));
  }

  INLINE Array<float, Tile::SIZE> finish(int start, bool edited) {
    const Starts starts = Starts::from(start);
    if (start >= packed) {
      if (row.step == size_of(Row::DTYPE) && start + TILE <= row.columns) logits.load_unaligned(row.data, starts);
      else logits.load_singly(row.data, row.step, row.columns, starts);
    }
    Array<float, Tile::SIZE> x = logits.decoded();
    UNROLL for (int i = 0; i < Tile::SIZE; i++) x[i] = row.ranked(x[i]);
    if (Row::EDITS && edited) {
      const EditState& state = edit_state();
      if (state.edits.counts && !has_packed_counts(start))
        counts.load_singly(state.edits.counts, state.count_step, row.columns, starts);
      const u32 marks = marks_for(start + Tile::own_chunk());
      const MaskBits bits = {transpose_nibbles(words.allowed), transpose_nibbles(words.in_prompt)};
      apply_edits(x, starts, counts, bits, transpose_nibbles(marks));
    }
    return x;
  }

 private:
  INLINE bool has_packed_counts(int start) const {
    const EditState& state = edit_state();
    return has_packed_quads<Dtype::float32>(state.edits.counts, state.count_step) &&
           (row.columns % QUAD == 0 || start + TILE <= row.columns);
  }
};

}  // namespace sampling
