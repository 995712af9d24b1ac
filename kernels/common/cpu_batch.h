// Shares rows out among a CPU's threads.
#pragma once
#include <stdlib.h>

#include "common/cpu_simd.h"
#include "common/cpu_threads.h"
#include "common/ffi.h"

// Calls work(row, memory) for each row of about `values` values. Each thread has `bytes` of memory, in whole vectors.
template <class Work>
bool for_each_row(int threads, int rows, int values, i64 bytes, const Work& work) {
  const int task_rows = (VALUES_PER_TASK - 1) / values + 1, tasks = ceil_div(rows, task_rows);
  const int workers = at_most(threads, tasks);
  char* memory = static_cast<char*>(aligned_alloc(sizeof(Floats), workers * bytes));
  if (!memory) return fail("MemoryError", "no memory for %d threads' %lld bytes", workers, bytes);
  parallel_for(workers, tasks, [&](int worker, int task) {
    for (int row = task * task_rows; row < at_most(rows, (task + 1) * task_rows); row++)
      work(row, memory + worker * bytes);
  });
  free(memory);
  return true;
}
