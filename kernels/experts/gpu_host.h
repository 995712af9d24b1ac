// The host side of moe_align and moe_sum on a GPU: check the call, size the grid, launch.
#pragma once
#include "experts/call.h"

namespace experts {

template <class Args>
int align_on_gpu(const Args& args, const gpu::Variant* variants) {
  constexpr u32 MAX_SCATTER_CTAS = 96, PAD_CTAS = 24;  // all run at once; more would only repeat the counting
  const AlignCall<Args> call(args);
  if (!call.check(gpu::DEVICE_TYPE)) return -1;
  if (args.weights) return 0;  // the call is only to be checked
  Alignment job = call.alignment();
  const gpu::Variant variant = gpu::variant_for(job.positions, variants).fitted_to(call.device());
  job.slice = gpu::ceil_div_u32(job.positions, MAX_SCATTER_CTAS * variant.threads) * variant.threads;
  job.scatter_ctas = job.slice ? gpu::ceil_div_u32(job.positions, job.slice) : 0;
  const u32 clusters = gpu::ceil_div_u32(job.scatter_ctas + PAD_CTAS, variant.cluster);
  return variant.launch(call.device(), clusters * variant.cluster, job) ? 0 : -1;
}

// A job with too many threads for one launch is halved: by rows, and a single row by columns.
template <Dtype DTYPE>
bool launch_sum(int device, Summation job, const gpu::Variant* variants) {
  constexpr int PER_VECTOR = 16 / size_of(DTYPE);
  const i64 threads = job.rows * (job.packed ? job.columns / PER_VECTOR : job.columns);
  if (threads <= gpu::MAX_THREADS) {
    const gpu::Variant& variant = gpu::variant_for(job.rows, variants);
    return variant.launch(device, (threads + variant.threads - 1) / variant.threads, job);
  }
  Summation rest = job;
  if (job.rows > 1) {
    job.rows /= 2;
    rest.rows -= job.rows;
    for (Rows* rows : {&rest.input, &rest.output, &rest.ids}) rows->data = (*rows)[job.rows];
  } else {
    job.columns = job.columns / 2 / PER_VECTOR * PER_VECTOR;
    rest.columns -= job.columns;
    rest.input.data += job.columns * job.column_step;
    rest.output.data += job.columns * size_of(DTYPE);
  }
  return launch_sum<DTYPE>(device, job, variants) && launch_sum<DTYPE>(device, rest, variants);
}

template <Dtype DTYPE, class Args>
int sum_on_gpu(const Args& args, const gpu::Variant* variants) {
  const SumCall<DTYPE, Args> call(args);
  const auto launch = [&](const Summation& job) { return launch_sum<DTYPE>(call.device(), job, variants); };
  return call.check(gpu::DEVICE_TYPE) && call.for_each_batch(launch) ? 0 : -1;
}

}  // namespace experts
