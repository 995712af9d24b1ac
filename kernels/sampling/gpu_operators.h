// The GPU kernels of the vocabulary's operators. A cluster takes a row, and needs no global scratch memory.
#pragma once
#include "sampling/gpu_ranking.h"
#include "sampling/gpu_store.h"
#include "sampling/gpu_verify.h"

namespace sampling {

template <class Sampler>
INLINE void sample(Sampler& sampler, u32 output) {
  const Batch& batch = sampler.batch;
  const bool is_scanned = sampler.scan_row(), is_raw = batch.report == Report::raw_logprob;
  if (is_raw && is_first_wave()) {
    const Segments segments(shared.plan.flags & Plan::HAS_RAW_SCAN);
    const u64 mass = segments.total_mass(1);
    if (wave::lane() == 0) shared.raw = {segments.max, mass};
  }
  const Draw draw = is_scanned ? sampler.filter() : NO_DRAW;
  if (!is_first_block() || threadIdx.x) return;
  if (!draw.kept.mass) return store_failure(batch, output);

  const int token = index_in(draw.key);
  float x = value_in(draw.key), logprob = 0;
  if (is_raw && decltype(sampler.row)::EDITS) x = decode<decltype(sampler.row)::DTYPE>(sampler.row.bits_at(token));
  if (is_raw || shared.params.top_k > 1) {
    const Scale scale(is_raw ? shared.raw.row_max : shared.summary.row_max,
                      is_raw ? 1 : shared.params.inverse_temperature);
    logprob = logprob_of(x, scale, log_total(is_raw ? shared.raw.mass : draw.kept.mass));
  }
  store_token(batch, output, token, logprob);
}

// For mask_logits and sampling_probs.
template <Operator OPERATOR, Dtype DTYPE, class Sampler>
INLINE void store_kept(Sampler& sampler, u32 output) {
  const Batch& batch = sampler.batch;
  const Draw draw = sampler.scan_row() ? sampler.filter() : NO_DRAW;
  if (is_first_block() && threadIdx.x == 0) shared.outcome = {draw.kept, shared.summary.row_max};
  announce(shared.outcome, OUTCOME_MAIL);
  const auto [kept, row_max, _] = shared.outcome;
  const bool has_list = shared.params.top_k <= MAX_LIST_K || shared.summary.shortlisted;
  const bool has_chunk_maxima = cluster::size() == 1 && shared.plan.flags & Plan::CHUNK_MAXIMA && has_list;
  char* out = batch.values.at(output);
  if constexpr (OPERATOR == Operator::mask_logits) {
    store_row<DTYPE>(sampler.row, out, batch.values.step, kept.cutoff, has_chunk_maxima, negative_infinity_bits(DTYPE),
                     [](float x) { return encode<DTYPE>(x); });
  } else {
    const Weights weights(row_max, shared.params.inverse_temperature);
    const float inverse_total = MAX_MASS / kept.mass;
    store_row<Dtype::float32>(sampler.row, out, batch.values.step, kept.cutoff, has_chunk_maxima, 0,
                              [&](float x) { return u32(bits_of(weights(x) * inverse_total)); });
  }
}

template <Operator OPERATOR, Dtype DTYPE, bool EDITS>
INLINE void run(const Batch& batch) {
  if constexpr (OPERATOR == Operator::topk) {
    topk<DTYPE>(batch);
  } else if constexpr (OPERATOR == Operator::token_logprobs) {
    token_logprobs<DTYPE>(batch);
  } else if constexpr (OPERATOR == Operator::verify) {
    verify<DTYPE, EDITS>(batch);
  } else {
    const DraftRow row(Place::of_row(batch, cluster::index()));
    Sampler<OPERATOR, DTYPE, EDITS> sampler = {batch, row};
    sampler.prepare();
    if constexpr (OPERATOR == Operator::sample) sample(sampler, row.place.output);
    else store_kept<OPERATOR, DTYPE>(sampler, row.place.output);
  }
}

}  // namespace sampling
