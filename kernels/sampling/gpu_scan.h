// The one pass over the whole row. A wave takes a segment at a time, and sends what it finds to the first block.
#pragma once
#include "common/gpu_cluster.h"
#include "sampling/gpu_tile.h"

namespace sampling {

// Before any other block may send: they wait at the cluster's barrier, where this arrives.
INLINE void prepare_scan() {
  const uint4 lowest = {u32(LOWEST_INT), u32(LOWEST_INT), u32(LOWEST_INT), u32(LOWEST_INT)};
  UNROLL for (int i = 0; i < MAX_CHUNKS / 4; i += THREADS)
    if (i + threadIdx.x < MAX_CHUNKS / 4) reinterpret_cast<uint4*>(shared.chunk_maxima)[i + threadIdx.x] = lowest;
  auto& [edited, raw] = shared.list.scan.segments;
  if (threadIdx.x < SEGMENTS_PER_LANE * wave::SIZE) edited[threadIdx.x] = raw[threadIdx.x] = Segment::empty();
  if (threadIdx.x < GROUPS) shared.list.scan.group_maxima[threadIdx.x] = LOWEST_INT;
  if (threadIdx.x < MAILBOXES) cluster::open(shared.mailboxes[threadIdx.x]);
  if (threadIdx.x == 0) shared.bound = LOWEST_INT, shared.chunk_count = shared.key_count = 0;
  cluster::arrive_release();
}

// The first block waits until it has so many words of each segment.
INLINE void collect_segments(int mailbox, int segments, int words) {
  const int own = u32(segments + cluster::size() - 1) >> lowest_set_bit(u32(cluster::size()));
  if (is_first_block()) __syncthreads();
  cluster::deliver(shared.mailboxes[mailbox], is_first_block() ? (segments - own) * words : 0);
}

// What a wave has found in its segment so far. The weight and a rank's count are each lane's own.
struct SegmentScan {
  Segment found = Segment::empty();
  int best = LOWEST_INT;  // of all the wave's segments. One that falls short of it needs no index

  template <class Row>
  INLINE void add(const Row& row, const Tile& tile, int start, const Plan& plan) {
    const int max = larger(found.max, tile.max);
    if (plan.flags & Plan::ARGMAX && tile.max >= best && tile.max > found.max)
      best = tile.max, found.count = start + tile.argmax();
    if (plan.flags & Plan::CHUNK_MAXIMA) {
      const int chunk_max = key_of(without_nan(team_maxima(tile.quad_maxima)));
      const int first = start + Tile::own_chunk();
      if (first < row.columns) atomicMax(&shared.chunk_maxima[u32(first) / MIN_CHUNK >> row.shift()], chunk_max);
    }
    if (plan.flags & Plan::WEIGHTS) {
      const Weights weights(max, plan.inverse_temperature);
      found.weight = multiply_add(found.weight, weights(value_of(found.max)), tile.weight(weights));
    }
    if (plan.flags & Plan::RANK) found.count += tile.count_from(plan.ranked);
    found.max = max;
  }

  INLINE void send(int segment, bool raw, const Plan& plan) {
    if (plan.flags & Plan::CHUNK_MAXIMA && !is_first_block()) {
      int* chunk_max = &shared.chunk_maxima[segment * wave::SIZE + wave::lane()];
      wave::sync();
      cluster::send(0, shared.mailboxes[SCAN_MAIL], chunk_max, *chunk_max);
    }
    if (plan.flags & Plan::WEIGHTS) found.weight = wave::team_sum<wave::SIZE>(found.weight);
    if (plan.flags & Plan::RANK) found.count = wave::team_sum<wave::SIZE>(u32(found.count));
    const int lane = wave::lane();
    const int word = select(lane == 0, found.max, select(lane == 1, bits_of(found.weight), found.count));
    int* words = &shared.list.scan.segments[raw][segment].max;
    if (lane < 3) cluster::send_to_first(shared.mailboxes[SCAN_MAIL], words + lane, word);
    found = Segment::empty();
  }
};

// Leaves the segments and chunk maxima of shared.plan in the first block. FLAGS are all that the plan may hold.
// Its steps come in this order, and one wave of each block writes the plan between start() and the next.
template <u32 FLAGS, class Row>
struct Scan {
  const Row& row;
  const BlockGroup group = BlockGroup::whole_cluster();
  const int shift = row.shift(), length = TILE << shift, first_start = group.wave() * length;
  TileReader<Row> reader = TileReader<Row>(row);

  INLINE void await_previous_kernel() const { ::await_previous_kernel(row.data, first_start, reader.packed); }

  INLINE void start(const Batch& batch) {
    if (first_start < row.columns) reader.start_logits(first_start);
    release_next_kernel_if(batch.release_early);
  }

  // Only for a row with edits. Without them, a wave finds its first tile's maxima before it needs the plan.
  INLINE void start_edits() { await_plan(), reader.start_edits(first_start); }

  // Returns false if the plan skips the row.
  INLINE bool run() {
    NO_UNROLL for (bool raw = false;; raw = true) {
      pass(raw);
      const u32 flags = shared.plan.flags & FLAGS;
      if (raw || !(flags & Plan::HAS_RAW_SCAN)) return !(flags & Plan::SKIPS_ROW);
      reader.start_logits(first_start);
      if (Row::EDITS) reader.start_edits(row.columns);
    }
  }

  INLINE void collect() const {
    const u32 flags = shared.plan.flags & FLAGS;
    const int words = (flags & Plan::HAS_RAW_SCAN ? 6 : 3) + (flags & Plan::CHUNK_MAXIMA ? wave::SIZE : 0);
    collect_segments(SCAN_MAIL, row.segments(), words);
  }

 private:
  static INLINE void await_plan() { cluster::wait(), __syncthreads(); }

  // Over the wave's segments, whose first loads are under way. A raw one takes only the untouched logits' weights.
  INLINE void pass(bool raw) {
    if (Row::EDITS && first_start >= row.columns) return;
    SegmentScan segment;
    bool is_planned = Row::EDITS || raw;
    NO_UNROLL for (int start = first_start;;) {
      const bool ends_segment = (start + TILE & length - 1) == 0 || start + TILE >= row.columns;
      const int next = start + TILE + (ends_segment ? (group.blocks * WAVES - 1) * length : 0);
      Tile tile = {};
      if (Row::EDITS || start < row.columns) {
        tile.x = reader.finish(start, !raw);
        if (!Row::EDITS && next < row.columns) reader.start_logits(next);
        tile.find_maxima();
      }
      if (!is_planned) await_plan(), is_planned = true;
      Plan plan = shared.plan;
      if (plan.flags & FLAGS & Plan::SKIPS_ROW || start >= row.columns) return;

      if (raw) plan = {Plan::WEIGHTS, 1};
      plan.flags &= FLAGS;
      segment.add(row, tile, start, plan);
      if (ends_segment) segment.send(u32(start) / TILE >> shift, raw, plan);
      if (next >= row.columns) return;
      // With edits, the registers would not have held the next tile beside this one.
      if (Row::EDITS) reader.start_logits(next), reader.start_edits(raw ? row.columns : next);
      start = next;
    }
  }
};

}  // namespace sampling
