// Stands in for a backend's launcher: kernels run on the emulator, over the CPU's tensors.
#pragma once
#include "common/gpu_launcher.h"
#include "machine.h"

// A module's only variables that start at zero are its kernels' shared ones.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

namespace gpu {

constexpr DLDeviceType DEVICE_TYPE = kDLCPU;

struct Kernel {
  const char* name;
};

inline u32 largest_cluster(Kernel&, Launch launch) { return launch.cluster; }

inline bool start(Kernel& kernel, Launch launch) {
  if (u64(launch.blocks) * launch.threads > 1 << 20) return fail("RuntimeError", "too large a grid to emulate");
  const Entry* entry = ENTRIES;
  while (__builtin_strcmp(entry->name, kernel.name)) entry++;
  if (launch.threads > entry->max_threads) return fail("RuntimeError", "a block exceeds its kernel's launch bounds");
  const Grid grid = {entry->kernel, launch.parameter, WAVE_SIZE, launch.blocks, launch.threads, launch.cluster,
                     __bss_start,   _end};
  const char* broken = emulator_run(&grid);
  return !broken || fail("RuntimeError", "%s", broken);
}

}  // namespace gpu
