// The host half of module_sample on a GPU: check the call, choose how many blocks share a row, launch.
#pragma once
#include "sample/call.h"

struct Variant {
  u32 most_rows, cluster;
  gpu::Pdl pdl;
};

// `variants` ascend by most_rows, and the last takes any number.
template <Operator OPERATOR, Dtype DTYPE>
int select_on_gpu(const TVMFFIAny* args, gpu::Kernel& kernel, const Variant* variants) {
  constexpr int LEAST_COLUMNS_PER_BLOCK = 4096;  // fewer do not repay a cluster's barriers
  const Call<OPERATOR, DTYPE> call(args);
  const auto launch = [&](Batch& batch) {
    const Variant* variant = variants;
    while (batch.rows > variant->most_rows) variant++;
    u32 cluster = variant->cluster;
    while (cluster > 1 && batch.columns < int(cluster) * LEAST_COLUMNS_PER_BLOCK) cluster /= 2;
    batch.release_early = variant->pdl == gpu::Pdl::early;
    return kernel.launch({call.device(), batch.rows * cluster, THREADS, variant->pdl, &batch, cluster});
  };
  return call.check(gpu::DEVICE_TYPE) && call.for_each_batch(launch) ? 0 : -1;
}
