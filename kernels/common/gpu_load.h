// Reading float32, float16 and bfloat16 on the GPU.
#pragma once
#include "common/keys.h"

// The value in a word, or in its lower (0) or upper (1) half.
template <Dtype DTYPE>
INLINE float decode(u32 word, int half = 0) {
  if constexpr (DTYPE == Dtype::float32) return float_from(word);
  else if constexpr (DTYPE == Dtype::bfloat16) return float_from(half ? word & 0xffff0000u : word << 16);
  else return from_float16(half ? word >> 16 : word);
}

// The bits of a value that the dtype holds exactly.
template <Dtype DTYPE>
INLINE u32 encode(float x) {
  if constexpr (DTYPE == Dtype::float16) return to_float16(x);
  else return u32(bits_of(x)) >> (32 - 8 * size_of(DTYPE));
}

// The bits of the dtype's nearest value, ties to even.
template <Dtype DTYPE>
INLINE u32 round_to(float x) { return DTYPE == Dtype::bfloat16 ? to_bfloat16(x) : encode<DTYPE>(x); }

template <Dtype DTYPE>
INLINE float load_float(const char* address) { return decode<DTYPE>(load_bits<DTYPE>(address)); }

// A float of a dtype that only the call knows. Loading it is apart from decoding it, so that other loads go between.
struct AnyFloat {
  u32 word = 0, half = 0;  // a load into the same register would wait for the first

  INLINE void load_if(bool condition, Dtype dtype, const char* address) {
    load_bits_if<Dtype::float32>(condition & (dtype == Dtype::float32), word, address);
    load_bits_if<Dtype::float16>(condition & (dtype > Dtype::float32), half, address);
  }

  INLINE float value(Dtype dtype) const {
    return dtype == Dtype::float16 ? from_float16(half) : float_from(word | half << 16);
  }
};

// Maps a row of COLUMNS values to the lanes of a team: in runs of RUN values, lane after lane, so that loads coalesce.
// Each of the row's equal GROUPS has lanes of its own. An item is an index among one lane's values.
template <int COLUMNS_, int LANES_, Dtype DTYPE, int GROUPS = 1>
struct LaneMap {
  static constexpr int COLUMNS = COLUMNS_, LANES = LANES_;
  static constexpr int GROUP_SIZE = COLUMNS / GROUPS, GROUP_LANES = LANES / ceil_power_of_two(GROUPS);
  static constexpr int PER_LANE = ceil_div(GROUP_SIZE, GROUP_LANES);
  static constexpr int RUN = at_most(16 / size_of(DTYPE), (PER_LANE | GROUP_SIZE) & -(PER_LANE | GROUP_SIZE));

  // The two parts of a column number. Without groups they occupy different bits.
  static INLINE constexpr int lane_part(u32 lane) { return lane / GROUP_LANES * GROUP_SIZE + lane % GROUP_LANES * RUN; }
  static INLINE constexpr int item_part(u32 item) { return item / RUN * RUN * GROUP_LANES + item % RUN; }

  // Groups that lie a power of two apart would conflict in the banks of L1, so each takes its runs in another order.
  // This turns the sum of the two parts into the column, and back.
  static INLINE constexpr int swizzled(u32 place) {
    constexpr bool APPLIES = GROUPS > 1 && GROUP_SIZE == ceil_power_of_two(GROUP_SIZE) && GROUP_SIZE >= GROUP_LANES;
    return APPLIES ? place ^ item_part(place / GROUP_SIZE * RUN % PER_LANE) : place;
  }
  static INLINE constexpr int offset(int item, u32 lane) {  // of a column, from the lane's part
    return GROUPS == 1 ? item_part(item) : swizzled(lane_part(lane) + item_part(item)) - lane_part(lane);
  }

  static INLINE bool exists(int item, u32 lane) {
    const int first = item_part(item / RUN * RUN);
    return (GROUPS * GROUP_LANES == LANES || lane < GROUPS * GROUP_LANES) &&
           (first + GROUP_LANES * RUN <= GROUP_SIZE || first + lane % GROUP_LANES * RUN < GROUP_SIZE);
  }
};

// One lane's values of a row, still encoded. Columns past the row's end read as NaN.
template <class LaneMap, Dtype DTYPE>
struct Fragment {
  static constexpr int SIZE = size_of(DTYPE), PER_WORD = 4 / SIZE;
  static constexpr int RUN = LaneMap::RUN, RUNS = LaneMap::PER_LANE / RUN, WORDS = ceil_div(RUN, PER_WORD);
  struct alignas(at_most(16, 4 * WORDS)) Run { u32 words[WORDS]; };
  Run runs[RUNS];

  // `start` is at the lane's part of the columns. If `packed`, the row is contiguous and aligned for whole runs.
  template <bool GLOBAL = true>
  INLINE void load(const char* start, i64 step, int lane, bool packed) {
    if (packed) {
      UNROLL for (int r = 0; r < RUNS; r++) {
        const char* address = start + LaneMap::offset(r * RUN, lane) * SIZE;
        if (!LaneMap::exists(r * RUN, lane)) UNROLL for (int w = 0; w < WORDS; w++) runs[r].words[w] = ~0u;
        else if constexpr (RUN == 1) runs[r].words[0] = load_bits<DTYPE>(address);
        else if constexpr (WORDS == 4 && GLOBAL) load_vector(runs[r].words, address);
        else runs[r] = *reinterpret_cast<const Run*>(address);
      }
      return;
    }
    UNROLL for (int r = 0; r < RUNS; r++) {
      UNROLL for (int i = 0; i < RUN; i++) {
        const int item = r * RUN + i;
        const u32 bits =
            LaneMap::exists(item, lane) ? load_bits<DTYPE>(start + LaneMap::offset(item, lane) * step) : ~0u;
        u32& word = runs[r].words[i / PER_WORD];
        word = i % PER_WORD ? word | bits << 16 : bits;
      }
    }
  }

  INLINE float operator[](int item) const { return decode<DTYPE>(word(item), half(item)); }

  // For 16-bit values: a key in the upper half of the result, made for both halves of a word at once.
  INLINE int short_key(int item) const {
    const u32 pair = canonical_pair<DTYPE>(word(item)), keys = pair ^ (pair_signs(pair) & 0x7fff7fff);
    return half(item) ? keys : keys << 16;
  }
  static INLINE float value_of_short_key(int key) { return decode<DTYPE>(flip_negative(key), 1); }

 private:
  INLINE u32 word(int item) const { return runs[item / RUN].words[item % RUN / PER_WORD]; }
  static INLINE int half(int item) { return item % RUN % PER_WORD; }
};
