// The host side of the fused operators on a GPU. A gate's first variant is its GEMM, and the others are its router's.
#pragma once
#include "experts/call.h"
#include "fused/call.h"
#include "fused/jobs.h"
#include "routing/gpu_host.h"

namespace fused {

// The GEMM's launch. Python has made the logits, if they are wanted, and the scratch memory.
template <class Op, Dtype HIDDEN, Dtype WEIGHT, class Tiling, class Args>
class GateLaunch {
  static constexpr int COLUMNS = columns_of<Op>, COLUMN_TILES = ceil_div(COLUMNS, tile_columns<Tiling>(COLUMNS));
  const Args& args;
  const ProjectionCall<HIDDEN, WEIGHT, Args> factors{args};
  SlicedProjection job = {};

 public:
  const routing::Call<Op, Args> router{args, args.hidden};

  explicit GateLaunch(const Args& args) : args(args) {}

  bool check() const {
    const i64 needed = partial_index<COLUMNS>(1, 0, 0) * sizeof(float) * LeadingDims(args.hidden).rows;
    const Tensor& scratch = args.scratch;
    if (args.weight.size(0) != COLUMNS || !scratch || scratch.elements() * scratch.item_size() < needed)
      return fail("RuntimeError", "this module was built for another weight, or needs more scratch memory");
    return router.check(gpu::DEVICE_TYPE, HIDDEN, args.weight.size(1)) && factors.check(gpu::DEVICE_TYPE);
  }

  // False for a layout that the GEMM cannot take.
  bool plan() {
    if (!factors.is_one_product(job) || job.depth % DEPTH_RUN) return false;
    if ((i64(job.hidden.data) | job.hidden.stride | i64(job.weight.data) | job.weight.stride) % 16) return false;
    // Up to a block for each multiprocessor of a large GPU. The split ignores the row count, which thus changes no bit.
    constexpr int MAX_BLOCKS = 132, MIN_SLICE = 512, ALIGNMENT = 64;
    const int slices = at_most(at_most(MAX_SLICES, MAX_BLOCKS / COLUMN_TILES), ceil_div(job.depth, MIN_SLICE));
    job.slice_depth = ceil_div(job.depth, slices * ALIGNMENT) * ALIGNMENT;
    job.slices = Divisor::of(ceil_div(job.depth, job.slice_depth));
    job.partial_sums = reinterpret_cast<float*>(args.scratch.data());
    return true;
  }

  bool launch(const gpu::Variant& variant) {
    return variant.launch(router.device(), COLUMN_TILES * job.slices.value * ceil_div(job.rows, Tiling::TOKENS), job);
  }

  void feed(SummedBatch& batch) const {
    batch.partial_sums = job.partial_sums, batch.slices = job.slices.value, batch.logits_out = args.logits.data();
    batch.packed = routing::is_packed<Op>({batch.bias, 0}, batch.bias_step, Op::BIAS);
  }
};

// The launch that routes and aligns.
template <class Op, class Args>
class AlignLaunch {
  const Args& args;
  const routing::Call<Op, Args>& router;
  const experts::AlignCall<Args> lists{args};
  const gpu::Variant* variant;
  u32 blocks;

 public:
  RoutedAlignment job = {};

  AlignLaunch(const Args& args, const routing::Call<Op, Args>& router) : args(args), router(router) {}

  bool check() const {
    return lists.check(gpu::DEVICE_TYPE) && router.check_outputs_apart_from(args.expert_map) &&
           all_outputs([&](const Tensor& output) { return router.check_apart_from_all(output); });
  }

  bool check_outputs_apart_from(const Tensor& input) const {
    return all_outputs([&](const Tensor& output) { return output.check_apart_from(input); });
  }

  // False for a call that one launch cannot take. A thread block writes about so many places of the sorted ids.
  bool plan(const gpu::Variant* variants, u32 per_block) {
    if (!router.is_one_batch(job) || args.num_experts > MAX_ALIGNED<Op>) return false;
    job.packed = routing::is_packed<Op>(job);
    job.alignment = lists.alignment();
    job.divide_by(job.alignment.block_size);
    job.one_block_per_expert = !Op::HASHED && !Op::PLACED && !args.expert_map && job.rows <= job.alignment.block_size;

    constexpr u32 MAX_BLOCKS = 64;  // all must run at once
    variant = &gpu::variant_for(job.rows, variants);
    const u32 wanted = at_most(MAX_BLOCKS, gpu::ceil_div_u32(job.alignment.sorted_length, per_block));
    blocks = gpu::ceil_div_u32(wanted, variant->cluster) * variant->cluster;
    job.sorted_per_cta = gpu::ceil_div_u32(job.alignment.sorted_length, blocks * 32) * 32;
    job.blocks_per_cta = gpu::ceil_div_u32(job.alignment.blocks, blocks);
    // A smaller cluster would have too few teams for the rows.
    return variant->fitted_to(router.device()).cluster == variant->cluster;
  }

  bool launch() { return variant->launch(router.device(), blocks + variant->cluster, job); }

 private:
  template <class Test>
  bool all_outputs(Test passes) const {
    return passes(args.sorted_ids) && passes(args.block_experts) && passes(args.padded_total);
  }
};

template <class Op, class Gate, class Args>
int gate_on_gpu(const Args& args, const gpu::Variant* variants, TVMFFIAny* result) {
  Gate gate(args);
  if (!gate.check()) return -1;
  if (!gate.plan()) return 0;
  const auto route = [&](const routing::Batch& batch) {
    SummedBatch job = {batch};
    gate.feed(job);
    return variants[1].launch(gate.router.device(), job.rows, job);
  };
  return served(result, gate.launch(variants[0]) && gate.router.for_each_batch(route));
}

template <class Op, class Args>
int route_and_align_on_gpu(const Args& args, const gpu::Variant* variants, TVMFFIAny* result) {
  const routing::Call<Op, Args> router(args, args.logits);
  AlignLaunch<Op, Args> align(args, router);
  if (!router.check(gpu::DEVICE_TYPE) || !align.check()) return -1;
  constexpr u32 PER_BLOCK = 512;  // more blocks write the padding sooner
  return align.plan(variants, PER_BLOCK) ? served(result, align.launch()) : 0;
}

template <class Op, class Gate, class Args>
int gate_and_align_on_gpu(const Args& args, const gpu::Variant* variants, TVMFFIAny* result) {
  Gate gate(args);
  AlignLaunch<Op, Args> align(args, gate.router);
  if (!gate.check() || !align.check() || !align.check_outputs_apart_from(args.weight) ||
      !align.check_outputs_apart_from(args.linear_bias))
    return -1;
  constexpr u32 PER_BLOCK = 4096;  // each block adds up the slices anew, beside the GEMM's blocks
  if (!gate.plan() || !align.plan(variants + 1, PER_BLOCK)) return 0;
  gate.feed(align.job);
  return served(result, gate.launch(variants[0]) && align.launch());
}

}  // namespace fused
