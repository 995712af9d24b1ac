// The GPU kernels of topk, sample and mask_logits. A cluster takes a row, and needs no global scratch memory.
#pragma once
#include "sampling/gpu_cdf.h"
#include "sampling/gpu_mask.h"
#include "sampling/gpu_top_k.h"

namespace sampling {

template <Operator OPERATOR, Dtype DTYPE>
struct Job {
  using Row = sampling::Row<DTYPE, OPERATOR == Operator::topk>;
  const Batch& batch;
  const BlockGroup group = BlockGroup::whole_cluster();
  const u32 number = cluster::index() >> part_shift();
  const Row row{batch, number};
  char *ranked_ids = batch.ids[number], *ranked_values = batch.values[number];  // topk's results

  INLINE void run() {
    if constexpr (OPERATOR == Operator::topk) keep_in_vgprs(ranked_ids, ranked_values);
    clear_chunk_maxima();
    cluster::arrive_release();  // find_chunk_maxima waits for the others, once its loads are under way
    await_previous_kernel(row.data);
    release_next_kernel_if(batch.release_early);
    find_chunk_maxima(row, group);
    if (OPERATOR != Operator::topk && wave::index() == WAVES - 1) read_params();
    group.sync();

    if constexpr (OPERATOR == Operator::topk) topk(batch.options[TOP_K].number);
    else if constexpr (OPERATOR == Operator::sample) sample(shared.params);
    else mask_logits(shared.params);
  }

 private:
  INLINE int part_shift() const { return OPERATOR == Operator::topk ? batch.part_shift : 0; }

  INLINE bool row_is_empty() const { return shared.row_max < value_key_in(LOWEST_FINITE_KEY); }

  // For the wave with the least of the row to read. Each lane fetches an option, so that they arrive together.
  INLINE void read_params() const {
    const u64 own = batch.options[at_most(OPTIONS - 1, wave::lane())].bits(number);
    u64 bits[OPTIONS];
    UNROLL for (int option = 0; option < OPTIONS; option++) bits[option] = wave::team_shuffle<wave::SIZE>(own, option);
    const Params params(batch, number, bits);
    if (wave::lane() == 0) shared.params = params;
  }

  INLINE void store_list(int first_rank, int count) const {
    NO_UNROLL for (int i = threadIdx.x; i < count; i += THREADS) {
      const int index = index_in(shared.list.keys[i]);
      const float x = value_in(shared.list.keys[i]);
      const bool lost_bits = x == 0 || x < -LARGEST_FLOAT;  // a key has neither the sign of zero nor the bits of NaN
      reinterpret_cast<i64*>(ranked_ids)[first_rank + i] = index;
      store_bits<DTYPE>(ranked_values + (first_rank + i) * Row::SIZE,
                        lost_bits ? row.bits_at(index) : encode<DTYPE>(x * row.sign));
    }
  }

  INLINE void topk(int k) const {
    if (k <= MAX_LIST_K) return store_list(0, select_top_k(row, k, row.lowest_key()));
    Range rest = {row.lowest_key(), highest_with(shared.row_max)};
    const int part = cluster::index() - (number << part_shift());
    const int first = part * i64(k) >> part_shift(), end = (part + 1) * i64(k) >> part_shift();
    int done = 0;
    // A later part first skips to a little before its ranks, and writes those few as the part before does.
    for (bool skips = first > 0; done < end; skips = false) {
      const int page = skips ? first + 1 : at_most(MAX_LIST_K, end - done);
      const Bracket bracket = bracket_rank(Tokens<Row>{row}, rest, page, SLOTS - MAX_LIST_K);
      if (skips) {
        done = bracket.above, rest.high = bracket.range.high;
        continue;
      }
      const int count = gather_sorted(row, {bracket.range.low, rest.high}, NO_KEYS);
      if (group.rank == 0) store_list(done, at_most(count, end - done));
      done += count;
      rest.high = bracket.range.low - 1;
    }
  }

  // Only the first wave gets the result.
  static INLINE Draw draw_from_list(int count, const Scale& scale, const Params& params) {
    if (count > WaveCdf::MAX_LENGTH) {
      SortedCdf cdf = cdf_of_list(count, scale);
      return wave::index() ? Draw{} : filter_and_draw(cdf, LOWEST_FINITE_KEY, scale, params);
    }
    if (wave::index()) return {};
    WaveCdf cdf(count, scale);
    return filter_and_draw(cdf, LOWEST_FINITE_KEY, scale, params);
  }

  INLINE void sample(const Params& params) const {
    const bool writes = group.thread() == 0;
    if (row_is_empty()) {
      if (writes) store_failure(batch, number);
      return;
    }
    Scale scale(shared.row_max, params.inverse_temperature);
    Draw draw;
    if (params.top_k > MAX_LIST_K) {
      RowCdf<Row> cdf = {row, scale};
      draw = filter_and_draw(cdf, top_k_cutoff(row, params.top_k), scale, params);
    } else if (const int count = select_top_k(row, params.top_k, LOWEST_FINITE_KEY)) {
      draw = draw_from_list(count, scale, params);
    }
    if (batch.report == Report::raw_logprob) {
      scale = {shared.row_max, 1};
      draw.total = sum_probs(row, scale, LOWEST_FINITE_KEY, false);
    }
    if (writes) store_token(batch, number, draw, scale);
  }

  INLINE void mask_logits(const Params& params) const {
    const Scale scale(shared.row_max, 1);
    Key cutoff = LOWEST_FINITE_KEY;
    if (row_is_empty()) {
    } else if (params.top_k > MAX_LIST_K) {
      RowCdf<Row> cdf = {row, scale};
      cutoff = filter(cdf, top_k_cutoff(row, params.top_k), scale, params, false).cutoff;
    } else {
      if (const int count = select_top_k(row, params.top_k, LOWEST_FINITE_KEY)) {
        SortedCdf cdf = cdf_of_list(count, scale);
        cutoff = filter(cdf, cdf.keys[cdf.count - 1], scale, params, false).cutoff;
        if (threadIdx.x < group.blocks) *cluster::in_block(threadIdx.x, &shared.cutoff) = cutoff;
      }
      group.sync();
      cutoff = shared.cutoff;
    }
    const bool has_chunk_maxima = group.blocks == 1 && params.top_k <= MAX_LIST_K;
    store_masked(row, batch.values[number], batch.value_step, cutoff, has_chunk_maxima);
  }
};

}  // namespace sampling
