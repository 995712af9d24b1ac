// Launches a kernel that runs a Selection, with a cluster for each row.
#pragma once
#include "common/gpu_launcher.h"
#include "common/selection/sizes.h"

namespace selection {

// Only the device knows a row's length, so `columns` is the longest that one can be. The variant gives upper bounds.
template <class Job>
bool launch(gpu::Variant variant, int device, u32 rows, int columns, Job& job) {
  constexpr int MIN_COLUMNS_PER_BLOCK = 4096;  // fewer are not worth a cluster's barriers
  if (columns <= MIN_TILE) variant.cluster = 1;
  while (variant.cluster > 1 && columns < int(variant.cluster) * MIN_COLUMNS_PER_BLOCK) variant.cluster /= 2;
  const int useful = ceil_power_of_two(ceil_div(columns, variant.cluster * DIRECT_PER_THREAD));
  variant.threads = useful < MIN_THREADS ? MIN_THREADS : at_most(variant.threads, useful);
  variant = variant.fitted_to(device);
  return variant.launch(device, rows * variant.cluster, job);
}

}  // namespace selection
