// Checks the arguments of a routing call and cuts it into batches of evenly spaced rows, for every backend.
#pragma once
#include "common/leading_dims.h"
#include "routing/batch.h"

namespace routing {

// Args has route's arguments. The fused operators' have them too.
template <class Op, class Args>
class Call {
  enum { LOGITS, WEIGHTS, IDS, SOURCES, PADDING, TOKEN_IDS, OPERANDS };

  const Args& args;
  const Tensor& logits;
  const Tensor &weights = args.weights, &ids = args.ids, &sources = args.sources, &padding = args.padding;
  const Tensor &bias = args.bias, &num_valid = args.num_valid;
  const Tensor &hash_table = args.hash_table, &token_ids = args.token_ids;
  const Tensor &replicas = args.replicas, &counts = args.counts, &load = args.load, &record = args.record;
  const LeadingDims leading{logits};
  const i64 tokens = leading.rows;

 public:
  // `gate` passes its hidden rows in place of the logits.
  Call(const Args& args, const Tensor& logits) : args(args), logits(logits) {}

  int device() const { return logits.device(); }

  bool check(DLDeviceType device_type, Dtype dtype = Op::LOGITS, i64 columns = Op::EXPERTS + Op::SHARED_LOGITS) const {
    // Python chose this module by these properties; getting them wrong would be a wild read.
    if (logits.view->device.device_type != device_type || !logits.holds(dtype) ||
        logits.size(logits.dims() - 1) != columns || Op::HASHED != (hash_table && token_ids) ||
        Op::PLACED != (replicas && counts) || Op::COUNTED != bool(num_valid) ||
        bool(bias) != (Op::BIAS != Dtype::none) || (bias && !bias.holds(Op::BIAS)))
      return fail("RuntimeError", "this module was built for other logits, another bias or another kind of routing");
    return logits.check_memory(logits) &&
           weights.check_dtype(weights.holds(Dtype::float32), "torch.float32") &&
           check_output(weights, Op::K + Op::SHARED) && ids.check_id_dtype() &&
           check_output(ids, Op::K + Op::SHARED_IDS) && (!sources || check_sources()) &&
           (!padding || check_padding()) && (!bias || check_bias()) && (!num_valid || check_num_valid()) &&
           (!Op::HASHED || check_hashing()) && (!Op::PLACED || check_placement());
  }

  template <class Run>
  bool for_each_batch(Run run) const {
    const Operand operands[] = {{&logits, 1}, {&weights, 1}, {&ids, 1}, {&sources, 1}, {&padding, 0}, {&token_ids, 0}};
    return leading.for_each_range(operands, [&](const RowRange<OPERANDS>& range) {
      Batch batch = make_batch(range);
      return run(batch);
    });
  }

  // Whether there are rows, and one batch holds them all. If so, this is it.
  bool is_one_batch(Batch& whole) const {
    return tokens > 0 && for_each_batch([&](const Batch& batch) { return (whole = batch).rows == tokens; });
  }

  bool check_apart_from_all(const Tensor& output) const {
    for (auto* other : {&logits, &weights, &ids, &sources, &padding, &bias, &num_valid, &hash_table, &token_ids})
      if (!output.check_apart_from(*other)) return false;
    if constexpr (Op::PLACED) {
      for (auto* other : {&replicas, &counts, &load, &record})
        if (!output.check_apart_from(*other)) return false;
    }
    return true;
  }

  bool check_outputs_apart_from(const Tensor& input) const {
    return weights.check_apart_from(input) && ids.check_apart_from(input) && load.check_apart_from(input);
  }

 private:
  bool check_output(const Tensor& output, int columns) const {
    return leading.check_rows(output, columns) &&
           (tokens == 0 || (check_apart_from_all(output) && output.check_writable_rows()));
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

  bool check_num_valid() const {
    return num_valid.check_dtype(num_valid.holds(kDLInt, 32) || num_valid.holds(kDLInt, 64),
                                 "torch.int32 or torch.int64") &&
           check_single(num_valid);
  }

  bool check_hashing() const {
    return hash_table.check_id_dtype() && hash_table.check_memory(logits) &&
           ((hash_table.dims() == 2 && hash_table.size(1) == Op::K) ||
            hash_table.refuse("ValueError", "shape", "have shape [V, %d], a row of k experts for each token", Op::K)) &&
           (hash_table.size(0) <= 1ll << 31 || hash_table.refuse("ValueError", "shape", "have at most 2^31 rows")) &&
           token_ids.check_id_dtype() && leading.check_one_per_row(token_ids, "token");
  }

  bool check_placement() const {
    constexpr int E = Op::EXPERTS;
    const bool is_table = replicas.dims() == 2 && replicas.size(0) == E && u64(replicas.size(1) - 1) < 65536;
    return replicas.check_id_dtype() && replicas.check_memory(logits) &&
           (is_table || replicas.refuse("ValueError", "shape", "have shape [%d, R], with R from 1 to 65536", E)) &&
           check_integers(counts, E, "count for each expert") && (!load || check_load());
  }

  bool check_load() const {
    return check_integers(load, args.num_physical, "count for each physical expert") && check_apart_from_all(load) &&
           (!load.overlaps_itself() || load.refuse("ValueError", "strides", "have elements that do not overlap")) &&
           (!record || (record.check_dtype(record.holds(kDLBool, 8), "torch.bool") && check_single(record)));
  }

  bool check_integers(const Tensor& tensor, i64 length, const char* each) const {
    return tensor.check_id_dtype() && tensor.check_memory(logits) &&
           ((tensor.dims() == 1 && tensor.size(0) == length) ||
            tensor.refuse("ValueError", "shape", "have shape [%lld], a %s", length, each));
  }

  bool check_single(const Tensor& tensor) const {
    return (tensor.elements() == 1 || tensor.refuse("ValueError", "shape", "have one element")) &&
           tensor.check_memory(logits);
  }

  Batch make_batch(const RowRange<OPERANDS>& range) const {
    Batch batch = {};
    batch.logits = range.operands[LOGITS];
    batch.weights = range.operands[WEIGHTS];
    batch.ids = range.operands[IDS];
    batch.sources = range.operands[SOURCES];
    batch.padding = range.operands[PADDING];
    batch.bias = bias.data();
    batch.num_valid = num_valid.data();
    batch.logit_step = logits.step();
    batch.bias_step = bias ? bias.step() : 0;
    batch.rows = range.rows;
    batch.first_token = range.first;
    batch.token_step = range.step;
    batch.tokens = tokens;
    batch.scale = args.scale;
    batch.wide_ids = ids.is_wide();
    batch.wide_num_valid = num_valid.is_wide();
    batch.zero_padded_weights = args.zero_padded_weights;
    batch.shared_weight = args.shared_weight;
    if constexpr (Op::CAPPED) batch.cap = args.softcap, batch.inverse_cap = 1 / batch.cap;
    if constexpr (Op::HASHED) {
      batch.hash = {range.operands[TOKEN_IDS], {hash_table.data(), hash_table.byte_stride(0)}, hash_table.step(),
                    u32(hash_table.size(0)), token_ids.is_wide(), hash_table.is_wide()};
    }
    if constexpr (Op::PLACED) {
      const auto rows = [](const Tensor& tensor) { return Rows{tensor.data(), tensor ? tensor.byte_stride(0) : 0}; };
      batch.placement = {rows(replicas), rows(counts), rows(load), record.data(), replicas.step(),
                         u32(replicas.size(1)), u32(args.num_physical), replicas.is_wide(), counts.is_wide(),
                         load.is_wide()};
    }
    return batch;
  }
};

}  // namespace routing
