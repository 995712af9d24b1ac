// Launches the kernels of the embedded cubin through NVIDIA's driver.
#pragma once
#include <stdlib.h>

#include "common/gpu_launcher.h"

EMBED_DEVICE_BINARY("device.cubin.z");

namespace gpu {

constexpr DLDeviceType DEVICE_TYPE = kDLCUDA;

// CUlaunchAttribute and CUlaunchConfig.
struct Attribute {
  int id;
  alignas(8) int value[16];
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const Attribute* attributes;
  unsigned attribute_count;
};
constexpr int CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6;  // CUlaunchAttributeID
constexpr int MAX_DYNAMIC_SHARED_SIZE = 8, NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14;  // CUfunction_attribute

struct Driver : Library {
  Driver() : Library("libcuda.so.1", dlopen("libcuda.so.1", RTLD_NOW)) {}

  Function<int, const char**> error_text{this, "cuGetErrorString"};
  Function<int*, int> get_device{this, "cuDeviceGet"};
  Function<int*> current_device{this, "cuCtxGetDevice"};
  Function<void*, u64*> context_id{this, "cuCtxGetId"};
  Function<void**, int> retain_context{this, "cuDevicePrimaryCtxRetain"};
  Function<int> release_context{this, "cuDevicePrimaryCtxRelease_v2"};
  Function<void*> push_context{this, "cuCtxPushCurrent_v2"};
  Function<void**> pop_context{this, "cuCtxPopCurrent_v2"};
  Function<void**, const void*, void*, void*, unsigned, void*, void*, unsigned> load{this, "cuLibraryLoadData"};
  Function<void**, void*, const char*> get_kernel{this, "cuLibraryGetKernel"};
  Function<void**, void*> get_function{this, "cuKernelGetFunction"};
  Function<int, int, void*, int> set_attribute{this, "cuKernelSetAttribute"};
  Function<int*, void*, const LaunchConfig*> largest_cluster{this, "cuOccupancyMaxPotentialClusterSize"};
  Function<const LaunchConfig*, void*, void**, void**> launch{this, "cuLaunchKernelEx"};

  template <class... Args, class... Given>
  bool run(const Function<Args...>& function, Given... arguments) const {
    const int status = function.call(arguments...);
    if (status == 0) return true;
    const char* text = nullptr;
    error_text.call(status, &text);
    return fail("RuntimeError", "%s failed with CUDA error %d: %s", function.name, status, text ? text : "unknown");
  }
};

inline const Driver& driver() {
  static Driver instance;
  return instance;
}

// The module holds its cubin's length, and then zlib's stream of it, a fifth as long. Null is a failure.
inline const char* inflate_cubin() {
  Library zlib("libz.so.1", dlopen("libz.so.1", RTLD_NOW));
  const Library::Function<char*, u64*, const char*, u64> uncompress{&zlib, "uncompress"};
  if (zlib.missing) return fail("RuntimeError", "%s not found: install zlib", zlib.missing), nullptr;
  u64 length = *reinterpret_cast<const u64*>(device_binary);
  char* cubin = static_cast<char*>(malloc(length));  // for good, since the driver loads it for each new context
  const char* stream = device_binary + sizeof(length);
  if (cubin && uncompress.call(cubin, &length, stream, device_binary_end - stream) == 0) return cubin;
  free(cubin);
  return fail("RuntimeError", "cannot unpack this module's kernels: it is damaged, or memory has run out"), nullptr;
}

struct Kernel {
  static inline pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  const char* name;
  void* handle = nullptr;  // belongs to no context, so it serves every device
  u64 cached_cluster = 0;  // largest_cluster's last result in the low five bits, and what it was for above those

  // The kernel in the first context that launched it on a device. The driver need not look that up at each launch.
  static constexpr int MAX_DEVICES = 16;
  struct {
    u64 context;  // its id, which no later context gets
    void* function;
  } resolved[MAX_DEVICES] = {};

  bool load() {
    static void* library = nullptr;
    static const char* cubin = nullptr;
    const Driver& cuda = driver();
    void* found = nullptr;
    pthread_mutex_lock(&lock);
    bool ok = cubin || (cubin = inflate_cubin());
    ok = ok && (library || cuda.run(cuda.load, &library, cubin, nullptr, nullptr, 0u, nullptr, nullptr, 0u));
    ok = ok && cuda.run(cuda.get_kernel, &found, library, name);
    pthread_mutex_unlock(&lock);
    if (ok) __atomic_store_n(&handle, found, __ATOMIC_RELEASE);
    return ok;
  }

