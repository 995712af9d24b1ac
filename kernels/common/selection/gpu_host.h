// Launches a kernel that calls selection::select, with a cluster for each row.
#pragma once
#include "common/gpu_launcher.h"
#include "common/selection/sizes.h"

namespace selection {

// Only the device knows a row's length, so `columns` is the longest that one can be.
template <class Job>
bool launch(gpu::Variant variant, int device, u32 rows, int columns, Job& job) {
  constexpr int MIN_COLUMNS_PER_BLOCK = 2048;  // fewer are not worth a cluster's barriers
  variant.threads = THREADS;
  if (columns <= TILE) variant.cluster = 1;
  while (variant.cluster > 1 && columns < int(variant.cluster) * MIN_COLUMNS_PER_BLOCK) variant.cluster /= 2;
  variant = variant.fitted_to(device);
  return variant.launch(device, rows * variant.cluster, job);
}

}  // namespace selection
