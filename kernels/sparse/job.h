// What the kernels of ragged_topk are given.
#pragma once
#include "common/divisor.h"
#include "common/rows.h"

namespace sparse {

// An int32 or an int64 for each row, or rows of them.
struct Integers : Rows {
  bool wide;
};

struct PageTable : Integers {
  i64 step;
  u32 rows, columns, pages;  // no more than an int32 can reach
  Divisor page_size;
};

enum { START, BOUND, OFFSET, TABLE_ROW, NUMBERS };  // of a row

struct Job {
  Rows scores, out;
  i64 step;  // from one score to the next
  Integers numbers[NUMBERS];
  PageTable table;
  i64 first_row;  // among all the call's
  int columns, k;
  bool bounds_are_ends;  // or else lengths
  bool is_paged;
  bool release_early;
};

}  // namespace sparse
