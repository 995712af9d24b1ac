// The host side of `gate` and `route_and_align`. Python gets True if the call was served, and None for a layout that
// one launch cannot take. It then takes two steps.
#pragma once
#include <sys/random.h>

#include "experts/call.h"
#include "fused/jobs.h"
#include "routing/gpu_host.h"

namespace fused {

inline int served(TVMFFIAny* result, bool launched) {
  result->type_index = kTVMFFIBool, result->v_int64 = true;
  return launched ? 0 : -1;
}

// See gpu_gate.h. Neither half is 0, which marks a cleared tag.
inline u64 random_tag() {
  u64 bits = 0x9e3779b97f4a7c15;
  (void)!getrandom(&bits, sizeof bits, GRND_NONBLOCK);
  return bits | 1ull << 32 | 1;
}

inline bool is_vector_aligned(Rows rows, i64 step, Dtype dtype) {
  return step == size_of(dtype) && (reinterpret_cast<i64>(rows.data) | rows.stride) % 16 == 0;
}

inline Dtype dtype_of(const Tensor& tensor) {
  for (Dtype dtype : {Dtype::float32, Dtype::float16, Dtype::bfloat16})
    if (tensor && tensor.holds(dtype)) return dtype;
  return Dtype::none;
}

// Python has checked the dtypes and shapes of hidden, weight and linear_bias, and has made logits and scratch.
template <class Op, Dtype HIDDEN, Dtype WEIGHT, int TILE_TOKENS, class Args>
int gate_on_gpu(const Args& args, const gpu::Variant* variants, TVMFFIAny* result) {
  constexpr int COLUMNS = Op::EXPERTS + Op::SHARED_LOGITS, COLUMN_TILES = ceil_div(COLUMNS, TILE_COLUMNS);
  const Tensor &hidden = args.hidden, &weight = args.weight, &linear_bias = args.linear_bias, &scratch = args.scratch;
  const routing::Call<Op, Args> call(args, hidden);
  const i64 depth = hidden.size(hidden.dims() - 1);
  if (!call.check(gpu::DEVICE_TYPE, HIDDEN, weight.size(1)) || !weight.check_memory(hidden) ||
      (linear_bias && !linear_bias.check_memory(hidden)) || !call.check_outputs_apart_from(weight) ||
      !call.check_outputs_apart_from(linear_bias))
    return -1;

  Projection job = {};
  job.weight = {weight.data(), weight.byte_stride(0)};
  if (!call.is_one_batch(job) || depth % DEPTH_RUN || !is_vector_aligned(job.logits, job.logit_step, HIDDEN) ||
      !is_vector_aligned(job.weight, weight.step(), WEIGHT))
    return 0;
  const gpu::Variant& variant = gpu::variant_for(job.rows, variants);
  // Up to a block for each multiprocessor of a large GPU. The split ignores the row count, which thus changes no bit.
  constexpr int MAX_BLOCKS = 128, MIN_SLICE = 512, MAX_STEP = 64;
  const int slices = at_most(at_most(MAX_SLICES, MAX_BLOCKS / COLUMN_TILES), ceil_div(depth, MIN_SLICE));
  job.slice_depth = ceil_div(depth, slices * MAX_STEP) * MAX_STEP;
  job.slices = ceil_div(depth, job.slice_depth);
  const i64 scratch_bytes = i64(sizeof(PartialSums)) * job.rows * job.slices * ceil_div(COLUMNS, 2);
  if (!weight.holds(WEIGHT) || weight.size(0) != COLUMNS || scratch.elements() * scratch.item_size() < scratch_bytes)
    return fail("RuntimeError", "this module was built for another weight, or needs more scratch memory"), -1;

  static const u64 tag = random_tag();
  job.tag = tag;
  job.depth = depth;
  job.partials = reinterpret_cast<PartialSums*>(scratch.data());
  job.logits_out = args.logits.data();
  job.linear_bias = linear_bias.data();
  job.linear_bias_step = linear_bias ? linear_bias.step() : 0;
  job.linear_bias_dtype = dtype_of(linear_bias);
  job.packed = routing::is_packed<Op>({job.bias, 0}, job.bias_step, Op::BIAS);
  const u32 blocks = COLUMN_TILES * job.slices * ceil_div(job.rows, TILE_TOKENS) + job.rows;
  return served(result, variant.launch(call.device(), blocks, job));
}

template <class Op, class Args>
int route_and_align_on_gpu(const Args& args, const gpu::Variant* variants, TVMFFIAny* result) {
  const routing::Call<Op, Args> call(args, args.logits);
  if (!call.check(gpu::DEVICE_TYPE)) return -1;
  const experts::AlignCall<Args> align(args);
  if (!align.check(gpu::DEVICE_TYPE) || !call.check_outputs_apart_from(args.expert_map)) return -1;
  for (const Tensor* output : {&args.sorted_ids, &args.block_experts, &args.padded_total})
    if (!call.check_apart_from_all(*output)) return -1;

  RoutedAlignment job = {};
  if (!call.is_one_batch(job)) return 0;
  job.packed = routing::is_packed<Op>(job);
  job.alignment = align.alignment();
  job.divide_by(job.alignment.block_size);
  job.one_block_per_expert = !Op::HASHED && !args.expert_map && job.rows <= job.alignment.block_size;

  // More blocks write the padding sooner, and all of them must run at once.
  constexpr u32 PER_BLOCK = 512, MAX_BLOCKS = 64;
  const gpu::Variant& variant = gpu::variant_for(job.rows, variants);
  if (variant.fitted_to(call.device()).cluster < variant.cluster) return 0;  // its teams would be too few for the rows
  const u32 wanted = at_most(MAX_BLOCKS, gpu::ceil_div_u32(job.alignment.sorted_length, PER_BLOCK));
  const u32 blocks = gpu::ceil_div_u32(wanted, variant.cluster) * variant.cluster;
  job.sorted_per_cta = gpu::ceil_div_u32(job.alignment.sorted_length, blocks * 32) * 32;
  job.blocks_per_cta = gpu::ceil_div_u32(job.alignment.blocks, blocks);
  return served(result, variant.launch(call.device(), blocks + variant.cluster, job));
}

}  // namespace fused
