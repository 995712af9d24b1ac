// The CPU kernels of the vocabulary's operators. A thread takes a row at a time, or a request of verify.
#pragma once
#include "common/cpu_batch.h"
#include "sampling/call.h"
#include "sampling/cpu_edits.h"
#include "sampling/cpu_outputs.h"
#include "sampling/drafts.h"

namespace sampling {

// The work on one row.
template <Dtype DTYPE, bool EDITS>
class Job {
  const Batch& batch;
  const Place place;
  const Scratch& scratch;
  const Row<DTYPE> logits = {place.logits, batch.logit_step, batch.columns, batch.negate ? -1.0f : 1.0f};
  const Entries entries = {batch, place, EDITS};
  OptionValues options = {batch, {}};

 public:
  Job(const Batch& batch, const Place& place, const Scratch& scratch) : batch(batch), place(place), scratch(scratch) {
    for (int option = 0; option < (EDITS ? OPTIONS : PLAIN_OPTIONS); option++)
      options.bits[option] = entries.bits(batch, place, option);
  }

  void topk() const {
    for (int rank = 0, k = sorted_best(); rank < k; rank++) {
      const int index = index_in(scratch.keys[rank]);
      batch.ids.store_id(place.output, rank, index);
      store_bits<DTYPE>(batch.values.at(place.output, rank), logits.bits_at(index));
    }
  }

  void token_logprobs() const {
    const Segments segments(logits, scratch, Params(options).inverse_temperature);
    const float total = segments.is_empty() ? 0 : log_total(segments.row_mass);
    const auto store = [&](int column, i64 id, float x) {
      batch.ids.store_id(place.output, column, id);
      *reinterpret_cast<float*>(batch.values.at(place.output, column)) = logprob_of(x, segments.scale, total);
    };
    const i64 token = options.integer(TOKEN);
    const bool is_in_range = u64(token) < u64(batch.columns);
    const float x = is_in_range ? logits.value_at(token) : NEGATIVE_INFINITY;
    store(0, token, x);
    batch.ranks.store_id(place.output, 0, is_in_range ? segments.count_reaching(x) : 0);
    for (int rank = 0, n = sorted_best(); rank < n; rank++)
      store(1 + rank, index_in(scratch.keys[rank]), value_in(scratch.keys[rank]));
  }

  void sample() const {
    const auto row = edited();
    const Distribution drawn = distribution<Goal::token>(row);
    if (drawn.is_empty()) return store_failure(batch, place.output);
    const auto store = [&](float x, const Scale& scale, u64 mass) {
      store_token(batch, place.output, drawn.token, logprob_of(x, scale, log_total(mass)));
    };
    if (batch.report != Report::raw_logprob || !batch.values.data)
      return store(row.value_at(drawn.token), drawn.scale, drawn.kept.mass);
    const Segments raw(logits, scratch, 1);
    store(logits.value_at(drawn.token), raw.scale, raw.row_mass);
  }

  void mask_logits() const {
    const Key cutoff = distribution<Goal::cutoff>(logits).kept.cutoff;
    store_masked(logits, cutoff, batch.values.at(place.output), batch.values.step);
  }

  void sampling_probs() const {
    const auto row = edited();
    store_probs(row, distribution<Goal::mass>(row), batch.values.at(place.output), batch.values.step);
  }

  struct Verdict {
    int token;
    bool accepted;
  };

  Verdict verify(const DraftRow& draft_row, const int* earlier_drafts) const {
    const auto row = edited(earlier_drafts);
    const int draft = draft_row.draft(batch, place.drafts);
    const bool has_probs = batch.drafts.has_probs;
    // Drawing costs little beside filtering, and gives the token for a residual that is empty.
    const Distribution p = distribution<Goal::token>(row, has_probs ? Purpose::after_drafts : Purpose::sample);
    if (!has_probs) return {p.token, p.token == draft};
    if (draft < 0 || p.is_empty()) return {p.token, false};

    const FloatRow q = {draft_probs(batch, place), batch.drafts.probs.step, batch.columns};
    const float prob = key_at(row, draft) >= p.kept.cutoff ? probs_of(splat(row.value_at(draft)), p)[0] : 0;
    if (accepts(prob, draft_prob(q.value_at(draft)), options.random_bits(place, Purpose::acceptance)))
      return {draft, true};
    const int recovered = draw_from_residual(row, p, q, options.random_bits(place, Purpose::after_drafts), scratch);
    return {recovered < 0 ? p.token : recovered, false};
  }

 private:
  int sorted_best() const {
    const int k = options.integer(TOP_K);
    if (k) sort_keys(scratch.keys, select_top_k(logits, k, LOWEST_KEY, scratch));
    return k;
  }

  auto edited(const int* drafts = nullptr) const {
    if constexpr (!EDITS) return logits;
    else return RowEditor<DTYPE>{batch, logits, {options, place, entries}, drafts, place.drafts}.write(scratch.edited);
  }

  template <Goal GOAL, class Row>
  Distribution distribution(const Row& row, Purpose purpose = Purpose::sample) const {
    if (entries.slot < 0) return {};
    Params params(options);
    if (GOAL == Goal::token) params.random_bits = options.random_bits(place, purpose);
    return distribution_of<GOAL>(row, params, scratch);
  }
};

// Takes the request's rows in turn, and reads none after the first rejection.
template <Dtype DTYPE, bool EDITS>
void verify_request(const Batch& batch, u32 request, const Scratch& scratch) {
  const int rows = batch.drafts.count + 1;
  int tokens[MAX_DRAFTS + 1], count = 0;
  for (bool goes_on = true; goes_on && count < rows;) {
    const DraftRow row(batch, request * rows + count);
    if (!row.place.logits) break;
    const auto [token, accepted] = Job<DTYPE, EDITS>(batch, row.place, scratch).verify(row, tokens);
    tokens[count++] = token, goes_on = accepted;
  }
  for (int i = 0; i < rows; i++) batch.ids.store_id(request, i, i < count ? tokens[i] : -1);
  *reinterpret_cast<int*>(batch.values.at(request)) = count;
}

template <Operator OPERATOR, Dtype DTYPE, bool EDITS>
void run_row(const Batch& batch, u32 number, const Scratch& scratch) {
  if constexpr (OPERATOR == Operator::verify) {
    verify_request<DTYPE, EDITS>(batch, number, scratch);
  } else {
    const Job<DTYPE, EDITS> job(batch, Place::of_row(batch, number), scratch);
    if constexpr (OPERATOR == Operator::topk) job.topk();
    else if constexpr (OPERATOR == Operator::token_logprobs) job.token_logprobs();
    else if constexpr (OPERATOR == Operator::sample) job.sample();
    else if constexpr (OPERATOR == Operator::mask_logits) job.mask_logits();
    else job.sampling_probs();
  }
}

template <Operator OPERATOR, Dtype DTYPE, bool EDITS, class Args>
int select_on_cpu(const Args& args) {
  const auto run = [&](const Batch& batch) {
    const int rows = batch.rows / (batch.drafts.count + 1);  // for verify, the requests
    const i64 bytes = Scratch(nullptr, batch.columns, EDITS).bytes;
    return for_each_row(args.threads, rows, batch.columns, bytes, [&](int row, char* memory) {
      run_row<OPERATOR, DTYPE, EDITS>(batch, row, Scratch(memory, batch.columns, EDITS));
    });
  };
  Call<OPERATOR, DTYPE, EDITS, Args> call(args);
  return call.check(kDLCPU) && call.for_each_batch(run) ? 0 : -1;
}

}  // namespace sampling
