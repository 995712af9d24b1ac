// Reading a row of logits on the GPU.
#pragma once
#include "common/gpu_cluster.h"
#include "sampling/gpu_edits.h"
#include "sampling/gpu_shared.h"

namespace sampling {

// A thread's N quads, with NaN as -inf. A place that holds no token is -inf with an index outside the row, so that its
// key is below every token's.
template <int N>
struct QuadValues {
  static constexpr int SIZE = N * QUAD;
  Array<float, SIZE> x;
  QuadStarts<N> firsts;

  INLINE int index(int i) const { return firsts[i / QUAD] + i % QUAD; }
  INLINE Key key(int i) const { return token_key(key_of(x[i]), index(i)); }

  // For a finite cutoff. It is quicker than comparing keys.
  INLINE bool reaches(int i, Key cutoff) const {
    return (x[i] > value_in(cutoff)) | ((x[i] == value_in(cutoff)) & (index(i) <= index_in(cutoff)));
  }

  // key(i), where i is no constant.
  INLINE Key picked_key(u32 i) const {
    Array<int, SIZE> bits;
    UNROLL for (int j = 0; j < SIZE; j++) bits[j] = bits_of(x[j]);
    return token_key(key_of(float_from(pick<0, SIZE>(bits, i))), firsts.picked(i / QUAD) + i % QUAD);
  }
};

constexpr int QUADS = 4;  // that a thread takes at a time, in the passes after the scan
using Fragment = QuadValues<QUADS>;
using Firsts = QuadStarts<QUADS>;
using Quad = QuadValues<1>;

constexpr int MIN_CHUNK = 32;                 // tokens
constexpr int TILE = MIN_CHUNK * wave::SIZE;  // the tokens that a wave scans at a time

// These two are not inlined, which keeps a module quick to build.
template <class Row, int N>
NO_INLINE Array<float, N * QUAD> read_any_layout(Row row, Array<int, N> firsts) {
  Quads<Row::DTYPE, N> quads;
  quads.load_any(row.data, row.step, row.columns, {0, firsts});
  return quads.decoded();
}

template <class Row>
NO_INLINE Array<float, QUAD> read_edited(Row row, int first) {
  const EditState& state = edit_state();
  const QuadStarts<1> start = {first};
  const MaskBits words = MaskBits::load_word(first, row.columns);
  Counts<1> counts;
  counts.load_any(state.edits.counts, state.count_step, counted(row.columns), start);
  Quads<Row::DTYPE, 1> logits;
  logits.load_any(row.data, row.step, row.columns, start);

  Array<float, QUAD> x = logits.decoded();
  const auto own = [&](u32 word) { return word >> u32(first) % 32 & 0xf; };
  apply_edits(x, start, counts, {own(words.allowed), own(words.in_prompt)}, own(marks_for(first)));
  return x;
}

// A chunk is MIN_CHUNK << shift() consecutive tokens, and a segment TILE << shift().
template <Dtype DTYPE_, bool EDITS_, bool MAY_NEGATE = false>
struct Row {
  static constexpr Dtype DTYPE = DTYPE_;
  static constexpr bool EDITS = EDITS_;
  const char* data;
  i64 step;
  int columns;
  bool negate;

  static INLINE Row of(const Batch& batch, const char* logits) {
    Row row = {logits, batch.logit_step, batch.columns, MAY_NEGATE && batch.negate};
    keep_in_vgprs(row.step, row.columns);
    return row;
  }

  INLINE int shift() const { return bit_length(u32(columns - 1) / (MAX_CHUNKS * MIN_CHUNK)); }
  INLINE int segments() const { return (u32(columns - 1) / TILE >> shift()) + 1; }
  INLINE Key lowest_key() const { return token_key(value_key_in(LOWEST_KEY), columns - 1); }
  INLINE u32 bits_at(u32 index) const { return load_bits<DTYPE>(data + index * step); }
  INLINE float ranked(float x) const { return MAY_NEGATE ? x * (negate ? -1.0f : 1.0f) : x; }

  // Reading in two steps, with other work between them. Only plain rows gain from that.
  INLINE bool is_plain() const { return has_packed_quads<DTYPE>(data, step) && columns % QUAD == 0; }

  template <int N>
  INLINE void start_reading(Quads<DTYPE, N>& loads, const QuadStarts<N>& firsts) const {
    if (!EDITS) loads.load(data, is_plain() ? columns : 0, firsts);
  }

  template <int N>
  INLINE QuadValues<N> finish_reading(const Quads<DTYPE, N>& loads, const QuadStarts<N>& firsts) const {
    QuadValues<N> values = {{}, firsts};
    if constexpr (EDITS) {
      UNROLL for (int q = 0; q < N; q++) {
        const Array<float, QUAD> quad = read_edited(*this, firsts[q]);
        UNROLL for (int i = 0; i < QUAD; i++) values.x[q * QUAD + i] = quad[i];
      }
    } else {
      Array<int, N> starts;
      UNROLL for (int q = 0; q < N; q++) starts[q] = firsts[q];
      values.x = is_plain() ? loads.decoded() : read_any_layout(*this, starts);
    }
    UNROLL for (float& x : values.x.items) x = without_nan(ranked(x));
    return values;
  }

  template <int N>
  INLINE QuadValues<N> read(const QuadStarts<N>& firsts) const {
    Quads<DTYPE, N> loads;
    start_reading(loads, firsts);
    return finish_reading(loads, firsts);
  }
  INLINE Quad read_quad(int first) const { return read(QuadStarts<1>{first}); }
};

// Tokens for a BlockGroup to iterate over: the whole row, or the listed chunks.
template <class Row>
struct Tokens {
  Row row;
  int chunks = -1;  // that are listed
  BlockGroup group = BlockGroup::whole_cluster();

  INLINE int chunk_shift() const { return row.shift() + ceil_log2(MIN_CHUNK); }

  // The index of the token at this place among the listed chunks', or else the row's end.
  INLINE int listed_token(int place) const {
    const int slot = place >> chunk_shift();
    return slot < chunks ? place + ((shared.chunks[slot] - slot) << chunk_shift()) : row.columns;
  }

  // Calls visit(fragment) in whole waves until all are seen. A backward pass finds the previous pass's end in L2.
  template <class Visit>
  INLINE void for_each(bool backward, Visit visit) const {
    constexpr int SPAN = Fragment::SIZE * wave::SIZE;
    const int end = chunks < 0 ? row.columns : chunks << chunk_shift();
    int start = group.wave() * SPAN, step = group.blocks * WAVES * SPAN;
    if (backward) start = (end - 1 & -SPAN) - start, step = -step;
    if (u32(start) >= end) return;
    const auto firsts_at = [&](int start) {
      Firsts firsts = Firsts::from(start);
      if (chunks < 0) return firsts;
      UNROLL for (int q = 0; q < QUADS; q++) firsts.offsets[q] = listed_token(firsts[q]);
      return Firsts{0, firsts.offsets};
    };
    Quads<Row::DTYPE, QUADS> loads;
    Firsts firsts = firsts_at(start);
    row.start_reading(loads, firsts);
    NO_UNROLL do {
      const Fragment fragment = row.finish_reading(loads, firsts);
      if (u32(start += step) < end) row.start_reading(loads, firsts = firsts_at(start));
      visit(fragment);
    } while (u32(start) < end);
  }
};

}  // namespace sampling
