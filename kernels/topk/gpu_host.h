// The host half of a GPU router: check the call, pick a kernel by row count, launch.
#pragma once
#include "topk/call.h"

struct Variant {
  u32 most_rows, threads, rows_per_block;
  gpu::Pdl pdl;
  gpu::Kernel* kernel;
};

// `variants` ascend by most_rows, and the last takes any number. Only the first takes any layout.
template <class Op>
int route_on_gpu(const TVMFFIAny* args, const Variant* variants) {
  const Call<Op> call(args);
  const auto launch = [&](Batch& batch) {
    const Variant* variant = variants;
    while (batch.packed && batch.rows > variant->most_rows) variant++;
    batch.release_early = variant->pdl == gpu::Pdl::early;
    const u32 blocks = ceil_div(batch.rows, variant->rows_per_block);
    return variant->kernel->launch({call.device(), blocks, variant->threads, variant->pdl, &batch});
  };
  return call.check(gpu::DEVICE_TYPE) && call.for_each_batch(launch) ? 0 : -1;
}
