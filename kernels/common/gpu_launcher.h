// What the launchers of every GPU backend share.
#pragma once
#include <dlfcn.h>
#include <pthread.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "common/ffi.h"

#define EMBED_DEVICE_BINARY(FILE_NAME)                                                 \
  __asm__(".pushsection .rodata\n.balign 64\ndevice_binary: .incbin \"" FILE_NAME "\"" \
          "\ndevice_binary_end:\n.popsection");                                        \
  extern "C" __attribute__((visibility("hidden"))) const char device_binary[], device_binary_end[]

namespace gpu {

// A vendor's library. It is opened at run time, so building needs nothing of the vendor's.
struct Library {
  void* handle;
  const char* missing;  // the name of the library, or of the first function that it lacks

  Library(const char* name, void* handle) : handle(handle), missing(handle ? nullptr : name) {}

  template <class Result, class... Args>
  struct Symbol {
    const char* name;
    Result (*call)(Args...) = nullptr;
    Symbol(Library* library, const char* name) : name(name) {
      if (!library->missing) call = reinterpret_cast<decltype(call)>(dlsym(library->handle, name));
      if (!library->missing && !call) library->missing = name;
    }
  };
  template <class... Args>
  using Function = Symbol<int, Args...>;  // which returns a status, 0 for success
};

// The capability table's `pdl`: whether to overlap the previous kernel, and when to release the next.
enum class Pdl { off, early, late };

// In one launch, before it is rounded up to whole blocks. HIP takes fewer than 2^32.
constexpr i64 MAX_THREADS = 1ll << 31;

// ceil_div for up to 2^31 of each.
inline u32 ceil_div_u32(u32 n, u32 divisor) { return (n + divisor - 1) / divisor; }

struct Launch {
  int ordinal;
  unsigned blocks, threads;
  Pdl pdl;
  void* parameter;
  unsigned cluster;       // blocks in each
  unsigned extra_shared;  // bytes
};

// Each backend defines these. A kernel is made from its name, and starts on the caller's stream of that device.
struct Kernel;
inline bool start(Kernel& kernel, Launch launch);
// How many of the launch's blocks fit one cluster there, as a power of two. A MIG slice may hold fewer than 8.
inline u32 largest_cluster(Kernel& kernel, Launch launch);

// A row of the capability table.
struct Variant {
  Kernel* kernel;
  u32 most_rows, threads, lanes, cluster;  // named as in the table
  Pdl pdl;
  u32 extra_shared = 0;

  Variant fitted_to(int ordinal) const {
    Variant fitted = *this;
    if (cluster > 1)
      fitted.cluster = largest_cluster(*kernel, {ordinal, 0, threads, pdl, nullptr, cluster, extra_shared});
    return fitted;
  }

  // `parameter` is the kernel's only argument, a struct with a bool `release_early`. The grid must not be empty.
  template <class Parameter>
  bool launch(int ordinal, u32 blocks, Parameter& parameter) const {
    parameter.release_early = pdl == Pdl::early;
    return start(*kernel, {ordinal, blocks, threads, pdl, &parameter, cluster, extra_shared});
  }
};

// `variants` ascend by most_rows, and the last takes any number.
inline const Variant& variant_for(u32 rows, const Variant* variants) {
  while (rows > variants->most_rows) variants++;
  return *variants;
}

}  // namespace gpu
