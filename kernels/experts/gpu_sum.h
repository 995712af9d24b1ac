// moe_sum on a GPU. A thread adds up one 16-byte vector of a row, or one value if the rows are not packed.
//
// A model calls this once a layer, when its instructions have left the cache. So the plain sum, the sum with options
// and the sum of any layout are three short kernels.
#pragma once
#include "common/gpu_load.h"
#include "experts/summation.h"

namespace experts {

// So many neighbouring values of a row, still encoded. Those that are not loaded are 0.
template <Dtype DTYPE, int VALUES>
struct Run {
  static constexpr int PER_WORD = 4 / size_of(DTYPE), VECTORS = ceil_div(VALUES, 4 * PER_WORD);
  struct alignas(16) Vector { u32 words[4]; } vectors[VECTORS] = {};

  INLINE void load_if(bool condition, const char* address) {
    if constexpr (VALUES == 1) load_bits_if<DTYPE>(condition, vectors[0].words[0], address);
    else UNROLL for (int i = 0; i < VECTORS; i++) load_vector_if<false>(condition, vectors[i].words, address + 16 * i);
  }

  INLINE float operator[](int v) const {
    return decode<DTYPE>(vectors[v / PER_WORD / 4].words[v / PER_WORD % 4], v % PER_WORD);
  }

  static INLINE void store(char* address, const Array<float, VALUES>& values) {
    Run run;
    UNROLL for (int v = 0; v < VALUES; v++)
      run.vectors[v / PER_WORD / 4].words[v / PER_WORD % 4] |= round_to<DTYPE>(values[v]) << v % PER_WORD * 16;
    if constexpr (VALUES == 1) store_bits<DTYPE>(address, run.vectors[0].words[0]);
    else UNROLL for (int i = 0; i < VECTORS; i++) reinterpret_cast<Vector*>(address)[i] = run.vectors[i];
  }
};

// The rows are packed, every slot counts once, and the output has the input's dtype.
template <Dtype DTYPE, int THREADS>
INLINE void sum_plainly(const Summation& job) {
  constexpr int VALUES = 16 / size_of(DTYPE);
  const u32 thread = blockIdx.x * THREADS + threadIdx.x, row = job.threads_per_row.quotient(thread);
  const u64 offset = u64(thread - row * job.threads_per_row.value) * 16;
  const char* source = job.input[row] + offset;
  char* output = job.output[row] + offset;
  await_previous_kernel(source, output);
  release_next_kernel_if(job.release_early);
  if (row >= job.rows) return;

  Array<float, VALUES> sums = {};
  NO_UNROLL for (int left = job.slots; left > 0; left -= SLOTS_AT_ONCE) {
    Run<DTYPE, VALUES> runs[SLOTS_AT_ONCE];
    UNROLL for (int i = 0; i < SLOTS_AT_ONCE; i++, source += job.source_step) runs[i].load_if(i < left, source);
    UNROLL for (int i = 0; i < SLOTS_AT_ONCE; i++) {
      UNROLL for (int v = 0; v < VALUES; v++) sums[v] += runs[i][v];
    }
  }
  Run<DTYPE, VALUES>::store(output, sums);
}

// An id or a position, loaded as an AnyFloat is.
struct AnyIndex {
  u32 low, high = 0;

  INLINE void load_if(bool condition, bool wide, const char* address) {
    load_bits_if<Dtype::float32>(condition, low, address);
    load_bits_if<Dtype::float32>(condition & wide, high, address + 4);
  }

  INLINE int below(u32 count) const { return ((low < count) & (high == 0)) ? low : -1; }
};

// What a slot adds. If it is skipped its source is -1 and its weight 0, whatever the tensors hold.
struct Term {
  int source;
  float weight;

  static INLINE Term of(const Summation& job, u32 row, int slot) {
    const bool exists = (row < job.rows) & (slot < job.slots);
    AnyIndex position = {u32(slot)}, id = {0};
    AnyFloat weight;
    position.load_if(exists & bool(job.positions.data), job.wide_positions, job.positions.at(row, slot));
    id.load_if(exists & bool(job.ids.data), job.wide_ids, job.ids.at(row, slot));
    weight.load_if(exists, job.weight_dtype, job.weights.at(row, slot));

    int expert = id.below(job.experts.count);
    if (job.experts.map) expert = job.experts.mapped(expert);
    const int source = exists & (expert >= 0) ? position.below(job.sources) : -1;
    return {source, source < 0 ? 0.0f : job.weights.data ? weight.value(job.weight_dtype) : 1.0f};
  }
};

// An addend of another dtype than the input's. Packed, it is float32.
template <int VALUES>
INLINE void add_other_dtype(Array<float, VALUES>& sums, Dtype dtype, const char* address) {
  if constexpr (VALUES == 1) {
    AnyFloat addend;
    addend.load_if(true, dtype, address);
    sums[0] += addend.value(dtype);
  } else {
    Run<Dtype::float32, VALUES> addend;
    addend.load_if(true, address);
    UNROLL for (int v = 0; v < VALUES; v++) sums[v] += addend[v];
  }
}

// Each lane of a team finds the term of one slot, and hands it to the others. So a row's threads are whole teams, and
// those past its end stay to take part.
template <Dtype DTYPE, bool PACKED>
INLINE void sum_terms(const Summation& job) {
  constexpr int VALUES = PACKED ? 16 / size_of(DTYPE) : 1, TEAM = SLOTS_AT_ONCE;
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, row = job.threads_per_row.quotient(thread);
  const i64 column = i64(thread - row * job.threads_per_row.value) * VALUES;
  const bool has_values = (row < job.rows) & (column < job.columns);
  const char* sources = job.input.at(row, column);
  char* output = job.output[row] + column * size_of(job.output_dtype);
  await_previous_kernel(sources, output);
  release_next_kernel_if(job.release_early);

  Run<DTYPE, VALUES> addend;
  addend.load_if(has_values & (job.addend_dtype == DTYPE), job.addend.at(row, column));
  Array<float, VALUES> sums = {};
  NO_UNROLL for (int first = 0; first < job.slots; first += TEAM) {
    const Term own = Term::of(job, row, first + thread % TEAM);
    Run<DTYPE, VALUES> runs[TEAM];
    UNROLL for (int i = 0; i < TEAM; i++) {
      const int source = wave::team_shuffle<TEAM>(own.source, i);
      runs[i].load_if(has_values & (source >= 0), sources + u32(source) * job.source_step);
    }
    UNROLL for (int i = 0; i < TEAM; i++) {
      const float weight = wave::team_shuffle<TEAM>(own.weight, i);
      UNROLL for (int v = 0; v < VALUES; v++) sums[v] += weight * runs[i][v];
    }
  }
  if (!has_values) return;

  UNROLL for (int v = 0; v < VALUES; v++) sums[v] += addend[v];
  if (job.addend.data && job.addend_dtype != DTYPE) add_other_dtype(sums, job.addend_dtype, job.addend.at(row, column));
  if (job.output_dtype == DTYPE) Run<DTYPE, VALUES>::store(output, sums);
  else Run<Dtype::float32, VALUES>::store(output, sums);
}

}  // namespace experts
