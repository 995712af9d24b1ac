// The one pass over the whole row. A wave takes a segment at a time, and sends what it finds to the first block.
#pragma once
#include "sampling/gpu_row.h"

namespace sampling {

// A token's probability as a multiple of that of the logit `max_key`. It is 0 for NaN and at most 1.
struct Weights {
  float half_max, factor;

  INLINE Weights(int max_key, float inverse_temperature) {
    const Scale scale(max_key, inverse_temperature);
    half_max = scale.half_max, factor = scale.factor * LOG2_E;
  }
  INLINE float operator()(float x) const { return saturate(power_of_two(multiply_add(x, 0.5f, -half_max) * factor)); }
  INLINE u64 mass(float x) const { return (*this)(x) * MAX_MASS; }
};

// Before any other block may send: they wait at the cluster's barrier, where this arrives.
INLINE void prepare_scan() {
  const uint4 lowest = {u32(LOWEST_INT), u32(LOWEST_INT), u32(LOWEST_INT), u32(LOWEST_INT)};
  UNROLL for (int i = 0; i < MAX_CHUNKS / 4; i += THREADS)
    if (i + threadIdx.x < MAX_CHUNKS / 4) reinterpret_cast<uint4*>(shared.chunk_maxima)[i + threadIdx.x] = lowest;
  if (threadIdx.x < GROUPS) shared.list.scan.group_maxima[threadIdx.x] = LOWEST_INT;
  if (threadIdx.x < MAILBOXES) cluster::open(shared.mailboxes[threadIdx.x]);
  if (threadIdx.x == 0) shared.bound = LOWEST_INT, shared.chunk_count = shared.key_count = 0;
  cluster::arrive_release();
}

// The first block's copy of a shared word becomes `value`, once the mailbox is delivered.
INLINE void send_to_first(int mailbox, int* word, int value) {
  if (is_first_block()) *word = value;
  else cluster::send(0, shared.mailboxes[mailbox], word, value);
}

// The first block waits until it has so many words of each segment.
INLINE void collect_segments(int mailbox, int segments, int words) {
  const int own = u32(segments + cluster::size() - 1) >> lowest_set_bit(u32(cluster::size()));
  if (is_first_block()) __syncthreads();
  cluster::deliver(shared.mailboxes[mailbox], is_first_block() ? (segments - own) * words : 0);
}

// A reduce-scatter over teams of as many lanes as there are values: lane l of a team gets the maximum of value l.
// Each step halves the values that a lane holds, so there are far fewer shuffles than a maximum for each would take.
template <int DISTANCE = 1, int N>
INLINE float team_maxima(const Array<float, N>& values) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    const bool odd = wave::lane() & DISTANCE;
    Array<float, N / 2> halved;
    UNROLL for (int i = 0; i < N; i += 2)
      halved[i / 2] = larger(odd ? values[i + 1] : values[i], wave::shuffle_xor(odd ? values[i] : values[i + 1], DISTANCE));
    return team_maxima<2 * DISTANCE>(halved);
  }
}

// A lane's part of a tile. Its values may be NaN.
struct Tile {
  static constexpr int SIZE = MIN_CHUNK, LOADS = SIZE / QUAD;
  Array<float, SIZE> x;

  // Of value i from the lane's first.
  static INLINE constexpr int offset(int i) { return i / QUAD * QUAD * wave::SIZE + i % QUAD; }

  INLINE Array<float, LOADS> quad_maxima() const {
    Array<float, LOADS> maxima;
    UNROLL for (int i = 0; i < SIZE; i++) maxima[i / QUAD] = i % QUAD ? larger(x[i], maxima[i / QUAD]) : x[i];
    return maxima;
  }

  // Within the tile, for the whole wave.
  INLINE int first_index_of(float value) const {
    int first = TILE;
    UNROLL for (int i = SIZE - 1; i >= 0; i--) first = select(x[i] == value, offset(i), first);
    return -wave::team_max<wave::SIZE>(-first - wave::lane() * QUAD);
  }