  bool launch(Launch launch) {
    Attribute attributes[2];
    unsigned count = 0;
    if (launch.pdl != Pdl::off) attributes[count++] = {PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    if (launch.cluster > 1) attributes[count++] = {CLUSTER_DIMENSION, {int(launch.cluster), 1, 1}};
    void* stream = TVMFFIEnvGetStream(DEVICE_TYPE, launch.ordinal);
    const LaunchConfig config = {{launch.blocks, 1, 1}, {launch.threads, 1, 1}, launch.extra_shared,
                                 stream,                attributes,             count};
    const Driver& cuda = driver();
    const auto start = [&](void* kernel) { return cuda.run(cuda.launch, &config, kernel, &launch.parameter, nullptr); };
    if (void* function = in_current_context(launch.ordinal)) return start(function);
    return on_device(launch, [&] { return start(handle) && resolve(launch.ordinal); });
  }

  // A stream may have only some of its device's multiprocessors.
  u32 largest_cluster(Launch launch) {
    constexpr unsigned MAX_CLUSTER = 16;
    const int ordinal = launch.ordinal;
    void* stream = TVMFFIEnvGetStream(DEVICE_TYPE, ordinal);
    const u64 cache_key = (reinterpret_cast<u64>(stream) << 8 | ordinal) << 8 | launch.threads / 256 << 5;
    const u64 cached = __atomic_load_n(&cached_cluster, __ATOMIC_RELAXED) ^ cache_key;
    if (cached - 1 < MAX_CLUSTER) return cached;

    const Driver& cuda = driver();
    const LaunchConfig config = {{MAX_CLUSTER, 1, 1}, {launch.threads, 1, 1}, launch.extra_shared, stream, nullptr, 0};
    int blocks = 0;
    const auto query = [&] {
      int device;
      void* function;
      // Where clusters of more than 8 are refused, the query says so.
      if (!cuda.get_device.call(&device, ordinal))
        cuda.set_attribute.call(NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1, handle, device);
      return cuda.run(cuda.get_function, &function, handle) &&
             cuda.run(cuda.largest_cluster, &blocks, function, &config);
    };
    if (!on_device(launch, query)) return 1;  // the launch reports what is wrong, if it is wrong for that too
    u32 size = MAX_CLUSTER;
    while (size > 1 && int(size) > blocks) size /= 2;
    __atomic_store_n(&cached_cluster, cache_key | size, __ATOMIC_RELAXED);
    return size;
  }

 private:
  void* in_current_context(int ordinal) const {
    void* function = ordinal < MAX_DEVICES ? __atomic_load_n(&resolved[ordinal].function, __ATOMIC_ACQUIRE) : nullptr;
    u64 context;
    if (!function || driver().context_id.call(nullptr, &context)) return nullptr;
    return context == resolved[ordinal].context ? function : nullptr;
  }

  // With a context of that device current. Only saves time, and so never fails.
  bool resolve(int ordinal) {
    if (ordinal >= MAX_DEVICES) return true;
    const Driver& cuda = driver();
    auto& [context, function] = resolved[ordinal];
    void* found;
    pthread_mutex_lock(&lock);
    if (!function && !cuda.context_id.call(nullptr, &context) && !cuda.get_function.call(&found, handle))
      __atomic_store_n(&function, found, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&lock);
    return true;
  }

  // Does the work with the kernel loaded, and leaves the thread's current context as it was.
  template <class Work>
  bool on_device(const Launch& launch, const Work& work) {
    const Driver& cuda = driver();
    if (cuda.missing)
      return fail("RuntimeError", "%s not found: install an NVIDIA driver for CUDA 12 or later", cuda.missing);
    int device, current;
    const auto load_and_work = [&] {
      const int extra = launch.extra_shared;
      return (__atomic_load_n(&handle, __ATOMIC_ACQUIRE) || load()) &&
             (!extra || cuda.run(cuda.set_attribute, MAX_DYNAMIC_SHARED_SIZE, extra, handle, device)) && work();
    };
    if (!cuda.run(cuda.get_device, &device, launch.ordinal)) return false;
    if (cuda.current_device.call(&current) == 0 && current == device) return load_and_work();

    // Another device is current, or a new thread has no context yet.
    void* context;
    if (!cuda.run(cuda.retain_context, &context, device)) return false;
    bool ok = cuda.run(cuda.push_context, context);
    if (ok) {
      ok = load_and_work();
      cuda.pop_context.call(&context);
    }
    cuda.release_context.call(device);
    return ok;
  }
};

inline bool start(Kernel& kernel, Launch launch) { return kernel.launch(launch); }
inline u32 largest_cluster(Kernel& kernel, Launch launch) {
  return at_most(launch.cluster, kernel.largest_cluster(launch));
}

}  // namespace gpu
