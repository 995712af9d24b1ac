// The host side of the sampling operators on a GPU: check the call, choose how many blocks share a row, launch.
#pragma once
#include "sampling/call.h"

namespace sampling {

constexpr int MULTIPROCESSORS = 132;  // of the GPUs that clusters were measured on

// topk sorts a long list a page at a time. While the GPU has blocks to spare, more clusters share a row's pages.
inline void split_pages(Batch& batch, gpu::Variant& variant) {
  constexpr int BLOCKS = 128, MIN_PART = 512, LONG_PART = 4096;
  const u64 k = batch.options[TOP_K].number;
  if (k <= 4 * MIN_PART) return;
  variant.cluster = at_most(8, variant.cluster);
  for (; k >> batch.part_shift > MIN_PART; batch.part_shift++) {
    // Only 15 clusters of 8 run at once, and 30 of 4.
    if ((u64(batch.rows) * variant.cluster << batch.part_shift) * 2 <= BLOCKS - (variant.cluster > 2)) continue;
    if (variant.cluster == 1 || k >> batch.part_shift <= LONG_PART) break;
    variant.cluster /= 2;
  }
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

// `second` is the module's other kernel: verify's ending, or sample's greedy one.
template <Operator OPERATOR, Dtype DTYPE, bool EDITS, class Args>
int select_on_gpu(const Args& args, const gpu::Variant* variants, gpu::Kernel* second, u32 wave_size) {
  constexpr int MIN_COLUMNS_PER_BLOCK = 4096;  // fewer are not worth a cluster's barriers
  Call<OPERATOR, DTYPE, EDITS, Args> call(args);
  const auto launch = [&](Batch& batch) {
    gpu::Variant variant = gpu::variant_for(batch.rows, variants);
    if (OPERATOR == Operator::sample && !EDITS && is_plain_greedy<DTYPE>(batch)) {
      variant.kernel = second;
      // A multiprocessor needs two of its blocks to reach the memory's speed.
      if (variant.cluster == 1 && variants->cluster > 1 && batch.rows <= MULTIPROCESSORS) variant.cluster = 2;
    }
    variant.threads = THREADS, variant.extra_shared = EDITS ? EDIT_BYTES : 0;
    while (variant.cluster > 1 && batch.columns < int(variant.cluster) * MIN_COLUMNS_PER_BLOCK) variant.cluster /= 2;
    variant = variant.fitted_to(call.device());
    if (OPERATOR == Operator::topk) split_pages(batch, variant);
    if (!variant.launch(call.device(), batch.rows * variant.cluster << batch.part_shift, batch)) return false;
    if (OPERATOR != Operator::verify) return true;

    const gpu::Variant last = {second, 0, ENDING_THREADS, 0, 1, variant.pdl};
    const u32 requests = batch.rows / (batch.drafts.count + 1);
    return last.launch(call.device(), gpu::ceil_div_u32(requests, ENDING_THREADS / wave_size), batch);
  };
  return call.check(gpu::DEVICE_TYPE) && call.for_each_batch(launch) ? 0 : -1;
}

}  // namespace sampling
