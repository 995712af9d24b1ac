// One thread's working memory, for one row at a time. Most calls touch little of it.
#pragma once
#include "common/selection/cpu_select.h"
#include "sampling/key.h"

namespace sampling {

constexpr int SEGMENT_VECTORS = 16, SEGMENT = SEGMENT_VECTORS * WIDTH;  // see cpu_segments.h

// Each array is aligned for vectors, and has room for whole segments.
struct Scratch {
  Key* keys;
  float *masses, *edited, *segment_maxima, *segment_sums;
  int *bins, *selection;
  u64* segment_masses;
  i64 bytes = 0;

  // Without `memory`, it only counts the bytes.
  Scratch(char* memory, int columns, bool has_edits) {
    const int segments = ceil_div(columns, SEGMENT), places = segments * SEGMENT;
    const auto take = [&](auto*& array, int count) {
      array = memory ? reinterpret_cast<decltype(+array)>(memory + bytes) : nullptr;
      bytes += ceil_div(count, WIDTH) * WIDTH * sizeof *array;
    };
    take(segment_maxima, segments), take(segment_sums, segments), take(segment_masses, segments);
    take(keys, places), take(masses, places), take(bins, places), take(edited, has_edits ? places : 0);
    take(selection, selection::Scratch::words(columns));
  }
};

INLINE Floats& vector_at(float* aligned) { return *reinterpret_cast<Floats*>(aligned); }
INLINE Ints& vector_at(int* aligned) { return *reinterpret_cast<Ints*>(aligned); }

}  // namespace sampling
