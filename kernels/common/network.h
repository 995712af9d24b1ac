// Branch-free sorting: Batcher's odd-even merge, for any length and any type with larger() and other_than().
#pragma once
#include "common/base.h"

template <int START, int STEP, int COUNT, class T, int N>
INLINE Array<T, COUNT> slice(const Array<T, N>& from) {
  Array<T, COUNT> part;
  UNROLL for (int i = 0; i < COUNT; i++) part[i] = from[START + i * STEP];
  return part;
}

// The KEEP largest of two descending lists, descending.
template <int KEEP, class T, int A, int B>
INLINE Array<T, at_most(KEEP, A + B)> merge(const Array<T, A>& a, const Array<T, B>& b) {
  constexpr int COUNT = at_most(KEEP, A + B);
  if constexpr (A == 0) {
    return slice<0, 1, COUNT>(b);
  } else if constexpr (B == 0 || COUNT == 0) {
    return slice<0, 1, COUNT>(a);
  } else if constexpr (A == 1 && B == 1) {
    const T first = larger(a[0], b[0]);
    return slice<0, 1, COUNT>(Array<T, 2>{{first, other_than(first, a[0], b[0])}});
  } else {
    constexpr int EVENS = (A + 1) / 2 + (B + 1) / 2, ODDS = A / 2 + B / 2;
    const auto even = merge<COUNT / 2 + 1>(slice<0, 2, (A + 1) / 2>(a), slice<0, 2, (B + 1) / 2>(b));
    const auto odd = merge<COUNT / 2>(slice<1, 2, A / 2>(a), slice<1, 2, B / 2>(b));
    Array<T, COUNT> merged;
    merged[0] = even[0];
    UNROLL for (int i = 1; i < COUNT; i++) {
      const int pair = (i - 1) / 2;
      if (pair >= ODDS) merged[i] = even[pair + 1];
      else if (pair + 1 >= EVENS) merged[i] = odd[pair];
      else if (i % 2) merged[i] = larger(odd[pair], even[pair + 1]);
      else merged[i] = other_than(merged[i - 1], odd[pair], even[pair + 1]);
    }
    return merged;
  }
}

// The KEEP largest of a list, descending.
template <int KEEP, class T, int N>
INLINE Array<T, at_most(KEEP, N)> largest(const Array<T, N>& list) {
  if constexpr (N == 1) return list;
  else return merge<KEEP>(largest<KEEP>(slice<0, 1, N / 2>(list)), largest<KEEP>(slice<N / 2, 1, N - N / 2>(list)));
}
