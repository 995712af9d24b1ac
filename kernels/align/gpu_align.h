// moe_align on a GPU: a stable counting sort in one launch, with no scratch memory.
//
// Every cluster counts all the ids for itself, and so learns where each expert's run starts without waiting for
// another. Each block then places its own slice of the positions, and writes a share of the padding.
#pragma once
#include "align/batch.h"
#include "common/gpu_block.h"

// A thread looks after one expert, so more than THREADS experts are sorted a page at a time.
template <int THREADS>
class Aligner {
  static constexpr int WAVES = THREADS / wave::SIZE;
  static constexpr int LOADS = 8;  // in flight, for each thread

  struct Shared {
    // This block's part in counting the positions before its cluster's slices, and those from there on.
    u32 earlier[THREADS], later[THREADS];
    u32 in_slice[THREADS];
    u32 totals[THREADS], block_ends[THREADS];
    u32 cells[WAVES][THREADS];  // a bit for each lane of the wave that holds the expert; then, where they go
  };

  const Alignment& job;
  Shared& shared;
  const u32 thread = threadIdx.x;
  const u32 slice_start = slice_bound(blockIdx.x), slice_end = slice_bound(blockIdx.x + 1);
  int first_expert = 0;  // of the page
  u32 first_block = 0;

 public:
  static INLINE void run(const Alignment& job) {
    __shared__ Shared shared;
    Aligner{job, shared}.sort();
  }

 private:
  INLINE Aligner(const Alignment& job, Shared& shared) : job(job), shared(shared) {}

  INLINE void sort() {
    UNROLL for (int wave = 0; wave < WAVES; wave++) shared.cells[wave][thread] = 0;
    NO_UNROLL for (; first_expert < job.experts.count; first_expert += THREADS) {
      shared.earlier[thread] = shared.later[thread] = shared.in_slice[thread] = 0;
      __syncthreads();
      await_previous_kernel(job.block_size);
      release_next_kernel_if(job.release_early);

      u32 before_slice;
      const u32 total = count(before_slice), blocks = job.blocks_for(total);
      const int experts = min(THREADS, job.experts.count - first_expert);
      shared.totals[thread] = total;
      block::running_sums<THREADS>(Array<u32, 1>{blocks}, experts, shared.block_ends);
      pad_runs(experts);
      const u32 run_start = thread < experts ? (first_block + shared.block_ends[thread] - blocks) * job.block_size : 0;
      first_block += shared.block_ends[experts - 1];
      if (first_expert + THREADS >= job.experts.count) pad_tail();
      place(run_start + before_slice);
      if (cluster::size() > 1) cluster::await_others();
    }
  }

  INLINE u32 slice_bound(u32 block) const { return min(u64(block) * job.slice, u64(job.positions)); }

  // Within the page; THREADS or more for any other expert, and for none.
  INLINE u32 on_page(int expert) const { return expert - first_expert; }

  // Calls visit(position, expert on the page) for every `step`-th position.
  template <class Visit>
  INLINE void scan(u32 first, u32 end, u32 step, Visit visit) const {
    NO_UNROLL for (; first < end; first += LOADS * step) {
      Array<i64, LOADS> ids;
      Array<u32, LOADS> experts;
      UNROLL for (int i = 0; i < LOADS; i++) ids[i] = first + i * step < end ? job.id_at(first + i * step) : -1;
      UNROLL for (int i = 0; i < LOADS; i++) experts[i] = on_page(job.experts.of(ids[i]));
      UNROLL for (int i = 0; i < LOADS; i++) {
        if (experts[i] < THREADS) visit(first + i * step, experts[i]);
      }
    }
  }

  // How many positions this thread's expert has in all, and before the block's slice.
  INLINE u32 count(u32& before_slice) const {
    const int blocks = cluster::size(), rank = cluster::rank();
    const u32 cluster_start = slice_bound(blockIdx.x - rank);
    scan(rank * THREADS + thread, job.positions, blocks * THREADS, [&](u32 position, u32 expert) {
      atomicAdd((position < cluster_start ? shared.earlier : shared.later) + expert, 1);
    });
    if (blocks == 1) {
      __syncthreads();
      before_slice = shared.earlier[thread];
      return before_slice + shared.later[thread];
    }
    scan(slice_start + thread, slice_end, THREADS, [&](u32, u32 expert) { atomicAdd(shared.in_slice + expert, 1); });
    cluster::sync_own_writes();
    u32 total = before_slice = 0;
    UNROLL for (int other = 0; other < cluster::LARGEST; other++) {
      if (other >= blocks || first_expert + thread >= job.experts.count) continue;
      const Shared& theirs = *cluster::in_block(other, &shared);
      before_slice += theirs.earlier[thread] + (other < rank ? theirs.in_slice[thread] : 0);
      total += theirs.earlier[thread] + theirs.later[thread];
    }
    cluster::publish_own_writes();  // the others' counts are read, so they may go on once they have waited
    return total;
  }

  // `cursor` is where the slice's next position goes, for this thread's expert.
  INLINE void place(u32 cursor) const {
    NO_UNROLL for (u32 first = slice_start; first < slice_end; first += THREADS) {
      const u32 position = first + thread;
      const int expert = position < slice_end ? job.experts.of(job.id_at(position)) : -1;
      if (job.kept && position < slice_end) job.kept[position] = expert >= 0 ? position : -1;
      const bool takes_part = on_page(expert) < THREADS;
      u32& cell = shared.cells[wave::index()][on_page(expert) % THREADS];

      if (takes_part) atomicOr(&cell, 1u << wave::lane());
      wave::sync();
      const int rank_in_wave = takes_part ? bit_count(cell & wave::lanes_below()) : 0;
      __syncthreads();
      Array<u32, WAVES> holders;
      UNROLL for (int wave = 0; wave < WAVES; wave++) holders[wave] = shared.cells[wave][thread];
      UNROLL for (int wave = 0; wave < WAVES; wave++) {
        if (holders[wave]) shared.cells[wave][thread] = cursor;
        cursor += bit_count(holders[wave]);
      }
      __syncthreads();
      if (takes_part) job.sorted[cell + rank_in_wave] = position;
      wave::sync();
      if (takes_part && rank_in_wave == 0) cell = 0;
      wave::sync();
    }
  }

  // A wave fills up an expert's last block, and names its blocks.
  INLINE void pad_runs(int experts) const {
    NO_UNROLL for (int expert = blockIdx.x + wave::index() * gridDim.x; expert < experts; expert += gridDim.x * WAVES) {
      const u32 first = first_block + (expert ? shared.block_ends[expert - 1] : 0);
      const u32 end = first_block + shared.block_ends[expert], filled = first * job.block_size + shared.totals[expert];
      fill(job.sorted, filled + wave::lane(), end * job.block_size, wave::SIZE, job.positions);
      fill(job.block_experts, first + wave::lane(), end, wave::SIZE, first_expert + expert);
    }
  }

  INLINE void pad_tail() const {
    const u32 own = blockIdx.x * THREADS + thread, step = gridDim.x * THREADS;
    fill(job.sorted, first_block * job.block_size + own, job.sorted_length, step, job.positions);
    fill(job.block_experts, first_block + own, job.blocks, step, -1);
    if (own == 0) *job.padded_total = first_block * job.block_size;
  }

  static INLINE void fill(int* values, u32 first, u32 end, u32 step, int value) {
    NO_UNROLL for (u32 at = first; at < end; at += step) values[at] = value;
  }
};
