// Filters a row on the CPU and draws from it. A sorted list of its best tokens stands in for the row where it can, and
// gives the same result.
#pragma once
#include "sampling/cpu_segments.h"

namespace sampling {

// What a row is drawn from.
struct Distribution {
  static constexpr Key NO_KEY = 0x7fffffffffffffff;
  Scale scale = {0, 1};
  Prefix kept = {NO_KEY, 0};
  int token = 0;  // if one was drawn

  bool is_empty() const { return kept.cutoff == NO_KEY; }
};

// How much of a Distribution is needed. Each includes those before it.
enum class Goal { cutoff, mass, token };

template <Goal GOAL, class Row>
struct RowFilter {
  const Row& row;
  const Params& params;
  const Scratch& scratch;

  NO_INLINE Distribution run() const {
    if (GOAL == Goal::cutoff && params.is_unfiltered) return {{0, 1}, {LOWEST_FINITE_KEY, 0}};
    if (!params.is_unfiltered && params.top_k <= MAX_LIST_K) return of_top_k();
    const Segments segments(row, scratch, params.inverse_temperature, params.is_unfiltered || params.top_p_of_row);
    const Scale& scale = segments.scale;
    if (segments.is_empty()) return {};
    if (params.is_unfiltered) {
      const int token = GOAL == Goal::token ? segments.draw(params.random_bits) : 0;
      return {scale, {LOWEST_FINITE_KEY, segments.row_mass}, token};
    }

    Filters filters = {LOWEST_FINITE_KEY, min_p_cutoff(scale, params), segments.row_mass};
    if (const int count = shortlist(segments, filters.min_p)) return of_list(count, scale, filters);
    if (params.top_k < row.columns) {
      const int count = select_top_k(row, params.top_k, LOWEST_FINITE_KEY, scratch);
      filters.top_k = *std::min_element(scratch.keys, scratch.keys + count);
    }
    RowCdf cdf(row, scale, scratch);
    return of_cdf(cdf, scale, filters);
  }

 private:
  Distribution of_top_k() const {
    const int count = select_top_k(row, params.top_k, LOWEST_FINITE_KEY, scratch);
    if (count == 0) return {};
    const auto [worst, best] = std::minmax_element(scratch.keys, scratch.keys + count);
    const Scale scale(value_key_in(*best), params.inverse_temperature);
    const u64 row_mass = params.top_p_of_row ? Segments(row, scratch, params.inverse_temperature).row_mass : 0;
    return of_list(count, scale, {*worst, min_p_cutoff(scale, params), row_mass});
  }

  // Lists all the tokens that the filters look at, and returns their number, or 0 if that is over MAX_LIST_K. So top-k,
  // which is larger, drops none of them.
  int shortlist(const Segments<Row>& segments, Key min_p) const {
    const bool min_p_comes_after = params.top_p != Params::KEEP_ALL && params.top_p_of_top_k;
    const Key floor = min_p_comes_after ? LOWEST_FINITE_KEY : min_p;
    const u64 wanted = fraction_of(segments.row_mass, params.top_p);
    constexpr float STEP = 1.5f;  // in nats
    for (float depth = 2 * STEP;; depth += STEP) {
      Key bound = floor;
      if (params.top_p_of_row && depth < NATS_WITH_MASS)
        bound = larger(floor, segments.scale.lowest_key([&](float exponent) { return exponent >= -depth; }));
      if (bound != floor && segments.mass_reaching(value_in(bound)) < wanted) continue;
      const int count = segments.list(value_in(bound), MAX_LIST_K);
      if (count > MAX_LIST_K) return 0;
      u64 cumulative[MAX_LIST_K];
      if (bound == floor || accumulate(scratch.keys, count, segments.scale, cumulative) >= wanted) return count;
    }
  }

  NO_INLINE Distribution of_list(int count, const Scale& scale, const Filters& filters) const {
    u64 cumulative[MAX_LIST_K];
    sort_keys(scratch.keys, count);
    accumulate(scratch.keys, count, scale, cumulative);
    SortedCdf cdf = {scratch.keys, cumulative, count};
    return of_cdf(cdf, scale, filters);
  }

  template <class Cdf>
  Distribution of_cdf(Cdf& cdf, const Scale& scale, const Filters& filters) const {
    if constexpr (GOAL == Goal::token) {
      const Draw draw = filter_and_draw(cdf, filters, params);
      return {scale, draw.kept, index_in(draw.key)};
    }
    Prefix kept = filter(cdf, filters, params);
    if (GOAL == Goal::mass && !kept.mass) kept.mass = cdf.total_mass(kept.cutoff);
    return {scale, kept};
  }
};

template <Goal GOAL, class Row>
Distribution distribution_of(const Row& row, const Params& params, const Scratch& scratch) {
  return RowFilter<GOAL, Row>{row, params, scratch}.run();
}

}  // namespace sampling
