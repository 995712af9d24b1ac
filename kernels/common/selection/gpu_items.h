// Reading a row into tiles. An item of a tile is one value, or the maximum of a chunk of values.
#pragma once
#include "common/gpu_load.h"
#include "common/selection/gpu_shared.h"

namespace selection {

constexpr u32 PADDING = ~0u;  // NaN in every dtype, which ranks last

// Its values lie at the places from `head` to `end`. Places count from an aligned address, so quads are vectors.
template <Dtype DTYPE_, bool MAY_NEGATE = false>
struct Row {
  static constexpr Dtype DTYPE = DTYPE_;
  static constexpr int SIZE = size_of(DTYPE), PER_WORD = sizeof(u32) / SIZE;
  const char* origin;
  i64 step;
  int head, end;
  bool negate;

  static INLINE Row of(const char* first, i64 step, int length, bool negate = false) {
    const int head = step == SIZE ? reinterpret_cast<u64>(first) / SIZE % QUAD : 0;
    return {first - head * SIZE, step, head, head + length, negate};
  }

  INLINE float value(u32 word, int half = 0) const {
    return MAY_NEGATE ? decode<DTYPE>(word, half) * (negate ? -1.0f : 1.0f) : decode<DTYPE>(word, half);
  }
};

// The places that a block looks at: its slice of the row, or further down its parents, one after the other.
struct Level {
  int shift;         // an item stands for 2^shift places
  int length;        // in places
  int start;         // of the slice
  int parent_shift;  // 0 at the top

  INLINE int items() const { return (length + (1 << shift) - 1) >> shift; }
  INLINE int place(int offset) const {
    return parent_shift ? shared.parents[offset >> parent_shift] + (offset & (1 << parent_shift) - 1) : start + offset;
  }
};

// N quads of the level, STRIDE apart from `offset` on. A whole wave calls it. No byte outside the row is read.
template <int N, int STRIDE, class Row>
INLINE Array<float, N * QUAD> read_quads(const Row& row, const Level& level, int offset) {
  constexpr int SIZE = Row::SIZE, PER_WORD = Row::PER_WORD;
  u32 words[N][QUAD / PER_WORD];
  const bool is_packed = row.step == SIZE;
  const bool is_inside = level.start + offset >= row.head && offset + (N - 1) * STRIDE + QUAD <= level.length;
  if (is_packed && !level.parent_shift && !wave::any(!is_inside)) {
    const char* address = row.origin + u32(level.start + offset) * SIZE;
    UNROLL for (int q = 0; q < N; q++) load_vector_if(true, words[q], address + q * STRIDE * SIZE);
  } else {
    Array<int, N> firsts;
    UNROLL for (int q = 0; q < N; q++) {
      firsts[q] = offset + q * STRIDE < level.length ? level.place(offset + q * STRIDE) : row.end;
      UNROLL for (u32& word : words[q]) word = PADDING;
    }
    bool is_cut = firsts[0] < row.head;
    UNROLL for (int q = 0; q < N; q++) is_cut |= u32(row.end - 1 - firsts[q]) < QUAD - 1;
    if (is_packed && !wave::any(is_cut)) {
      UNROLL for (int q = 0; q < N; q++) load_vector_if(firsts[q] < row.end, words[q], row.origin + u32(firsts[q]) * SIZE);
    } else {
      UNROLL for (int q = 0; q < N; q++) {
        const char* address = row.origin + firsts[q] * row.step;
        UNROLL for (int i = 0; i < QUAD; i++, address += row.step) {
          u32 bits = PADDING, &word = words[q][i / PER_WORD];
          keep_in_register(address);
          load_bits_if<Row::DTYPE>(u32(firsts[q] + i - row.head) < u32(row.end - row.head), bits, address);
          word = i % PER_WORD ? (word & 0xffff) | bits << 16 : bits;
        }
      }
    }
  }
  Array<float, N * QUAD> x;
  UNROLL for (int i = 0; i < N * QUAD; i++) x[i] = row.value(words[i / QUAD][i % QUAD / PER_WORD], i % PER_WORD);
  return x;
}

// Fills shared.maxima with the level's items, up to a whole quad of them. Each wave takes a run of whole chunks.
template <class Row>
INLINE void find_maxima(const Row& row, const Level& level) {
  constexpr int QUADS = 8, STRIDE = wave::SIZE * QUAD, SPAN = QUADS * STRIDE;
  const int size = 1 << level.shift, lanes = at_most(wave::SIZE, size / QUAD), unit = larger(size, SPAN);
  const int padded = (level.items() + QUAD - 1 & -QUAD) << level.shift, run = ceil_div(padded, WAVES) + unit - 1 & -unit;
  const bool is_first_lane = (wave::lane() & lanes - 1) == 0;
  const int first = wave::uniform_index() * run, end = at_most(padded, first + run);
  NO_UNROLL for (int start = first; start < end; start += SPAN) {
    const int offset = start + wave::lane() * QUAD;
    const Array<float, QUADS * QUAD> x = read_quads<QUADS, STRIDE>(row, level, offset);
    Array<float, QUADS> maxima;
    UNROLL for (int q = 0, i = 0; q < QUADS; q++, i += QUAD)
      maxima[q] = larger(larger(x[i], x[i + 1]), larger(x[i + 2], x[i + 3]));
    NO_UNROLL for (int distance = 1; distance < lanes; distance *= 2)
      UNROLL for (float& maximum : maxima.items) maximum = larger(maximum, wave::shuffle_xor(maximum, distance));
    if (size <= STRIDE) {
      float* items = shared.maxima + (offset >> level.shift);
      if (is_first_lane) UNROLL for (int q = 0; q < QUADS; q++) items[q * STRIDE >> level.shift] = maxima[q];
    } else if (is_first_lane) {
      UNROLL for (int q = 0; q < QUADS; q++) {
        float& item = shared.maxima[offset + q * STRIDE >> level.shift];
        item = offset + q * STRIDE & size - 1 ? larger(item, maxima[q]) : maxima[q];
      }
    }
  }
}

// A thread's items. So that loads coalesce, a team of lanes takes the quads of TEAM * PER_THREAD items in turn.
struct Tile {
  static constexpr int TEAM = PER_THREAD / QUAD;
  Array<float, PER_THREAD> x;
  int first, end;  // of the block's items that exist

