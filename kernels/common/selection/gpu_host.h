// Launches a kernel that selects, with a cluster for each row.
#pragma once
#include "common/gpu_launcher.h"
#include "common/selection/sizes.h"

namespace selection {

// A block that has a multiprocessor to itself ends soonest with many threads. Where blocks queue, several small ones
// hide each other's waits, so they get only as many as spare them a third level.
inline int useful_threads(int share, int k, bool is_queued) {
  const int listed = k > MAX_PARENTS || share <= MIN_TILE ? share : k << chunk_shift(share);
  const int threads = is_queued ? ceil_div(listed, PER_THREAD) : ceil_div(share, DIRECT_PER_THREAD);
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
  const bool is_queued = u64(rows) * variant.cluster > RESIDENT_BLOCKS;
  variant.threads = at_most(variant.threads, useful_threads(share < short_row ? short_row : share, k, is_queued));
  variant = variant.fitted_to(device);
  return variant.launch(device, rows * variant.cluster, job);
}

}  // namespace selection
