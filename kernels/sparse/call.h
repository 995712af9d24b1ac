// Checks the tensors of ragged_topk as RaggedArgs.check does, and cuts the call into jobs, for every backend.
// Python has checked the numbers, the shape of the scores, and which tensors go together.
#pragma once
#include "common/leading_dims.h"
#include "sparse/job.h"

namespace sparse {

inline bool check_integers(const Tensor& tensor) {
  return tensor.check_dtype(tensor.holds(kDLInt, 32) || tensor.holds(kDLInt, 64), "torch.int32 or torch.int64");
}

template <class Args>
bool check(const Args& args, const LeadingDims& leading) {
  const Tensor &scores = args.scores, &out = args.out, &table = args.page_table;
  if (!scores.check_memory(scores)) return false;
  for (const Tensor* each : {&args.lengths, &args.starts, &args.ends, &args.offsets, &args.table_rows})
    if (*each && !(check_integers(*each) && leading.check_one_per_row(*each, "value"))) return false;
  if (table && !(check_integers(table) && table.check_memory(scores) &&
                 (table.dims() == 2 || table.refuse("ValueError", "shape", "have two dimensions"))))
    return false;
  if (!out.check_dtype(out.holds(kDLInt, 32), "torch.int32") || !leading.check_rows(out, args.k)) return false;
  for (const Tensor* each : {&scores, &args.lengths, &args.starts, &args.ends, &args.offsets, &table, &args.table_rows})
    if (!out.check_apart_from(*each)) return false;
  return leading.rows == 0 || out.check_writable_rows();
}

// Calls run(job, rows) until it fails.
template <Dtype DTYPE, class Args, class Run>
int for_each_job(const Args& args, DLDeviceType device_type, Run run) {
  const Tensor &scores = args.scores, &table = args.page_table, &bounds = args.lengths ? args.lengths : args.ends;
  if (scores.view->device.device_type != device_type || !scores.holds(DTYPE))
    return fail("RuntimeError", "this module was built for other scores"), -1;
  const LeadingDims leading(scores);
  if (!check(args, leading)) return -1;

  Job job = {};
  job.step = scores.step(), job.columns = scores.size(1), job.k = args.k;
  job.bounds_are_ends = !args.lengths, job.is_paged = bool(table);
  if (table && table.elements()) {
    const auto up_to = [](i64 limit, i64 size) { return u32(size < limit ? size : limit); };
    const u32 pages = LARGEST_INT / args.page_size + 1;
    job.table = {{{table.data(), table.byte_stride(0)}, table.is_wide()}, table.step(),
                 up_to(LARGEST_INT, table.size(0)), up_to(pages, table.size(1)), pages, Divisor::of(args.page_size)};
  }
  const Operand operands[] = {{&scores, 1}, {&args.out, 1},     {&args.starts, 0},
                              {&bounds, 0}, {&args.offsets, 0}, {&args.table_rows, 0}};
  const auto run_range = [&](const RowRange<2 + NUMBERS>& range) {
    job.scores = range.operands[0], job.out = range.operands[1], job.first_row = range.first;
    for (int i = 0; i < NUMBERS; i++) job.numbers[i] = {range.operands[2 + i], operands[2 + i].tensor->is_wide()};
    return run(job, range.rows);
  };
  return leading.for_each_range(operands, run_range) ? 0 : -1;
}

}  // namespace sparse
