// The steps that sample, verify, mask_logits and sampling_probs share: reading a row's options, and scanning it.
#pragma once
#include "sampling/gpu_filter.h"

namespace sampling {

template <Operator OPERATOR, Dtype DTYPE, bool EDITS>
struct Sampler {
  static constexpr bool VERIFIES = OPERATOR == Operator::verify;
  static constexpr Goal GOAL = OPERATOR == Operator::mask_logits      ? Goal::cutoff
                               : OPERATOR == Operator::sampling_probs ? Goal::mass
                                                                      : Goal::draw;
  const Batch& batch;
  const DraftRow& drafts;  // which has only a place, unless this verifies
  const Row<DTYPE, EDITS> row = Row<DTYPE, EDITS>::of(batch, drafts.place.logits);

  static INLINE void prepare() {
    if (EDITS) clear_edit_table();
    prepare_scan();
  }

  // Returns false for a row that is skipped.
  INLINE bool scan_row() {
    constexpr u32 FLAGS = FILTER_FLAGS | (OPERATOR == Operator::sample ? Plan::HAS_RAW_SCAN : 0);
    Scan<FLAGS, Row<DTYPE, EDITS>> scan = {row};
    // The last wave has the least of the row to read. Its lanes fetch an option each, so that all arrive together.
    const bool reads_options = wave::uniform_index() == WAVES - 1;
    const int number = at_most(READ_OPTIONS - 1, wave::lane());
    Option option = {};
    if (reads_options) keep_in_registers(option = batch.options[number]);
    scan.await_previous_kernel();

    // Options go first, or they would queue behind the logits.
    Entries entries = {};
    OptionLoad own = {};
    if (reads_options) {
      entries = {batch, drafts.place, EDITS};
      own = {option, entries.of(batch, drafts.place, number)};
    }
    scan.start(batch);
    if (reads_options) write_plan(entries, own.bits());
    if (EDITS) {
      scan.start_edits();
      fill_edit_table(batch, VERIFIES ? drafts.place.drafts : 0, [&](int i) { return drafts.draft(batch, i); });
    }
    if (!scan.run()) return false;
    if (GOAL == Goal::draw && reads_options) draw_random_bits();
    scan.collect();
    return true;
  }

  INLINE Draw filter() const { return filter_row<GOAL>(row); }

 private:
  static constexpr int READ_OPTIONS = EDITS ? OPTIONS : PLAIN_OPTIONS;

  // Lane i has the bits of option i.
  INLINE void write_plan(const Entries& entries, u64 own) const {
    const bool follows_valid_drafts = !VERIFIES || read_drafts();
    OptionValues values = {batch};
    UNROLL for (int i = 0; i < READ_OPTIONS; i++) values.bits[i] = wave::team_shuffle<wave::SIZE>(own, i);
    if (SEED <= wave::lane() && wave::lane() < PLAIN_OPTIONS) shared.seed_options[wave::lane() - SEED] = own;
    if (wave::lane() > 0) return;

    const Params params(values);
    Plan plan = plan_for<GOAL>(params, batch.columns);
    if (OPERATOR == Operator::sample && batch.report == Report::raw_logprob && batch.values.data)
      plan.flags |= has_raw_weights(params) ? Plan::WEIGHTS : Plan::HAS_RAW_SCAN;
    if (entries.slot < 0 || !follows_valid_drafts) plan.flags = Plan::SKIPS_ROW;
    shared.plan = plan, shared.params = params;
    if (VERIFIES) shared.place = drafts.place;
    if constexpr (EDITS) set_edits(batch, {values, drafts.place, entries});
  }

  static INLINE bool has_raw_weights(const Params& params) { return !EDITS && params.inverse_temperature == 1; }

  // Keeps the row's own, and says whether all before it are in range.
  INLINE bool read_drafts() const {
    bool is_past_end = false;
    NO_UNROLL for (int i = wave::lane(); i <= drafts.place.drafts; i += wave::SIZE) {
      const int token = drafts.draft(batch, i);
      if (i == drafts.place.drafts) shared.draft.token = token;
      else is_past_end |= token < 0;
    }
    return !wave::any(is_past_end);
  }

  INLINE void draw_random_bits() const {
    const bool has_probs = VERIFIES && batch.drafts.has_probs;
    if (wave::lane() > has_probs || (shared.plan.flags & Plan::ARGMAX && !has_probs)) return;
    const Place& place = VERIFIES ? shared.place : drafts.place;
    const Purpose purpose = !has_probs ? Purpose::sample : wave::lane() ? Purpose::acceptance : Purpose::after_drafts;
    OptionValues values = {batch};
    UNROLL for (int option = SEED; option < PLAIN_OPTIONS; option++)
      values.bits[option] = shared.seed_options[option - SEED];
    (wave::lane() ? shared.draft.random_bits : shared.params.random_bits) = values.random_bits(place, purpose);
    if (has_probs && wave::lane() && shared.draft.token >= 0) {
      const char* q = draft_probs(batch, place) + shared.draft.token * batch.drafts.probs.step;
      shared.draft.prob = draft_prob(load_float<Dtype::float32>(q));
    }
  }
};

}  // namespace sampling
