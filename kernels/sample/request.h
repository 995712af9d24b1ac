// One row's options, brought into range.
#pragma once
#include "common/philox.h"
#include "sample/batch.h"

struct Request {
  float temperature, top_p, min_p;
  int top_k;  // from 1 to the number of columns
  u64 seed, offset, stream;

  // `bits` holds each option's bits for this row.
  INLINE Request(const Batch& batch, u32 row, const u64* bits) {
    const auto integer = [&](int option) {
      return batch.options[option].type == Option::int32 ? int(bits[option]) : i64(bits[option]);
    };
    const auto real = [&](int option, float otherwise, float most) {
      const float value = widen(batch.options[option].type, bits[option]);
      return value == value ? smaller(larger(value, 0.0f), most) : otherwise;
    };
    temperature = real(TEMPERATURE, 1.0f, LARGEST_FLOAT);
    top_p = real(TOP_P, 1.0f, 1.0f);
    min_p = real(MIN_P, 0.0f, 1.0f);
    top_k = integer(TOP_K) > 0 && integer(TOP_K) < batch.columns ? integer(TOP_K) : batch.columns;
    if (temperature == 0) temperature = top_k = 1;

    const bool seeded = integer(SEED) >= 0;
    seed = seeded ? integer(SEED) : integer(ENTROPY);
    offset = integer(OFFSET) > 0 ? integer(OFFSET) : 0;
    stream = seeded && batch.options[SEED].values.data ? 0 : batch.first_row + row * batch.row_step;
  }

  INLINE u64 random_bits() const { return philox(seed, offset, stream); }

 private:
  static INLINE float widen(Option::Type type, u64 bits) {
    if (type == Option::float32) return float_from(int(bits));
    if (type == Option::bfloat16) return float_from(int(bits << 16));
    if (type == Option::float16) return from_float16(bits);
    return double_from(bits);
  }
};
