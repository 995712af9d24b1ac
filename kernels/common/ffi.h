// The host's view of a call from Python, through tvm-ffi's C interface. Its C++ headers take seconds to compile.
#pragma once
#include <stdarg.h>
#include <stdio.h>
#include <tvm/ffi/c_api.h>

#include <initializer_list>

#include "common/overlap.h"

// Begins a module's entry point. It returns 0, or -1 after fail(). Python gets None, unless it sets `result`.
#define EXPORT(name)                                    \
  extern "C" __attribute__((visibility("default"))) int \
  __tvm_ffi_##name(void*, const TVMFFIAny* ffi_values, int ffi_count, TVMFFIAny* result)

// In an entry point: the call's arguments by name. templates/common/args.j2 defines the struct.
#define ARGS Args(ffi_values, ffi_count)

// Sets the Python exception and returns false, so that checks chain as `condition || fail(...)`.
__attribute__((format(printf, 2, 3), cold)) inline bool fail(const char* exception, const char* format, ...) {
  char message[512];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  TVMFFIErrorSetRaisedFromCStr(exception, message);
  return false;
}

// A tensor argument, or None. Messages refer to it by `role`, as {role.name}, {role.shape} and so on:
// Python fills those in, since each public function has its own name for it.
struct Tensor {
  const char* role;
  const DLTensor* view = nullptr;
  u64 start = 0, end = 0;  // the addresses between which its elements lie, if it has any

  INLINE Tensor(const char* role, const TVMFFIAny& argument) : role(role) {
    if (argument.type_index == kTVMFFITensor) view = reinterpret_cast<const DLTensor*>(argument.v_obj + 1), find_span();
  }
  explicit operator bool() const { return view; }
  char* data() const { return view ? static_cast<char*>(view->data) + view->byte_offset : nullptr; }
  int device() const { return view->device.device_id; }
  int dims() const { return view->ndim; }
  i64 size(int dim) const { return view->shape[dim]; }
  int item_size() const { return view->dtype.bits / 8; }
  i64 byte_stride(int dim) const { return view->strides[dim] * item_size(); }
  bool is_wide() const { return view && item_size() == 8; }
  i64 elements() const {
    i64 product = 1;
    for (int dim = 0; dim < dims(); dim++) product *= size(dim);
    return product;
  }
  i64 step() const { return byte_stride(dims() - 1); }
  bool holds(DLDataTypeCode code, int bits) const {
    return view->dtype.code == code && view->dtype.bits == bits && view->dtype.lanes == 1;
  }
  bool holds(Dtype dtype) const { return holds(dtype == Dtype::bfloat16 ? kDLBfloat : kDLFloat, 8 * size_of(dtype)); }

  // No two elements overlap if each dimension steps past all that the dimensions with smaller strides cover.
  bool overlaps_itself() const {
    for (int dim = 0; dim < dims(); dim++) {
      i64 covered = item_size();
      for (int other = 0; other < dims(); other++)
        if (other != dim && byte_stride(other) <= byte_stride(dim)) covered += (size(other) - 1) * byte_stride(other);
      if (size(dim) > 1 && byte_stride(dim) < covered) return true;
    }
    return false;
  }

  bool is_contiguous() const {
    i64 inner = 1;
    for (int dim = dims() - 1; dim >= 0; inner *= size(dim--))
      if (size(dim) > 1 && view->strides[dim] != inner) return false;
    return true;
  }

  // Fails with "<name> must <rule>, got <the property's value>".
  __attribute__((format(printf, 4, 5), cold)) bool refuse(const char* exception, const char* property, const char* rule,
                                                          ...) const {
    char text[256];
    va_list values;
    va_start(values, rule);
    vsnprintf(text, sizeof text, rule, values);
    va_end(values);
    return fail(exception, "{%s.name} must %s, got {%s.%s}", role, text, role, property);
  }

  bool check_dtype(bool allowed, const char* names) const {
    return allowed || refuse("TypeError", "dtype", "have dtype %s", names);
  }

  bool check_id_dtype() const {
    const bool allowed = holds(kDLInt, 32) || holds(kDLUInt, 32) || holds(kDLInt, 64);
    return check_dtype(allowed, "torch.int32, torch.uint32 or torch.int64");
  }

  bool check_writable_rows() const {
    return (!overlaps_itself() && (size(dims() - 1) == 1 || step() == item_size())) ||
           refuse("ValueError", "strides", "have contiguous rows that do not overlap");
  }

  // For tensors whose spans meet.
  NO_INLINE bool shares_a_byte(const Tensor& other) const {
    Steps steps;
    for (const Tensor* tensor : {this, &other}) {
      steps.add(1, tensor->item_size() - 1);
      for (int dim = 0; dim < tensor->dims(); dim++) steps.add(tensor->byte_stride(dim), tensor->size(dim) - 1);
    }
    return steps.add_up_to(other.end - 1 - start);
  }

  INLINE bool check_apart_from(const Tensor& other) const {
    return start >= other.end || other.start >= end || &other == this || !shares_a_byte(other) ||
           fail("ValueError", "{%s.name} must have memory of its own, got that of {%s.name}", role, other.role);
  }

  bool check_memory(const Tensor& input) const {
    const DLDevice own = view->device, wanted = input.view->device;
    if (own.device_type != wanted.device_type || own.device_id != wanted.device_id)
      return refuse("ValueError", "device", "be on the device of {%s.name}, {%s.device}", input.role, input.role);
    if (elements() == 0) return true;
    if (!view->data) return fail("ValueError", "{%s.name} must have memory, got a {%s.type} with none", role, role);
    return reinterpret_cast<u64>(data()) % item_size() == 0 ||
           fail("ValueError", "{%s.name} must start at a multiple of its item size, got address %p", role, data());
  }

 private:
  NO_INLINE void find_span() {  // a copy for each argument would slow every build
    i64 last = 0;
    for (int dim = 0; dim < dims(); dim++) {
      if (size(dim) == 0) return;
      last += (size(dim) - 1) * view->strides[dim];
    }
    start = reinterpret_cast<u64>(data()), end = start + (last + 1) * item_size();
  }
};

// An int, a float or a bool. None gives 0.
template <class Number>
INLINE Number number_in(const TVMFFIAny& argument) {
  return argument.type_index == kTVMFFIFloat ? Number(argument.v_float64) : Number(argument.v_int64);
}

// An argument that may be either. If it is a tensor the number is 0, and otherwise the tensor is None.
template <class Number>
struct NumberOrTensor {
  Tensor tensor;
  Number number;

  INLINE NumberOrTensor(const char* role, const TVMFFIAny& argument)
      : tensor(role, argument), number(tensor ? 0 : number_in<Number>(argument)) {}
};

// The array that Args is read from. The prefix keeps these names apart from those of the arguments.
class FfiArgs {
  const TVMFFIAny* ffi_values;
  int ffi_count;

 public:
  FfiArgs(const TVMFFIAny* values, int count) : ffi_values(values), ffi_count(count) {}

  // A caller may leave out the last arguments, which saves it time. They are then None.
  INLINE TVMFFIAny ffi_at(int index) const { return index < ffi_count ? ffi_values[index] : TVMFFIAny{}; }
  INLINE TVMFFIAny ffi_pop() { return ffi_values[--ffi_count]; }
};
