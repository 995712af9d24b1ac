// moe_align on a CPU: a counting sort.
#pragma once
#include <stdlib.h>

#include "experts/call.h"

namespace experts {

template <class Args>
int align_on_cpu(const Args& args) {
  const AlignCall<Args> call(args);
  if (!call.check(kDLCPU)) return -1;
  if (args.weights) return 0;  // the call is only to be checked
  const Alignment job = call.alignment();
  u32* cursors = static_cast<u32*>(calloc(job.experts.count, sizeof(u32)));
  if (!cursors) return fail("MemoryError", "no memory to count %d experts", job.experts.count), -1;

  for (u32 position = 0; position < job.positions; position++) {
    const int expert = job.expert_at(position);
    if (expert >= 0) cursors[expert]++;
    if (job.kept) job.kept[position] = expert >= 0 ? position : -1;
  }
  u32 block = 0;
  for (int expert = 0; expert < job.experts.count; expert++) {
    const u32 end = block + job.blocks_for(cursors[expert]);
    cursors[expert] = block * job.block_size;
    while (block < end) job.block_experts[block++] = expert;
  }
  *job.padded_total = block * job.block_size;
  while (block < job.blocks) job.block_experts[block++] = -1;

  for (u32 at = 0; at < job.sorted_length; at++) job.sorted[at] = job.positions;
  for (u32 position = 0; position < job.positions; position++) {
    const int expert = job.expert_at(position);
    if (expert >= 0) job.sorted[cursors[expert]++] = position;
  }
  free(cursors);
  return 0;
}

}  // namespace experts
