// Checks the arguments of moe_sum, for every backend. Python has checked the numbers and the dimensions of the input
// and the positions, and has made the map contiguous.
#pragma once
#include "experts/call.h"
#include "experts/summation.h"

namespace experts {

template <Dtype DTYPE, class Args>
class SumCall {
  enum { INPUT, OUTPUT, IDS, WEIGHTS, POSITIONS, ADDEND, OPERANDS };
  const Args& args;
  const Tensor &input = args.input, &output = args.output, &ids = args.ids, &map = args.expert_map;
  const Tensor &weights = args.weights, &positions = args.positions, &addend = args.addend;
  const LeadingDims leading = positions ? LeadingDims(positions, 1) : LeadingDims(input, 2);
  const int source_dim = input.dims() - 2;
  const i64 sources = input.size(source_dim), columns = input.size(source_dim + 1);
  const i64 slots = positions ? positions.size(positions.dims() - 1) : sources;

 public:
  explicit SumCall(const Args& args) : args(args) {}

  int device() const { return input.device(); }

  bool check(DLDeviceType device_type) const {
    if (input.view->device.device_type != device_type || !input.holds(DTYPE))
      return fail("RuntimeError", "this module was built for another input");
    if (!output.holds(DTYPE) && !output.holds(Dtype::float32))
      return output.refuse("TypeError", "dtype", "have the dtype of {input.name}, {input.dtype}%s",
                           DTYPE == Dtype::float32 ? "" : ", or torch.float32");
    return input.check_memory(input) &&
           (!positions || (positions.check_id_dtype() && positions.check_memory(input))) &&
           leading.check_rows(output, columns) && (!ids || (ids.check_id_dtype() && leading.check_rows(ids, slots))) &&
           (!map || check_map(map, args.num_experts, input)) && check_floats(weights, slots) &&
           check_floats(addend, columns) && (output.elements() == 0 || check_output_memory());
  }

  template <class Run>
  bool for_each_batch(Run run) const {
    const Tensor none("", {});
    const Operand operands[] = {
        {positions ? &none : &input, 2}, {&output, 1}, {&ids, 1}, {&weights, 1}, {&positions, 1}, {&addend, 1}};
    return columns == 0 || leading.for_each_range(operands, [&](const RowRange<OPERANDS>& range) {
      const auto rows_of = [&](int operand) {
        const Tensor& tensor = *operands[operand].tensor;
        return tensor ? StridedRows{range.operands[operand], tensor.step()} : StridedRows{};
      };
      Summation job = {};
      job.input = positions ? StridedRows{{input.data(), 0}, input.step()} : rows_of(INPUT);
      job.output = range.operands[OUTPUT];
      job.ids = rows_of(IDS), job.weights = rows_of(WEIGHTS);
      job.positions = rows_of(POSITIONS), job.addend = rows_of(ADDEND);
      job.source_step = input.byte_stride(source_dim);
      job.rows = range.rows, job.slots = slots, job.sources = sources, job.columns = columns;
      job.experts = {map.data(), int(args.num_experts), map.is_wide()};
      job.wide_ids = ids.is_wide(), job.wide_positions = positions.is_wide();
      job.output_dtype = dtype_of(output), job.weight_dtype = dtype_of(weights), job.addend_dtype = dtype_of(addend);
      job.packed = is_packed(job);
      return run(job);
    });
  }

 private:
  static Dtype dtype_of(const Tensor& tensor) {
    if (!tensor) return Dtype::none;
    for (Dtype dtype : {Dtype::float32, Dtype::bfloat16, Dtype::float16})
      if (tensor.holds(dtype)) return dtype;
    return Dtype::none;
  }

  static bool is_packed(const Summation& job) {
    const auto offsets_of = [](const Rows& rows) { return i64(rows.data) | rows.stride; };
    const i64 offsets = offsets_of(job.input) | offsets_of(job.output) | offsets_of(job.addend) | job.source_step |
                        job.columns * size_of(DTYPE);
    const bool addend_fits = (job.addend_dtype == DTYPE || job.addend_dtype == Dtype::float32) &&
                             job.addend.step == size_of(job.addend_dtype);
    return offsets % 16 == 0 && job.input.step == size_of(DTYPE) && (!job.addend.data || addend_fits);
  }

  bool check_floats(const Tensor& tensor, i64 width) const {
    const char* names = "torch.float32, torch.float16 or torch.bfloat16";
    return !tensor || (tensor.check_dtype(dtype_of(tensor) != Dtype::none, names) && leading.check_rows(tensor, width));
  }

  bool check_output_memory() const {
    for (const Tensor* other : {&input, &ids, &map, &weights, &positions})
      if (!output.check_apart_from(*other)) return false;
    return (adds_in_place() || output.check_apart_from(addend)) && output.check_writable_rows();
  }

  // Each value of the addend is read by the thread that then writes it.
  bool adds_in_place() const {
    if (!addend || addend.data() != output.data() || dtype_of(addend) != dtype_of(output)) return false;
    if (addend.dims() != output.dims()) return addend.is_contiguous() && output.is_contiguous();
    for (int dim = 0; dim < output.dims(); dim++)
      if (output.size(dim) > 1 && addend.byte_stride(dim) != output.byte_stride(dim)) return false;
    return true;
  }
};

}  // namespace experts
