// The GPU kernels of module_sample. A cluster of blocks takes a row, and uses no memory but its shared memory.
#pragma once
#include "sampling/gpu_mask.h"
#include "sampling/gpu_shortlist.h"
#include "sampling/gpu_tally.h"

namespace sampling {

template <Operator OPERATOR, Dtype DTYPE>
struct Job {
  using Row = sampling::Row<DTYPE, OPERATOR == Operator::topk>;
  const Batch& batch;
  const Crew crew = Crew::whole_cluster();
  const u32 number = cluster::index() >> part_shift();
  const Row row{batch, number};
  char *ranked_ids = batch.ids[number], *ranked_values = batch.values[number];  // topk's results

  INLINE void run() {
    if constexpr (OPERATOR == Operator::topk) hold_in_each_lane(ranked_ids, ranked_values);
    prepare_survey();
    cluster::publish_own_writes();  // the survey awaits the others, once its loads are under way
    await_previous_kernel(row.data);
    release_next_kernel_if(batch.release_early);
    survey(row, crew);
    if (OPERATOR != Operator::topk && wave::index() == WAVES - 1) read_request();
    crew.sync();

    if constexpr (OPERATOR == Operator::topk) topk(batch.options[TOP_K].number);
    else if constexpr (OPERATOR == Operator::sample) sample(shared.request);
    else mask_logits(shared.request);
  }

 private:
  INLINE int part_shift() const { return OPERATOR == Operator::topk ? batch.part_shift : 0; }

  INLINE bool row_is_empty() const { return shared.peak < value_key_in(LOWEST_FINITE_KEY); }

  // For the wave with the least of the row to read. Each lane fetches an option, so that they arrive together.
  INLINE void read_request() const {
    const u64 own = batch.options[at_most(OPTIONS - 1, wave::lane())].bits(number);
    u64 bits[OPTIONS];
    UNROLL for (int option = 0; option < OPTIONS; option++) bits[option] = wave::team_read<wave::SIZE>(own, option);
    const Request request(batch, number, bits);
    if (wave::lane() == 0) shared.request = request;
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
    if (k <= LONGEST_LIST) return store_list(0, shortlist(row, k, row.lowest_key()));
    Range rest = {row.lowest_key(), highest_with(shared.peak)};
    const int part = cluster::index() - (number << part_shift());
    const int first = part * i64(k) >> part_shift(), end = (part + 1) * i64(k) >> part_shift();
    int done = 0;
    // A later part first skips to a little before its ranks, and writes those few as the part before does.
    for (bool skips = first > 0; done < end; skips = false) {
      const int page = skips ? first + 1 : at_most(LONGEST_LIST, end - done);
      const Bracket bracket = bracket_rank(Tokens<Row>{row}, rest, page, SLOTS - LONGEST_LIST);
      if (skips) {
        done = bracket.above, rest.high = bracket.range.high;
        continue;
      }
      const int count = gather_sorted(row, {bracket.range.low, rest.high}, NO_KEYS);
      if (crew.rank == 0) store_list(done, at_most(count, end - done));
      done += count;
      rest.high = bracket.range.low - 1;
    }
  }

  // Only the first wave gets the result.
  static INLINE Draw draw_from_list(int count, const Scale& scale, const Request& request) {
    if (count > WaveTally::LONGEST) {
      Ranked tally = weigh_list(count, scale);
      return wave::index() ? Draw{} : filter_and_draw(tally, LOWEST_FINITE_KEY, scale, request);
    }
    if (wave::index()) return {};
    WaveTally tally(count, scale);
    return filter_and_draw(tally, LOWEST_FINITE_KEY, scale, request);
  }

  INLINE void sample(const Request& request) const {
    const bool writes = crew.thread() == 0;
    if (row_is_empty()) {
      if (writes) store_failure(batch, number);
      return;
    }
    Scale scale(shared.peak, request.coldness);
    Draw draw;
    if (request.top_k > LONGEST_LIST) {
      RowTally<Row> tally = {row, scale};
      draw = filter_and_draw(tally, floor_of_top_k(row, request.top_k), scale, request);
    } else if (const int count = shortlist(row, request.top_k, LOWEST_FINITE_KEY)) {
      draw = draw_from_list(count, scale, request);
    }
    if (batch.report == Report::raw_logprob) {
      scale = {shared.peak, 1};
      draw.total = weigh_row(row, scale, LOWEST_FINITE_KEY, false);
    }
    if (writes) store_token(batch, number, draw, scale);
  }

  INLINE void mask_logits(const Request& request) const {
    const Scale scale(shared.peak, 1);
    Key floor = LOWEST_FINITE_KEY;
    if (row_is_empty()) {
    } else if (request.top_k > LONGEST_LIST) {
      RowTally<Row> tally = {row, scale};
      floor = filter(tally, floor_of_top_k(row, request.top_k), scale, request, false).floor;
    } else {
      if (const int count = shortlist(row, request.top_k, LOWEST_FINITE_KEY)) {
        Ranked tally = weigh_list(count, scale);
        floor = filter(tally, tally.keys[tally.count - 1], scale, request, false).floor;
        if (threadIdx.x < crew.blocks) *cluster::in_block(threadIdx.x, &shared.floor) = floor;
      }
      crew.sync();
      floor = shared.floor;
    }
    const bool has_peaks = crew.blocks == 1 && request.top_k <= LONGEST_LIST;
    store_masked(row, batch.values[number], batch.value_step, floor, has_peaks);
  }
};

}  // namespace sampling
