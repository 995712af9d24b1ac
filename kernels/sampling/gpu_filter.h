// Filtering a row and drawing from it, by the quickest way that its options allow.
#pragma once
#include "sampling/gpu_cdf.h"
#include "sampling/gpu_segments.h"
#include "sampling/gpu_shortlist.h"

namespace sampling {

constexpr Draw NO_DRAW = {0, {NO_KEYS.low, 0}};  // for a row with no token

// What an operator needs to know: which tokens stay, also their mass, or also a draw.
enum class Goal { cutoff, mass, draw };

template <Goal GOAL>
constexpr u32 FILTER_FLAGS = Plan::CHUNK_MAXIMA | Plan::WEIGHTS | Plan::ARGMAX | Plan::SKIPS_ROW;

template <Goal GOAL>
INLINE Plan plan_for(const Params& params, int columns) {
  const bool lists = params.top_k <= MAX_LIST_K || params.top_k == columns;
  const u32 flags = params.top_k == 1      ? Plan::ARGMAX
                    : params.is_unfiltered ? (GOAL == Goal::cutoff ? 0 : Plan::WEIGHTS)
                                           : (lists ? Plan::CHUNK_MAXIMA : 0) | (params.top_p_of_row ? Plan::WEIGHTS : 0);
  return {flags, flags & Plan::WEIGHTS ? params.inverse_temperature : 1};
}

template <Goal GOAL, class Cdf>
INLINE Draw filter_for(Cdf& cdf, const Filters& filters, const Params& params) {
  if (GOAL == Goal::draw) return filter_and_draw(cdf, filters, params);
  Prefix kept = filter(cdf, filters, params);
  if (GOAL == Goal::mass && !kept.mass) kept.mass = cdf.total_mass(kept.cutoff);
  return {0, kept};
}

// Only the first wave gets the result.
template <Goal GOAL>
INLINE Draw filter_list(int count, Filters filters, const Scale& scale, const Params& params) {
  filters.top_k = shared.list.keys[count - 1];
  if (count > WaveCdf::MAX_LENGTH) {
    SortedCdf cdf = cdf_of_list(count, scale);
    return wave::index() ? NO_DRAW : filter_for<GOAL>(cdf, filters, params);
  }
  if (wave::index()) return NO_DRAW;
  WaveCdf cdf(count, scale);
  return filter_for<GOAL>(cdf, filters, params);
}

// The whole cluster calls it after the scan. The first block's first wave gets the result, and that block's
// shared.summary is set. `segments` are the first block's, if the plan has weights.
template <Goal GOAL, class Row>
INLINE Draw filter_row(const Row& row, int row_max, const Share& segments) {
  const Params& params = shared.params;
  const int k = params.top_k;
  const bool is_first = is_first_block(), others_help = k > MAX_SINGLE_BLOCK_K && !params.is_unfiltered;
  if (!is_first && !others_help) return NO_DRAW;
  if (is_first && threadIdx.x == 0) shared.summary = {row_max, 0, segments.total};
  const bool is_empty = row_max < value_key_in(LOWEST_FINITE_KEY);
  if (is_empty && !others_help) return NO_DRAW;

  if (k == 1) {
    const Key key = token_key(row_max, segments_of(row).argmax(row_max));
    return {key, {key, u64(MAX_MASS)}};
  }
  if (params.is_unfiltered) {
    if (GOAL != Goal::draw) return {0, {LOWEST_FINITE_KEY, segments.total}};
    const Weights weights(row_max, params.inverse_temperature);
    const Key key = draw_by_index(row, segments, params.random_bits, 0, [&](const Fragment& fragment) {
      Array<u64, QUAD> masses;
      UNROLL for (int i = 0; i < QUAD; i++) masses[i] = weights.mass(fragment.x[i]);
      return masses;
    });
    return {key, {LOWEST_FINITE_KEY, segments.total}};
  }

  Scale scale(row_max, params.inverse_temperature);
  Filters filters = {LOWEST_FINITE_KEY, LOWEST_FINITE_KEY, segments.total};
  int count = 0;
  if (is_first && !is_empty) {
    filters.min_p = min_p_cutoff(scale, params);
    if (k > MAX_LIST_K && k == row.columns) count = shortlist(row, filters, scale, params);
    if (threadIdx.x == 0) shared.summary.shortlisted = count, shared.summary.min_p = filters.min_p;
  }
  if (others_help) {
    announce(shared.summary, SUMMARY_MAIL);
    const Summary& summary = shared.summary;
    if (summary.row_max < value_key_in(LOWEST_FINITE_KEY) || (summary.shortlisted && !is_first)) return NO_DRAW;
    scale = {summary.row_max, params.inverse_temperature};
    filters = {LOWEST_FINITE_KEY, summary.min_p, summary.row_mass};
  }
  if (k <= MAX_LIST_K) count = select_top_k(row, k, LOWEST_FINITE_KEY);
  if (count) return filter_list<GOAL>(count, filters, scale, params);
  if (k <= MAX_LIST_K) return NO_DRAW;

  RowCdf<Row> cdf = {row, scale};
  filters.top_k = top_k_cutoff(row, k);
  return filter_for<GOAL>(cdf, filters, params);
}

}  // namespace sampling
