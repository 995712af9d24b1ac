// Writes a row with its edits as float32, which is then treated as any other row.
#pragma once
#include "sampling/cpu_row.h"
#include "sampling/cpu_scratch.h"
#include "sampling/edits.h"

namespace sampling {

template <Dtype DTYPE>
struct RowEditor {
  const Batch& batch;
  const Row<DTYPE> row;
  const Edits edits;
  const int* drafts;  // that the row follows, and its penalties count
  const int draft_count;

  NO_INLINE FloatRow write(float* out) const {
    const bool is_edited = edits.mask_words >= 0 || edits.has_penalties || edits.biases;
    if (DTYPE == Dtype::float32 && !is_edited) return {row.data, row.step, row.columns};
    RowEditor(*this).write_without_bias(out);  // a copy that the stores cannot alias
    for (int i = 0; edits.has_penalties && i < draft_count; i++) write_token(out, drafts[i], 0);
    for (int i = 0; i < edits.biases; i++) write_token(out, edits.bias_token(batch, i), edits.bias_value(batch, i));
    return {reinterpret_cast<const char*>(out), sizeof(float), row.columns};
  }

 private:
  static INLINE u32 word_at(const char* words, i64 step, int index) {
    return words ? *reinterpret_cast<const u32*>(words + index * step) : 0;
  }

  // Bit i of these two is for token `first` + i, up to the end of its word.
  INLINE u32 allowed_bits(int first) const {
    if (first / 32 >= edits.mask_words) return edits.mask_words < 0 ? ~0u : 0;
    return word_at(edits.bitmask, batch.edits.bitmask.step, first / 32) >> first % 32;
  }
  INLINE u32 prompt_bits(int first) const {
    return word_at(edits.prompt_mask, batch.edits.prompt_mask.step, first / 32) >> first % 32;
  }

  INLINE Ints counts_from(int first) const {
    const FloatRow counts = {edits.counts, batch.edits.counts.step, row.columns};  // for its bits
    return counts.data ? (Ints)counts.words(first) : Ints{};
  }

  // Edits::edited, step for step, with a bias of 0.
  INLINE Floats penalized(Floats x, Ints counts, Ints in_prompt) const {
    const Floats penalty = multiply_add(__builtin_convertvector(counts, Floats), edits.frequency, 0.0f) +
                           (counts > 0 ? splat(edits.presence) : Floats{});
    if (edits.bias_comes_last) x -= penalty;
    const Floats repeated = x > 0.0f ? x / edits.repetition : multiply_add(x, edits.repetition, 0.0f);
    x = (counts > 0) | in_prompt ? repeated : x;
    return edits.bias_comes_last ? x : x - penalty;
  }

  INLINE void write_without_bias(float* out) const {
    for (int first = 0; first < row.columns; first += WIDTH) {
      Floats x = row.values(first);
      if (edits.has_penalties) x = penalized(x, counts_from(first), lane_mask(prompt_bits(first)));
      vector_at(out + first) = lane_mask(allowed_bits(first)) ? x : splat(NEGATIVE_INFINITY);
    }
  }

  // Starts again from the logit, so that a repeated token takes its last bias.
  void write_token(float* out, int token, float bias) const {
    if (token < 0 || !(allowed_bits(token) & 1)) return;
    i64 count = int(word_at(edits.counts, batch.edits.counts.step, token));
    if (edits.has_penalties) count += std::count(drafts, drafts + draft_count, token);
    out[token] = edits.edited(row.value_at(token), bias, smaller(count, 0x7fffffffll), prompt_bits(token) & 1);
  }
};

}  // namespace sampling
