// What the kernels of moe_align and moe_sum are given.
#pragma once
#include "common/rows.h"

namespace experts {

// Turns an id into an expert: checks its range, and applies expert_map.
struct ExpertMap {
  const char* map;  // null for none
  int count;
  bool wide_map;

  // -1 for an id that is to be skipped.
  INLINE int at(const char* address, bool wide) const {
    const int id = load_id(address, wide, count);
    return map ? mapped(id) : id;
  }

  // The same for address(0) to address(N - 1), with all loads in flight at once.
  template <int N, class Address>
  INLINE Array<int, N> each_at(Address address, bool wide) const {
    Array<int, N> ids;
    UNROLL for (int i = 0; i < N; i++) ids[i] = load_id(address(i), wide, count);
    if (map) UNROLL for (int i = 0; i < N; i++) ids[i] = mapped(ids[i]);
    return ids;
  }

  // Reading the first entry for an id of -1 saves a branch.
  INLINE int mapped(int id) const {
    return load_id(map + (id < 0 ? 0 : id) * (4 << wide_map), wide_map, count) | id >> 31;
  }
};

// moe_align sorts positions, t * k + j. They are also the indices of `ids` and `kept`.
// A block is `block_size` entries of `sorted`. A GPU's thread block is called a CTA where both occur.
struct Alignment {
  const char* ids;
  int *sorted, *block_experts, *padded_total;
  int* kept;  // each position, or -1 if it is skipped; null if not wanted
  ExpertMap experts;
  u32 positions, block_size, sorted_length, blocks;
  u32 scatter_ctas, slice;  // how many CTAs scatter positions, and how many positions each takes
  bool wide_ids, release_early;

  INLINE const char* address_of(u32 position) const { return ids + u64(position) * (4u << wide_ids); }
  INLINE int expert_at(u32 position) const { return experts.at(address_of(position), wide_ids); }
  INLINE u32 blocks_for(u32 count) const { return (count + block_size - 1) / block_size; }
};

// moe_sum adds up each row's slots.
struct Summation {
  Rows input, output, ids;
  i64 slot_step, column_step, id_step;
  i64 columns;
  ExpertMap experts;
  u32 rows;
  int slots;
  bool wide_ids, release_early;
  bool packed;  // every row of the input and the output is made of whole, aligned 16-byte vectors

  INLINE const char* address_of_id(u32 row, int slot) const { return ids[row] + slot * id_step; }
};

}  // namespace experts
