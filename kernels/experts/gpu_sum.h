// moe_sum on a GPU. A thread adds up one 16-byte vector of a row, or one value if the rows are not packed.
#pragma once
#include "common/gpu_load.h"
#include "experts/batch.h"

namespace experts {

template <Dtype DTYPE, bool PACKED>
INLINE void add_slots(const Summation& job) {
  constexpr int SIZE = size_of(DTYPE), PER_WORD = 4 / SIZE, VALUES = PACKED ? 16 / SIZE : 1;
  constexpr int LOADS = 8;  // in flight

  const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x, per_row = job.columns / VALUES;
  const u64 row = thread / per_row, column = thread % per_row * VALUES;
  const char* input = job.input[row] + column * job.column_step;
  char* output = job.output[row] + column * SIZE;
  await_previous_kernel(input, output);
  release_next_kernel_if(job.release_early);
  if (row >= job.rows) return;

  Array<float, VALUES> sums = {};
  NO_UNROLL for (int first = 0; first < job.slots; first += LOADS) {
    Array<int, LOADS> experts = {};
    const auto address_of_id = [&](int i) { return job.address_of_id(row, min(first + i, job.slots - 1)); };
    if (job.ids.data) experts = job.experts.each_at<LOADS>(address_of_id, job.wide_ids);
    u32 words[LOADS][4] = {};
    UNROLL for (int i = 0; i < LOADS; i++) {
      const char* address = input + (first + i) * job.slot_step;
      const bool counts = (first + i < job.slots) & (experts[i] >= 0);
      if constexpr (PACKED) load_vector_if<false>(counts, words[i], address);
      else if (counts) words[i][0] = load_bits<DTYPE>(address);
    }
    UNROLL for (int i = 0; i < LOADS; i++) {
      UNROLL for (int v = 0; v < VALUES; v++) sums[v] += decode<DTYPE>(words[i][v / PER_WORD], v % PER_WORD);
    }
  }

  struct alignas(16) Vector { u32 words[4]; } rounded = {};
  UNROLL for (int v = 0; v < VALUES; v++) rounded.words[v / PER_WORD] |= round_to<DTYPE>(sums[v]) << v % PER_WORD * 16;
  if constexpr (PACKED) *reinterpret_cast<Vector*>(output) = rounded;
  else store_bits<DTYPE>(output, rounded.words[0]);
}

template <Dtype DTYPE>
INLINE void sum_slots(const Summation& job) {
  if (job.packed) add_slots<DTYPE, true>(job);
  else add_slots<DTYPE, false>(job);
}

}  // namespace experts
