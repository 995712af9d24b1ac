// One row's place in its call, and its sampling parameters, clamped to their ranges.
#pragma once
#include "common/philox.h"
#include "sampling/batch.h"

namespace sampling {

struct Place {
  const char* logits;  // null if there is no such row
  u32 output;          // the row of the batch's outputs
  i64 request;         // its number in the call, which indexes the options
  i64 row;             // its number among the call's logits. Only for verify do the two differ
  int drafts;          // that it follows

  static INLINE Place of_row(const Batch& batch, u32 number) {
    const i64 row = batch.first_row + number * batch.row_step;
    return {batch.logits[number], number, row, row, 0};
  }
};

// An option's value, in two steps: a GPU does other work while the first one's loads are under way.
struct OptionLoad {
  Option::Type type;
  u32 low, high;

  OptionLoad() = default;

  // The option's number stands in where the index is negative.
  INLINE OptionLoad(const Option& option, i64 index)
      : type(Option::int64), low(option.number), high(option.number >> 32) {
    if (!option.values.data || index < 0) return;
    const char* address = option.address(index);
    type = option.type;
    low = is_short() ? load_bits<Dtype::float16>(address) : load_bits<Dtype::float32>(address);
    if (type == Option::float64 || type == Option::int64) high = load_bits<Dtype::float32>(address + sizeof low);
  }

  // In the form of the option's number.
  INLINE u64 bits() const {
    const u64 both = u64(high) << 32 | low;
    if (type == Option::float64) return u32(bits_of(float(double_from(both))));
    if (is_short()) return type == Option::bfloat16 ? low << 16 : u32(bits_of(from_float16(low)));
    return type == Option::int64 ? both : i64(int(low));
  }

 private:
  INLINE bool is_short() const { return type == Option::float16 || type == Option::bfloat16; }
};

// A row's entries in the option tensors, or -1 where it has none.
struct Entries {
  i64 slot, penalties;

  Entries() = default;

  INLINE Entries(const Batch& batch, const Place& place, bool has_edits) : slot(batch.slots.of(place.request)) {
    const Index& own = batch.edits.penalty_rows;
    penalties = has_edits && own.is_given() ? own.of(place.request) : slot;
  }

  INLINE i64 of(const Batch& batch, const Place& place, int option) const {
    const bool by_row = option == MASK_ROW || (option == OFFSET && batch.drafts.has_own_offsets);
    const i64 entry = by_row ? place.row : option == OFFSET ? place.request : option < REPETITION ? slot : penalties;
    return place.logits ? entry : -1;
  }
  INLINE u64 bits(const Batch& batch, const Place& place, int option) const {
    return OptionLoad(batch.options[option], of(batch, place, option)).bits();
  }
};

// What a row's random numbers are for. Each purpose has its own.
enum class Purpose { sample, acceptance, after_drafts };

// A row's value of each option.
struct OptionValues {
  const Batch& batch;
  u64 bits[OPTIONS];

  INLINE bool is_tensor(int option) const { return batch.options[option].values.data; }
  INLINE i64 integer(int option) const { return bits[option]; }

  INLINE float real(int option, float otherwise, float minimum, float maximum) const {
    const float value = float_from(int(bits[option]));
    return value == value ? smaller(larger(value, minimum), maximum) : otherwise;
  }

  // Rows that share a seed differ by their request's number.
  INLINE u64 random_bits(const Place& place, Purpose purpose) const {
    const bool seeded = integer(SEED) >= 0 || !is_tensor(ENTROPY);
    const u64 offset = u64(larger(integer(OFFSET), 0ll)) + (batch.drafts.has_own_offsets ? 0 : place.drafts);
    const u64 stream = seeded ? (batch.has_own_seeds ? 0 : place.request) : place.request + (u64(place.drafts) << 48);
    return philox(seeded ? integer(SEED) : integer(ENTROPY), offset, stream + (u64(purpose) << 60));
  }
};

struct Params {
  static constexpr u64 KEEP_ALL = ~0ull;
  float inverse_temperature, min_p;
  int top_k;  // from 1 to the number of columns
  u64 top_p;  // in units of 2^-64, or KEEP_ALL
  bool is_unfiltered;
  bool top_p_of_row;    // whether top-p is a share of the whole row's mass
  bool top_p_of_top_k;  // or of what top-k left. With neither, it is of what min-p left too
  u64 random_bits;      // for the draw. The caller sets them, since they take a while

  Params() = default;

  INLINE explicit Params(const OptionValues& values) : min_p(values.real(MIN_P, 0, 0, 1)), random_bits(0) {
    const float temperature = values.real(TEMPERATURE, 1, 0, LARGEST_FLOAT), fraction = values.real(TOP_P, 1, 0, 1);
    inverse_temperature = temperature > 0 ? 1 / temperature : 1;
    const i64 k = temperature == 0 ? 1 : values.integer(TOP_K);
    const bool has_top_k = 0 < k && k < values.batch.columns, has_top_p = fraction < 1 && k != 1;
    top_k = has_top_k ? k : values.batch.columns;
    top_p = has_top_p ? u64(fraction * 0x1p64f) : KEEP_ALL;
    if (has_top_p) top_p -= top_p >> 24;  // float32 may have rounded it up, and 0.3 should keep three of ten equals

    const Order order = values.batch.order;
    is_unfiltered = !has_top_k && !has_top_p && min_p == 0;
    top_p_of_row = has_top_p && (order == Order::sglang || (!has_top_k && (order != Order::vllm || min_p == 0)));
    top_p_of_top_k = !top_p_of_row && order == Order::transformers;
  }
};

}  // namespace sampling
