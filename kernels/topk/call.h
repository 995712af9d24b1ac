// Checks the arguments of a routing call and cuts it into batches of evenly spaced rows, for every backend.
#pragma once
#include <initializer_list>

#include "common/leading_dims.h"
#include "topk/batch.h"

template <class Op>
class Call {
  enum { LOGITS, WEIGHTS, IDS, SOURCES, PADDING, OPERANDS };

  const Tensor logits, weights, ids, sources, padding, bias;
  const float scale;
  const bool zero_padded_weights;
  const LeadingDims leading{logits};
  const i64 tokens = leading.rows;

 public:
  static constexpr int ARGUMENTS = 8;

  explicit Call(const TVMFFIAny* args)
      : logits("logits", args[0]), weights("weights", args[1]), ids("ids", args[2]), sources("sources", args[3]),
        padding("padding", args[4]), bias("bias", args[5]), scale(args[6].v_float64),
        zero_padded_weights(args[7].v_int64) {}

  int device() const { return logits.view->device.device_id; }

  bool check(DLDeviceType device_type) const {
    // Python chose this module by these properties; getting them wrong would be a wild read.
    if (logits.view->device.device_type != device_type || !logits.holds(Op::LOGITS) ||
        logits.size(logits.dims() - 1) != Op::EXPERTS + Op::SHARED ||
        (bias ? Op::BIAS == Dtype::none || !bias.holds(Op::BIAS) : Op::BIAS != Dtype::none))
      return fail("RuntimeError", "this module was built for other logits or another bias");
    const bool id_type = ids.holds(kDLInt, 32) || ids.holds(kDLUInt, 32) || ids.holds(kDLInt, 64);
    return logits.check_memory(logits) &&
           weights.check_dtype(weights.holds(Dtype::float32), "torch.float32") &&
           check_output(weights, Op::K + Op::SHARED) &&
           ids.check_dtype(id_type, "torch.int32, torch.uint32 or torch.int64") && check_output(ids, Op::K) &&
           (!sources || check_sources()) && (!padding || check_padding()) && (!bias || check_bias());
  }

  template <class Run>
  bool for_each_batch(Run run) const {
    const Operand operands[] = {{&logits, true}, {&weights, true}, {&ids, true}, {&sources, true}, {&padding, false}};
    return leading.for_each_line(operands, [&](const Line<OPERANDS>& line) {
      Batch batch = make_batch(line);
      return run(batch);
    });
  }

 private:
  bool check_output(const Tensor& output, int columns) const {
    if (!leading.check_rows(output, columns)) return false;
    if (tokens == 0) return true;
    for (const Tensor* other : {&logits, &weights, &ids, &sources, &padding, &bias})
      if (!output.check_apart_from(*other)) return false;
    return (!output.overlaps_itself() && (columns == 1 || output.step() == output.item_size())) ||
           output.refuse("ValueError", "strides", "have contiguous rows that do not overlap");
  }

  bool check_sources() const {
    return sources.check_dtype(sources.holds(kDLInt, 32), "torch.int32") && check_output(sources, Op::K) &&
           (tokens <= (1ll << 31) / Op::K ||
            sources.refuse("ValueError", "shape", "have at most 2^31 elements, which int32 can number"));
  }

  bool check_padding() const {
    return padding.check_dtype(padding.holds(kDLBool, 8), "torch.bool") && leading.check_one_per_row(padding, "flag");
  }

  bool check_bias() const {
    return bias.check_memory(logits) &&
           ((bias.dims() == 1 && bias.size(0) == Op::EXPERTS) ||
            bias.refuse("ValueError", "shape", "have shape [%d], a value for each expert", Op::EXPERTS));
  }

  // Kernels load runs of up to 16 bytes whose length divides E.
  static bool is_packed(const char* data, i64 stride, i64 step, int item_size) {
    const int alignment = at_most(16, (Op::EXPERTS & -Op::EXPERTS) * item_size);
    return step == item_size && (reinterpret_cast<i64>(data) | stride) % alignment == 0;
  }

  Batch make_batch(const Line<OPERANDS>& line) const {
    Batch batch = {};
    batch.logits = line.operands[LOGITS];
    batch.weights = line.operands[WEIGHTS];
    batch.ids = line.operands[IDS];
    batch.sources = line.operands[SOURCES];
    batch.padding = line.operands[PADDING];
    batch.bias = bias.data();
    batch.logit_step = logits.step();
    batch.bias_step = bias ? bias.step() : 0;
    batch.rows = line.rows;
    batch.first_token = line.first;
    batch.token_step = line.step;
    batch.tokens = tokens;
    batch.scale = scale;
    batch.packed = is_packed(batch.logits.data, batch.logits.stride, batch.logit_step, logits.item_size()) &&
                   (!bias || is_packed(batch.bias, 0, batch.bias_step, bias.item_size()));
    batch.wide_ids = ids.item_size() == 8;
    batch.zero_padded_weights = zero_padded_weights;
    return batch;
  }
};
