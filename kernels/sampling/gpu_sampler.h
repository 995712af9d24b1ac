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
    const bool reads_options = wave::uniform_index() == WAVES - 1;  // which has the least of the row to read
    if (reads_options) read_options();
    const auto prepare_edits = [&] {
      fill_edit_table(batch, VERIFIES ? drafts.place.drafts : 0, [&](int i) { return drafts.draft(batch, i); });
    };
    scan<FILTER_FLAGS | (OPERATOR == Operator::sample ? Plan::HAS_RAW_SCAN : 0)>(batch, row, prepare_edits, [&] {
      if (GOAL == Goal::draw && reads_options) draw_random_bits();
    });
    return !(shared.plan.flags & Plan::SKIPS_ROW);
  }

  INLINE Draw filter() const { return filter_row<GOAL>(row); }

 private:
  // Each lane fetches an option, so that they arrive together.
  INLINE void read_options() const {
    OptionValues values = {batch};
    constexpr int READ = EDITS ? OPTIONS : PLAIN_OPTIONS;
    const Place& place = drafts.place;
    const int number = at_most(READ - 1, wave::lane());
    Option option = batch.options[number];
    keep_in_registers(option);
    // Numbers need not wait. Tensors must be asked for before the logits are, or they would queue behind those.
    await_previous_kernel(EDITS || wave::any(option.values.data || batch.slots.is_given()));
    const Entries entries(batch, place, EDITS);
    const u64 own = option_bits(option, entries.of(batch, place, number));
    const bool follows_valid_drafts = !VERIFIES || read_drafts();
    UNROLL for (int i = 0; i < READ; i++) values.bits[i] = wave::team_shuffle<wave::SIZE>(own, i);
    if (SEED <= wave::lane() && wave::lane() < PLAIN_OPTIONS) shared.seed_options[wave::lane() - SEED] = own;
    if (wave::lane() > 0) return;

    const Params params(values);
    Plan plan = plan_for<GOAL>(params, batch.columns);
    if (OPERATOR == Operator::sample && batch.report == Report::raw_logprob && batch.values.data)
      plan.flags |= has_raw_weights(params) ? Plan::WEIGHTS : Plan::HAS_RAW_SCAN;
    if (entries.slot < 0 || !follows_valid_drafts) plan.flags = Plan::SKIPS_ROW;
    shared.plan = plan, shared.params = params;
    if constexpr (EDITS) set_edits(batch, {values, place, entries});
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
    const Purpose purpose = !has_probs ? Purpose::sample : wave::lane() ? Purpose::acceptance : Purpose::after_drafts;
    OptionValues values = {batch};
    UNROLL for (int option = SEED; option < PLAIN_OPTIONS; option++) values.bits[option] = shared.seed_options[option - SEED];
    (wave::lane() ? shared.draft.random_bits : shared.params.random_bits) = values.random_bits(drafts.place, purpose);
    if (has_probs && wave::lane() && shared.draft.token >= 0)
      shared.draft.prob = draft_prob(load_float<Dtype::float32>(drafts.draft_probs(batch) + shared.draft.token * batch.drafts.probs.step));
  }
};

}  // namespace sampling
