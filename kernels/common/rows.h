// Views of tensors that kernels are given. Their data is null if the tensor was not passed. Strides count bytes.
#pragma once
#include "common/base.h"

// Evenly spaced rows.
struct Rows {
  char* data;
  i64 stride;
  INLINE char* operator[](u32 row) const { return data + row * stride; }
};

// An id from 0 to count - 1, or -1 for any other. It is an int64 if `wide`, else an int32 or a uint32.
INLINE int load_id(const char* address, bool wide, u32 count) {
  const u32* words = reinterpret_cast<const u32*>(address);
  const u32 low = words[0], high = wide ? words[1] : 0;
  return ((low < count) & (high == 0)) ? low : -1;
}
