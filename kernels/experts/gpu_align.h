// moe_align on a GPU: a stable counting sort in one launch, with no scratch memory.
//
// Every cluster makes its own histogram of all the ids, and so finds where each expert's run starts without waiting for
// another. The first CTAs then scatter a slice of the positions each, and the others write the padding.
#pragma once
#include "common/gpu_block.h"
#include "experts/batch.h"

namespace experts {

template <int THREADS>
struct SortMemory {
  // This CTA's partial histograms: of the positions before its cluster's slices, of the rest, and of its own slice.
  // Ids that are not on the page go to a last bin, which saves a branch.
  u32 earlier[THREADS + 1], later[THREADS + 1], in_slice[THREADS + 1];
  u32 totals[THREADS], block_ends[THREADS];
  wave::Mask lane_masks[THREADS / wave::SIZE][THREADS];  // the wave's lanes that hold the expert; then, where they go

  static INLINE SortMemory& get() {
    __shared__ SortMemory memory;
    return memory;
  }
};

// A thread handles one expert, so the experts are sorted in pages of THREADS.
template <int THREADS, class Job>
class Aligner {
  static constexpr int WAVES = THREADS / wave::SIZE;
  using Shared = SortMemory<THREADS>;

  const Job& job;
  Shared& shared = Shared::get();
  const u32 thread = threadIdx.x;
  const u32 slice_start = slice_bound(blockIdx.x), slice_end = slice_bound(blockIdx.x + 1);
  const bool pads = blockIdx.x >= job.scatter_ctas;
  const u32 pad_cta = blockIdx.x - job.scatter_ctas, pad_ctas = job.pad_ctas;
  int first_expert = 0;  // of the page
  u32 first_block = 0;
  u32 first_local = 0;  // with a mask, the number of local experts on earlier pages

 public:
  static INLINE void run(const Job& job) { Aligner(job).sort(); }

 private:
  INLINE explicit Aligner(const Job& job) : job(job) {}

  INLINE void sort() {
    UNROLL for (int wave = 0; wave < WAVES; wave++) shared.lane_masks[wave][thread] = 0;
    NO_UNROLL for (; first_expert < job.experts.count; first_expert += THREADS) {
      shared.earlier[thread] = shared.later[thread] = shared.in_slice[thread] = 0;
      __syncthreads();
      await_previous_kernel(job.block_size, slice_start, slice_end);
      release_next_kernel_if(job.release_early);

      u32 before_slice;
      const bool local = is_local();
      const u32 counted = count(before_slice), total = local ? counted : 0, blocks = job.blocks_for(total);
      const int experts = min(THREADS, job.experts.count - first_expert);
      shared.totals[thread] = total;
      block::prefix_sums<THREADS>(Array<u32, 1>{blocks}, experts, shared.block_ends);
      // Past the sum's barriers this CTA has read the others' counts, so they may clear them, or exit.
      if (cluster::size() > 1) cluster::arrive_release();
      if (pads) {
        if constexpr (Job::MASKED) block::prefix_sums<THREADS>(Array<u32, 1>{local}, experts, local_ends());
        pad_runs(experts);
        if constexpr (Job::MASKED) first_local += local_ends()[experts - 1];
      }
      const u32 run_start = thread < experts ? (first_block + shared.block_ends[thread] - blocks) * job.block_size : 0;
      first_block += shared.block_ends[experts - 1];
      if (pads && first_expert + THREADS >= job.experts.count) pad_tail();
      scatter(run_start + before_slice);
      if (cluster::size() > 1) cluster::wait();
    }
  }

  INLINE u32 slice_bound(u32 block) const { return min(u64(block) * job.slice, u64(job.positions)); }

  // Whether this thread's expert is sorted at all.
  INLINE bool is_local() const {
    if constexpr (Job::MASKED) return first_expert + thread < job.experts.count && job.is_local(first_expert + thread);
    else return true;
  }

  // For each expert of the page, how many up to it are local.
  static INLINE u32* local_ends() {
    __shared__ u32 ends[THREADS];
    return ends;
  }

  INLINE int label_of(int expert) const {
    if constexpr (Job::MASKED) return first_local + local_ends()[expert] - 1;
    else return first_expert + expert;
  }

  // Within the page; THREADS for any other expert, and for none.
  INLINE u32 on_page(int expert) const { return min(u32(expert - first_expert), u32(THREADS)); }

