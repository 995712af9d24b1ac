// The host half of module_align on a GPU: check the call, size the grid, launch.
#pragma once
#include "align/call.h"

inline int align_on_gpu(const TVMFFIAny* args, const gpu::Variant* variants) {
  constexpr u32 MOST_PLACERS = 96, PADDERS = 24;  // all run at once, and more would only repeat the counting
  const AlignCall call(args);
  if (!call.check(gpu::DEVICE_TYPE)) return -1;
  Alignment job = call.alignment();
  const gpu::Variant& variant = gpu::variant_for(job.positions, variants);
  const auto pieces = [](u32 whole, u32 piece) { return (whole + piece - 1) / piece; };

  job.slice = pieces(job.positions, MOST_PLACERS * variant.threads) * variant.threads;
  job.placers = job.slice ? pieces(job.positions, job.slice) : 0;
  const u32 clusters = pieces(job.placers + PADDERS, variant.cluster);
  return variant.launch(call.device(), clusters * variant.cluster, job) ? 0 : -1;
}

template <Dtype DTYPE>
int sum_on_gpu(const TVMFFIAny* args, const gpu::Variant* variants) {
  const SumCall<DTYPE> call(args);
  const auto launch = [&](Summation& job) {
    const gpu::Variant& variant = gpu::variant_for(job.rows, variants);
    const i64 threads = job.rows * (job.packed ? job.columns * size_of(DTYPE) / 16 : job.columns);
    return variant.launch(call.device(), (threads + variant.threads - 1) / variant.threads, job);
  };
  return call.check(gpu::DEVICE_TYPE) && call.for_each_batch(launch) ? 0 : -1;
}
