// The host side of moe_align, moe_sorting and moe_sum on a GPU: check the call, size the grid, launch.
#pragma once
#include "experts/sorting_call.h"
#include "experts/sum_call.h"

namespace experts {

// Shares the work out, and returns the number of CTAs.
inline u32 plan_ctas(Alignment& job, const gpu::Variant& variant) {
  constexpr u32 MAX_SCATTER_CTAS = 96, PAD_CTAS = 24;  // all run at once; more would only repeat the counting
  job.slice = gpu::ceil_div_u32(job.positions, MAX_SCATTER_CTAS * variant.threads) * variant.threads;
  job.scatter_ctas = job.slice ? gpu::ceil_div_u32(job.positions, job.slice) : 0;
  const u32 ctas = gpu::ceil_div_u32(job.scatter_ctas + PAD_CTAS, variant.cluster) * variant.cluster;
  job.pad_ctas = ctas - job.scatter_ctas;
  return ctas;
}

// The first kernels take an Alignment, which is how a FullAlignment starts.
template <class Args>
int align_on_gpu(const Args& args, const gpu::Variant* plain, const gpu::Variant* full) {
  const FullAlignCall<Args> call(args);
  if (!call.check(gpu::DEVICE_TYPE)) return -1;
  if (args.weights) return 0;  // the call is only to be checked
  FullAlignment job = call.alignment();
  const gpu::Variant* variants = job.is_plain() ? plain : full;
  const gpu::Variant variant = gpu::variant_for(job.positions, variants).fitted_to(call.device());
  const u32 ctas = plan_ctas(job, variant);
  return variant.launch(call.device(), ctas, job) ? 0 : -1;
}

template <class Args>
int sorting_on_gpu(const Args& args, const gpu::Variant* variants) {
  constexpr u64 CLEARED_PER_THREAD = 32, MAX_CLEARING_CTAS = 1024;  // four vectors each, until the GPU is full
  const SortingCall<Args> call(args);
  if (!call.check(gpu::DEVICE_TYPE)) return -1;
  Sorting job = call.sorting();
  const gpu::Variant variant = gpu::variant_for(job.positions, variants).fitted_to(call.device());
  const u64 per_cta = CLEARED_PER_THREAD * variant.threads, wanted = (job.zeroed_length + per_cta - 1) / per_cta;
  const u32 clusters = gpu::ceil_div_u32(wanted < MAX_CLEARING_CTAS ? wanted : MAX_CLEARING_CTAS, variant.cluster);
  const u32 ctas = plan_ctas(job, variant) + clusters * variant.cluster;
  return variant.launch(call.device(), ctas, job) ? 0 : -1;
}

// The table's rows are the plain sum's. The other two kernels take their block sizes from them.
struct SumKernels {
  const gpu::Variant* variants;
  gpu::Kernel *with_options, *of_any_layout;
};

// A job with too many threads for one launch is halved: by rows, and a single row by columns.
template <Dtype DTYPE>
bool launch_sum(int device, Summation job, const SumKernels& kernels) {
  constexpr int PER_VECTOR = 16 / size_of(DTYPE);
  const bool plain = job.packed && job.output_dtype == DTYPE &&
                     !(job.ids.data || job.weights.data || job.positions.data || job.addend.data);
  const i64 runs = job.packed ? job.columns / PER_VECTOR : job.columns;
  const i64 per_row = plain ? runs : (runs + SLOTS_AT_ONCE - 1) / SLOTS_AT_ONCE * SLOTS_AT_ONCE;
  if (job.rows * per_row <= gpu::MAX_THREADS) {
    gpu::Variant variant = gpu::variant_for(job.rows, kernels.variants);
    if (!plain) variant.kernel = job.packed ? kernels.with_options : kernels.of_any_layout;
    job.threads_per_row = Divisor::of(per_row);
    return variant.launch(device, gpu::ceil_div_u32(job.rows * per_row, variant.threads), job);
  }
  Summation rest = job;
  if (job.rows > 1) {
    job.rows /= 2;
    rest.rows -= job.rows;
    rest.output.data = rest.output[job.rows];
    for (Rows* rows : {&rest.input, &rest.ids, &rest.weights, &rest.positions, &rest.addend})
      rows->data = (*rows)[job.rows];
  } else {
    job.columns = job.columns / 2 / PER_VECTOR * PER_VECTOR;
    rest.columns -= job.columns;
    rest.output.data += job.columns * size_of(job.output_dtype);
    for (StridedRows* rows : {&rest.input, &rest.addend}) rows->data += job.columns * rows->step;
  }
  return launch_sum<DTYPE>(device, job, kernels) && launch_sum<DTYPE>(device, rest, kernels);
}

template <Dtype DTYPE, class Args>
int sum_on_gpu(const Args& args, const SumKernels& kernels) {
  const SumCall<DTYPE, Args> call(args);
  const auto launch = [&](const Summation& job) { return launch_sum<DTYPE>(call.device(), job, kernels); };
  return call.check(gpu::DEVICE_TYPE) && call.for_each_batch(launch) ? 0 : -1;
}

}  // namespace experts
