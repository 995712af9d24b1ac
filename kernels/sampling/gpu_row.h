// Reading a row of logits on the GPU.
#pragma once
#include "common/gpu_load.h"
#include "common/gpu_pick.h"
#include "sampling/gpu_shared.h"

namespace sampling {

// The blocks that cooperate on a step: a whole cluster, or one block.
struct BlockGroup {
  int blocks, rank;

  static INLINE BlockGroup whole_cluster() { return {cluster::size(), cluster::rank()}; }
  static INLINE BlockGroup single_block() { return {1, 0}; }
  INLINE int threads() const { return blocks * THREADS; }
  INLINE int waves() const { return threads() / wave::SIZE; }
  // Waves alternate between the blocks, so that a short job is spread over all, and leaves the last waves idle.
  INLINE int wave() const { return wave::index() * blocks + rank; }
  INLINE int thread() const { return wave() * wave::SIZE + wave::lane(); }
  // The first of this wave's items, for a side job that goes to the last waves.
  INLINE int start_from_end() const { return (waves() - 1 - wave()) * wave::SIZE; }
  INLINE void sync() const { blocks > 1 ? cluster::sync() : __syncthreads(); }
  INLINE void sync_own_writes() const { blocks > 1 ? cluster::sync_own_writes() : __syncthreads(); }
};

// A few tokens of one thread, in runs of consecutive indices, with NaN as -inf. A place that holds no token is -inf
// with an index outside the row, so that its key is below every token's.
template <int RUNS, int RUN>
struct TokenFragment {
  static constexpr int SIZE = RUNS * RUN;
  Array<float, SIZE> x;
  Array<int, RUNS> first_indices;

  INLINE int index(int i) const { return first_indices[i / RUN] + i % RUN; }
  INLINE Key key(int i) const { return token_key(key_of(x[i]), index(i)); }

  // The same, where i is no constant.
  INLINE Key picked_key(u32 i) const {
    Array<int, SIZE> bits;
    UNROLL for (int j = 0; j < SIZE; j++) bits[j] = bits_of(x[j]);
    return token_key(key_of(float_from(pick<0, SIZE>(bits, i))), pick<0, RUNS>(first_indices, i / RUN) + i % RUN);
  }
};

struct Vector {
  u32 words[4] = {~0u, ~0u, ~0u, ~0u};  // NaN in every dtype
  INLINE void load_if(bool condition, const char* address) { load_vector_if(condition, words, address); }
};

// A vector made of single loads, with NaN for the indices outside the row.
template <Dtype DTYPE>
NO_INLINE Vector gather_vector(const char* row, i64 step, int first, u32 columns) {
  constexpr int PER_WORD = 4 / size_of(DTYPE);
  Vector vector;
  UNROLL for (int i = 0; i < 4 * PER_WORD; i++) {
    const u32 bits = first + i < columns ? load_bits<DTYPE>(row + (first + i) * step) : ~0u;
    u32& word = vector.words[i / PER_WORD];
    word = i % PER_WORD ? (word & 0xffff) | bits << 16 : bits;
  }
  return vector;
}

// A row is aligned vectors, and scalars before and after them. A strided row has only scalars.
// A chunk is a run of vectors, of at least 32 values.
template <Dtype DTYPE, bool MAY_NEGATE>
struct Row {
  static constexpr int SIZE = size_of(DTYPE), PER_VECTOR = sizeof(Vector) / SIZE, PER_WORD = PER_VECTOR / 4;
  static constexpr int MIN_CHUNK = 32 / PER_VECTOR;
  using Fragment = TokenFragment<1, PER_VECTOR>;
  const char* data;
  i64 step;
  int columns, head, vectors, chunk_shift;
  float sign;

  INLINE Row(const Batch& batch, u32 row)
      : data(batch.logits[row]), step(batch.logit_step), columns(batch.columns), sign(batch.negate ? -1.0f : 1.0f) {
    head = step == SIZE ? at_most(columns, -reinterpret_cast<u64>(data) % sizeof(Vector) / SIZE) : columns;
    vectors = u32(columns - head) / PER_VECTOR;
    chunk_shift = ceil_log2(MIN_CHUNK);
    while (vectors > MAX_CHUNKS << chunk_shift) chunk_shift++;
    keep_in_vgprs(step, columns, head, vectors, chunk_shift);
  }

  INLINE Key lowest_key() const { return token_key(value_key_in(LOWEST_KEY), columns - 1); }
  INLINE int first_index(int vector) const { return head + vector * PER_VECTOR; }
  INLINE int index_or_end(int vector) const { return vector < vectors ? first_index(vector) : columns; }
  INLINE u32 bits_at(u32 index) const { return load_bits<DTYPE>(data + index * step); }
  INLINE const char* address(u32 vector) const { return data + u32(head * SIZE + vector * u32(sizeof(Vector))); }

  // These may be NaN.
  INLINE float value(u32 word, int half = 0) const { return decode<DTYPE>(word, half) * (MAY_NEGATE ? sign : 1.0f); }
  INLINE float value(const Vector& vector, int i) const { return value(vector.words[i / PER_WORD], i % PER_WORD); }
  INLINE float max_of(const Vector& vector) const {
    float result = value(vector, 0);
    UNROLL for (int i = 1; i < PER_VECTOR; i++) result = larger(value(vector, i), result);
    return result;
  }

