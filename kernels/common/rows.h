// Views of tensors that kernels are given. Their data is null if the tensor was not passed. Strides count bytes.
#pragma once
#include "common/base.h"

// Evenly spaced rows.
struct Rows {
  char* data;
  i64 stride;
  INLINE char* operator[](u32 row) const { return data + row * stride; }
};

// An int64 if `wide`, else an int32. A uint32 from 2^31 on comes out negative, and is as invalid an id.
INLINE i64 load_integer(const char* address, bool wide) {
  return wide ? *reinterpret_cast<const i64*>(address) : *reinterpret_cast<const int*>(address);
}

// The id if it is from 0 to count - 1, else -1.
INLINE int valid_id(i64 id, int count) { return u64(id) < u64(count) ? int(id) : -1; }
