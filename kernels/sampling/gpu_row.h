// Reading a row of logits on the GPU.
#pragma once
#include "common/gpu_pick.h"
#include "sampling/gpu_edits.h"
#include "sampling/gpu_shared.h"

namespace sampling {

// The blocks that cooperate on a step: a whole cluster, or one block.
struct BlockGroup {
  int blocks, rank;

  static INLINE BlockGroup whole_cluster() { return {cluster::size(), cluster::rank()}; }
  static INLINE BlockGroup single_block() { return {1, 0}; }
  INLINE int threads() const { return blocks * THREADS; }
  INLINE int waves() const { return blocks * WAVES; }
  // Waves alternate between the blocks, so that a short job is spread over all, and leaves the last waves idle.
  INLINE int wave() const { return wave::index() * blocks + rank; }
  INLINE void sync_own_writes() const { blocks > 1 ? cluster::sync_own_writes() : __syncthreads(); }
};

// A thread's quads, with NaN as -inf. A place that holds no token is -inf with an index outside the row, so that its
// key is below every token's.
struct Fragment {
  static constexpr int SIZE = QUADS * QUAD;
  using Values = Array<float, SIZE>;
  Values x;
  Firsts firsts;

  INLINE int index(int i) const { return firsts[i / QUAD] + i % QUAD; }
  INLINE Key key(int i) const { return token_key(key_of(x[i]), index(i)); }

  // For a finite cutoff. It is quicker than comparing keys.
  INLINE bool reaches(int i, Key cutoff) const {
    return x[i] > value_in(cutoff) | (x[i] == value_in(cutoff) & index(i) <= index_in(cutoff));
  }

  // key(i), where i is no constant.
  INLINE Key picked_key(u32 i) const {
    Array<int, SIZE> bits;
    UNROLL for (int j = 0; j < SIZE; j++) bits[j] = bits_of(x[j]);
    return token_key(key_of(float_from(pick<0, SIZE>(bits, i))), pick<0, QUADS>(firsts, i / QUAD) + i % QUAD);
  }
};

constexpr int MIN_CHUNK = 32;                 // tokens
constexpr int TILE = MIN_CHUNK * wave::SIZE;  // the tokens that a wave scans at a time

// The first indices of a lane's quads, where its wave takes consecutive ones from token `start` on.
INLINE Firsts firsts_from(int start) {
  Firsts firsts;
  UNROLL for (int q = 0; q < QUADS; q++) firsts[q] = start + (q * wave::SIZE + wave::lane()) * QUAD;
  return firsts;
}

// All but the scan's usual case read through this one copy, which keeps a module quick to build.
template <class Row>
NO_INLINE Fragment::Values read_values(Row row, Firsts firsts, bool edited) {
  const auto quads = load_quads<Row::DTYPE>(row.data, row.step, row.columns, firsts);
  Array<Array<float, QUAD>, QUADS> x;
  const auto decode = [&](int q) { UNROLL for (int i = 0; i < QUAD; i++) x[q][i] = row.ranked(quads[q][i]); };
  if (Row::EDITS && edited) {
    const QuadEdits edits(firsts, row.columns);
    UNROLL for (int q = 0; q < QUADS; q++) decode(q), edits.apply(x[q], q, firsts[q], row.columns);
  } else {
    UNROLL for (int q = 0; q < QUADS; q++) decode(q);
  }
  Fragment::Values values;
  UNROLL for (int i = 0; i < Fragment::SIZE; i++) values[i] = without_nan(x[i / QUAD][i % QUAD]);
  return values;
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

  INLINE Fragment read(const Firsts& firsts, bool edited = true) const {
    return {read_values(*this, firsts, edited), firsts};
  }
  // One quad, and none in the other places.
  INLINE Fragment read_quad(int first) const { return read({first, columns, columns, columns}); }
};

// Tokens for a BlockGroup to iterate over: the whole row, or the listed chunks.
template <class Row>
struct Tokens {
  Row row;
  int chunks = -1;  // that are listed
  BlockGroup group = BlockGroup::whole_cluster();

  // Calls visit(fragment) in whole waves until all are seen. A backward pass finds the previous pass's end in L2.
  template <class Visit>
  INLINE void for_each(bool backward, Visit visit) const {
    constexpr int SPAN = Fragment::SIZE * wave::SIZE;
    const int shift = row.shift() + ceil_log2(MIN_CHUNK), end = chunks < 0 ? row.columns : chunks << shift;
    // A short list gives each thread one quad, rather than a few threads four.
    int start = group.wave() * (chunks < 0 ? SPAN : SPAN / QUADS), step = group.waves() * SPAN;
    if (backward && chunks < 0) start = (end - 1 & -SPAN) - start, step = -step;
    NO_UNROLL for (; u32(start) < end; start += step) {
      Firsts firsts = firsts_from(start);
      if (chunks >= 0) {
        UNROLL for (int q = 0; q < QUADS; q++) {
          const int place = start + (q * group.threads() + wave::lane()) * QUAD, slot = place >> shift;
          firsts[q] = slot < chunks ? place + ((shared.chunks[slot] - slot) << shift) : row.columns;
        }
      }
      visit(row.read(firsts));
    }
  }
};

}  // namespace sampling
