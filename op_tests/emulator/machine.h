// A GPU on the host. Each thread is a fibre, and the lanes of a wave meet at every instruction that crosses them.
#pragma once

extern "C" {
#pragma GCC visibility push(default)

struct Grid {
  void (*kernel)(void* parameter);
  void* parameter;
  unsigned wave_size, blocks, threads, cluster;
  char *shared, *shared_end;  // where the kernel's shared variables lie
};

// Returns null, or the rule that the kernel broke.
const char* emulator_run(const Grid* grid);

struct Place {
  unsigned thread, block, threads, blocks, cluster;
};
extern Place emulator_place;  // of the thread that is running

// Waits for the other lanes of the wave, which must have come by the same calls. Returns every lane's word.
const int* emulator_meet(int word);
unsigned long long emulator_ballot(bool condition);

// A barrier, or either half of one. Whole waves reach it. Waves that have ended count as arrived.
enum Scope { BLOCK, CLUSTER, WAVE };
void emulator_barrier(Scope scope, bool arrives = true, bool waits = true);

// AMD's barriers order no memory themselves. Each must lie between a release and an acquire of its scope.
void emulator_fence(Scope scope, bool releases);
void emulator_bare_barrier(Scope scope);

// The same variable in another block of the cluster.
void* emulator_in_block(unsigned rank, const void* own);

// Ends the launch.
[[noreturn]] void emulator_fault(const char* rule);

#pragma GCC visibility pop
}

// A module lists its kernels.
struct Entry {
  const char* name;
  void (*kernel)(void* parameter);
  unsigned max_threads;
};
extern const Entry ENTRIES[];
