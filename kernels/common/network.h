// Sorting networks: Batcher's odd-even merge, for any length and any type with larger() and smaller_given_larger().
// The network is laid out by the compiler's front end, which is far quicker than having it inline a recursion.
#pragma once
#include "common/base.h"

// Compare-exchanges on N wires, the first SORTED of which already descend, that bring out the KEEP largest values.
template <int N, int KEEP, int SORTED>
struct Network {
  struct Wires {
    int count = 0, at[N] = {};
    INLINE constexpr void append(int wire) { at[count++] = wire; }
    INLINE constexpr Wires every_other(int first) const {
      Wires part;
      for (int i = first; i < count; i += 2) part.append(at[i]);
      return part;
    }
  };
  struct Step {
    short high, low, layer;
  };

  Step steps[N * (ceil_log2(N) * ceil_log2(N) + 4) / 4] = {};
  int step_count = 0;
  short layers[N] = {};  // how many steps deep each wire is
  Wires result;  // where the largest values end up, descending

  INLINE constexpr Network() {
    Wires given;
    for (int wire = 0; wire < SORTED; wire++) given.append(wire);
    result = merge(given, sort(SORTED, N - SORTED), KEEP);
  }

  // The same steps with independent ones side by side, so that none waits for the last one's stores.
  INLINE constexpr Network by_layer() const {
    Network reordered = *this;
    for (int layer = 0, placed = 0; placed < step_count; layer++)
      for (int i = 0; i < step_count; i++)
        if (steps[i].layer == layer) reordered.steps[placed++] = steps[i];
    return reordered;
  }

  INLINE constexpr Wires sort(int first, int count) {
    if (count <= 1) return {count, {first}};
    const Wires front = sort(first, count / 2);
    return merge(front, sort(first + count / 2, count - count / 2), KEEP);
  }

  INLINE constexpr Wires merge(const Wires& a, const Wires& b, int keep) {
    Wires merged = a.count ? a : b;
    if (a.count == 1 && b.count == 1 && keep > 0) {
      merged = {};
      compare_exchange(a.at[0], b.at[0], merged);
    } else if (a.count && b.count && keep > 0) {
      const Wires even = merge(a.every_other(0), b.every_other(0), keep / 2 + 1);
      const Wires odd = merge(a.every_other(1), b.every_other(1), keep / 2);
      merged = {1, {even.at[0]}};
      for (int i = 0; i < odd.count || i + 1 < even.count; i++) {
        if (i < odd.count && i + 1 < even.count) compare_exchange(odd.at[i], even.at[i + 1], merged);
        else merged.append(i < odd.count ? odd.at[i] : even.at[i + 1]);
      }
    }
    merged.count = at_most(keep, merged.count);
    return merged;
  }

  INLINE constexpr void compare_exchange(int high, int low, Wires& outputs) {
    const short layer = layers[high] > layers[low] ? layers[high] : layers[low];
    layers[high] = layers[low] = layer + 1;
    steps[step_count++] = {short(high), short(low), layer};
    outputs.append(high);
    outputs.append(low);
  }
};

template <class T>
INLINE void order(T& high, T& low) {
  const T first = larger(high, low);
  low = smaller_given_larger(first, high, low);
  high = first;
}

// Longer lists would not fit the registers, and take seconds to compile unrolled.
constexpr int MAX_UNROLLED = 32;

// The KEEP largest of a list whose first SORTED items already descend, descending.
template <int KEEP, int SORTED = 0, class T, int N>
INLINE Array<T, KEEP> largest(Array<T, N> list) {
  static_assert(KEEP <= N);
  Array<T, KEEP> sorted;
  if constexpr (N <= MAX_UNROLLED) {
    constexpr Network<N, KEEP, SORTED> NETWORK;  // not static: NVRTC 13.0 would silently drop the steps
    UNROLL for (int i = 0; i < NETWORK.step_count; i++) order(list[NETWORK.steps[i].high], list[NETWORK.steps[i].low]);
    UNROLL for (int i = 0; i < KEEP; i++) sorted[i] = list[NETWORK.result.at[i]];
  } else {
    static constexpr auto NETWORK = Network<N, KEEP, SORTED>().by_layer();
    for (int i = 0; i < NETWORK.step_count; i++) order(list[NETWORK.steps[i].high], list[NETWORK.steps[i].low]);
    for (int i = 0; i < KEEP; i++) sorted[i] = list[NETWORK.result.at[i]];
  }
  return sorted;
}
