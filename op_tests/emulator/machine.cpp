// Between two meetings the lanes run one after another, and a wave runs on until a barrier stops it. Odd blocks take
// their lanes and waves backwards, and odd clusters their blocks. So a missing barrier shows as a wrong result.
#include <stdint.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <mutex>

#include "machine.h"

Place emulator_place;

namespace {

constexpr unsigned MOST_LANES = 64, MOST_WAVES = 32, MOST_BLOCKS = 8, MOST_SHARED = 64 << 10;
constexpr unsigned STACK_BYTES = (128 << 10) + 320;  // an even step would put all stacks in one set of the cache
constexpr char GARBAGE = 0xa5;

struct Fibre {
  void* resume[5];
  bool started;
};

struct Wave {
  Fibre lanes[MOST_LANES];
  int words[2][MOST_LANES];  // the first lanes bring their next word before the last have read this one
  unsigned long long votes, ballot;
  unsigned meetings, arrivals[2];
  int awaited;  // a Scope, or -1
  bool ended;
};

struct Block {
  Wave waves[MOST_WAVES];
  alignas(64) char shared[MOST_SHARED + 64];  // while another block runs
} blocks[MOST_BLOCKS];

Grid grid;
Fibre scheduler;
const char* fault;
unsigned waves, rank, wave_index, turn;  // `turn` counts the lanes of the wave that have run since it last met
uintptr_t path_of_first;

unsigned in_order(unsigned i, unsigned count, unsigned backward) { return backward % 2 ? count - 1 - i : i; }
unsigned lane() { return in_order(turn, grid.wave_size, emulator_place.block); }
Wave& wave() { return blocks[rank].waves[wave_index]; }
char* saved(unsigned block) { return blocks[block].shared + uintptr_t(grid.shared) % 64; }

// Not memcpy, which AddressSanitizer would stop at the gaps between the variables.
void copy(char* __restrict to, const char* __restrict from, long size) {
  for (long i = 0; i < size; i++) to[i] = from[i];
}

void run_thread();

// swapcontext would make a system call each time, so it only starts a fibre.
[[noreturn]] __attribute__((noinline)) void jump(Fibre& fibre) {
  if (fibre.started) __builtin_longjmp(fibre.resume, 1);
  constexpr size_t FIBRES = MOST_BLOCKS * MOST_WAVES * MOST_LANES;
  static char* stacks = static_cast<char*>(
      mmap(nullptr, FIBRES * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + size_t((rank * MOST_WAVES + wave_index) * MOST_LANES + lane()) * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&context, run_thread, 0);
  setcontext(&context);
  __builtin_unreachable();
}

__attribute__((noinline)) void hand_over(Fibre& from, Fibre& to) {
  from.started = true;
  if (!__builtin_setjmp(from.resume)) jump(to);
}

Fibre& take_turn(unsigned next) {
  turn = next;
  emulator_place.thread = wave_index * grid.wave_size + lane();
  return wave().lanes[lane()];
}

void* thread_frames[MOST_BLOCKS][MOST_WAVES][MOST_LANES];

// A hash of the calls that led here. Kernels are compiled with frame pointers, and so that no code is duplicated.
__attribute__((noinline)) uintptr_t call_path() {
  uintptr_t hash = 0;
  void* const outermost = thread_frames[rank][wave_index][lane()];
  for (void** frame = static_cast<void**>(__builtin_frame_address(0)); frame != outermost; frame = static_cast<void**>(*frame))
    hash = hash * 1000003 + uintptr_t(frame[1]);
  return hash;
}

// The last lane to come calls complete(wave), which says whether the wave can go on.
template <class Complete>
void gather(Complete complete) {
  const uintptr_t path = call_path();
  if (turn == 0) path_of_first = path;
  if (path != path_of_first) emulator_fault("the lanes of a wave did not make a call together");
  Fibre& own = wave().lanes[lane()];
  if (turn + 1 < grid.wave_size) hand_over(own, take_turn(turn + 1));
  else hand_over(own, complete(wave()) ? take_turn(0) : scheduler);
}

void run_thread() {
  thread_frames[rank][wave_index][lane()] = __builtin_frame_address(0);
  for (;;) {
    grid.kernel(grid.parameter);
    gather([](Wave& wave) { return wave.ended = true, false; });
  }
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

// Runs the block for as long as it can. Returns whether it could at all.
bool advance() {
  for (bool ever = false;; ever = true) {
    bool moved = false;
    for (unsigned i = 0; i < waves && !fault; i++) {
      wave_index = in_order(i, waves, emulator_place.block);
      if (!can_run(wave())) continue;
      wave().awaited = -1;
      hand_over(scheduler, take_turn(0));
      moved = true;
    }
    if (!moved) return ever;
  }
}

void run_cluster(unsigned first_block) {
  const long size = grid.shared_end - grid.shared;
  for (unsigned block = 0; block < grid.cluster; block++) {
    std::fill_n(saved(block), size, GARBAGE);
    for (unsigned i = 0; i < waves; i++) {
      Wave& wave = blocks[block].waves[i];
      wave.arrivals[BLOCK] = wave.arrivals[CLUSTER] = 0, wave.awaited = -1, wave.ended = false;
    }
  }
  while (!fault && !std::all_of(blocks, blocks + grid.cluster, has_ended)) {
    bool moved = false;
    for (unsigned i = 0; i < grid.cluster; i++) {
      rank = in_order(i, grid.cluster, first_block / grid.cluster);
      emulator_place.block = first_block + rank;
      copy(grid.shared, saved(rank), size);
      moved |= advance();
      copy(saved(rank), grid.shared, size);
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
  if (grid.threads % grid.wave_size || grid.threads > 1024) return "a block must be whole waves, of at most 1024 threads";
  if (grid.cluster > MOST_BLOCKS || grid.blocks % grid.cluster) return "a grid must be whole clusters, of at most 8 blocks";
  if (grid.shared_end - grid.shared > MOST_SHARED) return "a block has 64 KB of shared memory";
  emulator_place = {0, 0, grid.threads, grid.blocks, grid.cluster};
  fault = nullptr;
  for (unsigned first = 0; first < grid.blocks && !fault; first += grid.cluster) run_cluster(first);
  if (fault) {  // the fibres were left in the middle of the kernel
    for (Block& block : blocks)
      for (Wave& wave : block.waves) wave = {};
  }
  return fault;
}

const int* emulator_meet(int word) {
  int* words = wave().words[wave().meetings % 2];
  words[lane()] = word;
  gather([](Wave& wave) { return wave.meetings++, true; });
  return words;
}

unsigned long long emulator_ballot(bool condition) {
  wave().votes |= 1ull * condition << lane();
  gather([](Wave& wave) { return wave.ballot = wave.votes, wave.votes = 0, true; });
  return wave().ballot;
}

void emulator_arrive(Scope scope) {
  gather([=](Wave& wave) { return wave.arrivals[scope]++, true; });
}

void emulator_wait(Scope scope) {
  gather([=](Wave& wave) { return wave.awaited = scope, false; });
}

void* emulator_in_block(unsigned block, const void* own) {
  if (block >= grid.cluster) emulator_fault("a block outside the cluster was addressed");
  if (has_ended(blocks[block])) emulator_fault("the shared memory of a block that has ended was addressed");
  return (block == rank ? grid.shared : saved(block)) + (static_cast<const char*>(own) - grid.shared);
}

void emulator_fault(const char* rule) {
  fault = rule;
  jump(scheduler);
}
