// Filtering a row and drawing from it, by the quickest way that its options allow.
#pragma once
#include "sampling/gpu_cdf.h"
#include "sampling/gpu_draw.h"
#include "sampling/gpu_shortlist.h"

namespace sampling {

constexpr Draw NO_DRAW = {0, {NO_KEYS.low, 0}};  // for a row with no token

// What an operator needs to know: which tokens stay, also their mass, or also a draw.
enum class Goal { cutoff, mass, draw };

constexpr u32 FILTER_FLAGS = Plan::CHUNK_MAXIMA | Plan::WEIGHTS | Plan::ARGMAX | Plan::SKIPS_ROW;

template <Goal GOAL>
INLINE Plan plan_for(const Params& params, int columns) {
  const bool lists = params.top_k <= MAX_LIST_K || params.top_k == columns;
  const u32 filtered = (lists ? Plan::CHUNK_MAXIMA : 0) | (params.top_p_of_row ? Plan::WEIGHTS : 0);
  const u32 unfiltered = GOAL == Goal::cutoff ? 0 : Plan::WEIGHTS;
  const u32 flags = params.top_k == 1 ? Plan::ARGMAX : params.is_unfiltered ? unfiltered : filtered;
  return {flags, params.inverse_temperature};
}

template <Goal GOAL, class Cdf>
INLINE Draw filter_for(Cdf& cdf, const Filters& filters, const Params& params) {
  if (GOAL == Goal::draw) return filter_and_draw(cdf, filters, params);
  Prefix kept = filter(cdf, filters, params);
  if (GOAL == Goal::mass && !kept.mass) kept.mass = cdf.total_mass(kept.cutoff);
  return {0, kept};
}

// The first block calls it, with the first `count` keys of the sorted list.
template <Goal GOAL>
INLINE Draw filter_list(int count, const Params& params) {
  const bool is_short = count <= WaveCdf::MAX_LENGTH, is_idle = wave::uniform_index();
  if (is_short && is_idle) return NO_DRAW;
  const Filters filters = {shared.list.keys[count - 1], shared.summary.min_p, shared.summary.row_mass};
  if (is_short) {
    WaveCdf cdf(count);
    return filter_for<GOAL>(cdf, filters, params);
  }
  SortedCdf cdf = cdf_of_list(count);
  return is_idle ? NO_DRAW : filter_for<GOAL>(cdf, filters, params);
}

// The first block calls it.
template <class Row>
INLINE Draw draw_unfiltered(const Row& row, const Params& params) {
  if (wave::uniform_index() == 0) {
    const Segments segments;
    const u64 mass = pick_segment(row, segments.masses(params.inverse_temperature), params.random_bits);
    if (wave::lane() == 0) shared.summary = {segments.max, 0, mass};
  }
  __syncthreads();
  const Weights weights(shared.summary.row_max, params.inverse_temperature);
  const Key key = draw_in_segment(row, [&](const Quad& quad) {
    Array<u64, QUAD> masses;
    UNROLL for (int i = 0; i < QUAD; i++) masses[i] = weights.mass(quad.x[i]);
    return masses;
  });
  return {key, {LOWEST_FINITE_KEY, shared.summary.row_mass}};
}

// The first wave calls it, to set shared.summary. That is all that a greedy or unfiltered row needs.
INLINE Draw summarise(const Params& params) {
  const Segments segments;
  Summary summary = {segments.max};
  if (shared.plan.flags & Plan::WEIGHTS) summary.row_mass = segments.total_mass(params.inverse_temperature);
  summary.min_p = min_p_cutoff({segments.max, params.inverse_temperature}, params);
  if (wave::lane() == 0) shared.summary = summary;
  if (summary.is_empty()) return NO_DRAW;
  if (params.top_k > 1) return {0, {LOWEST_FINITE_KEY, summary.row_mass}};
  const Key key = token_key(segments.max, segments.argmax());
  return {key, {key, u64(MAX_MASS)}};
}

// The whole cluster calls it after the scan. Only the first wave gets the result.
template <Goal GOAL, class Row>
INLINE Draw filter_row(const Row& row) {
  const Params& params = shared.params;
  const int k = params.top_k;
  const bool is_first = is_first_block(), others_help = k > MAX_SINGLE_BLOCK_K && !params.is_unfiltered;
  if (!is_first && !others_help) return NO_DRAW;
  if (GOAL == Goal::draw && params.is_unfiltered && k > 1) return draw_unfiltered(row, params);
  const Draw whole = is_first_wave() ? summarise(params) : NO_DRAW;
  if (k == 1 || params.is_unfiltered) return whole;

  int count = 0;
  if (k > MAX_LIST_K) {
    if (is_first && k == row.columns) {
      __syncthreads();
      count = shortlist(row, params);
      if (threadIdx.x == 0) shared.summary.shortlisted = count;
    }
    announce(shared.summary, SUMMARY_MAIL);
    if (shared.summary.is_empty() || (shared.summary.shortlisted && !is_first)) return NO_DRAW;
  }
  if (k <= MAX_LIST_K) count = select_top_k(row, k, LOWEST_FINITE_KEY);
  if (count) return filter_list<GOAL>(count, params);
  if (k <= MAX_LIST_K) return NO_DRAW;

  const Filters filters = {top_k_cutoff(row, k), shared.summary.min_p, shared.summary.row_mass};
  RowCdf<Row> cdf = {row};
  return filter_for<GOAL>(cdf, filters, params);
}

}  // namespace sampling
