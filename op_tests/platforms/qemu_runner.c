// Stands for Python on an Arm machine: calls a module for each request on stdin. Numbers take 64 bits.
//
//   request   path length, path, number of storages, number of arguments, the storages, the arguments
//   storage   its address in the caller, size, bytes
//   argument  type index, then a value, or a tensor's storage, byte offset, dtype code, bits, dims, shape, strides
//   reply     error length, the result, each storage's bytes, error
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

enum { MOST_DIMS = 64, ALIGNMENT = 64 };

typedef struct { char *allocation, *data; int64_t size; } Storage;
typedef struct { TVMFFIObject header; DLTensor view; int64_t shape_and_strides[2 * MOST_DIMS]; } Tensor;

static char error[1024];
static int64_t error_length;

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  error_length = snprintf(error, sizeof error, "%s %s", kind, message);
}

static void receive(void* place, size_t size) {
  if (fread(place, 1, size, stdin) != size) exit(0);  // the caller has ended
}

static int64_t number(void) {
  int64_t value;
  receive(&value, sizeof value);
  return value;
}

static Storage receive_storage(void) {
  const int64_t address = number(), size = number();
  char* allocation = aligned_alloc(ALIGNMENT, size + ALIGNMENT);
  if (!allocation) err(1, "%ld bytes", size);
  char* data = address ? allocation + address % ALIGNMENT : NULL;
  receive(data, size);
  return (Storage){allocation, data, size};
}

static TVMFFIAny receive_argument(const Storage* storages, Tensor* tensor) {
  TVMFFIAny argument = {.type_index = number()};
  argument.v_int64 = number();
  if (argument.type_index != kTVMFFITensor) return argument;
  DLTensor* view = &tensor->view;
  *view = (DLTensor){.data = storages[argument.v_int64].data + number(), .device = {kDLCPU}, .dtype = {.lanes = 1}};
  view->dtype.code = number();
  view->dtype.bits = number();
  view->ndim = number();
  if (view->ndim > MOST_DIMS) errx(1, "%d dimensions", view->ndim);
  view->shape = tensor->shape_and_strides;
  view->strides = view->shape + view->ndim;
  receive(view->shape, 2 * view->ndim * sizeof(int64_t));
  argument.v_obj = &tensor->header;
  return argument;
}

static void serve(void) {
  char path[4096] = {};
  receive(path, number());
  const int storage_count = number(), count = number();
  Storage storages[storage_count];
  Tensor tensors[count];
  TVMFFIAny arguments[count], result = {};
  for (int i = 0; i < storage_count; i++) storages[i] = receive_storage();
  for (int i = 0; i < count; i++) arguments[i] = receive_argument(storages, tensors + i);

  void* module = dlopen(path, RTLD_NOW);  // which fails on any unresolved symbol
  TVMFFISafeCallType run = module ? dlsym(module, "__tvm_ffi_run") : NULL;
  if (!run) TVMFFIErrorSetRaisedFromCStr("RuntimeError", dlerror());
  else if (run(NULL, arguments, count, &result) == 0) error_length = 0;

  fwrite(&error_length, sizeof error_length, 1, stdout);
  fwrite(&result.v_int64, sizeof result.v_int64, 1, stdout);
  for (int i = 0; i < storage_count; i++) {
    fwrite(storages[i].data, 1, storages[i].size, stdout);
    free(storages[i].allocation);
  }
  fwrite(error, 1, error_length, stdout);
  fflush(stdout);
}

int main(void) {
  for (;;) serve();
}
