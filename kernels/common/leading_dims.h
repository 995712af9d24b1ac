// The leading dimensions of an operator's input, which number its rows, and those of the tensors that go with it.
#pragma once
#include "common/ffi.h"
#include "common/rows.h"

// A tensor with a row, or a single value, for each row of the input. It may be None.
struct Operand {
  const Tensor* tensor;
  int own_dims;  // that follow the leading ones
};

// Rows that are evenly spaced in each of N operands, so that one launch can take them.
template <int N>
struct RowRange {
  Rows operands[N];
  i64 rows;
  i64 first, step;  // where they lie among all the input's rows
};

class LeadingDims {
  static constexpr int MAX_DIMS = 64;  // of size 2 or more: no tensor has 2^64 rows
  template <int N>
  struct Dim {
    i64 size, strides[N + 1];  // the last stride is that of the row number
  };
  const Tensor& input;
  const int leading;

 public:
  i64 rows = 1;

  explicit LeadingDims(const Tensor& input, int own_dims = 1) : input(input), leading(input.dims() - own_dims) {
    for (int dim = 0; dim < leading; dim++) rows *= input.size(dim);
  }

  bool check_rows(const Tensor& tensor, i64 columns) const {
    const int last = tensor.dims() - 1;
    if (last < 0 || tensor.size(last) != columns || !has_leading_dims(tensor, last))
      return tensor.refuse("ValueError", "shape", "have shape [%lld, %lld], a row for each row of {%s.name} {%s.shape}",
                           rows, columns, input.role, input.role);
    return tensor.check_memory(input);
  }

  bool check_one_per_row(const Tensor& tensor, const char* noun) const {
    return tensor.check_memory(input) &&
           (has_leading_dims(tensor, tensor.dims()) ||
            tensor.refuse("ValueError", "shape", "have shape [%lld], a %s for each row of {%s.name} {%s.shape}", rows,
                          noun, input.role, input.role));
  }

  // Calls run(range) until it fails: once, unless the leading dimensions are permuted or sliced.
  template <int N, class Run>
  bool for_each_range(const Operand (&operands)[N], Run run) const {
    if (rows == 0) return true;
    Dim<N> dims[MAX_DIMS];
    const int count = merge(operands, dims);
    int longest = 0;
    for (int d = 1; d < count; d++)
      if (dims[d].size > dims[longest].size) longest = d;
    const Dim<N>& along = dims[longest];
    // Kernels count rows in 32 bits. HIP counts threads so too, and a row has up to 1024. The CPU cuts as HIP does.
    const i64 max_rows = input.view->device.device_type == kDLCUDA ? 1 << 30 : 1 << 21;

    for (i64 number = 0; number < rows / along.size; number++) {
      for (i64 start = 0; start < along.size; start += max_rows) {
        i64 offsets[N + 1] = {}, rest = number;
        for (int d = 0; d < count; d++) {
          const i64 index = d == longest ? start : rest % dims[d].size;
          if (d != longest) rest /= dims[d].size;
          for (int o = 0; o <= N; o++) offsets[o] += index * dims[d].strides[o];
        }
        const i64 left = along.size - start;
        RowRange<N> range = {{}, left < max_rows ? left : max_rows, offsets[N], along.strides[N]};
        for (int o = 0; o < N; o++) range.operands[o] = {operands[o].tensor->data() + offsets[o], along.strides[o]};
        if (!run(range)) return false;
      }
    }
    return true;
  }

 private:
  // The tensor's first `dims` dimensions are these, or these flattened into one.
  bool has_leading_dims(const Tensor& tensor, int dims) const {
    if (dims == 1 && tensor.size(0) == rows) return true;
    if (dims != leading) return false;
    for (int dim = 0; dim < dims; dim++)
      if (tensor.size(dim) != input.size(dim)) return false;
    return true;
  }

  // Joins neighbouring dimensions that every operand steps through evenly. The innermost comes first.
  template <int N>
  int merge(const Operand (&operands)[N], Dim<N>* dims) const {
    int count = 0;
    i64 inner_rows = 1;
    for (int dim = leading - 1; dim >= 0; inner_rows *= input.size(dim--)) {
      if (input.size(dim) == 1) continue;
      Dim<N> next = {input.size(dim), {}};
      next.strides[N] = inner_rows;
      bool joins = count > 0;
      for (int o = 0; o < N; o++) {
        const Tensor& tensor = *operands[o].tensor;
        if (!tensor) continue;
        const bool flat = tensor.dims() == 1 + operands[o].own_dims;
        next.strides[o] = flat ? tensor.byte_stride(0) * inner_rows : tensor.byte_stride(dim);
        joins = joins && next.strides[o] == dims[count - 1].strides[o] * dims[count - 1].size;
      }
      if (joins) dims[count - 1].size *= next.size;
      else dims[count++] = next;
    }
    if (count == 0) dims[count++] = {1, {}};
    return count;
  }
};
