// Checks the arguments of a sampling operator and cuts it into batches of evenly spaced rows, for every backend.
#pragma once
#include "common/leading_dims.h"
#include "sampling/call_options.h"

namespace sampling {

template <Operator OPERATOR, Dtype DTYPE, bool EDITS, class Args>
class Call {
  static constexpr bool IS_DRAW = OPERATOR == Operator::sample || OPERATOR == Operator::verify;
  const Args& args;
  const Tensor &logits = args.logits, &values = args.values, &ids = args.ids;
  const Tensor none{"", {}};
  const LeadingDims leading{logits};
  Batch batch = {};
  OptionReader reader{logits, batch};
  Extent requests = {"row", &logits, leading.rows};

 public:
  explicit Call(const Args& args) : args(args) {}

  int device() const { return logits.device(); }

  // Python has checked the numbers, and the number of columns.
  bool check(DLDeviceType device_type) {
    if (logits.view->device.device_type != device_type || !logits.holds(DTYPE))
      return fail("RuntimeError", "this module was built for other logits");
    batch.columns = logits.size(logits.dims() - 1), batch.logit_step = logits.step();
    return logits.check_memory(logits) && read_inputs() && check_outputs() && check_writable(values) &&
           check_writable(ids) && check_writable(ranks());
  }

  template <class Run>
  bool for_each_batch(Run run) {
    if constexpr (OPERATOR == Operator::verify) return for_each_batch_of_requests(run);
    const Operand operands[] = {{&logits, 1}, {&values, !IS_DRAW}, {&ids, !IS_DRAW}, {&ranks(), 0}};
    return leading.for_each_range(operands, [&](const RowRange<4>& range) {
      const auto output = [&](int operand) {
        const auto [tensor, own_dims] = operands[operand];
        const i64 step = *tensor && own_dims ? tensor->step() : 0;
        return Matrix{range.operands[operand].data, range.operands[operand].stride, step, 0, tensor->is_wide()};
      };
      batch.logits = range.operands[0], batch.values = output(1), batch.ids = output(2), batch.ranks = output(3);
      batch.first_row = range.first, batch.row_step = range.step, batch.rows = range.rows;
      return run(batch);
    });
  }

 private:
  const Tensor& ranks() const {
    if constexpr (OPERATOR == Operator::token_logprobs) return args.ranks;
    else return none;
  }

  bool read_inputs() {
    if constexpr (OPERATOR == Operator::topk) {
      batch.options[TOP_K].number = args.top_k, batch.negate = args.negate;
      return true;
    } else if constexpr (OPERATOR == Operator::token_logprobs) {
      batch.options[TOP_K].number = args.top_k;
      return reader.read(batch.options[TOKEN], args.tokens, requests) &&
             reader.read(batch.options[TEMPERATURE], args.temperature, requests);
    } else {
      const Extent rows = requests;
      if constexpr (OPERATOR == Operator::verify)
        if (!read_drafts()) return false;
      return reader.read_all<EDITS>(args, requests, rows);
    }
  }

  static bool check_shape(const Tensor& tensor, std::initializer_list<i64> shape, const char* meaning) {
    bool fits = tensor.dims() == int(shape.size());
    for (int dim = 0; fits && dim < tensor.dims(); dim++) fits = tensor.size(dim) == shape.begin()[dim];
    if (fits) return true;
    char sizes[80];
    int length = 0;
    for (const i64 size : shape) length += snprintf(sizes + length, sizeof sizes - length, ", %lld", size);
    return tensor.refuse("ValueError", "shape", "have shape [%s], %s", sizes + 2, meaning);
  }

