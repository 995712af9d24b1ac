// Checks a call's option tensors and edits, and describes them to the kernels. Python has checked the numbers, and has
// flattened the leading dimensions.
#pragma once
#include "common/ffi.h"
#include "sampling/batch.h"

namespace sampling {

// The length that some tensors share: that of the rows, or whatever the first of them has.
struct Extent {
  const char* noun;
  const Tensor* source = nullptr;
  i64 count = 0x7fffffffffffffff;

  void take_from(const Tensor& tensor) {
    if (!source && tensor.dims() > 0) source = &tensor, count = tensor.size(0);
  }
};

inline Matrix matrix_of(const Tensor& tensor) {
  if (!tensor || tensor.elements() == 0) return {};
  const int last = tensor.dims() - 1;
  return {tensor.data(), last ? tensor.byte_stride(0) : 0, tensor.step(), tensor.size(last), tensor.is_wide()};
}

class OptionReader {
  const Tensor& logits;
  Batch& batch;
  const Tensor* inputs[OPTIONS + 16];
  int input_count = 0;

 public:
  OptionReader(const Tensor& logits, Batch& batch) : logits(logits), batch(batch) {}

  // Each tensor that was passed comes by here.
  bool take(const Tensor& tensor) { return inputs[input_count++] = &tensor, tensor.check_memory(logits); }

  bool check_apart(const Tensor& output) const {
    for (int i = 0; i < input_count; i++)
      if (!output.check_apart_from(*inputs[i])) return false;
    return true;
  }

  bool read(Option& option, const NumberOrTensor<double>& given, Extent& extent) {
    const Tensor& tensor = given.tensor;
    option = {{}, __builtin_bit_cast(u32, float(given.number)), Option::float32};
    if (!tensor) return true;
    const bool real = tensor.holds(Dtype::float32) || tensor.holds(Dtype::float16) || tensor.holds(Dtype::bfloat16) ||
                      tensor.holds(kDLFloat, 64);
    if (tensor.item_size() == 2) option.type = tensor.holds(Dtype::bfloat16) ? Option::bfloat16 : Option::float16;
    if (tensor.item_size() == 8) option.type = Option::float64;
    return tensor.check_dtype(real, "torch.float32, torch.float16, torch.bfloat16 or torch.float64") &&
           read_values(option, tensor, extent);
  }

  bool read(Option& option, const NumberOrTensor<i64>& given, Extent& extent, bool is_seed = false) {
    return read(option, given.tensor, extent, is_seed) && (option.number = given.number, true);
  }

  bool read(Option& option, const Tensor& tensor, Extent& extent, bool is_seed = false) {
    option = {{}, 0, tensor && !tensor.is_wide() ? Option::int32 : Option::int64};
    if (!tensor) return true;
    return (is_seed ? tensor.check_dtype(is_integer(tensor) || tensor.holds(kDLUInt, 64),
                                         "torch.int32, torch.int64 or torch.uint64")
                    : check_integers(tensor)) &&
           read_values(option, tensor, extent);
  }

  static bool check_integers(const Tensor& tensor) {
    return tensor.check_dtype(is_integer(tensor), "torch.int32 or torch.int64");
  }

  // `requests` and `rows` differ only for verify.
  template <bool EDITS, class Args>
  bool read_all(const Args& args, Extent requests, Extent rows) {
    Option* options = batch.options;
    Extent slots = args.slots ? Extent{"slot"} : requests;
    batch.order = Order(args.order), batch.report = Report(args.report);
    options[ENTROPY] = {{args.entropy.data(), 0}, 0, Option::int64};
    if (!read(batch.slots.values, args.slots, requests) || !read(options[TEMPERATURE], args.temperature, slots) ||
        !read(options[TOP_K], args.top_k, slots) || !read(options[TOP_P], args.top_p, slots) ||
        !read(options[MIN_P], args.min_p, slots) || !read(options[SEED], args.seed, slots, true) ||
        !read(options[OFFSET], args.offset, batch.drafts.has_own_offsets ? rows : requests) ||
        (args.entropy && !take(args.entropy)))
      return false;
    if (EDITS && !(read_bitmask(args, rows) && read_bias(args, slots) && read_penalties(args, requests, slots)))
      return false;
    batch.slots.count = slots.count, batch.has_own_seeds = args.seed.tensor && args.seed.tensor.dims() > 0;
    return true;
  }

 private:
  static bool is_integer(const Tensor& tensor) { return tensor.holds(kDLInt, 32) || tensor.holds(kDLInt, 64); }

