// The GPU kernels of verify. In the first, each row of logits writes a verdict to its place in the tokens, without
// waiting for the others. The second ends each request at its first negative verdict.
#pragma once
#include "sampling/gpu_sampler.h"

namespace sampling {

// The verdict is an accepted draft itself, -2 less the token that ends the request, or -1 where there is no row.
INLINE void store_verdict(const Batch& batch, const Place& place, int token, bool accepted) {
  batch.ids.store_id(place.output, place.drafts, !place.logits ? -1 : accepted ? token : -2 - token);
}

// What the first negative verdict becomes.
INLINE int last_token(int verdict) { return -2 - verdict; }

// The target's probabilities, and what is left of them once the drafts' are taken away.
struct Residual {
  static constexpr float WHOLE_MASS = 0x1p60f;
  Weights weights;
  Key cutoff;
  float inverse_total;

  INLINE Residual(const Outcome& outcome)
      : weights(outcome.row_max, shared.params.inverse_temperature), cutoff(outcome.kept.cutoff),
        inverse_total(MAX_MASS * reciprocal(outcome.kept.mass)) {}

  template <int N>
  INLINE float target(const QuadValues<N>& logits, int i) const {
    return logits.reaches(i, cutoff) ? weights(logits.x[i]) * inverse_total : 0;
  }
  template <int N>
  INLINE float of(const QuadValues<N>& logits, int i, float q) const {
    return larger(target(logits, i) - draft_prob(q), 0.0f);
  }
};

// The whole cluster calls it. The first block gets the key of the token drawn, or `otherwise`.
template <class Row>
INLINE Key draw_from_residual(const Batch& batch, const Row& row, Key otherwise) {
  constexpr int SPAN = Fragment::SIZE * wave::SIZE;
  const Residual residual(shared.outcome);
  const sampling::Row<Dtype::float32, false> probs = {draft_probs(batch, shared.place), batch.drafts.probs.step,
                                                      row.columns};
  const BlockGroup group = BlockGroup::whole_cluster();
  const int length = TILE << row.shift();
  int* sums = shared.chunk_maxima;  // which no block uses any more
  NO_UNROLL for (int segment = group.wave(); segment < row.segments(); segment += group.blocks * WAVES) {
    float sum = 0;
    prefetch_tile(probs, segment * length);
    NO_UNROLL for (int start = segment * length; start < (segment + 1) * length; start += SPAN) {
      const Fragment fragment = row.read(Firsts::from(start));
      bool keeps_any = false;
      UNROLL for (int i = 0; i < Fragment::SIZE; i++) keeps_any |= fragment.x[i] >= value_in(residual.cutoff);
      if (!wave::any(keeps_any)) continue;
      const Fragment q = probs.read(fragment.firsts);
      UNROLL for (int i = 0; i < Fragment::SIZE; i++) sum += residual.of(fragment, i, q.x[i]);
    }
    sum = wave::team_sum<wave::SIZE>(sum);
    if (wave::lane() == 0) cluster::send_to_first(shared.mailboxes[RESIDUAL_MAIL], sums + segment, bits_of(sum));
  }
  collect_segments(RESIDUAL_MAIL, row.segments(), 1);
  if (!is_first_block()) return otherwise;

  if (wave::uniform_index() == 0) {
    SegmentMasses masses;
    UNROLL for (int i = 0; i < SEGMENTS_PER_LANE; i++) {
      const int segment = wave::lane() * SEGMENTS_PER_LANE + i;
      masses[i] = segment < row.segments() ? float_from(sums[segment]) * Residual::WHOLE_MASS : 0;
    }
    pick_segment(row, masses, shared.params.random_bits);
  }
  __syncthreads();
  const Key key = draw_in_segment(row, [&](const Quad& quad) {
    const Quad q = probs.read(quad.firsts);
    Array<u64, QUAD> masses;
    UNROLL for (int i = 0; i < QUAD; i++) masses[i] = residual.of(quad, i, q.x[i]) * Residual::WHOLE_MASS;
    return masses;
  });
  return key == NO_PICK ? otherwise : key;
}

// For the first block's first wave, which has the draw. Says whether the row's draft stays.
template <class Row>
INLINE bool check_draft(const Row& row, const Draw& draw) {
  const int draft = shared.draft.token;
  Outcome outcome = {draw.kept, shared.summary.row_max, false};
  bool accepted = false;
  if (draft >= 0 && draw.kept.mass) {
    const Quad quad = row.read_quad(draft & -QUAD), own = {{value_in(quad.picked_key(draft % QUAD))}, {draft, {}}};
    accepted = accepts(Residual(outcome).target(own, 0), shared.draft.prob, shared.draft.random_bits);
    outcome.rejects = !accepted && shared.params.top_k > 1;
  }
  if (threadIdx.x == 0) shared.outcome = outcome;
  return accepted;
}

template <Dtype DTYPE, bool EDITS>
INLINE void verify(const Batch& batch) {
  using Sampler = sampling::Sampler<Operator::verify, DTYPE, EDITS>;
  Sampler::prepare();
  await_previous_kernel(true);
  const DraftRow drafts(batch, cluster::index());
  const bool writes = is_first_block() && threadIdx.x == 0;
  if (!drafts.place.logits) {
    if (writes) store_verdict(batch, drafts.place, 0, false);
    return;
  }
  Sampler sampler = {batch, drafts};
  const Draw draw = sampler.scan_row() ? sampler.filter() : NO_DRAW;
  int token = draw.kept.mass ? index_in(draw.key) : 0;
  bool accepted = token == shared.draft.token && !batch.drafts.has_probs;

  if (batch.drafts.has_probs && !(shared.plan.flags & Plan::SKIPS_ROW) && shared.draft.token >= 0) {
    if (is_first_wave()) accepted = check_draft(sampler.row, draw);
    announce(shared.outcome, OUTCOME_MAIL);
    if (accepted) token = shared.draft.token;
    if (shared.outcome.rejects) token = index_in(draw_from_residual(batch, sampler.row, draw.key));
  }
  if (writes) store_verdict(batch, shared.place, token, accepted);
}

// A wave takes a request.
INLINE void end_requests(const Batch& batch) {
  const int places = batch.drafts.count + 1;
  const u32 request = blockIdx.x * (ENDING_THREADS / wave::SIZE) + wave::index();
  await_previous_kernel(request + 1);
  release_next_kernel_if(batch.release_early);
  if (request * places >= batch.rows) return;
  int end = places;
  NO_UNROLL for (int first = 0; first < places; first += wave::SIZE) {
    const int place = first + wave::lane();
    // Verdicts fit the lower word of either dtype.
    const int verdict = place < places ? int(load_bits<Dtype::float32>(batch.ids.at(request, place))) : 0;
    if (const wave::Mask ending = wave::ballot(verdict < 0); ending && end == places)
      end = first + lowest_set_bit(ending);
    if (place < end || place >= places) continue;
    batch.ids.store_id(request, place, place == end ? last_token(verdict) : -1);
    if (place == end) *reinterpret_cast<int*>(batch.values.at(request)) = end + (verdict != -1);
  }
}

}  // namespace sampling
