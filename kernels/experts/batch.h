// What the kernels of moe_align are given.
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
  u32 pad_ctas;
  bool wide_ids, release_early;

  INLINE const char* address_of(u32 position) const { return ids + u64(position) * (4u << wide_ids); }
  INLINE int expert_at(u32 position) const { return experts.at(address_of(position), wide_ids); }
  INLINE u32 blocks_for(u32 count) const { return (count + block_size - 1) / block_size; }

  // What the sort writes. A derived job replaces some of these, and is compiled into a kernel of its own.
  static constexpr bool MASKED = false;  // whether it has `is_local`, which leaves whole experts out
  INLINE void note(u32 position, bool skipped) const {
    if (kept) kept[position] = skipped ? -1 : position;
  }
  INLINE void put(u32 place, u32 position) const { sorted[place] = position; }
  INLINE void pad(u32 place) const { sorted[place] = positions; }
  INLINE void label(u32 block, int expert, u32 count) const { block_experts[block] = expert; }
  INLINE void start_run(int expert, u32 place) const {}
  INLINE void finish(u32 total) const { *padded_total = total; }
};

// With further outputs, each null if it is not wanted.
struct FullAlignment : Alignment {
  int* places;         // where each position stands in `sorted`, or -1
  int* expert_starts;  // where each expert's run starts, and where the last one ends
  int* block_counts;   // how many positions a block and the later ones of its expert hold

  INLINE bool is_plain() const { return !places && !expert_starts && !block_counts; }

  INLINE void note(u32 position, bool skipped) const {
    Alignment::note(position, skipped);
    if (places && skipped) places[position] = -1;
  }
  INLINE void put(u32 place, u32 position) const {
    Alignment::put(place, position);
    if (places) places[position] = place;
  }
  INLINE void label(u32 block, int expert, u32 count) const {
    Alignment::label(block, expert, count);
    if (block_counts) block_counts[block] = count;
  }
  INLINE void start_run(int expert, u32 place) const {
    if (expert_starts) expert_starts[expert] = place;
  }
  INLINE void finish(u32 total) const {
    Alignment::finish(total);
    start_run(experts.count, total);
  }
};

}  // namespace experts
