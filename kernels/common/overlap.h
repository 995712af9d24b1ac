// Whether two strided tensors have a byte in common, exactly. Columns of one buffer interleave without having one.
//
// A tensor's bytes lie at its start plus a sum of steps, each taken from 0 to `most` times. Counting the second
// tensor's steps back from its last byte makes the question whether the steps of both add up to one distance.
#pragma once
#include "common/base.h"

class Steps {
  struct Step {
    i64 length, most;
  };
  Step steps[2 * 64];  // ascending. No tensor has 64 dimensions of size 2 or more
  int count = 0;

 public:
  void add(i64 length, i64 most) {
    if (length == 0 || most == 0) return;
    int place = count++;
    for (; place > 0 && steps[place - 1].length > length; place--) steps[place] = steps[place - 1];
    steps[place] = {length, most};
  }

  bool add_up_to(i64 distance) {
    // Where shorter steps fill the gaps between longer ones, they act as one. Views of one buffer mostly leave two.
    int kept = 0;
    i64 reach = 0;
    for (int i = 0; i < count; i++) {
      const Step step = steps[i];
      const i64 ratio = kept && step.length % steps[kept - 1].length == 0 ? step.length / steps[kept - 1].length : 0;
      if (ratio && ratio <= steps[kept - 1].most + 1) steps[kept - 1].most += ratio * step.most;
      else steps[kept++] = step;
      reach += step.length * step.most;
    }
    return search(kept, reach, distance);
  }

 private:
  // With the first `usable` steps, which together go as far as `reach`.
  bool search(int usable, i64 reach, i64 distance) const {
    if (usable == 0) return distance == 0;
    const auto [length, most] = steps[usable - 1];
    reach -= length * most;
    const i64 least = distance > reach ? (distance - reach + length - 1) / length : 0;
    for (i64 taken = least; taken <= most && taken * length <= distance; taken++)
      if (search(usable - 1, reach, distance - taken * length)) return true;
    return false;
  }
};
