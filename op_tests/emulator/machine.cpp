// Between two meetings the lanes run one after another, and a wave runs on until a barrier stops it. Odd blocks take
// their lanes and waves backwards, and odd clusters their blocks. So a missing barrier shows as a wrong result.
#include <stdint.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>

#include "machine.h"

Place emulator_place;

// Leaves one stack for another, on x86-64. swapcontext would make a system call, and take ten times as long.
extern "C" void switch_stacks(void** own, void* other);
asm(R"(.text; .hidden switch_stacks; switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret)");

namespace {

constexpr unsigned MAX_LANES = 64, MAX_THREADS = 1024, MAX_WAVES = 32, MAX_BLOCKS = 16, MAX_SHARED = 3 * (48 << 10);
constexpr size_t STACK_BYTES = (128 << 10) + 320;  // an even step would put all stacks in one set of the cache
constexpr char GARBAGE = 0xa5;

struct Wave {
  void* stacks[MAX_LANES];  // in the order in which the lanes run
  int words[2][MAX_LANES];  // the first lanes bring their next word before the last have read this one
  unsigned long long votes, ballot;
  unsigned meetings, arrivals[2];
  int awaited;  // a Scope, or -1
  bool ended;
};

Grid grid;

struct Block {
  Wave waves[MAX_WAVES];
  alignas(64) char memory[MAX_SHARED + 64];
  char* shared() { return memory + uintptr_t(grid.shared) % 64; }  // while another block runs, aligned alike
} blocks[MAX_BLOCKS];

void* scheduler;
const char* fault;
unsigned waves, rank;
Wave* wave;
unsigned turn;  // how many of its lanes have run since the wave last met
int released, unacquired;  // the Scopes of the running lane's fences, or -1

unsigned in_order(unsigned i, unsigned count, unsigned number) { return number % 2 ? count - 1 - i : i; }
unsigned lane() { return emulator_place.thread & (grid.wave_size - 1); }

void* take_turn(unsigned next) {
  turn = next;
  emulator_place.thread += in_order(turn, grid.wave_size, emulator_place.block) - lane();
  return wave->stacks[turn];
}

// Each lane stops here, and the last one calls complete(), which says whether the wave can go on.
template <class Complete>
void gather(Complete complete) {
  // The calls that led here. Kernels are compiled with frame pointers, and so that no code is duplicated.
  uintptr_t path = 0;
  for (void** frame = static_cast<void**>(__builtin_frame_address(0)); frame; frame = static_cast<void**>(*frame))
    path = path * 1000003 + uintptr_t(frame[1]);
  static uintptr_t path_of_first;
  if (turn == 0) path_of_first = path;
  if (path != path_of_first) emulator_fault("the lanes of a wave did not make a call together");
  if (unacquired >= 0) emulator_fault("a barrier lacks its fence");
  released = -1;
  void** own = &wave->stacks[turn];
  switch_stacks(own, turn + 1 < grid.wave_size ? take_turn(turn + 1) : complete() ? take_turn(0) : scheduler);
}

void run_thread() {
  grid.kernel(grid.parameter);
  gather([] { return wave->ended = true, false; });
}

// As if run_thread were about to be called, with no frame above it.
void* new_stack(unsigned thread) {
  static char* memory = static_cast<char*>(mmap(nullptr, MAX_BLOCKS * MAX_THREADS * STACK_BYTES,
                                                PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                                                -1, 0));
  void** stack = reinterpret_cast<void**>(memory + (thread + 1) * STACK_BYTES) - 8;
  stack[5] = stack[7] = nullptr, stack[6] = reinterpret_cast<void*>(run_thread);
  return stack;
}

// Not memcpy, which AddressSanitizer would stop at the gaps between the variables.
void copy_shared(char* __restrict to, const char* __restrict from) {
  for (long i = 0, size = grid.shared_end - grid.shared; i < size; i++) to[i] = from[i];
}

bool has_ended(const Block& block) {
  return std::all_of(block.waves, block.waves + waves, [](const Wave& wave) { return wave.ended; });
}

bool can_run(const Wave& own) {
  if (own.ended || own.awaited < 0) return !own.ended;
  for (unsigned block = 0; block < grid.cluster; block++) {
    for (unsigned i = 0; i < waves && (own.awaited == CLUSTER || block == rank); i++) {
      const Wave& other = blocks[block].waves[i];
      if (!other.ended && other.arrivals[own.awaited] < own.arrivals[own.awaited]) return false;
    }
  }
  return true;
}

// Gives each wave of the block a turn, if it can run. Returns whether any could.
bool run_waves() {
  bool moved = false;
  for (unsigned i = 0; i < waves && !fault; i++) {
    const unsigned index = in_order(i, waves, emulator_place.block);
    wave = &blocks[rank].waves[index];
    if (!can_run(*wave)) continue;
    wave->awaited = -1;
    emulator_place.thread = index * grid.wave_size;
    switch_stacks(&scheduler, take_turn(0));
    moved = true;
  }
  return moved;
}

void run_cluster(unsigned number) {
  for (unsigned block = 0, thread = 0; block < grid.cluster; block++) {
    std::fill_n(blocks[block].shared(), grid.shared_end - grid.shared, GARBAGE);
    for (unsigned i = 0; i < waves; i++) {
      Wave& wave = blocks[block].waves[i] = {};
      wave.awaited = -1;
      std::generate_n(wave.stacks, grid.wave_size, [&] { return new_stack(thread++); });
    }
  }
  while (!fault && !std::all_of(blocks, blocks + grid.cluster, has_ended)) {
    bool moved = false;
    for (unsigned i = 0; i < grid.cluster; i++) {
      rank = in_order(i, grid.cluster, number);
      emulator_place.block = number * grid.cluster + rank;
      copy_shared(grid.shared, blocks[rank].shared());
      while (run_waves()) moved = true;
      copy_shared(blocks[rank].shared(), grid.shared);
    }
    if (!moved && !fault) fault = "the waves wait at different barriers";
  }
}

}  // namespace

