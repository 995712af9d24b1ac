// Checks the arguments of a routing call and cuts it into batches of evenly spaced rows, for every backend.
#pragma once
#include <initializer_list>

#include "common/ffi.h"
#include "topk/batch.h"

template <class Op>
class Call {
  static constexpr i64 MOST_ROWS = 1 << 30;  // in a batch, so that kernels count rows in 32 bits
  static constexpr int MOST_DIMS = 64;       // of size 2 or more: no tensor has 2^64 rows
  enum { LOGITS, WEIGHTS, IDS, SOURCES, PADDING, TOKEN, OPERANDS };
  struct Dim {
    i64 size, strides[OPERANDS];
  };

  const Tensor logits, weights, ids, sources, padding, bias;
  const float scale;
  const bool zero_padded_weights;
  i64 tokens = 1;

 public:
  static constexpr int ARGUMENTS = 8;

  explicit Call(const TVMFFIAny* args)
      : logits("logits", args[0]), weights("weights", args[1]), ids("ids", args[2]), sources("sources", args[3]),
        padding("padding", args[4]), bias("bias", args[5]), scale(args[6].v_float64),
        zero_padded_weights(args[7].v_int64) {
    for (int dim = 0; dim < logits.dims() - 1; dim++) tokens *= logits.size(dim);
  }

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

  // Calls run(batch) until it fails: once, unless the leading dimensions are permuted or sliced.
  template <class Run>
  bool for_each_batch(Run run) const {
    if (tokens == 0) return true;
    Dim dims[MOST_DIMS];
    const int count = merge_leading_dims(dims);
    int longest = 0;
    for (int d = 1; d < count; d++)
      if (dims[d].size > dims[longest].size) longest = d;
    const Dim& along = dims[longest];

    for (i64 line = 0; line < tokens / along.size; line++) {
      for (i64 start = 0; start < along.size; start += MOST_ROWS) {
        i64 offsets[OPERANDS] = {}, rest = line;
        for (int d = 0; d < count; d++) {
          const i64 index = d == longest ? start : rest % dims[d].size;
          if (d != longest) rest /= dims[d].size;
          for (int o = 0; o < OPERANDS; o++) offsets[o] += index * dims[d].strides[o];
        }
        const i64 left = along.size - start;
        Batch batch = make_batch(offsets, along.strides, left < MOST_ROWS ? left : MOST_ROWS);
        if (!run(batch)) return false;
      }
    }
    return true;
  }

 private:
  // Its first `dims` dimensions are the logits' leading ones, or those flattened into one.
  bool has_token_dims(const Tensor& tensor, int dims) const {
    if (dims == 1 && tensor.size(0) == tokens) return true;
    if (dims != logits.dims() - 1) return false;
    for (int dim = 0; dim < dims; dim++)
      if (tensor.size(dim) != logits.size(dim)) return false;
    return true;
  }

  // No two rows overlap if each dimension steps past all that the dimensions with smaller strides cover.
  static bool has_separate_rows(const Tensor& output) {
    const int last = output.dims() - 1;
    for (int dim = 0; dim < last; dim++) {
      i64 covered = output.size(last) * output.item_size();
      for (int other = 0; other < last; other++)
        if (other != dim && output.byte_stride(other) <= output.byte_stride(dim))
          covered += (output.size(other) - 1) * output.byte_stride(other);
      if (output.size(dim) > 1 && output.byte_stride(dim) < covered) return false;
    }
    return output.size(last) == 1 || output.byte_stride(last) == output.item_size();
  }

  bool check_output(const Tensor& output, int columns) const {
    const int last = output.dims() - 1;
    if (last < 0 || output.size(last) != columns || !has_token_dims(output, last))
      return output.refuse("ValueError", "shape",
                           "have shape [%lld, %d], a row for each row of {logits.name} {logits.shape}",
                           tokens, columns);
    if (!output.check_memory(logits)) return false;
    if (tokens == 0) return true;
    for (const Tensor* other : {&logits, &weights, &ids, &sources, &padding, &bias})
      if (other != &output && other->data() == output.data())
        return fail("ValueError", "{%s.name} must have memory of its own, got that of {%s.name}",
                    output.role, other->role);
    return has_separate_rows(output) ||
           output.refuse("ValueError", "strides", "have contiguous rows that do not overlap");
  }

