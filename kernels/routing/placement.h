// Expert-parallel load balancing, for every backend: from a pick to one of its replicas, and the count of their loads.
#pragma once
#include "routing/batch.h"

namespace routing {

// The physical expert that serves a row's pick, or -1.
template <class Op>
INLINE int place(const Batch& batch, u32 row, int pick) {
  if constexpr (!Op::PLACED) return pick;
  const Placement& table = batch.placement;
  const bool exists = u32(pick) < Op::EXPERTS;
  const u32 expert = exists ? pick : 0;
  const u64 token = batch.token(row);
  const auto replica = [&](u32 slot) {
    return load_id(table.replicas[expert] + slot * table.replica_step, table.wide_replicas, table.num_physical);
  };
  // Most experts have one or two replicas, whose loads need not wait for the count's.
  const int count = load_id(table.counts[expert], table.wide_counts, table.max_replicas + 1);
  const int first = replica(0), of_two = replica(token & (table.max_replicas > 1));
  int placed = count == 1 ? first : of_two;
  if (count > 2) placed = replica(token % u32(count));
  return (exists & (count > 0)) ? placed : -1;
}

// Apart from its use, so that a GPU need not wait for it.
template <class Op>
INLINE u32 load_record_flag(const Batch& batch) {
  return Op::PLACED && batch.placement.record ? *reinterpret_cast<const unsigned char*>(batch.placement.record) : 1;
}

template <class Op>
INLINE void add_to_load(const Batch& batch, int placed, bool padded, u32 record_flag) {
  const Placement& table = batch.placement;
  if (!Op::PLACED || (!table.load.data | (placed < 0) | padded | !record_flag)) return;
  if (table.wide_load) atomicAdd(reinterpret_cast<u64*>(table.load[placed]), 1);
  else atomicAdd(reinterpret_cast<u32*>(table.load[placed]), 1);
}

template <class Op>
INLINE int first_shared_id(const Batch& batch) { return Op::PLACED ? batch.placement.num_physical : Op::EXPERTS; }

}  // namespace routing
