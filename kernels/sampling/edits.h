// A row's grammar mask, bias and penalties, for every backend. Each step rounds to float32, so that editing a copy
// beforehand gives the same bits.
#pragma once
#include "sampling/params.h"

namespace sampling {

struct Edits {
  const char *bitmask, *counts, *prompt_mask;  // the row's own, or null
  int mask_words;                              // tokens past them are forbidden. -1 if the row has no mask
  float repetition, frequency, presence;
  bool has_penalties, bias_comes_last;
  i64 bias_row, first_bias;
  int biases;

  Edits() = default;

  INLINE Edits(const OptionValues& values, const Place& place, const Entries& entries) {
    const EditTensors& tensors = values.batch.edits;
    const i64 mask_row = values.is_tensor(MASK_ROW) ? values.integer(MASK_ROW) : place.row;
    const bool has_mask = u64(mask_row) < u64(tensors.bitmasks);
    bitmask = has_mask ? tensors.bitmask.at(mask_row) : nullptr;
    mask_words = has_mask ? tensors.bitmask.columns : -1;

    repetition = values.real(REPETITION, 1, SMALLEST_NORMAL_FLOAT, LARGEST_FLOAT);
    frequency = values.real(FREQUENCY, 0, -LARGEST_FLOAT, LARGEST_FLOAT);
    presence = values.real(PRESENCE, 0, -LARGEST_FLOAT, LARGEST_FLOAT);
    has_penalties = entries.penalties >= 0 && (repetition != 1 || frequency != 0 || presence != 0);
    counts = has_penalties && tensors.counts.data ? tensors.counts.at(entries.penalties) : nullptr;
    const bool reads_prompt = has_penalties && repetition != 1 && tensors.prompt_mask.data;
    prompt_mask = reads_prompt ? tensors.prompt_mask.at(entries.penalties) : nullptr;

    bias_comes_last = values.batch.order == Order::sglang;
    find_biases(values, entries.slot);
  }

  // The token of the row's bias entry i, or -1.
  INLINE int bias_token(const Batch& batch, int i) const {
    return batch.edits.bias_ids.id(bias_row, first_bias + i, batch.columns);
  }
  INLINE float bias_value(const Batch& batch, int i) const {
    return *reinterpret_cast<const float*>(batch.edits.bias_values.at(bias_row, first_bias + i));
  }

  // With a bias of 0, a count of 0 and no prompt, a logit keeps its value. The result may be NaN.
  INLINE float edited(float x, float bias, int count, bool in_prompt) const {
    // As a multiply-add, the product cannot be fused with the sum.
    const float penalty = multiply_add(frequency, float(count), 0.0f) + (count > 0 ? presence : 0);
    x += bias_comes_last ? -penalty : bias;
    if (count > 0 || in_prompt) x = x > 0 ? x / repetition : multiply_add(x, repetition, 0.0f);
    return x + (bias_comes_last ? bias : -penalty);
  }

 private:
  INLINE void find_biases(const OptionValues& values, i64 slot) {
    const Batch& batch = values.batch;
    const i64 end = batch.edits.bias_ids.columns;
    const bool flat = values.is_tensor(BIAS_START);
    bias_row = flat ? 0 : slot, first_bias = values.integer(BIAS_START), biases = 0;
    if (slot < 0 || u64(first_bias) >= u64(end)) return;
    i64 length = smaller(end - first_bias, i64(MAX_BIASES));
    if (values.is_tensor(BIAS_LENGTH)) {
      length = smaller(length, values.integer(BIAS_LENGTH));
    } else if (flat && slot + 1 < batch.slots.count) {
      length = smaller(length, larger(batch.options[BIAS_START].integer(slot + 1), 0ll) - first_bias);
    }
    biases = larger(length, 0ll);
  }
};

}  // namespace sampling
