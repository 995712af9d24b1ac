// The GPU kernels of topk and token_logprobs.
#pragma once
#include "sampling/gpu_segments.h"
#include "sampling/gpu_top_k.h"

namespace sampling {

// An output's row, as its only one.
INLINE Matrix row_of(Matrix output, u32 number) {
  output.data = output.at(number);
  keep_in_vgprs(output.data, output.step);
  return output;
}

// Its value too, unless `values` is null.
template <class Row>
INLINE void store_ranked(const Row& row, const Matrix& ids, const Matrix& values, int rank, Key key) {
  const float x = value_in(key);
  const bool lost_bits = x == 0 || x < -LARGEST_FLOAT;  // a key has neither the sign of zero nor the bits of NaN
  *reinterpret_cast<i64*>(ids.at(0, rank)) = index_in(key);
  if (!values.data) return;
  const u32 bits = lost_bits ? row.bits_at(index_in(key)) : encode<Row::DTYPE>(row.ranked(x));
  store_bits<Row::DTYPE>(values.at(0, rank), bits);
}

// For k up to MAX_FEW. Saying so lets the compiler drop the code for more.
template <Dtype DTYPE>
INLINE void topk(const Batch& batch) {
  const u32 number = cluster::index();
  auto row = Row<DTYPE, false, true>::of(batch, batch.logits[number]);
  if (threadIdx.x == 0) shared.plan = {Plan::CHUNK_MAXIMA};
  prepare_scan();
  Scan<Plan::CHUNK_MAXIMA, decltype(row)> scan = {row};
  scan.await_previous_kernel(), scan.start(batch), scan.run(), scan.collect();
  if (is_first_wave()) shared.summary.row_max = Segments().max;

  const Matrix ids = row_of(batch.ids, number), values = row_of(batch.values, number);
  if (threadIdx.x < select_top_k(row, at_most(MAX_FEW, batch.options[TOP_K].number), row.lowest_key()))
    store_ranked(row, ids, values, threadIdx.x, shared.list.keys[threadIdx.x]);
}

// Of many, earlier launches have written the ids of the best.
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
    const u32 steps = (n > 0 && !batch.has_many ? Plan::CHUNK_MAXIMA : 0) | u32(Plan::WEIGHTS | Plan::RANK);
    shared.plan = {steps, temperature > 0 ? 1 / temperature : 1, without_nan(decode<DTYPE>(bits))};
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
  if (n == 0 || !is_first_block()) return;
  if (batch.has_many) {
    __syncthreads();
    for (int column = 1 + threadIdx.x; column <= n; column += THREADS) {
      const u32 bits = row.bits_at(*reinterpret_cast<const i64*>(ids.at(0, column)));
      store_logprob(column, without_nan(decode<DTYPE>(bits)), shared.summary);
    }
  } else if (threadIdx.x < select_top_k(row, at_most(MAX_FEW, n), row.lowest_key())) {
    const Key key = shared.list.keys[threadIdx.x];
    ids.store_id(0, 1 + threadIdx.x, index_in(key));
    store_logprob(1 + threadIdx.x, value_in(key), shared.summary);
  }
  if (threadIdx.x == THREADS - 1) store_logprob(0, shared.plan.ranked, shared.summary);
}

}  // namespace sampling