  // Calls visit(position, expert on the page) for every `step`-th position, with LOADS loads in flight.
  template <int LOADS, class Visit>
  INLINE void scan(u32 first, u32 end, u32 step, Visit visit) const {
    NO_UNROLL for (; first < end; first += LOADS * step) {
      const auto address = [&](int i) { return job.address_of(min(first + i * step, end - 1)); };
      const Array<int, LOADS> experts = job.experts.template each_at<LOADS>(address, job.wide_ids);
      UNROLL for (int i = 0; i < LOADS; i++) visit(first + i * step, on_page(first + i * step < end ? experts[i] : -1));
    }
  }

  // How many positions this thread's expert has in all, and before the CTA's slice.
  INLINE u32 count(u32& before_slice) const {
    const int blocks = cluster::size(), rank = cluster::rank();
    const u32 cluster_start = slice_bound(blockIdx.x - rank);
    const auto increment = [&](u32 position, u32 expert) {
      atomicAdd((position < cluster_start ? shared.earlier : shared.later) + expert, 1);
    };
    if (job.positions <= THREADS) scan<1>(rank * THREADS + thread, job.positions, THREADS, increment);
    else scan<8>(rank * THREADS + thread, job.positions, blocks * THREADS, increment);
    if (blocks == 1) {
      __syncthreads();
      before_slice = shared.earlier[thread];
      return before_slice + shared.later[thread];
    }
    scan<2>(slice_start + thread, slice_end, THREADS, [&](u32, u32 expert) { atomicAdd(shared.in_slice + expert, 1); });
    cluster::sync_own_writes();
    u32 total = before_slice = 0;
    UNROLL for (int other = 0; other < cluster::MAX_SIZE; other++) {
      const Shared& theirs = *cluster::in_block(other & (blocks - 1), &shared);
      const u32 earlier = theirs.earlier[thread], later = theirs.later[thread], in_slice = theirs.in_slice[thread];
      if (other < blocks) before_slice += earlier + (other < rank ? in_slice : 0), total += earlier + later;
    }
    return total;
  }

  // `cursor` is where the slice's next position goes, for this thread's expert.
  INLINE void scatter(u32 cursor) const {
    NO_UNROLL for (u32 first = slice_start; first < slice_end; first += THREADS) {
      const u32 position = first + thread;
      const int expert = position < slice_end ? job.expert_at(position) : -1;
      if (position < slice_end) job.note(position, expert < 0);
      const bool takes_part = on_page(expert) < THREADS;
      wave::Mask& mask = shared.lane_masks[wave::index()][on_page(expert) % THREADS];

      if (takes_part) atomicOr(&mask, wave::Mask(1) << wave::lane());
      wave::sync();
      const int rank_in_wave = takes_part ? bit_count(mask & wave::lanes_below()) : 0;
      __syncthreads();
      Array<wave::Mask, WAVES> masks;
      UNROLL for (int wave = 0; wave < WAVES; wave++) masks[wave] = shared.lane_masks[wave][thread];
      UNROLL for (int wave = 0; wave < WAVES; wave++) {
        if (masks[wave]) shared.lane_masks[wave][thread] = cursor;
        cursor += bit_count(masks[wave]);
      }
      __syncthreads();
      if (takes_part) job.put(mask + rank_in_wave, position);
      wave::sync();
      if (takes_part && rank_in_wave == 0) mask = 0;
      wave::sync();
    }
  }

  // A wave pads an expert's last block, and labels the expert's blocks.
  INLINE void pad_runs(int experts) const {
    NO_UNROLL for (int expert = pad_cta + wave::index() * pad_ctas; expert < experts; expert += pad_ctas * WAVES) {
      const u32 first = first_block + (expert ? shared.block_ends[expert - 1] : 0);
      const u32 end = first_block + shared.block_ends[expert], filled = first * job.block_size + shared.totals[expert];
      NO_UNROLL for (u32 place = filled + wave::lane(); place < end * job.block_size; place += wave::SIZE)
        job.pad(place);
      NO_UNROLL for (u32 block = first + wave::lane(); block < end; block += wave::SIZE)
        job.label(block, label_of(expert), filled - block * job.block_size);
      if (wave::lane() == 0) job.start_run(first_expert + expert, first * job.block_size);
    }
  }

  INLINE void pad_tail() const {
    const u32 own = pad_cta * THREADS + thread, step = pad_ctas * THREADS, total = first_block * job.block_size;
    NO_UNROLL for (u32 place = total + own; place < job.sorted_length; place += step) job.pad(place);
    NO_UNROLL for (u32 block = first_block + own; block < job.blocks; block += step) job.label(block, -1, 0);
    if (own == 0) job.finish(total);
  }
};

}  // namespace experts
