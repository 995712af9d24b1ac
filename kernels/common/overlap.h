// Whether two strided tensors have a byte in common, exactly. Columns of one buffer interleave without having one.
//
// A tensor's bytes lie at its start plus a sum of steps, each taken from 0 to `max_count` times. Counting the second
// tensor's steps back from its last byte makes the question whether the steps of both add up to one distance.
#pragma once
#include "common/base.h"

class Steps {
  struct Step {
    i64 length, max_count;
  };
  Step steps[2 * 64];  // ascending. No tensor has 64 dimensions of size 2 or more
  int count = 0;

 public:
  void add(i64 length, i64 max_count) {
    if (length == 0 || max_count == 0) return;
    int place = count++;
    for (; place > 0 && steps[place - 1].length > length; place--) steps[place] = steps[place - 1];
    steps[place] = {length, max_count};
  }

  bool add_up_to(i64 distance) {
    // Where shorter steps fill the gaps between longer ones, they act as one. Views of one buffer mostly leave two.
    int kept = 0;
    i64 reach = 0;
    for (int i = 0; i < count; i++) {
      const Step step = steps[i];
      const i64 ratio = kept && step.length % steps[kept - 1].length == 0 ? step.length / steps[kept - 1].length : 0;
      if (ratio && ratio <= steps[kept - 1].max_count + 1) steps[kept - 1].max_count += ratio * step.max_count;
      else steps[kept++] = step;
      reach += step.length * step.max_count;
    }
    return search(kept, reach, distance);
  }

 private:
  // With the first `usable` steps, which together go as far as `reach`. Inlined into itself, it slows every build.
  NO_INLINE bool search(int usable, i64 reach, i64 distance) const {
    if (usable == 0) return distance == 0;
    const auto [length, max_count] = steps[usable - 1];
    reach -= length * max_count;
    const i64 min_count = distance > reach ? (distance - reach + length - 1) / length : 0;
    for (i64 taken = min_count; taken <= max_count && taken * length <= distance; taken++)
      if (search(usable - 1, reach, distance - taken * length)) return true;
    return false;
  }
};
