// Speculative drafts, for every backend: where a row's are, and when one is accepted.
#pragma once
#include "sampling/params.h"

namespace sampling {

struct DraftRow {
  Place place;
  i64 first_draft;  // the request's, in Drafts::tokens
  int drafts;       // that the request has rows for, or -1 if it has no row at all

  INLINE explicit DraftRow(const Place& place) : place(place), first_draft(0), drafts(0) {}

  // Flat inputs make this read memory.
  INLINE DraftRow(const Batch& batch, u32 number) : first_draft(0), drafts(batch.drafts.count) {
    const Drafts& all = batch.drafts;
    const u32 output = number / (all.count + 1);
    const int own = number - output * (all.count + 1);
    const i64 request = batch.first_row + output;
    i64 first_row = 0, row = request * (all.count + 1) + own;
    if (all.starts.values.data) {
      const i64 start = all.starts.integer(request), end = smaller(all.starts.integer(request + 1), all.flat_rows);
      drafts = 0 <= start && start < end ? smaller(end - start - 1, i64(all.count)) : -1;
      first_row = drafts < 0 ? 0 : start, first_draft = first_row + 1, row = first_row + own;
    }
    const char* logits = batch.logits.data + request * batch.logits.stride + (first_row + own) * all.logit_stride;
    place = {own <= drafts ? logits : nullptr, output, request, row, own};
  }

  // The request's draft i, or -1 if it has none. The row checks number `place.drafts`.
  INLINE int draft(const Batch& batch, int i) const {
    return i < drafts ? batch.drafts.tokens.id(place.request, first_draft + i, batch.columns) : -1;
  }
};

// Where the row has a draft and the call has their distribution.
INLINE const char* draft_probs(const Batch& batch, const Place& place) {
  return batch.drafts.probs.at(place.request) + place.drafts * batch.drafts.prob_stride;
}

// A draft's probability, with NaN and negative ones as 0.
INLINE float draft_prob(float q) { return larger(q, 0.0f); }

// With probability min(1, p / q).
INLINE bool accepts(float p, float q, u64 random_bits) { return p > 0 && (p >= q || random_bits * 0x1p-64f * q < p); }

}  // namespace sampling