  INLINE float weight(const Weights& weights) const {
    Array<float, QUAD> sums;
    UNROLL for (int i = 0; i < SIZE; i++) sums[i % QUAD] = i < QUAD ? weights(x[i]) : sums[i % QUAD] + weights(x[i]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  INLINE int count_from(float value) const {
    int count = 0;
    UNROLL for (int i = 0; i < SIZE; i++) count += x[i] >= value;
    return count;
  }
};

// What a wave has found in its segment so far. The weight and a rank's count are each lane's own.
struct SegmentScan {
  Segment found = {value_key_in(LOWEST_KEY), 0, 0};
  int best = LOWEST_INT;  // of all the wave's segments. A later one loses a tie, and then needs no index

  template <class Row>
  INLINE void add(const Row& row, const Tile& tile, int start, const Plan& plan) {
    const Array<float, Tile::LOADS> maxima = tile.quad_maxima();
    float own_max = float_from(NEGATIVE_INFINITY_BITS);
    UNROLL for (int i = 0; i < Tile::LOADS; i++) own_max = larger(maxima[i], own_max);
    const int tile_max = wave::team_max<wave::SIZE>(key_of(own_max)), max = larger(found.max, tile_max);

    if (plan.flags & Plan::ARGMAX && tile_max > best)
      best = tile_max, found.count = start + tile.first_index_of(value_of(tile_max));
    if (plan.flags & Plan::CHUNK_MAXIMA) {
      const int chunk_max = key_of(without_nan(team_maxima(maxima)));
      const int first = start + Tile::offset(wave::lane() % Tile::LOADS * QUAD) + wave::lane() / Tile::LOADS * MIN_CHUNK;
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
    const int word = select(wave::lane() == 0, found.max, select(wave::lane() == 1, bits_of(found.weight), found.count));
    if (wave::lane() < 3) send_to_first(SCAN_MAIL, &shared.list.scan.segments[raw][segment].max + wave::lane(), word);
    found = {value_key_in(LOWEST_KEY), 0, 0};
  }
};

// Has L2 fetch a tile, which a wave reads next.
template <class Row>
INLINE void prefetch_tile(const Row& row, int start) {
  constexpr int SIZE = size_of(Row::DTYPE);
  const int index = start + wave::lane() * MIN_CHUNK;
  if (index < row.columns && row.step == SIZE) prefetch(row.data + u32(index * SIZE));
}

// Leaves the segments and chunk maxima of shared.plan in the first block. After prepare_scan(), and after one wave has
// begun to write that plan. FLAGS are all that it may hold. ready() is called when it is known, before any edit.
template <u32 FLAGS, class Row, class Ready>
INLINE void scan(const Row& row, Ready ready) {
  using Packed = Quad<Row::DTYPE>;
  const BlockGroup group = BlockGroup::whole_cluster();
  const int shift = row.shift(), first_start = group.wave() * TILE << shift;
  const int whole = Row::EDITS || !Packed::are_packed(row.data, row.step) ? 0
                    : row.columns % QUAD                                   ? row.columns & -TILE
                                                                           : row.columns;
  SegmentScan segment;
  bool is_planned = false, raw = false;
  if (Row::EDITS) prefetch_tile(row, first_start);

  NO_UNROLL for (int start = first_start;;) {
    // The first loads are under way while the options are read.
    Array<Packed, Tile::LOADS> loaded;
    const int own = start + wave::lane() * QUAD;
    const char* address = row.data + u32(own * Packed::SIZE);
    if (!Row::EDITS) {
      UNROLL for (int i = 0; i < Tile::LOADS; i++)
        loaded[i].load_if(Tile::offset(i * QUAD) < whole - own, address + Tile::offset(i * QUAD) * Packed::SIZE);
    }
    const bool ends_segment = (start + TILE & (TILE << shift) - 1) == 0 || start + TILE >= row.columns;
    const int next = start + TILE + (ends_segment ? (group.waves() - 1) * TILE << shift : 0);
    if (!is_planned) cluster::wait(), __syncthreads(), ready(), is_planned = true;

    Plan plan = shared.plan;
    plan.flags &= FLAGS;
    if (plan.flags & Plan::SKIPS_ROW) return;
    if (start >= row.columns) break;
    if (raw) plan = {Plan::WEIGHTS, 1};
    Tile tile;
    if (start < whole) {
      UNROLL for (int i = 0; i < Tile::SIZE; i++) tile.x[i] = row.ranked(loaded[i / QUAD][i % QUAD]);
    } else {
      UNROLL for (int i = 0; i < Tile::SIZE; i += Fragment::SIZE) {
        const Fragment fragment = row.read(firsts_from(start + Tile::offset(i)), !raw);
        UNROLL for (int j = 0; j < Fragment::SIZE; j++) tile.x[i + j] = fragment.x[j];
      }
    }
    segment.add(row, tile, start, plan);
    if (ends_segment) segment.send(u32(start) / TILE >> shift, raw, plan);
    if (next < row.columns) start = next;
    else if (plan.flags & Plan::HAS_RAW_SCAN) start = first_start, raw = true;
    else break;
  }
  const u32 flags = shared.plan.flags & FLAGS;
  collect_segments(SCAN_MAIL, row.segments(),
                   (flags & Plan::HAS_RAW_SCAN ? 6 : 3) + (flags & Plan::CHUNK_MAXIMA ? wave::SIZE : 0));
}

}  // namespace sampling
