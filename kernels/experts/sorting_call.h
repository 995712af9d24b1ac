// Checks the outputs of moe_sorting, for every backend. Python has checked the numbers and the inputs' dtypes and
// shapes, and has made the inputs contiguous.
#pragma once
#include "experts/call.h"
#include "experts/sorting.h"

namespace experts {

template <class Args>
class SortingCall {
  const Args& args;
  const Tensor &ids = args.ids, &weights = args.weights, &mask = args.expert_mask, &num_tokens = args.num_tokens;
  const Tensor &sorted = args.sorted_ids, &sorted_weights = args.sorted_weights, &block_experts = args.block_experts;
  const Tensor &totals = args.totals, &zeroed = args.zeroed;

 public:
  explicit SortingCall(const Args& args) : args(args) {}

  int device() const { return ids.device(); }

  bool check(DLDeviceType device_type) const {
    if (ids.view->device.device_type != device_type) return fail("RuntimeError", "this module is for another device");
    const auto tensors = {&ids, &weights, &mask, &num_tokens, &sorted, &sorted_weights, &block_experts, &totals,
                          &zeroed};
    for (const Tensor* tensor : tensors)
      if (*tensor && !tensor->check_memory(ids)) return false;
    for (const Tensor* output : {&sorted, &block_experts, &totals})
      if (!output->check_dtype(output->holds(kDLInt, 32), "torch.int32")) return false;
    const bool floats = zeroed.holds(Dtype::float32) || zeroed.holds(Dtype::float16) || zeroed.holds(Dtype::bfloat16);
    const i64 blocks = most_blocks(ids.elements(), args.num_experts, args.block_size);
    return sorted_weights.check_dtype(sorted_weights.holds(Dtype::float32), "torch.float32") &&
           zeroed.check_dtype(floats, "torch.float32, torch.float16 or torch.bfloat16") &&
           check_list(sorted, blocks * args.block_size, true, tensors) &&
           check_list(sorted_weights, sorted.elements(), false, tensors) &&
           check_list(block_experts, blocks, true, tensors) && check_list(totals, 2, false, tensors) &&
           check_list(zeroed, zeroed.elements(), false, tensors);
  }

  Sorting sorting() const {
    Sorting job = {{ids.data(), integers(sorted), integers(block_experts), integers(totals)}};
    job.experts = {nullptr, int(args.num_experts)};
    job.block_size = args.block_size;
    job.sorted_length = sorted.elements();
    job.blocks = block_experts.elements();
    job.wide_ids = ids.is_wide();
    job.weights = reinterpret_cast<const u32*>(weights.data());
    job.sorted_weights = reinterpret_cast<u32*>(sorted_weights.data());
    job.mask = integers(mask);
    job.num_tokens = integers(num_tokens);
    job.zeroed = reinterpret_cast<u16*>(zeroed.data());
    job.zeroed_length = zeroed.elements() * zeroed.item_size() / sizeof(u16);
    job.slots = Divisor::of(ids.size(1));
    job.tokens = weights.size(0);
    job.positions = job.tokens * job.slots.value;
    job.filler = ids.size(1) << Sorting::TOKEN_BITS | ids.size(0);
    return job;
  }
};

}  // namespace experts
