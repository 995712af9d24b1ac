// Checks the arguments of moe_align, for every backend. Python has checked the numbers, and has made the ids and the
// map contiguous.
#pragma once
#include "common/leading_dims.h"
#include "experts/batch.h"

namespace experts {

inline bool check_map(const Tensor& map, i64 experts, const Tensor& input) {
  return map.check_id_dtype() && map.check_memory(input) &&
         ((map.dims() == 1 && map.size(0) == experts) ||
          map.refuse("ValueError", "shape", "have shape [%lld], an id for each expert", experts));
}

inline int* integers(const Tensor& tensor) { return reinterpret_cast<int*>(tensor.data()); }

// How many blocks the worst ids would fill.
inline i64 most_blocks(i64 positions, i64 experts, i64 block_size) {
  return (positions + (positions < experts ? positions : experts) * (block_size - 1)) / block_size;
}

// A contiguous output that overlaps none of the call's other tensors.
inline bool check_list(const Tensor& output, i64 length, bool or_longer, std::initializer_list<const Tensor*> tensors) {
  const i64 elements = output.elements();
  if (or_longer && (elements < length || elements >= 1ll << 31))
    return output.refuse("ValueError", "shape", "have from %lld to 2^31 - 1 elements", length);
  if (!or_longer && elements != length) return output.refuse("ValueError", "shape", "have shape [%lld]", length);
  if (elements == 0) return true;
  if (!output.is_contiguous()) return output.refuse("ValueError", "strides", "be contiguous");
  for (const Tensor* other : tensors)
    if (!output.check_apart_from(*other)) return false;
  return true;
}

// Args has the arguments of the three lists, as route_and_align's does too. Its `weights`, such as those of a router
// that has yet to run, must overlap no output.
template <class Args>
class AlignCall {
 protected:
  const Args& args;
  const Tensor &ids = args.ids, &map = args.expert_map, &kept = args.kept;
  const Tensor &sorted = args.sorted_ids, &block_experts = args.block_experts, &padded_total = args.padded_total;
  const i64 experts = args.num_experts, block_size = args.block_size, positions = ids.elements();

 public:
  explicit AlignCall(const Args& args) : args(args) {}

  int device() const { return ids.device(); }

  bool check(DLDeviceType device_type) const {
    if (ids.view->device.device_type != device_type) return fail("RuntimeError", "this module is for another device");
    const i64 blocks = most_blocks(positions, experts, block_size);
    return ids.check_id_dtype() && ids.check_memory(ids) && (!map || check_map(map, experts, ids)) &&
           check_output(sorted, blocks * block_size, true) && check_output(block_experts, blocks, true) &&
           check_output(padded_total, 1, false) && (!kept || check_output(kept, positions, false));
  }

  Alignment alignment() const {
    Alignment job = {ids.data(), integers(sorted), integers(block_experts), integers(padded_total), integers(kept)};
    job.experts = {map.data(), int(experts), map.is_wide()};
    job.positions = positions;
    job.block_size = block_size;
    job.sorted_length = sorted.elements();
    job.blocks = block_experts.elements();
    job.wide_ids = ids.is_wide();
    return job;
  }

 protected:
  bool check_output(const Tensor& output, i64 length, bool or_longer) const {
    if (!output.check_dtype(output.holds(kDLInt, 32), "torch.int32") || !output.check_memory(ids)) return false;
    return check_list(output, length, or_longer,
                      {&ids, &map, &sorted, &block_experts, &padded_total, &kept, &args.weights});
  }
};

// With the further outputs that only moe_align has.
template <class Args>
class FullAlignCall : public AlignCall<Args> {
  using Lists = AlignCall<Args>;
  const Tensor &places, &expert_starts, &block_counts;

 public:
  explicit FullAlignCall(const Args& args)
      : Lists(args), places(args.places), expert_starts(args.expert_starts), block_counts(args.block_counts) {}

  bool check(DLDeviceType device_type) const {
    return Lists::check(device_type) && check_further(places, Lists::positions) &&
           check_further(expert_starts, Lists::experts + 1) &&
           check_further(block_counts, Lists::block_experts.elements());
  }

  FullAlignment alignment() const {
    return {Lists::alignment(), integers(places), integers(expert_starts), integers(block_counts)};
  }

 private:
  bool check_further(const Tensor& output, i64 length) const {
    return !output || (Lists::check_output(output, length, false) && output.check_apart_from(places) &&
                       output.check_apart_from(expert_starts));
  }
};

}  // namespace experts
