// One row's sampling parameters, clamped to their ranges.
#pragma once
#include "common/philox.h"
#include "sampling/batch.h"

namespace sampling {

struct Params {
  static constexpr u64 KEEP_ALL = ~0ull;
  float inverse_temperature;
  float min_exponent;  // the logarithm of min_p
  int top_k;           // from 1 to the number of columns
  u64 top_p;           // in units of 2^-64, or KEEP_ALL
  u64 random_bits;

  Params() = default;

  // `bits` holds each option's bits for this row.
  INLINE Params(const Batch& batch, u32 row, const u64* bits) {
    const auto integer = [&](int option) {
      return batch.options[option].type == Option::int32 ? int(bits[option]) : i64(bits[option]);
    };
    const auto real = [&](int option, float otherwise, float maximum) {
      const float value = widen(batch.options[option].type, bits[option]);
      return value == value ? smaller(larger(value, 0.0f), maximum) : otherwise;
    };
    const float temperature = real(TEMPERATURE, 1.0f, LARGEST_FLOAT), min_p = real(MIN_P, 0.0f, 1.0f);
    inverse_temperature = temperature > 0 ? 1 / temperature : 1;
    const float fraction = real(TOP_P, 1.0f, 1.0f);
    top_p = fraction < 1 ? u64(fraction * 0x1p64f) : KEEP_ALL;
    if (fraction < 1) top_p -= top_p >> 24;  // float32 may have rounded it up, and 0.3 should keep three of ten equals
    min_exponent = min_p > 0 ? logarithm(min_p) : -LARGEST_FLOAT;
    const i64 k = temperature == 0 ? 1 : integer(TOP_K);
    top_k = 0 < k && k < batch.columns ? k : batch.columns;

    // Rows that share one seed differ by their number.
    const bool seeded = integer(SEED) >= 0, own_seed = seeded && batch.options[SEED].values.data;
    random_bits = philox(seeded ? integer(SEED) : integer(ENTROPY), integer(OFFSET) > 0 ? integer(OFFSET) : 0,
                         own_seed ? 0 : batch.first_row + row * batch.row_step);
  }

 private:
  static INLINE float widen(Option::Type type, u64 bits) {
    if (type == Option::float32) return float_from(int(bits));
    if (type == Option::bfloat16) return float_from(int(bits << 16));
    if (type == Option::float16) return from_float16(bits);
    return double_from(bits);
  }
};

}  // namespace sampling
