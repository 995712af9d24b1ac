// Philox4x32-10 (Salmon et al., 2011): random bits as a function of a key and a counter.
#pragma once
#include "common/base.h"

// The first half of the generator's 128 bits.
INLINE u64 philox(u64 key, u64 counter_low, u64 counter_high) {
  u32 a = counter_low, b = counter_low >> 32, c = counter_high, d = counter_high >> 32;
  u32 key_low = key, key_high = key >> 32;
  UNROLL for (int round = 0; round < 10; round++) {
    const u64 first = 0xd2511f53ull * a, second = 0xcd9e8d57ull * c;
    a = u32(second >> 32) ^ b ^ key_low;
    b = second;
    c = u32(first >> 32) ^ d ^ key_high;
    d = first;
    key_low += 0x9e3779b9u;
    key_high += 0xbb67ae85u;
  }
  return u64(b) << 32 | a;
}
