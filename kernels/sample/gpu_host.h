// The host half of module_sample on a GPU: check the call, choose how many blocks share a row, launch.
#pragma once
#include "sample/call.h"

template <Operator OPERATOR, Dtype DTYPE>
int select_on_gpu(const TVMFFIAny* args, const gpu::Variant* variants) {
  constexpr int LEAST_COLUMNS_PER_BLOCK = 4096;  // fewer do not repay a cluster's barriers
  const Call<OPERATOR, DTYPE> call(args);
  const auto launch = [&](Batch& batch) {
    gpu::Variant variant = gpu::variant_for(batch.rows, variants);
    variant.threads = THREADS;
    while (variant.cluster > 1 && batch.columns < int(variant.cluster) * LEAST_COLUMNS_PER_BLOCK) variant.cluster /= 2;
    return variant.launch(call.device(), batch.rows * variant.cluster, batch);
  };
  return call.check(gpu::DEVICE_TYPE) && call.for_each_batch(launch) ? 0 : -1;
}
