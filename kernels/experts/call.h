// Checks the arguments of moe_align and moe_sum, for every backend. Python has checked the numbers, and has made the
// map and align's ids contiguous.
#pragma once
#include "common/leading_dims.h"
#include "experts/batch.h"

namespace experts {

inline bool check_map(const Tensor& map, i64 experts, const Tensor& input) {
  return map.check_id_dtype() && map.check_memory(input) &&
         ((map.dims() == 1 && map.size(0) == experts) ||
          map.refuse("ValueError", "shape", "have shape [%lld], an id for each expert", experts));
}

// Args has moe_align's arguments, as route_and_align's does too. Its `weights` are those of a router that has yet to
// run, which no output may overlap.
template <class Args>
class AlignCall {
  const Args& args;
  const Tensor &ids = args.ids, &map = args.expert_map, &kept = args.kept;
  const Tensor &sorted = args.sorted_ids, &block_experts = args.block_experts, &padded_total = args.padded_total;
  const i64 experts = args.num_experts, block_size = args.block_size, positions = ids.elements();
  const bool any_length = args.any_length;  // of the outputs, if it suffices: vLLM sizes them in several ways

 public:
  explicit AlignCall(const Args& args) : args(args) {}

  int device() const { return ids.device(); }

  bool check(DLDeviceType device_type) const {
    if (ids.view->device.device_type != device_type) return fail("RuntimeError", "this module is for another device");
    const i64 max_runs = positions < experts ? positions : experts;
    const i64 blocks = any_length ? (positions + max_runs * (block_size - 1)) / block_size
                                  : (positions + experts * (block_size - 1) + block_size - 1) / block_size;
    return ids.check_id_dtype() && ids.check_memory(ids) && (!map || check_map(map, experts, ids)) &&
           check_output(sorted, blocks * block_size, any_length) && check_output(block_experts, blocks, any_length) &&
           check_output(padded_total, 1, false) && (!kept || check_output(kept, positions, false));
  }

  Alignment alignment() const {
    const auto integers = [](const Tensor& tensor) { return reinterpret_cast<int*>(tensor.data()); };
    Alignment job = {ids.data(), integers(sorted), integers(block_experts), integers(padded_total), integers(kept)};
    job.experts = {map.data(), int(experts), map.is_wide()};
    job.positions = positions;
    job.block_size = block_size;
    job.sorted_length = sorted.elements();
    job.blocks = block_experts.elements();
    job.wide_ids = ids.is_wide();
    return job;
  }

 private:
  bool check_output(const Tensor& output, i64 length, bool or_longer) const {
    if (!output.check_dtype(output.holds(kDLInt, 32), "torch.int32") || !output.check_memory(ids)) return false;
    const i64 elements = output.elements();
    if (or_longer && (elements < length || elements >= 1ll << 31))
      return output.refuse("ValueError", "shape", "have from %lld to 2^31 - 1 elements", length);
    if (!or_longer && elements != length) return output.refuse("ValueError", "shape", "have shape [%lld]", length);
    if (elements == 0) return true;
    if (!output.is_contiguous()) return output.refuse("ValueError", "strides", "be contiguous");
    for (const Tensor* other : {&ids, &map, &sorted, &block_experts, &padded_total, &kept, &args.weights})
      if (!output.check_apart_from(*other)) return false;
    return true;
  }
};

template <Dtype DTYPE, class Args>
class SumCall {
  enum { INPUT, OUTPUT, IDS, OPERANDS };
  const Args& args;
  const Tensor &input = args.input, &output = args.output, &ids = args.ids, &map = args.expert_map;
  const i64 experts = args.num_experts;
  const LeadingDims leading{input, 2};
  const int slot_dim = input.dims() - 2;
  const i64 slots = input.size(slot_dim), columns = input.size(slot_dim + 1);

 public:
  explicit SumCall(const Args& args) : args(args) {}

  int device() const { return input.device(); }

  bool check(DLDeviceType device_type) const {
    if (input.view->device.device_type != device_type || !input.holds(DTYPE))
      return fail("RuntimeError", "this module was built for another input");
    if (!output.holds(DTYPE))
      return output.refuse("TypeError", "dtype", "have the dtype of {input.name}, {input.dtype}");
    return input.check_memory(input) && leading.check_rows(output, columns) &&
           (!ids || (ids.check_id_dtype() && leading.check_rows(ids, slots))) &&
           (!map || check_map(map, experts, input)) &&
           (output.elements() == 0 || (output.check_apart_from(input) && output.check_apart_from(ids) &&
                                       output.check_apart_from(map) && output.check_writable_rows()));
  }

  template <class Run>
  bool for_each_batch(Run run) const {
    const Operand operands[] = {{&input, 2}, {&output, 1}, {&ids, 1}};
    return columns == 0 || leading.for_each_range(operands, [&](const RowRange<OPERANDS>& range) {
      Summation job = {range.operands[INPUT], range.operands[OUTPUT], range.operands[IDS]};
      job.slot_step = input.byte_stride(slot_dim);
      job.column_step = input.step();
      job.id_step = ids ? ids.step() : 0;
      job.columns = columns;
      job.experts = {map.data(), int(experts), map.is_wide()};
      job.rows = range.rows;
      job.slots = slots;
      job.wide_ids = ids.is_wide();
      const i64 offsets = i64(job.input.data) | job.input.stride | job.slot_step | i64(job.output.data) |
                          job.output.stride | columns * size_of(DTYPE);
      job.packed = job.column_step == size_of(DTYPE) && offsets % 16 == 0;
      return run(job);
    });
  }
};

}  // namespace experts