const char* emulator_run(const Grid* launched) {
  static std::mutex one_gpu;
  const std::lock_guard lock(one_gpu);
  grid = *launched;
  waves = grid.threads / grid.wave_size;
  if (grid.threads % grid.wave_size || grid.threads > MAX_THREADS) return "a block is whole waves, up to 1024 threads";
  if (grid.blocks % grid.cluster || grid.cluster > MAX_BLOCKS) return "a grid is whole clusters, of up to 16 blocks";
  if (grid.shared_end - grid.shared > MAX_SHARED) return "a module has shared memory for three kernels";
  emulator_place = {0, 0, grid.threads, grid.blocks, grid.cluster};
  fault = nullptr, released = unacquired = -1;
  for (unsigned number = 0; number < grid.blocks / grid.cluster && !fault; number++) run_cluster(number);
  return fault;
}

const int* emulator_meet(int word) {
  int* words = wave->words[wave->meetings % 2];
  words[lane()] = word;
  gather([] { return wave->meetings++, true; });
  return words;
}

unsigned long long emulator_ballot(bool condition) {
  wave->votes |= 1ull * condition << lane();
  gather([] { return wave->ballot = wave->votes, wave->votes = 0, true; });
  return wave->ballot;
}

void emulator_barrier(Scope scope, bool arrives, bool waits) {
  gather([=] { return wave->arrivals[scope] += arrives, wave->awaited = waits ? scope : -1, !waits; });
}

void emulator_fence(Scope scope, bool releases) {
  if (releases) released = scope;
  else if (unacquired == scope) unacquired = -1;
}

void emulator_bare_barrier(Scope scope) {
  if (released != scope) emulator_fault("a barrier lacks its fence");
  if (scope == WAVE) emulator_meet(0);
  else emulator_barrier(scope);
  unacquired = scope;
}

void* emulator_in_block(unsigned block, const void* own) {
  if (block >= grid.cluster) emulator_fault("a block outside the cluster was addressed");
  if (has_ended(blocks[block])) emulator_fault("the shared memory of a block that has ended was addressed");
  return (block == rank ? grid.shared : blocks[block].shared()) + (static_cast<const char*>(own) - grid.shared);
}

void emulator_fault(const char* rule) {
  fault = rule;
  switch_stacks(&wave->stacks[turn], scheduler);
  __builtin_unreachable();
}
