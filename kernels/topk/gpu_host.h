// The host half of a GPU router: check the call, pick a kernel by row count, launch.
#pragma once
#include "topk/call.h"

// Only the first variant takes any layout.
template <class Op>
int route_on_gpu(const TVMFFIAny* args, int count, const gpu::Variant* variants) {
  const Call<Op> call(args, count);
  const auto launch = [&](Batch& batch) {
    const gpu::Variant& variant = batch.packed ? gpu::variant_for(batch.rows, variants) : variants[0];
    return variant.launch(call.device(), ceil_div(batch.rows, variant.threads / variant.lanes), batch);
  };
  return call.check(gpu::DEVICE_TYPE) && call.for_each_batch(launch) ? 0 : -1;
}
