// Checks the arguments of a sampling operator and cuts it into batches of evenly spaced rows, for every backend.
#pragma once
#include "common/leading_dims.h"
#include "sampling/batch.h"

namespace sampling {

// `args.variant` is topk's `negate`, or sample's Report.
template <Operator OPERATOR, Dtype DTYPE, class Args>
class Call {
  enum { LOGITS, VALUES, IDS, FIRST_OPTION, OPERANDS = FIRST_OPTION + ENTROPY };
  const Args& args;
  const Tensor &logits = args.logits, &values = args.values, &ids = args.ids;
  const Tensor* const options[OPTIONS] = {&args.temperature.tensor, &args.top_k.tensor, &args.top_p.tensor,
                                          &args.min_p.tensor,       &args.seed.tensor,  &args.offset.tensor,
                                          &args.entropy.tensor};
  const LeadingDims leading{logits};

 public:
  explicit Call(const Args& args) : args(args) {}

  int device() const { return logits.device(); }

  // Python has checked the numbers, and the number of columns.
  bool check(DLDeviceType device_type) const {
    if (logits.view->device.device_type != device_type || !logits.holds(DTYPE))
      return fail("RuntimeError", "this module was built for other logits");
    if (!logits.check_memory(logits)) return false;
    for (int option = 0; option < ENTROPY; option++)
      if (*options[option] && !check_option(option)) return false;
    if (args.entropy.tensor && !args.entropy.tensor.check_memory(logits)) return false;

    if constexpr (OPERATOR == Operator::sample) {
      return ids.check_dtype(ids.holds(kDLInt, 64), "torch.int64") && leading.check_one_per_row(ids, "token") &&
             values.check_dtype(values.holds(Dtype::float32), "torch.float32") &&
             leading.check_one_per_row(values, "value") && check_writable(ids) && check_writable(values);
    } else if constexpr (OPERATOR == Operator::mask_logits) {
      if (!values.holds(DTYPE))
        return values.refuse("TypeError", "dtype", "have the dtype of {logits.name}, {logits.dtype}");
      return leading.check_rows(values, columns()) && check_writable(values);
    } else {
      return values.check_memory(logits) && ids.check_memory(logits);  // Python made them
    }
  }

  template <class Run>
  bool for_each_batch(Run run) const {
    Operand operands[OPERANDS] = {{&logits, 1}, {&values, HAS_COLUMNS}, {&ids, HAS_COLUMNS}};
    for (int option = 0; option < ENTROPY; option++) operands[FIRST_OPTION + option] = {options[option], 0};
    return leading.for_each_range(operands, [&](const RowRange<OPERANDS>& range) {
      Batch batch = make_batch(range);
      return run(batch);
    });
  }

 private:
  static constexpr bool HAS_COLUMNS = OPERATOR != Operator::sample;

  static u64 float32_bits(float number) { return __builtin_bit_cast(u32, number); }
  i64 columns() const { return logits.size(logits.dims() - 1); }
  static bool is_real(int option) { return option == TEMPERATURE || option == TOP_P || option == MIN_P; }

  Option::Type type_of(int option) const {
    const Tensor& tensor = *options[option];
    if (!is_real(option)) return tensor && tensor.holds(kDLInt, 32) ? Option::int32 : Option::int64;
    if (!tensor) return Option::float32;
    if (tensor.item_size() == 2) return tensor.holds(Dtype::bfloat16) ? Option::bfloat16 : Option::float16;
    return tensor.item_size() == 4 ? Option::float32 : Option::float64;
  }

  bool check_option(int option) const {
    const Tensor& tensor = *options[option];
    const bool real = tensor.holds(kDLFloat, 64) || tensor.holds(Dtype::float32) || tensor.holds(Dtype::float16) ||
                      tensor.holds(Dtype::bfloat16);
    const bool integer = tensor.holds(kDLInt, 32) || tensor.holds(kDLInt, 64);
    return (is_real(option) ? tensor.check_dtype(real, "torch.float32, torch.float16, torch.bfloat16 or torch.float64")
                            : tensor.check_dtype(integer, "torch.int32 or torch.int64")) &&
           leading.check_one_per_row(tensor, "value");
  }

  bool masks_in_place() const {
    if (OPERATOR != Operator::mask_logits || values.data() != logits.data() || values.dims() != logits.dims())
      return false;
    for (int dim = 0; dim < logits.dims(); dim++)
      if (logits.size(dim) > 1 && values.byte_stride(dim) != logits.byte_stride(dim)) return false;
    return true;
  }

  bool check_writable(const Tensor& output) const {
    if (leading.rows == 0) return true;
    for (const Tensor* option : options)
      if (!output.check_apart_from(*option)) return false;
    return (masks_in_place() || output.check_apart_from(logits)) && output.check_apart_from(ids) &&
           (!output.overlaps_itself() || output.refuse("ValueError", "strides", "have elements that do not overlap"));
  }

  Batch make_batch(const RowRange<OPERANDS>& range) const {
    Batch batch = {};
    batch.logits = range.operands[LOGITS];
    batch.values = range.operands[VALUES];
    batch.ids = range.operands[IDS];
    batch.logit_step = logits.step();
    batch.value_step = HAS_COLUMNS ? values.step() : 0;
    batch.first_row = range.first;
    batch.row_step = range.step;
    batch.rows = range.rows;
    batch.columns = columns();
    const u64 numbers[OPTIONS] = {float32_bits(args.temperature.number), u64(args.top_k.number),
                                  float32_bits(args.top_p.number),       float32_bits(args.min_p.number),
                                  u64(args.seed.number),                 u64(args.offset.number),
                                  u64(args.entropy.number)};
    for (int option = 0; option < OPTIONS; option++) {
      const Rows rows = option == ENTROPY ? Rows{options[option]->data(), 0} : range.operands[FIRST_OPTION + option];
      batch.options[option] = {rows, numbers[option], type_of(option)};
    }
    batch.negate = OPERATOR == Operator::topk && args.variant;
    batch.report = Report(args.variant);
    return batch;
  }
};

}  // namespace sampling
