// The host side of a GPU router: check the call, pick a kernel by row count, launch.
#pragma once
#include "routing/call.h"

namespace routing {

// Kernels load runs of up to 16 bytes whose length divides E.
template <class Op>
bool is_packed(Rows rows, i64 step, Dtype dtype) {
  const int alignment = at_most(16, (Op::EXPERTS & -Op::EXPERTS) * size_of(dtype));
  return !rows.data || (step == size_of(dtype) && (reinterpret_cast<i64>(rows.data) | rows.stride) % alignment == 0);
}

template <class Op>
bool is_packed(const Batch& batch) {
  return is_packed<Op>(batch.logits, batch.logit_step, Op::LOGITS) &&
         is_packed<Op>({batch.bias, 0}, batch.bias_step, Op::BIAS);
}

// The first variant takes any layout, and the others are the table's.
template <class Op, class Args>
int route_on_gpu(const Args& args, const gpu::Variant* variants) {
  const Call<Op, Args> call(args, args.logits);
  const auto launch = [&](Batch& batch) {
    batch.packed = is_packed<Op>(batch);
    const gpu::Variant& variant = batch.packed ? gpu::variant_for(batch.rows, variants + 1) : variants[0];
    return variant.launch(call.device(), ceil_div(batch.rows, variant.threads / variant.lanes), batch);
  };
  return call.check(gpu::DEVICE_TYPE) && call.for_each_batch(launch) ? 0 : -1;
}

}  // namespace routing