  // Python has checked the ranks of the logits and of `row_starts`, but a graph may be given others.
  bool read_drafts() {
    const Tensor &tokens = args.draft_tokens, &probs = args.draft_probs, &starts = args.row_starts;
    Drafts& drafts = batch.drafts;
    const i64 count = drafts.count = args.max_drafts;
    if (!reader.check_integers(tokens) || !reader.take(tokens)) return false;
    if (starts) {
      Extent bounds = {"request"};
      if (!check_shape(logits, {leading.rows, batch.columns}, "with {row_starts.name}") ||
          !check_shape(starts, {starts.elements() + !starts.elements()}, "one more than the requests") ||
          !check_shape(tokens, {leading.rows}, "a token for each row of {logits.name} {logits.shape}") ||
          !reader.read(drafts.starts, starts, bounds))
        return false;
      requests = {"request", &starts, starts.size(0) - 1};
      drafts.flat_rows = leading.rows, drafts.logit_stride = logits.byte_stride(0);
      drafts.has_own_offsets = args.offset.tensor && args.offset.tensor.dims() > 0;
      batch.logits = {logits.data(), 0};
    } else {
      requests = {"request", &logits, logits.size(0)};
      if (!check_shape(logits, {requests.count, count + 1, batch.columns}, "a row more than the drafts") ||
          !check_shape(tokens, {requests.count, count}, "the drafts for {logits.name} {logits.shape}"))
        return false;
      drafts.logit_stride = logits.byte_stride(1);
      batch.logits = {logits.data(), logits.byte_stride(0)};
    }
    drafts.tokens = matrix_of(tokens);
    if (!probs) return true;
    if (!probs.check_dtype(probs.holds(Dtype::float32), "torch.float32") || !reader.take(probs) ||
        !check_shape(probs, {requests.count, count, batch.columns}, "a row for each of {draft_tokens.name}"))
      return false;
    drafts.probs = matrix_of(probs), drafts.prob_stride = probs.byte_stride(1);
    drafts.has_probs = true;
    return true;
  }

  static bool check_int64(const Tensor& tensor) { return tensor.check_dtype(tensor.holds(kDLInt, 64), "torch.int64"); }

  bool check_values_dtype() const {
    if (OPERATOR == Operator::verify) return values.check_dtype(values.holds(kDLInt, 32), "torch.int32");
    if (OPERATOR != Operator::topk && OPERATOR != Operator::mask_logits)
      return values.check_dtype(values.holds(Dtype::float32), "torch.float32");
    return values.holds(DTYPE) ||
           values.refuse("TypeError", "dtype", "have the dtype of {logits.name}, {logits.dtype}");
  }

  bool check_outputs() const {
    if (OPERATOR == Operator::sample) {
      return reader.check_integers(ids) && leading.check_one_per_row(ids, "token") &&
             (!values || (check_values_dtype() && leading.check_one_per_row(values, "value")));
    }
    if (!check_values_dtype()) return false;
    if (OPERATOR == Operator::verify) {
      return reader.check_integers(ids) && ids.check_memory(logits) && values.check_memory(logits) &&
             check_shape(ids, {requests.count, batch.drafts.count + 1}, "a token more than each request's drafts") &&
             check_shape(values, {requests.count}, "a count for each request");
    }
    if (!ids) return leading.check_rows(values, batch.columns);
    const i64 columns = batch.options[TOP_K].number + (OPERATOR == Operator::token_logprobs);
    return leading.check_rows(values, columns) && check_int64(ids) && leading.check_rows(ids, columns) &&
           (!ranks() || (check_int64(ranks()) && leading.check_one_per_row(ranks(), "rank")));
  }

  bool writes_in_place() const {
    if (ids || values.data() != logits.data() || values.dims() != logits.dims() || !values.holds(DTYPE)) return false;
    for (int dim = 0; dim < logits.dims(); dim++)
      if (logits.size(dim) > 1 && values.byte_stride(dim) != logits.byte_stride(dim)) return false;
    return true;
  }

  bool check_writable(const Tensor& output) const {
    if (!output || requests.count == 0) return true;
    return reader.check_apart(output) && (writes_in_place() || output.check_apart_from(logits)) &&
           output.check_apart_from(ids) && output.check_apart_from(ranks()) &&
           (!output.overlaps_itself() || output.refuse("ValueError", "strides", "have elements that do not overlap"));
  }

  template <class Run>
  bool for_each_batch_of_requests(Run run) {
    constexpr i64 MAX_ROWS = 1 << 21;  // as for_each_range allows on every backend
    const i64 rows_each = batch.drafts.count + 1, at_once = MAX_ROWS / rows_each;
    for (i64 first = 0; first < requests.count; first += at_once) {
      batch.ids = matrix_of(ids), batch.ids.data = batch.ids.at(first);
      batch.values = {values.data() + first * values.step(), values.step()};
      const i64 left = requests.count - first;
      batch.first_row = first, batch.rows = (left < at_once ? left : at_once) * rows_each;
      if (!run(batch)) return false;
    }
    return true;
  }
};

}  // namespace sampling
