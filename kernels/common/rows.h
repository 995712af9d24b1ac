// Evenly spaced rows of a tensor; all are null if it was not passed. Strides and steps count bytes.
#pragma once
#include "common/base.h"

struct Rows {
  char* data;
  i64 stride;
  INLINE char* operator[](u32 row) const { return data + row * stride; }
};
