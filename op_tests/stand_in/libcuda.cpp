// A stand-in for the CUDA driver, with two devices. It runs nothing, and prints what it is asked to do.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <map>
#include <mutex>
#include <tuple>
#include <vector>

// Offsets are spelled out from the driver API's reference, so that they check the launcher's structs.
template <class T>
static T field(const void* base, int offset) {
  return *reinterpret_cast<const T*>(static_cast<const char*>(base) + offset);
}

static constexpr int INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, LAUNCH_FAILED = 719;
static constexpr int INVALID_CLUSTER_SIZE = 912;
static constexpr int CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6, FIRST_HANDLE = 40;
static constexpr int MAX_DYNAMIC_SHARED_SIZE = 8, NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14;
static int contexts[2] = {FIRST_HANDLE, FIRST_HANDLE + 1}, retained[2];
static thread_local std::vector<int*> stack;

extern "C" {
int cuGetErrorString(int, const char** text) { return *text = "the stand-in refused", 0; }
int cuDeviceGet(int* device, int ordinal) { return ordinal < 2 ? *device = contexts[ordinal], 0 : INVALID_DEVICE; }
int cuCtxGetDevice(int* device) { return stack.empty() ? INVALID_CONTEXT : (*device = *stack.back(), 0); }
int cuDevicePrimaryCtxRetain(int** context, int device) {
  *context = contexts + device - FIRST_HANDLE;
  return retained[device - FIRST_HANDLE]++, 0;
}
int cuDevicePrimaryCtxRelease_v2(int device) { return retained[device - FIRST_HANDLE]--, 0; }
int cuCtxPushCurrent_v2(int* context) { return stack.push_back(context), 0; }
int cuCtxPopCurrent_v2(int** context) { return *context = stack.back(), stack.pop_back(), 0; }
int cuLibraryLoadData(const void** library, const char* code) {
  *library = code;
  return memcmp(code, "\177ELF", 4) != 0;
}
int cuLibraryGetKernel(const char** kernel, void*, const char* name) { return *kernel = name, 0; }
int cuCtxGetId(void*, long* id) { return stack.empty() ? INVALID_CONTEXT : (*id = *stack.back(), 0); }

// Unlike a kernel, which here is its name, a function belongs to one context.
struct Function {
  char mark;  // 0, which starts no name
  const char* kernel;
  int* context;
};
int cuKernelGetFunction(Function** function, const char* kernel) {
  return stack.empty() ? INVALID_CONTEXT : (*function = new Function{0, kernel, stack.back()}, 0);
}

// A kernel has its own attributes on each device. All start as 0.
static std::map<std::tuple<int, const char*, int>, int> attributes;
static std::mutex attributes_lock;
int cuKernelSetAttribute(int id, int value, const char* kernel, int device) {
  if (id != MAX_DYNAMIC_SHARED_SIZE && id != NON_PORTABLE_CLUSTER_SIZE_ALLOWED) return INVALID_VALUE;
  if (const char* refused = getenv("REFUSE_ATTRIBUTE"); refused && atoi(refused) == id) return INVALID_VALUE;
  const std::lock_guard guard(attributes_lock);
  return attributes[{id, kernel, device}] = value, 0;
}
static int attribute_of(const char* kernel, int id) {
  const std::lock_guard guard(attributes_lock);
  return attributes[{id, kernel, *stack.back()}];
}

// As if the kernel's own shared memory took all that it gets without asking.
static bool has_shared_memory(const char* kernel, const void* config) {
  return field<int>(config, 24) <= attribute_of(kernel, MAX_DYNAMIC_SHARED_SIZE);
}

// Device 1 may be a slice of a GPU.
static int largest_cluster(const char* kernel) {
  const char* of_slice = getenv("SLICE_CLUSTER");
  const int held = of_slice && stack.back() == contexts + 1 ? atoi(of_slice) : 16;
  return held > 8 && !attribute_of(kernel, NON_PORTABLE_CLUSTER_SIZE_ALLOWED) ? 8 : held;
}
int cuOccupancyMaxPotentialClusterSize(int* blocks, const Function* function, const void* config) {
  return has_shared_memory(function->kernel, config) ? *blocks = largest_cluster(function->kernel), 0 : INVALID_VALUE;
}

int current_ordinal() { return stack.empty() ? -1 : stack.back() - contexts; }
void select_ordinal(int ordinal) { stack = {contexts + ordinal}; }
void print_state() {
  printf("after: current=%d retained=%d\n", current_ordinal(), retained[0] + retained[1]), fflush(stdout);
}

int cuLaunchKernelEx(const void* config, const char* kernel) {
  if (getenv("FAIL_LAUNCH")) return LAUNCH_FAILED;
  if (!*kernel) {
    const Function& function = *reinterpret_cast<const Function*>(kernel);
    if (stack.empty() || stack.back() != function.context) return INVALID_CONTEXT;
    kernel = function.kernel;
  }
  int pdl = 0, cluster = 0;  // 0 where the attribute is absent
  for (unsigned i = 0; i < field<unsigned>(config, 48); i++) {
    const char* attribute = field<const char*>(config, 40) + 72 * i;
    const int id = field<int>(attribute, 0), x = field<int>(attribute, 8);
    if (id == PROGRAMMATIC_STREAM_SERIALIZATION) pdl = x;
    else if (id == CLUSTER_DIMENSION && field<int>(attribute, 12) == 1 && field<int>(attribute, 16) == 1) cluster = x;
    else return INVALID_VALUE;
  }
  if (cluster > largest_cluster(kernel)) return INVALID_CLUSTER_SIZE;
  if (!has_shared_memory(kernel, config)) return INVALID_VALUE;
  printf("%s blocks=%u threads=%u pdl=%d cluster=%d shared=%u device=%d stream=%ld\n", kernel,
         field<unsigned>(config, 0), field<unsigned>(config, 12), pdl, cluster, field<unsigned>(config, 24),
         current_ordinal(), field<long>(config, 32));
  return fflush(stdout);
}
}
