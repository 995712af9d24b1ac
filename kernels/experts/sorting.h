// What the kernel of moe_sorting is given: moe_align's sort, written in aiter's layout.
#pragma once
#include "common/divisor.h"
#include "experts/batch.h"

namespace experts {

// An entry of `sorted` holds a slot above a token, and a block is labelled with its expert's number among the local
// ones. `padded_total` has a second element, the number of tokens that were sorted.
struct Sorting : Alignment {
  static constexpr bool MASKED = true;
  static constexpr int TOKEN_BITS = 24;

  const u32* weights;  // the bits of floats
  u32* sorted_weights;
  const int* mask;        // nonzero for each local expert; null if all are
  const int* num_tokens;  // null to sort all of `tokens`
  u16* zeroed;
  u64 zeroed_length;
  Divisor slots;
  u32 tokens, filler;

  // It reads memory.
  INLINE void cut_to_num_tokens() {
    if (num_tokens && *num_tokens < int(tokens)) tokens = *num_tokens < 0 ? 0 : *num_tokens;
    positions = tokens * slots.value;
  }

  INLINE bool is_local(int expert) const { return !mask || mask[expert]; }
  INLINE int expert_at(u32 position) const {
    const int expert = Alignment::expert_at(position);
    return expert >= 0 && is_local(expert) ? expert : -1;
  }

  INLINE void note(u32 position, bool skipped) const {}
  INLINE void put(u32 place, u32 position) const {
    const u32 token = slots.quotient(position);
    sorted_weights[place] = weights[position];
    sorted[place] = (position - token * slots.value) << TOKEN_BITS | token;
  }
  INLINE void pad(u32 place) const { sorted[place] = filler, sorted_weights[place] = 0; }
  INLINE void finish(u32 total) const { padded_total[0] = total, padded_total[1] = tokens; }
};

}  // namespace experts
