// A tile: the items among which a block selects. An item is one value, or the maximum of a chunk of values.
#pragma once
#include "common/selection/gpu_row.h"

namespace selection {

// A thread's part. So that each load takes whole cache lines, a team of lanes takes the quads of its items in turn.
template <int N>
struct Tile {
  static constexpr int TEAM = 8, QUADS = N / QUAD, STRIDE = TEAM * QUAD;
  template <class Row>
  using Loads = QuadLoads<Row, QUADS, STRIDE>;
  Array<float, N> x;
  int end;  // of the block's items that exist, from shared.first_item on

  static INLINE int size() { return blockDim.x * N; }
  static INLINE int item(u32 i) {
    return threadIdx.x / TEAM * TEAM * N + threadIdx.x % TEAM * QUAD + i / QUAD * STRIDE + i % QUAD;
  }
  static INLINE bool reaches_wave(const Group& group, int items) { return group.own_wave * wave::SIZE * N < items; }

  // A bit for each of x that is an item, and no padding.
  INLINE u32 existing() const {
    u32 bits = 0;
    NO_UNROLL for (int i = 0; i < N; i += QUAD) bits |= ((1 << at_most(QUAD, larger(0, end - item(i)))) - 1) << i;
    return threadIdx.x == 0 ? bits >> shared.first_item << shared.first_item : bits;
  }

  // A bitmap of the block's items holds each thread's N bits in turn.
  static INLINE void store_bits(u32* bitmap, u32 bits) {
    if constexpr (N == 32) bitmap[threadIdx.x] = bits;
    else reinterpret_cast<u16*>(bitmap)[threadIdx.x] = bits;
  }
  static INLINE u32 bit_of(u32 item) {
    return item / (TEAM * N) * (TEAM * N) + item / QUAD % TEAM * N + item / STRIDE % QUADS * QUAD + item % QUAD;
  }

  // The bits of 32 items in order, from threadIdx.x * 32 on. They are one quad of each thread of a team.
  static INLINE u32 load_word(const u32* bitmap) {
    constexpr int PER_WORD = 32 / N, WORDS = TEAM / PER_WORD;
    struct alignas(16) Words { u32 of[WORDS]; };
    const Words words = reinterpret_cast<const Words*>(bitmap)[threadIdx.x / QUADS];
    const int shift = threadIdx.x % QUADS * QUAD;
    u32 word = 0;
    UNROLL for (int i = 0; i < TEAM; i++)
      word = word >> QUAD | words.of[i / PER_WORD] >> (shift + i % PER_WORD * N) << (32 - QUAD);
    return word;
  }

  // After find_maxima.
  static INLINE Tile of_maxima(const Level& level, const Group& group) {
    struct alignas(16) Quad { float x[QUAD]; };
    Tile tile = {{}, level.items()};
    if (threadIdx.x == 0) shared.first_item = 0;
    if (!reaches_wave(group, tile.end)) return tile;
    UNROLL for (int i = 0; i < N; i += QUAD) {
      const float padding = float_from(PADDING);
      Quad quad = {padding, padding, padding, padding};
      if (item(0) + i * TEAM < tile.end) quad = *reinterpret_cast<const Quad*>(&shared.maxima[item(0) + i * TEAM]);
      UNROLL for (int j = 0; j < QUAD; j++) tile.x[i + j] = quad.x[j];
    }
    return tile;
  }

  // From the first of the quads.
  template <class Row, int LOADED>
  static INLINE Tile of_values(const QuadLoads<Row, LOADED, STRIDE>& loads, const Row& row, const Level& level) {
    Array<int, 1> first = {0};
    level.locate(first);
    if (threadIdx.x == 0) shared.first_item = first[0] == 0 ? row.head : 0;
    return {loads.template finish<QUADS>(row), level.length};
  }
};

// Fills shared.maxima with the level's items, up to a whole quad of them. Each wave takes a run of whole chunks.
template <class Row>
INLINE void find_maxima(const Row& row, const Level& level, const Group& group) {
  constexpr int QUADS = PER_THREAD / QUAD, STRIDE = wave::SIZE * QUAD, SPAN = QUADS * STRIDE;
  const int size = 1 << level.shift, lanes = at_most(wave::SIZE, size / QUAD), unit = larger(size, SPAN);
  const int padded = ((level.items() + QUAD - 1) & -QUAD) << level.shift;
  const int run = (((padded - 1) >> lowest_set_bit(u32(group.waves()))) + unit) & -unit;
  const bool is_first_lane = (wave::lane() & (lanes - 1)) == 0;
  NO_UNROLL for (int start = group.own_wave * run, end = at_most(padded, start + run); start < end; start += SPAN) {
    const int offset = start + wave::lane() * QUAD;
    QuadLoads<Row, QUADS, STRIDE> loads;
    loads.start(row, level, offset);
    const Array<float, PER_THREAD> x = loads.template finish<QUADS>(row);
    Array<float, QUADS> maxima;
    UNROLL for (int q = 0, i = 0; q < QUADS; q++, i += QUAD)
      maxima[q] = larger(larger(x[i], x[i + 1]), larger(x[i + 2], x[i + 3]));
    NO_UNROLL for (int distance = 1; distance < lanes; distance *= 2)
      UNROLL for (float& maximum : maxima.items) maximum = larger(maximum, wave::shuffle_xor(maximum, distance));
    if (size <= STRIDE) {
      float* items = shared.maxima + (offset >> level.shift);
      if (is_first_lane) UNROLL for (int q = 0; q < QUADS; q++) items[q * (STRIDE >> level.shift)] = maxima[q];
    } else if (is_first_lane) {
      UNROLL for (int q = 0; q < QUADS; q++) {
        float& item = shared.maxima[(offset + q * STRIDE) >> level.shift];
        item = (offset + q * STRIDE) & (size - 1) ? larger(item, maxima[q]) : maxima[q];
      }
    }
  }
}

}  // namespace selection