  static INLINE int item(u32 i) {
    return threadIdx.x / TEAM * TEAM * PER_THREAD + threadIdx.x % TEAM * QUAD + i / QUAD * PER_THREAD + i % QUAD;
  }
  INLINE bool wave_has_items() const { return wave::uniform_index() * wave::SIZE * PER_THREAD < end; }

  // Turns a bit for each of x into a bit for each item from threadIdx.x * PER_THREAD on, and back.
  static INLINE u32 transposed(u32 bits) {
    UNROLL for (int distance = 1; distance < TEAM; distance *= 2) {
      const u32 lower = ~0u / ((1u << QUAD * distance) + 1), other = wave::shuffle_xor(bits, distance);
      const bool is_upper = wave::lane() & distance;
      bits = blend_bits(is_upper ? ~lower : lower, bits, is_upper ? other >> QUAD * distance : other << QUAD * distance);
    }
    return bits;
  }

  // A bit for each of x that is an item, and no padding.
  INLINE u32 existing() const {
    const auto below = [](int item) -> u32 {
      return (1ull << at_most(PER_THREAD, larger(0, item - int(threadIdx.x) * PER_THREAD))) - 1;
    };
    return transposed(below(end) & ~below(first));
  }

  // Those of the level's values from `offset` on.
  template <class Row>
  static INLINE Tile of_values(const Row& row, const Level& level, int offset = 0) {
    Tile tile = {{}, 0, at_most(TILE, level.length - offset)};
    if (tile.wave_has_items()) tile.x = read_quads<TEAM, PER_THREAD>(row, level, offset + item(0));
    if (tile.end > 0 && level.place(offset) == 0) tile.first = row.head;
    return tile;
  }

  static INLINE Tile of_maxima(const Level& level) {
    struct alignas(16) Quad { float x[QUAD]; };
    Tile tile = {{}, 0, level.items()};
    UNROLL for (int i = 0; i < PER_THREAD; i += QUAD) {
      const float padding = float_from(PADDING);
      Quad quad = {padding, padding, padding, padding};
      if (item(i) < tile.end) quad = *reinterpret_cast<const Quad*>(&shared.maxima[item(i)]);
      UNROLL for (int j = 0; j < QUAD; j++) tile.x[i + j] = quad.x[j];
    }
    return tile;
  }
};

}  // namespace selection
