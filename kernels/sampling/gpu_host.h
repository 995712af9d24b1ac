// The host side of the sampling operators on a GPU: check the call, choose how many blocks share a row, launch.
#pragma once
#include "common/selection/gpu_host.h"
#include "sampling/call.h"

namespace sampling {

// A module's kernels beside those of the table. It has only the ones that its operator launches.
struct OtherKernels {
  gpu::Kernel greedy = {"vocab_greedy"}, end_requests = {"vocab_end_requests"};
  gpu::Kernel select = {"vocab_select"}, sort = {"vocab_sort_runs"};
  gpu::Kernel merge_in_block = {"vocab_merge_in_block"}, merge_across = {"vocab_merge_across_blocks"};
};

// Chunk maxima are of little use where the k best are spread over most of the chunks.
inline bool are_many(u64 k, int columns) { return k > MAX_FEW || (k > MAX_FEW / 2 && k * 64 > u64(columns)); }

// The launches of gpu_many.h.
inline bool rank_many(int device, Batch batch, gpu::Variant variant, OtherKernels& kernels) {
  const int k = batch.options[TOP_K].number, stages = ceil_log2(k);
  if (k < batch.columns) {
    variant.kernel = &kernels.select, variant.threads = selection::MAX_THREADS;
    if (variant.cluster == selection::MAX_BLOCKS) variant.threads /= 2;  // so that two fit a multiprocessor
    if (!selection::launch(variant, device, batch.rows, batch.columns, k, batch)) return false;
  }
  const u32 at_once = gpu::MAX_THREADS / THREADS / ceil_div(1 << stages, 1 << RUN_BITS);
  for (u32 left = batch.rows, rows; left; left -= rows) {
    rows = left < at_once ? left : at_once;
    const auto launch = [&](gpu::Kernel& kernel, int stage, int bit) {
      const int bits = at_most(stages, &kernel == &kernels.sort ? RUN_BITS : MERGE_BITS);
      const u32 threads = &kernel == &kernels.sort ? THREADS : (1 << bits) / MERGED_PER_THREAD;
      batch.sort = {stages, stage, bit};
      return gpu::Variant{&kernel, 0, threads, 0, 1, variant.pdl}.launch(device, rows << (stages - bits), batch);
    };
    if (!launch(kernels.sort, RUN_BITS, 0)) return false;
    for (int stage = at_most(MERGE_BITS, stages); RUN_BITS < stage && stage <= stages; stage++) {
      for (int bit = stage - 1; bit >= MERGE_BITS; bit -= 3)
        if (!launch(kernels.merge_across, stage, bit)) return false;
      if (!launch(kernels.merge_in_block, stage, 0)) return false;
    }
    batch.logits.data = batch.logits[rows];
    batch.ids.data = batch.ids.at(rows), batch.values.data = batch.values.at(rows);
  }
  return true;
}

// Whether gpu_greedy.h serves the batch.
template <Dtype DTYPE>
bool is_plain_greedy(const Batch& batch) {
  const auto is_number = [&](int option, u64 bits) {
    return !batch.options[option].values.data && batch.options[option].number == bits;
  };
  const u64 bytes = reinterpret_cast<u64>(batch.logits.data) | batch.logits.stride | batch.columns * size_of(DTYPE);
  return (is_number(TEMPERATURE, 0) || is_number(TOP_K, 1)) && !batch.slots.values.values.data &&
         (batch.report == Report::logprob || !batch.values.data) && batch.logit_step == size_of(DTYPE) &&
         bytes % VECTOR_BYTES == 0;
}

template <Operator OPERATOR, Dtype DTYPE, bool EDITS, class Args>
int select_on_gpu(const Args& args, const gpu::Variant* variants, u32 wave_size) {
  constexpr int MIN_COLUMNS_PER_BLOCK = 4096;  // fewer are not worth a cluster's barriers
  static OtherKernels others;
  Call<OPERATOR, DTYPE, EDITS, Args> call(args);
  const auto launch = [&](Batch& batch) {
    gpu::Variant variant = gpu::variant_for(batch.rows, variants);
    const bool has_many = batch.has_many = are_many(batch.options[TOP_K].number, batch.columns);
    if (OPERATOR == Operator::topk && has_many) return rank_many(call.device(), batch, variant, others);
    if (OPERATOR == Operator::token_logprobs && has_many) {
      Batch best = batch;
      best.ids.data = batch.ids.at(0, 1), best.values = {};
      if (!rank_many(call.device(), best, variant, others)) return false;
    }
    if (OPERATOR == Operator::sample && !EDITS && is_plain_greedy<DTYPE>(batch)) {
      variant.kernel = &others.greedy;
      // A multiprocessor needs two of its blocks to reach the memory's speed.
      if (variant.cluster == 1 && variants->cluster > 1 && batch.rows <= selection::MULTIPROCESSORS) variant.cluster = 2;
    }
    variant.threads = THREADS, variant.extra_shared = EDITS ? EDIT_BYTES : 0;
    while (variant.cluster > 1 && batch.columns < int(variant.cluster) * MIN_COLUMNS_PER_BLOCK) variant.cluster /= 2;
    variant = variant.fitted_to(call.device());
    if (!variant.launch(call.device(), batch.rows * variant.cluster, batch)) return false;
    if (OPERATOR != Operator::verify) return true;

    const gpu::Variant last = {&others.end_requests, 0, ENDING_THREADS, 0, 1, variant.pdl};
    const u32 requests = batch.rows / (batch.drafts.count + 1);
    return last.launch(call.device(), gpu::ceil_div_u32(requests, ENDING_THREADS / wave_size), batch);
  };
  return call.check(gpu::DEVICE_TYPE) && call.for_each_batch(launch) ? 0 : -1;
}

}  // namespace sampling
