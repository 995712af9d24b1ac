// moe_align on a CPU: a counting sort.
#pragma once
#include <stdlib.h>

#include "experts/call.h"

namespace experts {

template <class Job>
int sort_on_cpu(const Job& given) {
  const Job job = given;  // a copy, which the compiler knows that no store changes
  u32* cursors = static_cast<u32*>(calloc(job.experts.count, sizeof(u32)));
  if (!cursors) return fail("MemoryError", "no memory to count %d experts", job.experts.count), -1;

  for (u32 position = 0; position < job.positions; position++) {
    const int expert = job.expert_at(position);
    if (expert >= 0) cursors[expert]++;
    job.note(position, expert < 0);
  }
  u32 block = 0;
  for (int expert = 0, label = 0; expert < job.experts.count; expert++) {
    if constexpr (Job::MASKED)
      if (!job.is_local(expert)) continue;
    const u32 start = block * job.block_size, filled = start + cursors[expert];
    for (const u32 end = block + job.blocks_for(cursors[expert]); block < end; block++)
      job.label(block, label, filled - block * job.block_size);
    cursors[expert] = start;
    job.start_run(expert, start);
    label++;
  }
  job.finish(block * job.block_size);
  while (block < job.blocks) job.label(block++, -1, 0);

  for (u32 place = 0; place < job.sorted_length; place++) job.pad(place);
  for (u32 position = 0; position < job.positions; position++) {
    const int expert = job.expert_at(position);
    if (expert >= 0) job.put(cursors[expert]++, position);
  }
  free(cursors);
  return 0;
}

template <class Args>
int align_on_cpu(const Args& args) {
  const FullAlignCall<Args> call(args);
  if (!call.check(kDLCPU)) return -1;
  if (args.weights) return 0;  // the call is only to be checked
  const FullAlignment job = call.alignment();
  return job.is_plain() ? sort_on_cpu<Alignment>(job) : sort_on_cpu(job);
}

}  // namespace experts