  bool check_sources() const {
    return sources.check_dtype(sources.holds(kDLInt, 32), "torch.int32") && check_output(sources, Op::K) &&
           (tokens <= (1ll << 31) / Op::K ||
            sources.refuse("ValueError", "shape", "have at most 2^31 elements, which int32 can number"));
  }

  bool check_padding() const {
    return padding.check_dtype(padding.holds(kDLBool, 8), "torch.bool") && padding.check_memory(logits) &&
           (has_token_dims(padding, padding.dims()) ||
            padding.refuse("ValueError", "shape",
                           "have shape [%lld], a flag for each row of {logits.name} {logits.shape}", tokens));
  }

  bool check_bias() const {
    return bias.check_memory(logits) &&
           ((bias.dims() == 1 && bias.size(0) == Op::EXPERTS) ||
            bias.refuse("ValueError", "shape", "have shape [%d], a value for each expert", Op::EXPERTS));
  }

  // Joins neighbouring dimensions that every operand steps through evenly. The innermost comes first.
  int merge_leading_dims(Dim* dims) const {
    const Tensor* operands[] = {&logits, &weights, &ids, &sources, &padding};
    int count = 0;
    i64 inner_tokens = 1;
    for (int dim = logits.dims() - 2; dim >= 0; inner_tokens *= logits.size(dim--)) {
      if (logits.size(dim) == 1) continue;
      Dim next = {logits.size(dim), {}};
      next.strides[TOKEN] = inner_tokens;
      bool joins = count > 0;
      for (int o = 0; o < TOKEN; o++) {
        const Tensor& operand = *operands[o];
        if (!operand) continue;
        const bool flat = operand.dims() == (o == PADDING ? 1 : 2);
        next.strides[o] = flat ? operand.byte_stride(0) * inner_tokens : operand.byte_stride(dim);
        joins = joins && next.strides[o] == dims[count - 1].strides[o] * dims[count - 1].size;
      }
      if (joins) dims[count - 1].size *= next.size;
      else dims[count++] = next;
    }
    if (count == 0) dims[count++] = {1, {}};
    return count;
  }

  // Kernels load runs of up to 16 bytes whose length divides E.
  static bool is_packed(const char* data, i64 stride, i64 step, int item_size) {
    const int alignment = at_most(16, (Op::EXPERTS & -Op::EXPERTS) * item_size);
    return step == item_size && (reinterpret_cast<i64>(data) | stride) % alignment == 0;
  }

  Batch make_batch(const i64* offsets, const i64* strides, i64 rows) const {
    const auto rows_of = [&](const Tensor& tensor, int o) { return Rows{tensor.data() + offsets[o], strides[o]}; };
    Batch batch = {};
    batch.logits = rows_of(logits, LOGITS);
    batch.weights = rows_of(weights, WEIGHTS);
    batch.ids = rows_of(ids, IDS);
    batch.sources = rows_of(sources, SOURCES);
    batch.padding = rows_of(padding, PADDING);
    batch.bias = bias.data();
    batch.logit_step = logits.byte_stride(logits.dims() - 1);
    batch.bias_step = bias ? bias.byte_stride(0) : 0;
    batch.rows = rows;
    batch.first_token = offsets[TOKEN];
    batch.token_step = strides[TOKEN];
    batch.tokens = tokens;
    batch.scale = scale;
    batch.packed = is_packed(batch.logits.data, batch.logits.stride, batch.logit_step, logits.item_size()) &&
                   (!bias || is_packed(batch.bias, 0, batch.bias_step, bias.item_size()));
    batch.wide_ids = ids.item_size() == 8;
    batch.zero_padded_weights = zero_padded_weights;
    return batch;
  }
};
