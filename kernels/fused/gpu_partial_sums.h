// How a router's launch gets the gate's logits: it adds up the slices in a fixed order, and rounds them.
#pragma once
#include "fused/jobs.h"
#include "routing/gpu_team.h"

namespace fused {

// Rows of logits in shared memory, for teams to route.
template <class Op, int ROWS>
struct StagedLogits {
  static constexpr int COLUMNS = columns_of<Op>, QUADS = ceil_div(COLUMNS, 4), SIZE = size_of(Op::LOGITS);
  alignas(16) char rows[ROWS][ceil_div(COLUMNS * SIZE, 16) * 16];

  // By the whole block, a thread four columns. A barrier must follow.
  INLINE void fill(const SummedBatch& job, u32 first_row, int count, bool writes_logits) {
    NO_UNROLL for (int i = threadIdx.x; i < count * QUADS; i += blockDim.x) {
      const u32 row = i / QUADS, first = (i - row * QUADS) * 4, token = job.token(first_row + row);
      const float* sums = job.partial_sums + partial_index<COLUMNS>(token, 0, first);
      u32 words[MAX_SLICES][4] = {};
      UNROLL for (int slice = 0; slice < MAX_SLICES; slice++) {
        const float* own = sums + partial_index<COLUMNS>(0, slice, 0);
        load_vector_if(slice < job.slices, words[slice], reinterpret_cast<const char*>(own));
      }
      Array<u32, 4> bits;
      UNROLL for (int c = 0; c < 4; c++) {
        Array<float, MAX_SLICES> parts;
        UNROLL for (int slice = 0; slice < MAX_SLICES; slice++) parts[slice] = float_from(words[slice][c]);
        bits[c] = round_to<Op::LOGITS>(routing::tree_sum(parts));
        store_bits<Op::LOGITS>(rows[row] + (first + c) * SIZE, bits[c]);
      }
      if (!writes_logits || !job.logits_out) continue;
      UNROLL for (int c = 0; c < 4; c++)
        if (first + c < COLUMNS) store_bits<Op::LOGITS>(job.logits_out + (token * COLUMNS + first + c) * SIZE, bits[c]);
    }
  }
};

// One thread's logit. Its addresses are ready before the wait for the GEMM.
template <class Op>
class SummedLogit {
  const float* sums;
  char* out;
  u32 slices;

 public:
  SummedLogit() = default;
  INLINE SummedLogit(const SummedBatch& job, u32 row, u32 column) : slices(job.slices) {
    const u32 token = job.token(row);
    sums = job.partial_sums + partial_index<columns_of<Op>>(token, 0, column);
    out = job.logits_out ? job.logits_out + (token * columns_of<Op> + column) * size_of(Op::LOGITS) : nullptr;
  }

  INLINE u64 ready() const { return u64(sums) | slices; }
  INLINE float load() const { return decode<Op::LOGITS>(load_bits()); }

  INLINE u32 load_bits() const {
    Array<u32, MAX_SLICES> words = {};
    UNROLL for (int slice = 0; slice < MAX_SLICES; slice++) {
      const float* own = sums + partial_index<columns_of<Op>>(0, slice, 0);
      load_bits_if<Dtype::float32>(slice < slices, words[slice], reinterpret_cast<const char*>(own));
    }
    Array<float, MAX_SLICES> parts;
    UNROLL for (int slice = 0; slice < MAX_SLICES; slice++) parts[slice] = float_from(words[slice]);
    const u32 bits = round_to<Op::LOGITS>(routing::tree_sum(parts));
    if (out) store_bits<Op::LOGITS>(out, bits);
    return bits;
  }
};

// The gate's second launch, for a router whose team holds a row: a block for each token.
template <class Picker, class Op, int LANES, int THREADS>
INLINE void route_sums(const SummedBatch& job) {
  constexpr int PER_THREAD = ceil_div(columns_of<Op>, THREADS), SIZE = size_of(Op::LOGITS);
  __shared__ struct alignas(16) { char bytes[PER_THREAD * THREADS * SIZE]; } logits;
  Array<SummedLogit<Op>, PER_THREAD> own;
  UNROLL for (int i = 0; i < PER_THREAD; i++)
    own[i] = {job, blockIdx.x, u32(min(i * THREADS + threadIdx.x, columns_of<Op> - 1))};
  using Team = routing::Team<Op, LANES, wave::SIZE, routing::Layout::staged>;
  Team team(job, threadIdx.x < LANES ? blockIdx.x : job.rows, logits.bytes, own[0].ready());
  UNROLL for (int i = 0; i < PER_THREAD; i++)
    store_bits<Op::LOGITS>(logits.bytes + (i * THREADS + threadIdx.x) * SIZE, own[i].load_bits());
  __syncthreads();
  if (wave::index() == 0) team.store(team.template pick<Picker>());
}

}  // namespace fused