  // A scalar, [S] or [S, 1].
  bool read_values(Option& option, const Tensor& tensor, Extent& extent) {
    if (!take(tensor)) return false;
    extent.take_from(tensor);
    const int dims = tensor.dims();
    if (dims > 0 && (tensor.size(0) != extent.count || dims > 2 || (dims == 2 && tensor.size(1) != 1))) {
      return tensor.refuse("ValueError", "shape", "have shape [%lld], a value for each %s of {%s.name} {%s.shape}",
                           extent.count, extent.noun, extent.source->role, extent.source->role);
    }
    option.values = {tensor.data(), dims ? tensor.byte_stride(0) : 0};
    return true;
  }

  // [S, columns]. `reason` says why it needs so many; without that, any number will do.
  bool read_matrix(Matrix& matrix, const Tensor& tensor, Extent& extent, i64 columns = 0,
                   const char* reason = nullptr) {
    if (!take(tensor)) return false;
    if (tensor.dims() != 2) return tensor.refuse("ValueError", "shape", "have two dimensions");
    extent.take_from(tensor);
    if (!reason) columns = tensor.size(1);
    if (tensor.size(0) != extent.count) {
      return tensor.refuse("ValueError", "shape", "have shape [%lld, %lld], a row for each %s of {%s.name} {%s.shape}",
                           extent.count, columns, extent.noun, extent.source->role, extent.source->role);
    }
    matrix = matrix_of(tensor);
    return tensor.size(1) == columns ||
           tensor.refuse("ValueError", "shape", "have shape [%lld, %lld], %s", extent.count, columns, reason);
  }

  bool read_words(Matrix& matrix, const Tensor& tensor, Extent& extent, i64 columns = 0, const char* reason = nullptr) {
    return !tensor || (tensor.check_dtype(tensor.holds(kDLInt, 32), "torch.int32") &&
                       read_matrix(matrix, tensor, extent, columns, reason));
  }

  template <class Args>
  bool read_bitmask(const Args& args, Extent rows) {
    Extent masks = args.bitmask_rows ? Extent{"row"} : rows;
    Matrix& bitmask = batch.edits.bitmask;
    if (!read_words(bitmask, args.bitmask, masks) || !read(batch.options[MASK_ROW], args.bitmask_rows, rows))
      return false;
    batch.edits.bitmasks = args.bitmask ? masks.count : 0;
    if (const i64 words = ceil_div(batch.columns, 32); bitmask.columns > words) bitmask.columns = words;
    return true;
  }

  template <class Args>
  bool read_bias(const Args& args, Extent& slots) {
    const Tensor &ids = args.bias_ids, &values = args.bias_values;
    if (!read(batch.options[BIAS_LENGTH], args.bias_lengths, slots) ||
        !read(batch.options[BIAS_START], args.bias_starts, slots))
      return false;
    if (!ids) return true;
    if (!check_integers(ids) || !values.check_dtype(values.holds(Dtype::float32), "torch.float32")) return false;
    if (!args.bias_starts) {
      return read_matrix(batch.edits.bias_ids, ids, slots) &&
             (ids.size(1) <= MAX_BIASES || ids.refuse("ValueError", "shape", "have at most %d columns", MAX_BIASES)) &&
             read_matrix(batch.edits.bias_values, values, slots, ids.size(1), "that of {bias_ids.name}");
    }
    if (args.bias_starts.dims() == 0) return args.bias_starts.refuse("ValueError", "shape", "have one dimension");
    if (ids.dims() != 1) return ids.refuse("ValueError", "shape", "have one dimension with {bias_starts.name}");
    if (values.dims() != 1 || values.size(0) != ids.size(0))
      return values.refuse("ValueError", "shape", "have the shape of {bias_ids.name}, {bias_ids.shape}");
    batch.edits.bias_ids = matrix_of(ids), batch.edits.bias_values = matrix_of(values);
    return take(ids) && take(values);
  }

  template <class Args>
  bool read_penalties(const Args& args, Extent requests, Extent& slots) {
    Extent own = {"row"}, &extent = args.penalty_rows ? own : slots;
    EditTensors& edits = batch.edits;
    const i64 words = ceil_div(batch.columns, 32);
    const bool fit = read(edits.penalty_rows.values, args.penalty_rows, requests) &&
                     read_words(edits.counts, args.counts, extent, batch.columns, "a column for each token") &&
                     read_words(edits.prompt_mask, args.prompt_mask, extent, words, "a word for each 32 tokens") &&
                     read(batch.options[REPETITION], args.repetition, extent) &&
                     read(batch.options[FREQUENCY], args.frequency, extent) &&
                     read(batch.options[PRESENCE], args.presence, extent);
    edits.penalty_rows.count = extent.count;
    return fit;
  }
};

}  // namespace sampling
