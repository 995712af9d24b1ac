// Launches the kernels of the embedded code object through the HIP runtime that torch uses.
#pragma once
#include <link.h>
#include <string.h>

#include "common/gpu_launcher.h"

EMBED_DEVICE_BINARY("device.hsaco");

namespace gpu {

constexpr DLDeviceType DEVICE_TYPE = kDLROCM;
constexpr int MAX_DEVICES = 128;  // torch numbers them in an int8

// Another copy of the runtime would not know torch's streams, and its file has many names. So this loads nothing, and
// looks where the loader did for torch: in a global library that came first (LD_PRELOAD), else in torch's dependencies.
inline void* runtime_of_torch() {
  void* torch = dlopen("libc10_hip.so", RTLD_NOW | RTLD_NOLOAD);
  Dl_info global;
  link_map* earlier = nullptr;
  if (torch && dladdr(dlsym(RTLD_DEFAULT, "hipGetErrorString"), &global)) dlinfo(torch, RTLD_DI_LINKMAP, &earlier);
  for (; earlier; earlier = earlier->l_prev)
    if (strcmp(earlier->l_name, global.dli_fname) == 0) return dlopen(global.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  return torch;
}

struct Runtime : Library {
  Runtime() : Library("libc10_hip.so", runtime_of_torch()) {}

  Symbol<const char*, int> error_text{this, "hipGetErrorString"};
  Function<> take_last_error{this, "hipGetLastError"};
  Function<int*> current_device{this, "hipGetDevice"};
  Function<int> select_device{this, "hipSetDevice"};
  Function<void**, const void*> load{this, "hipModuleLoadData"};
  Function<void**, void*, const char*> get_function{this, "hipModuleGetFunction"};
  // The function, the grid, the block, dynamic shared memory, the stream, and the parameters in either of two forms.
  Function<void*, u32, u32, u32, u32, u32, u32, u32, void*, void**, void**> launch{this, "hipModuleLaunchKernel"};

  template <class... Args, class... Given>
  bool run(const Function<Args...>& function, Given... arguments) const {
    const int status = function.call(arguments...);
    if (status == 0) return true;
    take_last_error.call();  // or torch would blame its own next kernel
    return fail("RuntimeError", "%s failed with HIP error %d: %s", function.name, status, error_text.call(status));
  }
};

inline const Runtime& runtime() {
  static Runtime instance;
  return instance;
}

inline thread_local void* stream;  // of the call that is under way

struct Kernel {
  const char* name;
  void* functions[MAX_DEVICES] = {};  // a module, and so its functions, belongs to the device that loaded it

  // Both calls are allowed while a stream is being captured.
  bool load(int ordinal) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static void* modules[MAX_DEVICES];
    const Runtime& hip = runtime();
    pthread_mutex_lock(&lock);
    void *module = modules[ordinal], *found = nullptr;
    bool ok = module || hip.run(hip.load, &module, device_binary);
    if (ok) modules[ordinal] = module;
    ok = ok && hip.run(hip.get_function, &found, module, name);
    pthread_mutex_unlock(&lock);
    if (ok) __atomic_store_n(&functions[ordinal], found, __ATOMIC_RELEASE);
    return ok;
  }

  bool launch_on_current_device(Launch launch) {
    const auto function = [&] { return __atomic_load_n(&functions[launch.ordinal], __ATOMIC_ACQUIRE); };
    if (!function() && !load(launch.ordinal)) return false;
    const Runtime& hip = runtime();
    return hip.run(hip.launch, function(), launch.blocks, 1u, 1u, launch.threads, 1u, 1u, 0u, stream,
                   &launch.parameter, nullptr);
  }

  // Leaves the thread's current device as it was.
  bool launch(Launch launch) {
    const Runtime& hip = runtime();
    if (hip.missing)
      return fail("RuntimeError", "%s not found in this process: AMD GPUs need a build of torch for ROCm", hip.missing);
    int current;
    if (!hip.run(hip.current_device, &current)) return false;
    if (current == launch.ordinal) return launch_on_current_device(launch);

    if (!hip.run(hip.select_device, launch.ordinal)) return false;
    const bool launched = launch_on_current_device(launch);
    return hip.run(hip.select_device, current) && launched;
  }
};

inline bool start(Kernel& kernel, Launch launch) { return kernel.launch(launch); }
inline u32 largest_cluster(Kernel&, Launch) { return 1; }

}  // namespace gpu

// The last argument is torch's current stream (see Hip.bind). The module's own entry point gets the others.
static int run_on_stream(const TVMFFIAny* ffi_values, int ffi_count, TVMFFIAny* result);
EXPORT(run) {
  gpu::stream = reinterpret_cast<void*>(FfiArgs(ffi_values, ffi_count).ffi_pop().v_int64);
  return run_on_stream(ffi_values, ffi_count - 1, result);
}
#undef EXPORT
#define EXPORT(name) static int name##_on_stream(const TVMFFIAny* ffi_values, int ffi_count, TVMFFIAny* result)
