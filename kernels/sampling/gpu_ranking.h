// The GPU kernels of topk and token_logprobs.
#pragma once
#include "sampling/gpu_segments.h"
#include "sampling/gpu_top_k.h"

namespace sampling {

// Calls store(rank, key) in the first block for ranks `first` to `end` - 1, and maybe for a few before them.
// The whole cluster calls it, once the first block has shared.summary and, for a short list, the chunk maxima.
template <class Row, class Store>
INLINE void for_each_rank(const Row& row, int k, int first, int end, Store store) {
  const auto store_list = [&](int first_rank, int count) {
    NO_UNROLL for (int i = threadIdx.x; i < count; i += THREADS) store(first_rank + i, shared.list.keys[i]);
  };
  if (k <= MAX_LIST_K) return store_list(0, select_top_k(row, k, row.lowest_key()));
  announce(shared.summary, SUMMARY_MAIL);
  Range rest = {row.lowest_key(), highest_with(shared.summary.row_max)};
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
    if (is_first_block()) store_list(done, at_most(count, end - done));
    done += count;
    rest.high = bracket.range.low - 1;
  }
}

// An output's row, as its only one.
INLINE Matrix row_of(Matrix output, u32 number) {
  output.data = output.at(number);
  keep_in_vgprs(output.data, output.step);
  return output;
}

INLINE u32 flags_for_ranks(int k) { return 0 < k && k <= MAX_LIST_K ? Plan::CHUNK_MAXIMA : 0; }

template <Dtype DTYPE>
INLINE void topk(const Batch& batch) {
  const u32 number = cluster::index() >> batch.part_shift;
  auto row = Row<DTYPE, false, true>::of(batch, batch.logits[number]);
  const int k = batch.options[TOP_K].number;
  if (threadIdx.x == 0) shared.plan = {flags_for_ranks(k)};
  prepare_scan();
  Scan<Plan::CHUNK_MAXIMA, decltype(row)> scan = {row};
  scan.await_previous_kernel(), scan.start(batch), scan.run(), scan.collect();
  if (is_first_wave()) shared.summary.row_max = Segments().max;

  const Matrix ids = row_of(batch.ids, number), values = row_of(batch.values, number);
  const i64 part = cluster::index() - (number << batch.part_shift);
  for_each_rank(row, k, part * k >> batch.part_shift, (part + 1) * k >> batch.part_shift, [&](int rank, Key key) {
    const float x = value_in(key);
    const bool lost_bits = x == 0 || x < -LARGEST_FLOAT;  // a key has neither the sign of zero nor the bits of NaN
    *reinterpret_cast<i64*>(ids.at(0, rank)) = index_in(key);
    store_bits<DTYPE>(values.at(0, rank), lost_bits ? row.bits_at(index_in(key)) : encode<DTYPE>(row.ranked(x)));
  });
}

template <Dtype DTYPE>
INLINE void token_logprobs(const Batch& batch) {
  const Place place = Place::of_row(batch, cluster::index());
  auto row = Row<DTYPE, false>::of(batch, place.logits);
  const int n = batch.options[TOP_K].number;
  prepare_scan();
  Scan<Plan::CHUNK_MAXIMA | Plan::WEIGHTS | Plan::RANK, decltype(row)> scan = {row};
  scan.await_previous_kernel();
  const bool plans = threadIdx.x == THREADS - 1;
  const OptionLoad own_temperature(batch.options[TEMPERATURE], plans ? place.row : -1);
  const OptionLoad own_token(batch.options[TOKEN], plans ? place.row : -1);
  scan.start(batch);
  if (plans) {
    const i64 token = own_token.bits();
    const bool exists = u64(token) < row.columns;
    const u32 bits = exists ? row.bits_at(token) : ~0u;
    OptionValues values = {batch};
    values.bits[TEMPERATURE] = own_temperature.bits();
    const float temperature = values.real(TEMPERATURE, 1, 0, LARGEST_FLOAT);
    shared.plan = {flags_for_ranks(n) | Plan::WEIGHTS | Plan::RANK, temperature > 0 ? 1 / temperature : 1,
                   without_nan(decode<DTYPE>(bits))};
    shared.draft.token = exists;
    if (is_first_block()) batch.ids.store_id(place.output, 0, token);
  }
  scan.run(), scan.collect();

  const Matrix ids = row_of(batch.ids, place.output), values = row_of(batch.values, place.output);
  const auto store_logprob = [&](int column, float x, const Summary& summary) {
    const Scale scale(summary.row_max, shared.plan.inverse_temperature);
    const float logprob = logprob_of(x, scale, log_total(summary.row_mass));
    *reinterpret_cast<float*>(values.at(0, column)) = logprob;
  };
  if (is_first_wave()) {
    const Segments segments;
    const Summary summary = {segments.max, 0, segments.total_mass(shared.plan.inverse_temperature)};
    // NaN reaches no value, but ties with -inf.
    const int rank = shared.plan.ranked < -LARGEST_FLOAT ? row.columns * shared.draft.token : segments.total_count();
    if (wave::lane() == 0) {
      shared.summary = summary;
      batch.ranks.store_id(place.output, 0, rank);
      if (n == 0) store_logprob(0, shared.plan.ranked, summary);
    }
  }
  if (n == 0) return;
  for_each_rank(row, n, 0, n, [&](int rank, Key key) {
    ids.store_id(0, 1 + rank, index_in(key));
    store_logprob(1 + rank, value_in(key), shared.summary);
  });
  if (is_first_block() && threadIdx.x == THREADS - 1) store_logprob(0, shared.plan.ranked, shared.summary);
}

}  // namespace sampling
