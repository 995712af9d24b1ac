// What module_align's kernels are given.
#pragma once
#include "common/rows.h"

// Which expert an id stands for.
struct Experts {
  const char* map;  // null for none
  int count;
  bool wide_map;

  // -1 if the id is to be skipped.
  INLINE int of(i64 id) const {
    const int expert = valid_id(id, count);
    return map && expert >= 0 ? valid_id(load_integer(map + expert * (4 << wide_map), wide_map), count) : expert;
  }
};

// moe_align sorts positions, t * k + j. They are also the indices of `ids` and `kept`.
struct Alignment {
  const char* ids;
  int *sorted, *block_experts, *padded_total;
  int* kept;  // each position, or -1 if it is skipped; null if not wanted
  Experts experts;
  u32 positions, block_size, sorted_length, blocks;
  u32 slice;  // positions that each of a GPU's thread blocks places
  bool wide_ids, release_early;

  INLINE i64 id_at(u32 position) const { return load_integer(ids + (u64(position) << (2 + wide_ids)), wide_ids); }
  INLINE u32 blocks_for(u32 count) const { return (count + block_size - 1) / block_size; }
};

// moe_sum adds up each row's slots.
struct Summation {
  Rows input, output, ids;
  i64 slot_step, column_step, id_step;
  i64 columns;
  Experts experts;
  u32 rows;
  int slots;
  bool wide_ids, release_early;
  bool packed;  // every row of the input and the output is made of whole, aligned 16-byte vectors

  INLINE bool counts(u32 row, int slot) const {
    return !ids.data || experts.of(load_integer(ids[row] + slot * id_step, wide_ids)) >= 0;
  }
};
