// Checks the inputs of the gate's product, for every backend. Python has checked their shapes and dtypes.
#pragma once
#include "common/leading_dims.h"
#include "fused/projection.h"

namespace fused {

// Python gets True if a call was served, and None for a layout that the module cannot take.
inline int served(TVMFFIAny* result, bool succeeded) {
  result->type_index = kTVMFFIBool, result->v_int64 = true;
  return succeeded ? 0 : -1;
}

template <Dtype HIDDEN, Dtype WEIGHT, class Args>
class ProjectionCall {
  const Args& args;
  const Tensor &hidden = args.hidden, &weight = args.weight, &linear_bias = args.linear_bias;

 public:
  explicit ProjectionCall(const Args& args) : args(args) {}

  bool check(DLDeviceType device_type) const {
    if (hidden.view->device.device_type != device_type || !hidden.holds(HIDDEN) || !weight.holds(WEIGHT))
      return fail("RuntimeError", "this module was built for other hidden rows, or another weight");
    for (const Tensor* input : {&hidden, &weight, &linear_bias}) {
      if (*input && !input->check_memory(hidden)) return false;
      for (const Tensor* output : {&args.weights, &args.ids, &args.load})
        if (!output->check_apart_from(*input)) return false;
    }
    return true;
  }

  // Whether the tokens are evenly spaced, and all rows are contiguous. If so, this is the product.
  bool is_one_product(Projection& job) const {
    const LeadingDims leading(hidden);
    job.weight = {weight.data(), weight.size(0) > 1 ? weight.byte_stride(0) : 0};
    job.depth = weight.size(1);
    for (Dtype dtype : {Dtype::float32, Dtype::float16, Dtype::bfloat16}) {
      if (linear_bias && linear_bias.holds(dtype))
        job.linear_bias = {linear_bias.data(), linear_bias.step()}, job.linear_bias_dtype = dtype;
    }
    const Operand operands[] = {{&hidden, 1}};
    const auto is_whole = [&](const RowRange<1>& range) {
      job.hidden = range.operands[0], job.rows = range.rows;
      return range.rows == leading.rows;
    };
    return (job.depth == 1 || (hidden.step() == size_of(HIDDEN) && weight.step() == size_of(WEIGHT))) &&
           leading.for_each_range(operands, is_whole);
  }
};

}  // namespace fused