  INLINE Fragment fragment(const Vector& vector, int first_index) const {
    Fragment fragment = {{}, {first_index}};
    UNROLL for (int i = 0; i < PER_VECTOR; i++) fragment.x[i] = without_nan(value(vector, i));
    return fragment;
  }

  INLINE Key key_of_bits(u32 bits, int index) const { return token_key(key_of(without_nan(value(bits))), index); }

  // Scalars come in runs as long as a vector, which may reach past either end of the row. Later runs are empty.
  INLINE int scalar_runs() const { return ceil_div(head, PER_VECTOR) + (first_index(vectors) < columns); }
  INLINE int scalar_index(int run) const {
    return run < scalar_runs() ? first_index(run * PER_VECTOR < head ? -1 - run : vectors) : columns;
  }
  INLINE Vector scalar_vector(int run) const { return gather_vector<DTYPE>(data, step, scalar_index(run), columns); }
};

// Tokens for a BlockGroup to iterate over: the whole row, or its scalars and the listed chunks.
// A thread takes VALUES at a time.
template <class Row, int VALUES = 16>
struct Tokens {
  static constexpr int PER_VECTOR = Row::PER_VECTOR, LOADS = VALUES / PER_VECTOR, TILE = LOADS * wave::SIZE;
  using Fragment = TokenFragment<LOADS, PER_VECTOR>;
  Row row;
  bool listed = false;
  int chunks = 0;
  BlockGroup group = BlockGroup::whole_cluster();

  // The vector at this place among the listed chunks', or one past the row's end.
  INLINE int listed_vector(int place) const {
    const int slot = place >> row.chunk_shift;
    const int chunk = slot < chunks ? shared.chunks[slot] : MAX_CHUNKS;
    return place + ((chunk - slot) << row.chunk_shift);
  }

  // Calls visit(fragment) in whole waves until all are seen. A backward pass finds the previous pass's end in L2.
  template <class Visit>
  INLINE void for_each(bool backward, Visit visit) const {
    const int waves = group.waves(), scalar_runs = row.scalar_runs();
    const int tiles = u32((listed ? chunks << row.chunk_shift : row.vectors) + TILE - 1) / TILE;
    const u32 whole_tiles = listed ? 0 : u32(row.vectors) / TILE;
    int tile = backward ? tiles - 1 - group.wave() : group.wave(), scalar_run = group.start_from_end();
    Array<Vector, LOADS> next;
    Array<int, LOADS> next_indices = {};

    // Each iteration starts the loads for the next. One loop serves vectors and scalars, to compile `visit` once.
    bool loaded = false;
    NO_UNROLL do {
      const bool visits = loaded;
      Fragment fragment = {{}, next_indices};
      UNROLL for (int i = 0; i < Fragment::SIZE; i++)
        fragment.x[i] = without_nan(row.value(next[i / PER_VECTOR], i % PER_VECTOR));
      const int start = tile * TILE + wave::lane();
      loaded = true;
      if (u32(tile) < whole_tiles) {
        UNROLL for (int i = 0; i < LOADS; i++) {
          next[i].load_if(true, row.address(start) + i * wave::SIZE * sizeof(Vector));
          next_indices[i] = row.first_index(start + i * wave::SIZE);
        }
      } else if (u32(tile) < tiles) {
        UNROLL for (int i = 0; i < LOADS; i++) {
          const int vector = listed ? listed_vector(start + i * wave::SIZE) : start + i * wave::SIZE;
          (next[i] = {}).load_if(vector < row.vectors, row.address(vector));
          next_indices[i] = row.index_or_end(vector);
        }
      } else if (scalar_run < scalar_runs) {
        UNROLL for (int i = 0; i < LOADS; i++) {
          next[i] = i ? Vector{} : row.scalar_vector(scalar_run + wave::lane());
          next_indices[i] = i ? row.columns : row.scalar_index(scalar_run + wave::lane());
        }
        scalar_run += group.threads();
      } else {
        loaded = false;
      }
      tile += backward ? -waves : waves;
      if (visits) visit(fragment);
    } while (loaded);
  }

  INLINE bool are_few() const {
    return group.blocks == 1 && chunks << row.chunk_shift <= 2 * THREADS && row.scalar_runs() <= wave::SIZE;
  }

  // Takes less time to start: calls visit(a single vector's fragment), and spreads them over all waves.
  template <class Visit>
  INLINE void for_each_of_few(Visit visit) const {
    Array<Vector, 2> loaded;
    const int vectors[] = {listed_vector(threadIdx.x), listed_vector(THREADS + threadIdx.x)};
    UNROLL for (int i = 0; i < 2; i++) loaded[i].load_if(vectors[i] < row.vectors, row.address(vectors[i]));
    if (wave::index() == WAVES - 1 && row.scalar_runs())
      visit(row.fragment(row.scalar_vector(wave::lane()), row.scalar_index(wave::lane())));
    UNROLL for (int i = 0; i < 2; i++)
      if (wave::any(vectors[i] < row.vectors)) visit(row.fragment(loaded[i], row.index_or_end(vectors[i])));
  }
};

}  // namespace sampling
