// Reading a row in quads. No byte outside it is read.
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

  INLINE int length() const { return end - head; }
  INLINE u32 bits_at(int place) const {
    u32 bits = PADDING;
    load_bits_if<DTYPE>(u32(place - head) < u32(length()), bits, origin + place * step);
    return bits;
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

  // From offsets in the level to places.
  template <int N>
  INLINE void locate(Array<int, N>& offsets) const {
    if (parent_shift) {
      UNROLL for (int& offset : offsets.items)
        offset = shared.parents[offset >> parent_shift & (MAX_PARENTS - 1)] + (offset & ((1 << parent_shift) - 1));
    } else {
      UNROLL for (int& offset : offsets.items) offset += start;
    }
  }
};

// A thread's quads, STRIDE apart, while their loads are under way. A whole wave takes both steps.
template <class Row, int QUADS, int STRIDE>
struct QuadLoads {
  static constexpr int SIZE = Row::SIZE, PER_WORD = Row::PER_WORD;
  static constexpr u32 HEAD_IS_CUT = 1 << QUADS;
  u32 words[QUADS][QUAD / PER_WORD];
  bool meets_an_end = false;
  u32 cut = 0;   // a bit for the quad in which the row ends, and HEAD_IS_CUT. Those are no vectors
  u32 edge = 0;  // the wave's first lanes have a value each of the row's first quad, and of its last

  // Whether the wave's quads are all whole, and evenly spaced. That is the usual case, which needs no other test.
  static INLINE bool are_plain(const Row& row, const Level& level, int offset) {
    const bool is_inside = level.start + offset >= row.head && offset + (QUADS - 1) * STRIDE + QUAD <= level.length;
    return !wave::any(!is_inside | (row.step != SIZE) | (level.parent_shift != 0));
  }
  static INLINE const char* address(const Row& row, int place) { return row.origin + u32(place) * SIZE; }

  INLINE void start_plainly(const char* first) {
    UNROLL for (int q = 0; q < QUADS; q++) load_streaming(words[q], first + q * STRIDE * SIZE);
  }

  template <int N>
  static INLINE Array<int, N> places(const Row& row, const Level& level, int offset) {
    Array<int, N> firsts;
    UNROLL for (int q = 0; q < N; q++) firsts[q] = offset + q * STRIDE;
    level.locate(firsts);
    UNROLL for (int q = 0; q < N; q++) firsts[q] = offset + q * STRIDE < level.length ? firsts[q] : row.end + QUAD;
    return firsts;
  }

  // The quads move up a place in each round, which keeps this rare case short.
  INLINE void read_strided(const Row& row, const Level& level, int offset) {
    NO_UNROLL for (int round = 0; round < QUADS; round++) {
      const int first = places<1>(row, level, offset + round * STRIDE)[0];
      UNROLL for (int i = 0; i < QUAD; i += PER_WORD) {
        const u32 low = row.bits_at(first + i);
        const u32 word = PER_WORD == 1 ? low : (low & 0xffff) | row.bits_at(first + i + 1) << 16;
        UNROLL for (int q = 0; q < QUADS; q++)
          words[q][i / PER_WORD] = q < QUADS - 1 ? words[(q + 1) % QUADS][i / PER_WORD] : word;
      }
    }
  }

  INLINE void pad() {
    UNROLL for (int q = 0; q < QUADS; q++)
      UNROLL for (u32& word : words[q]) word = PADDING;
  }

  INLINE void start_edges(const Row& row) {
    if (meets_an_end) edge = row.bits_at(wave::lane() % QUAD + (wave::lane() & QUAD ? row.end & -QUAD : 0));
  }

  INLINE void start_carefully(const Row& row, const Level& level, int offset) {
    pad();
    if (row.step != SIZE) return read_strided(row, level, offset);
    const int last = row.end & -QUAD;
    const Array<int, QUADS> firsts = places<QUADS>(row, level, offset);
    cut = firsts[0] < row.head ? HEAD_IS_CUT : 0;
    UNROLL for (int q = 0; q < QUADS; q++) {
      load_vector_if(firsts[q] < last && (q > 0 || !cut), words[q], address(row, firsts[q]));
      cut = set_bit_if(firsts[q] == last, cut, q);
    }
    meets_an_end = wave::any(cut);
    start_edges(row);
  }

  INLINE void start(const Row& row, const Level& level, int offset) {
    if (are_plain(row, level, offset)) start_plainly(address(row, level.start + offset));
    else start_carefully(row, level, offset);
  }

  template <int COUNT>
  INLINE Array<float, COUNT * QUAD> finish(const Row& row) const {
    Array<float, COUNT * QUAD> x;
    UNROLL for (int i = 0; i < COUNT * QUAD; i++) x[i] = row.value(words[i / QUAD][i % QUAD / PER_WORD], i % PER_WORD);
    if (!meets_an_end) return x;
    UNROLL for (int i = 0; i < QUAD - 1; i++) {
      const float head = row.value(wave::team_shuffle<wave::SIZE>(edge, 1 + i));
      const float tail = row.value(wave::team_shuffle<wave::SIZE>(edge, QUAD + i));
      if (cut & HEAD_IS_CUT) x[1 + i] = head;
      UNROLL for (int q = 0; q < COUNT; q++)
        if (cut >> q & 1) x[q * QUAD + i] = tail;
    }
    return x;
  }
};

}  // namespace selection
