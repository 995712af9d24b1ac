// A stand-in for the HIP runtime, with two devices. It runs nothing, and prints what it is asked to do.
#include <dlfcn.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <string>
#include <utility>

#include "experts/summation.h"
#include "routing/batch.h"
#include "sampling/batch.h"

namespace {

// hipError_t.
constexpr int INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_IMAGE = 200, NO_BINARY_FOR_GPU = 209;
constexpr int INVALID_HANDLE = 400, NOT_FOUND = 500, LAUNCH_FAILURE = 719;
// From LLVM's AMDGPUUsage. A feature is "any" if the code runs with it on or off.
constexpr int AMDHSA = 64, CODE_OBJECT_5 = 3, MACHINE_MASK = 0xff, XNACK_MASK = 0x300, XNACK_ANY = 0x100;
constexpr int SRAMECC_MASK = 0xc00, SRAMECC_ANY = 0x400;

struct Module {
  const char* image;
  int device;
};
struct Function {
  std::string name;
  int device;
};

thread_local int current, last_error;

int refuse(int error) { return last_error = error; }

bool is_told_to_fail(const char* function) {
  static bool done;
  return getenv("FAIL_ONCE") && !strcmp(getenv("FAIL_ONCE"), function) && !std::exchange(done, true);
}

template <class T>
const T* at(const char* image, size_t offset) {
  return reinterpret_cast<const T*>(image + offset);
}

bool has_symbol(const char* image, const std::string& name) {
  const Elf64_Ehdr& header = *at<Elf64_Ehdr>(image, 0);
  const Elf64_Shdr* sections = at<Elf64_Shdr>(image, header.e_shoff);
  for (const Elf64_Shdr* table = sections; table < sections + header.e_shnum; table++) {
    for (size_t i = 0; table->sh_type == SHT_DYNSYM && i < table->sh_size / sizeof(Elf64_Sym); i++)
      if (name == image + sections[table->sh_link].sh_offset + at<Elf64_Sym>(image, table->sh_offset)[i].st_name)
        return true;
  }
  return false;
}

const char* own_file() {
  Dl_info info;
  dladdr(reinterpret_cast<void*>(&own_file), &info);
  return strrchr(info.dli_fname, '/') + 1;
}

// call_module.py starts each tensor at a multiple of 2^44.
std::string describe(Rows input, Rows output, u32 rows) {
  const auto offset = [](Rows rows) { return std::to_string(u64(rows.data) % (1ull << 44)); };
  return "input=" + offset(input) + " output=" + offset(output) + " rows=" + std::to_string(rows);
}

std::string describe(const std::string& kernel, const void* parameter) {
  if (kernel.rfind("topk_", 0) == 0) {
    const auto& batch = *static_cast<const routing::Batch*>(parameter);
    return describe(batch.logits, batch.weights, batch.rows) + " first=" + std::to_string(batch.first_token);
  }
  if (kernel.rfind("vocab_", 0) == 0) {
    const auto& batch = *static_cast<const sampling::Batch*>(parameter);
    const Rows values = {batch.values.data, batch.values.stride};
    return describe(batch.logits, values, batch.rows) + " first=" + std::to_string(batch.first_row);
  }
  const auto& job = *static_cast<const experts::Summation*>(parameter);
  return describe(job.input, job.output, job.rows) + " columns=" + std::to_string(job.columns) +
         " ids=" + std::to_string(u64(job.ids.data) % (1ull << 44));
}

}  // namespace

extern "C" {
const char* hipGetErrorString(int) { return "the stand-in refused"; }
int hipGetLastError() { return std::exchange(last_error, 0); }
int hipGetDevice(int* device) { return *device = current, 0; }
int hipSetDevice(int device) { return device == 0 || device == 1 ? current = device, 0 : refuse(INVALID_DEVICE); }

int hipModuleLoadData(Module** module, const char* image) {
  const Elf64_Ehdr& header = *at<Elf64_Ehdr>(image, 0);
  if (is_told_to_fail(__func__) || memcmp(image, ELFMAG, SELFMAG) || header.e_machine != EM_AMDGPU ||
      header.e_type != ET_DYN || header.e_ident[EI_OSABI] != AMDHSA || header.e_ident[EI_ABIVERSION] != CODE_OBJECT_5)
    return refuse(INVALID_IMAGE);
  if (int(header.e_flags & MACHINE_MASK) != atoi(getenv("MACHINE")) || (header.e_flags & XNACK_MASK) > XNACK_ANY ||
      (header.e_flags & SRAMECC_MASK) > SRAMECC_ANY)
    return refuse(NO_BINARY_FOR_GPU);
  usleep(20000);  // time for other threads to race
  printf("load: device=%d runtime=%s\n", current, own_file());
  *module = new Module{image, current};
  return fflush(stdout);
}

int hipModuleGetFunction(Function** function, const Module* module, const char* name) {
  if (module->device != current) return refuse(INVALID_HANDLE);
  // The runtime knows a kernel by its descriptor.
  if (is_told_to_fail(__func__) || !has_symbol(module->image, name + std::string(".kd"))) return refuse(NOT_FOUND);
  return *function = new Function{name, current}, 0;
}

int hipModuleLaunchKernel(const Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, long stream, void** parameters,
                          void** extra) {
  if (is_told_to_fail(__func__)) return refuse(LAUNCH_FAILURE);
  if (function->device != current) return refuse(INVALID_HANDLE);
  if (!blocks || !threads || threads > 1024 || u64(blocks) * threads >> 32 || grid_y != 1 || grid_z != 1 ||
      block_y != 1 || block_z != 1 || shared_bytes || extra)
    return refuse(INVALID_VALUE);
  printf("%s blocks=%u threads=%u %s device=%d stream=%ld\n", function->name.c_str(), blocks, threads,
         describe(function->name, parameters[0]).c_str(), current, stream);
  return fflush(stdout);
}

void select_ordinal(int ordinal) { current = ordinal; }
void print_state() { printf("after: current=%d last_error=%d\n", current, last_error), fflush(stdout); }
}
