// The columns over which a row competes, and what is written for its winners. No number in a tensor is trusted.
#pragma once
#include "sparse/job.h"

namespace sparse {

constexpr int LARGEST_INT = 0x7fffffff;

// One of a row's numbers. A GPU works out where it is while the previous kernel runs.
struct NumberLoad {
  const int* address;
  bool wide;
  int otherwise;

  INLINE NumberLoad(const Job& job, u32 row, int which) {
    const Integers& numbers = job.numbers[which];
    address = reinterpret_cast<const int*>(numbers[row]), wide = numbers.wide;
    otherwise = which == BOUND ? job.columns : which == TABLE_ROW ? job.first_row + row : 0;
  }

  // An int64 is clamped to the range of an int32.
  INLINE int number() const {
    const int low = address ? address[0] : otherwise, high = wide ? address[1] : 0;
    return !wide || high == low >> 31 ? low : high >> 31 ^ LARGEST_INT;
  }
};

struct Window {
  const Job& job;
  u32 row;
  int first, length;
  int start, table_row, offset;

  template <class Number>
  INLINE Window(const Job& job, u32 row, Number number)
      : job(job), row(row), start(number(START)), table_row(number(TABLE_ROW)), offset(number(OFFSET)) {
    const int bound = number(BOUND);
    first = at_most(job.columns, larger(0, start));
    const int uncut = larger(0, bound) - (job.bounds_are_ends ? first : 0) + (job.bounds_are_ends ? 0 : at_most(0, start));
    length = larger(0, at_most(job.columns - first, uncut));
  }

  INLINE const char* scores() const { return job.scores[row] + first * job.step; }
  INLINE void store(u32 rank, int result) const { reinterpret_cast<int*>(job.out[row])[rank] = result; }

  // From the window's columns to results.
  template <int N>
  INLINE void translate(Array<int, N>& columns) const {
    const i64 origin = i64(offset) + first - start;
    const bool is_wild = offset == LOWEST_INT || offset == LARGEST_INT || start == LOWEST_INT;  // may be clamped
    const u32 fitting = is_wild ? 0 : larger(0ll, smaller((1ll << 31) - origin, 1ll << 31));
    UNROLL for (int& column : columns.items) column = u32(column) < fitting ? u32(origin) + column : -1;
    if (job.is_paged) look_up(columns);
  }

 private:
  // No branch comes between the pages' loads, so that they overlap.
  template <int N>
  INLINE void look_up(Array<int, N>& positions) const {
    const PageTable& table = job.table;
    if (u64(i64(table_row)) >= u64(table.rows)) {
      UNROLL for (int& position : positions.items) position = -1;
      return;
    }
    Array<const u32*, N> entries;
    Array<u32, N> pages, columns;
    UNROLL for (int i = 0; i < N; i++) {
      columns[i] = table.page_size.quotient(positions[i]);
      entries[i] = reinterpret_cast<const u32*>(table[table_row] + (columns[i] < table.columns ? columns[i] : 0) * table.step);
      pages[i] = *entries[i];
    }
    if (table.wide) UNROLL for (int i = 0; i < N; i++) pages[i] = entries[i][1] ? ~0u : pages[i];
    UNROLL for (int i = 0; i < N; i++) {
      const int slot = (pages[i] - columns[i]) * table.page_size.value + positions[i];
      positions[i] = (positions[i] >= 0) & (columns[i] < table.columns) & (pages[i] < table.pages) ? larger(-1, slot) : -1;
    }
  }
};

}  // namespace sparse
