// Checks the arguments of a call to module_sample and cuts it into batches of evenly spaced rows, for every backend.
#pragma once
#include "common/leading_dims.h"
#include "sampling/batch.h"

template <Operator OPERATOR, Dtype DTYPE>
class Call {
  enum { LOGITS, VALUES, IDS, FIRST_OPTION, OPERANDS = FIRST_OPTION + ENTROPY, VARIANT = FIRST_OPTION + OPTIONS };
  const TVMFFIAny* args;
  const Tensor logits{"logits", args[LOGITS]}, values{"values", args[VALUES]}, ids{"ids", args[IDS]};
  const Tensor options[OPTIONS] = {{"temperature", argument(TEMPERATURE)}, {"top_k", argument(TOP_K)},
                                   {"top_p", argument(TOP_P)},             {"min_p", argument(MIN_P)},
                                   {"seed", argument(SEED)},               {"offset", argument(OFFSET)},
                                   {"entropy", argument(ENTROPY)}};
  const LeadingDims leading{logits};

 public:
  static constexpr int ARGUMENTS = VARIANT + 1;  // the variant is topk's `negate`, or sample's Report

  explicit Call(const TVMFFIAny* args) : args(args) {}

  int device() const { return logits.view->device.device_id; }

  // Python has checked the numbers, and the number of columns.
  bool check(DLDeviceType device_type) const {
    if (logits.view->device.device_type != device_type || !logits.holds(DTYPE))
      return fail("RuntimeError", "this module was built for other logits");
    if (!logits.check_memory(logits)) return false;
    for (int option = 0; option < ENTROPY; option++)
      if (options[option] && !check_option(option)) return false;
    if (options[ENTROPY] && !options[ENTROPY].check_memory(logits)) return false;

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
    for (int option = 0; option < ENTROPY; option++) operands[FIRST_OPTION + option] = {&options[option], 0};
    return leading.for_each_line(operands, [&](const Line<OPERANDS>& line) {
      Batch batch = make_batch(line);
      return run(batch);
    });
  }

 private:
  static constexpr bool HAS_COLUMNS = OPERATOR != Operator::sample;

  const TVMFFIAny& argument(int option) const { return args[FIRST_OPTION + option]; }
  i64 columns() const { return logits.size(logits.dims() - 1); }
  static bool is_real(int option) { return option == TEMPERATURE || option == TOP_P || option == MIN_P; }

  Option::Type type_of(int option) const {
    const Tensor& tensor = options[option];
    if (!is_real(option)) return tensor && tensor.holds(kDLInt, 32) ? Option::int32 : Option::int64;
    if (!tensor) return Option::float32;
    if (tensor.item_size() == 2) return tensor.holds(Dtype::bfloat16) ? Option::bfloat16 : Option::float16;
    return tensor.item_size() == 4 ? Option::float32 : Option::float64;
  }

  bool check_option(int option) const {
    const Tensor& tensor = options[option];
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
    for (const Tensor& option : options)
      if (!output.check_apart_from(option)) return false;
    return (masks_in_place() || output.check_apart_from(logits)) && output.check_apart_from(ids) &&
           (!output.overlaps_itself() || output.refuse("ValueError", "strides", "have elements that do not overlap"));
  }

  Batch make_batch(const Line<OPERANDS>& line) const {
    Batch batch = {};
    batch.logits = line.operands[LOGITS];
    batch.values = line.operands[VALUES];
    batch.ids = line.operands[IDS];
    batch.logit_step = logits.step();
    batch.value_step = HAS_COLUMNS ? values.step() : 0;
    batch.first_row = line.first;
    batch.row_step = line.step;
    batch.rows = line.rows;
    batch.columns = columns();
    for (int option = 0; option < OPTIONS; option++) {
      const Rows rows = option == ENTROPY ? Rows{options[option].data(), 0} : line.operands[FIRST_OPTION + option];
      batch.options[option] = {rows, u64(argument(option).v_int64), type_of(option)};
      const float real = argument(option).v_float64;
      if (is_real(option)) __builtin_memcpy(&batch.options[option].number, &real, sizeof real);
    }
    batch.negate = OPERATOR == Operator::topk && args[VARIANT].v_int64;
    batch.report = Report(args[VARIANT].v_int64);
    return batch;
  }
};
