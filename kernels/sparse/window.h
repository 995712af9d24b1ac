// The columns over which a row competes, and what is written for its winners. No number in a tensor is trusted.
#pragma once
#include "sparse/job.h"

namespace sparse {

// One of a row's numbers. A GPU works out where it is while the previous kernel runs.
struct NumberLoad {
  const int* address = nullptr;
  bool wide = false;
  int otherwise = 0;

  NumberLoad() = default;
  INLINE NumberLoad(const Job& job, u32 row, int which) {
    const Integers& numbers = job.numbers[which];
    address = reinterpret_cast<const int*>(numbers[row]), wide = numbers.wide;
    otherwise = which == BOUND ? job.columns : which == TABLE_ROW ? job.first_row + row : 0;
  }

  struct Words {
    int low, high;
  };
  INLINE Words words() const { return {peek_if(address, address, otherwise), peek_if(wide, address + wide, 0)}; }

  // An int64 is clamped to the range of an int32.
  INLINE int number(Words words) const {
    return !wide || words.high == words.low >> 31 ? words.low : words.high >> 31 ^ LARGEST_INT;
  }
};

struct Window {
  int* out;
  const char *scores, *pages;  // the first column's; and the row's, or null
  int length;
  u32 origin, fitting;  // the first column's position with the offset, and how many columns have a result
  bool is_plain;        // whether each has, and it is origin + column

  // number(which) gives the row's.
  template <class Number>
  static INLINE Window of(const Job& job, u32 row, Number number) {
    const int start = number(START), bound = larger(0, number(BOUND)), offset = number(OFFSET);
    const int first = at_most(job.columns, larger(0, start));
    const int asked = job.bounds_are_ends ? bound - first : bound + at_most(0, start);
    const int length = larger(0, at_most(job.columns - first, asked));
    const u32 table_row = number(TABLE_ROW);
    const char* pages = table_row < job.table.rows ? job.table[table_row] : nullptr;

    const i64 origin = i64(offset) + first - start;
    const bool may_be_clamped = offset == LOWEST_INT || offset == LARGEST_INT || start == LOWEST_INT;
    const bool has_none = may_be_clamped || origin > LARGEST_INT || (job.is_paged && !pages);
    const u32 fitting = has_none ? 0 : LARGEST_INT - larger(0, int(origin)) + 1u;
    const bool is_plain = !job.is_paged && fitting >= u32(length);
    const char* scores = job.scores[row] + first * job.step;
    return {reinterpret_cast<int*>(job.out[row]), scores, pages, length, u32(origin), fitting, is_plain};
  }
};

struct RowOutput {
  int* out;
  INLINE void store(int rank, int result) const { out[rank] = result; }
};

// What is written for a row's winners. See common/selection/gpu_write.h.
template <class Holder>
struct Results {
  const PageTable& table;
  Holder window;

  INLINE Results<Window> loaded() const { return {table, window}; }
  INLINE RowOutput from(int rank) const { return {window.out + rank}; }
  INLINE bool is_plain() const { return window.is_plain; }
  INLINE u32 origin() const { return window.origin; }

  // No branch comes between the pages' loads, so that they overlap.
  template <int N>
  INLINE void translate(Array<int, N>& columns) const {
    UNROLL for (int i = 0; i < N; i++) columns[i] = u32(columns[i]) < window.fitting ? window.origin + columns[i] : -1;
    if (!window.pages) return;
    Array<u32, N> entries, low;
    const auto word = [&](int i, int half) {
      const u32 entry = entries[i] < table.columns ? entries[i] : 0;
      return reinterpret_cast<const u32*>(window.pages + entry * table.step)[half];
    };
    UNROLL for (int i = 0; i < N; i++) entries[i] = table.page_size.quotient(columns[i]), low[i] = word(i, 0);
    if (table.wide) UNROLL for (int i = 0; i < N; i++) low[i] = word(i, 1) ? ~0u : low[i];
    UNROLL for (int i = 0; i < N; i++) {
      const int slot = larger(-1, int((low[i] - entries[i]) * table.page_size.value + columns[i]));
      columns[i] = entries[i] < table.columns && low[i] < table.pages ? slot : -1;
    }
  }
};

}  // namespace sparse
