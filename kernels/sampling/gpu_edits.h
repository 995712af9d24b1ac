// Applying a row's edits to its logits as they are read. The bias and verify's drafts are in a hash table by quad.
#pragma once
#include "sampling/drafts.h"
#include "sampling/edits.h"
#include "sampling/gpu_quads.h"

namespace sampling {

constexpr int CHAINS = 1024;

// An entry's token without the bits that its chain implies, and the number of the next entry, counted from 1.
struct Link {
  u32 next : 11, place : 2, high : 19;
};

// Beyond Shared, since the two together take more than a block gets by default.
struct EditState {
  Edits edits;
  i64 bitmask_step, count_step, prompt_step;
  u32 heads[CHAINS];
  Link links[MAX_BIASES + MAX_DRAFTS];
  float biases[MAX_BIASES];
};
static_assert(sizeof(EditState) <= EDIT_BYTES);

INLINE EditState& edit_state() { return extra_shared<EditState>(); }
INLINE u32& head_for(int token) { return edit_state().heads[u32(token) / QUAD % CHAINS]; }

INLINE void clear_edit_table() {
  UNROLL for (int i = 0; i < CHAINS; i += THREADS) edit_state().heads[i + threadIdx.x] = 0;
}

INLINE void set_edits(const Batch& batch, const Edits& edits) {
  EditState& state = edit_state();
  state.edits = edits, state.bitmask_step = batch.edits.bitmask.step;
  state.count_step = batch.edits.counts.step, state.prompt_step = batch.edits.prompt_mask.step;
}

INLINE void insert_edit(int entry, int token) {
  if (token < 0) return;
  edit_state().links[entry] = {atomicExch(&head_for(token), entry + 1), u32(token) % QUAD, u32(token) / (QUAD * CHAINS)};
}

// The whole block calls it, once set_edits' results are visible. draft(i) gives the i-th draft before the row.
template <class Draft>
INLINE void fill_edit_table(const Batch& batch, int drafts, Draft draft) {
  EditState& state = edit_state();
  NO_UNROLL for (int i = threadIdx.x; i < state.edits.biases; i += THREADS) {
    state.biases[i] = state.edits.bias_value(batch, i);
    insert_edit(i, state.edits.bias_token(batch, i));
  }
  if (state.edits.has_penalties && threadIdx.x < drafts) insert_edit(MAX_BIASES + threadIdx.x, draft(threadIdx.x));
  __syncthreads();
}

// For the few quads that may have a bias or a penalty. `in_prompt` has a bit for each token.
NO_INLINE Array<float, QUAD> edit_quad(Array<float, QUAD> x, Array<int, QUAD> counts, u32 in_prompt, int first) {
  const EditState& state = edit_state();
  Array<int, QUAD> last_bias = {};
  NO_UNROLL for (int entry = head_for(first); entry;) {
    const Link link = state.links[entry - 1];
    UNROLL for (int i = 0; i < QUAD; i++) {
      const bool matches = link.high == u32(first) / (QUAD * CHAINS) && link.place == i;
      counts[i] += matches && entry > MAX_BIASES && counts[i] < 0x7fffffff;
      last_bias[i] = larger(last_bias[i], matches && entry <= MAX_BIASES ? entry : 0);
    }
    entry = link.next;
  }
  UNROLL for (int i = 0; i < QUAD; i++)
    x[i] = state.edits.edited(x[i], last_bias[i] ? state.biases[last_bias[i] - 1] : 0, counts[i], in_prompt >> i & 1);
  return x;
}

// What a thread's quads are edited with. Making it starts the loads.
struct QuadEdits {
  Array<Quad<Dtype::float32>, QUADS> counts = {};
  Array<u32, QUADS> allowed, in_prompt;  // whole words

  INLINE QuadEdits(const Firsts& firsts, int columns) {
    const EditState& state = edit_state();
    const Edits& edits = state.edits;
    if (edits.counts) counts = load_quads<Dtype::float32>(edits.counts, state.count_step, columns, firsts);
    UNROLL for (int q = 0; q < QUADS; q++) {
      const int word = u32(firsts[q]) / 32;
      allowed[q] = edits.mask_words < 0 ? ~0u : 0, in_prompt[q] = 0;
      if (word < edits.mask_words) allowed[q] = load_bits<Dtype::float32>(edits.bitmask + word * state.bitmask_step);
      if (edits.prompt_mask && firsts[q] < columns)
        in_prompt[q] = load_bits<Dtype::float32>(edits.prompt_mask + word * state.prompt_step);
    }
  }

  INLINE void apply(Array<float, QUAD>& x, int q, int first, int columns) const {
    const u32(&words)[QUAD] = counts[q].words;
    const u32 prompt_bits = in_prompt[q] >> first % 32 & 0xf, allowed_bits = allowed[q] >> first % 32;
    if (first < columns && (words[0] | words[1] | words[2] | words[3] | prompt_bits | head_for(first)))
      x = edit_quad(x, {int(words[0]), int(words[1]), int(words[2]), int(words[3])}, prompt_bits, first);
    UNROLL for (int i = 0; i < QUAD; i++) x[i] = allowed_bits >> i & 1 ? x[i] : float_from(NEGATIVE_INFINITY_BITS);
  }
};

}  // namespace sampling
