// Launches a kernel that selects, with a cluster for each row.
#pragma once
#include "common/gpu_launcher.h"
#include "common/selection/sizes.h"

namespace selection {

// A block ends soonest with many threads, so it gets its part of the GPU's. Where blocks queue, several small ones hide
// each other's waits, so they get only as many as spare them a third level.
inline int useful_threads(int share, int k, u64 blocks) {
  const int listed = k > MAX_PARENTS || share <= MIN_TILE ? share : k << chunk_shift(share);
  const int resident = ceil_power_of_two(MULTIPROCESSORS * MAX_THREADS / blocks + 1) / 2;
  const int needed = ceil_div(listed, PER_THREAD), wanted = at_most(resident, ceil_div(share, DIRECT_PER_THREAD));
  const int threads = needed < wanted ? wanted : needed;
  return ceil_power_of_two(threads < MIN_THREADS ? MIN_THREADS : threads);
}

// Only the device knows a row's length, so `columns` is the longest that one can be. The variant gives upper bounds.
template <class Job>
bool launch(gpu::Variant variant, int device, u32 rows, int columns, int k, Job& job) {
  if (columns <= MIN_TILE) variant.cluster = 1;
  // Half a tile is worth a cluster's barriers only while most of the GPU is idle.
  const auto least_share = [&] { return u64(rows) * variant.cluster > RESIDENT_BLOCKS / 4 ? MIN_TILE : MIN_TILE / 2; };
  while (variant.cluster > 1 && columns <= int(variant.cluster) / 2 * least_share()) variant.cluster /= 2;
  const int share = ceil_div(columns, variant.cluster), short_row = at_most(columns, MIN_TILE);  // for one block
  const int useful = useful_threads(share < short_row ? short_row : share, k, u64(rows) * variant.cluster);
  variant.threads = at_most(variant.threads, useful);
  variant = variant.fitted_to(device);
  return variant.launch(device, rows * variant.cluster, job);
}

}  // namespace selection
