// Reading a row of logits on the GPU.
#pragma once
#include "common/gpu_load.h"
#include "sample/gpu_shared.h"

// The blocks that take a step together: a whole cluster, or one block.
struct Crew {
  int blocks, rank;

  static INLINE Crew whole_cluster() { return {cluster::size(), cluster::rank()}; }
  static INLINE Crew alone() { return {1, 0}; }
  INLINE int threads() const { return blocks * THREADS; }
  // Waves alternate between the blocks, so that a short job is spread over all.
  INLINE int wave() const { return threadIdx.x / wave::SIZE * blocks + rank; }
  INLINE int thread() const { return wave() * wave::SIZE + wave::lane(); }
  INLINE int thread_from_end() const { return threads() - 1 - thread(); }
  INLINE void sync() const { blocks > 1 ? cluster::sync() : __syncthreads(); }
};

// A few tokens of one thread, in runs of consecutive indices. NaN has become -inf and -0.0 has become 0.0; a place
// that holds no token is NaN, whose key is in no range.
template <int RUNS, int RUN>
struct Handful {
  static constexpr int SIZE = RUNS * RUN;
  Array<float, SIZE> x;
  Array<int, RUNS> first_indices;

  INLINE int index(u32 i) const { return pick(first_indices, i / RUN) + i % RUN; }
  INLINE Key key(u32 i) const { return token_key(flip_negative(bits_of(pick(x, i))), index(i)); }
};

INLINE float zero_or_nan(bool is_token) { return is_token ? 0.0f : float_from(NAN_BITS); }

struct Vector {
  u32 words[4];
};

// A row is aligned vectors, and loose values before and after them. In a strided row all are loose.
// A chunk is a run of vectors, of at least 32 values.
template <Dtype DTYPE, bool MAY_NEGATE>
struct Row {
  static constexpr int SIZE = size_of(DTYPE), PER_VECTOR = sizeof(Vector) / SIZE, PER_WORD = PER_VECTOR / 4;
  static constexpr int LEAST_CHUNK_SHIFT = ceil_log2(32 / PER_VECTOR);
  const char* data;
  i64 step;
  int columns, head, vectors, chunk_shift;
  float sign;

  INLINE Row(const Batch& batch, u32 row)
      : data(batch.logits[row]), step(batch.logit_step), columns(batch.columns), sign(batch.negate ? -1.0f : 1.0f) {
    head = step == SIZE ? at_most(columns, -reinterpret_cast<u64>(data) % sizeof(Vector) / SIZE) : columns;
    vectors = u32(columns - head) / PER_VECTOR;
    chunk_shift = LEAST_CHUNK_SHIFT;
    while (vectors > MOST_CHUNKS << chunk_shift) chunk_shift++;
  }

  INLINE int first_index(int vector) const { return head + vector * PER_VECTOR; }

  INLINE u32 bits_at(int index) const { return load_bits<DTYPE>(data + index * step); }
  INLINE void load(Vector& into, int vector) const {
    load_vector(into.words, data + head * SIZE + u64(u32(vector)) * sizeof(Vector));
  }

  // These may be NaN.
  INLINE float value(u32 word, int half = 0) const { return decode<DTYPE>(word, half) * (MAY_NEGATE ? sign : 1.0f); }
  INLINE float value(const Vector& vector, int i) const { return value(vector.words[i / PER_WORD], i % PER_WORD); }

  // Loose values come in runs that are no longer than a vector.
  INLINE int loose_runs() const { return ceil_div(head, PER_VECTOR) + (first_index(vectors) < columns); }
  INLINE Handful<1, PER_VECTOR> loose_run(int run) const {
    const bool in_head = run * PER_VECTOR < head;
    const int first = in_head ? run * PER_VECTOR : first_index(vectors), end = in_head ? head : columns;
    Handful<1, PER_VECTOR> loose = {{}, {first}};
    UNROLL for (int i = 0; i < PER_VECTOR; i++) {
      const float x = value(bits_at(at_most(end - 1, first + i)));
      loose.x[i] = without_nan(x) + zero_or_nan(first + i < end);
    }
    return loose;
  }
};

// Tokens that a crew goes through: a row's loose values, and all its vectors or those of shared.chunks.
template <class Row>
struct Tokens {
  static constexpr int PER_VECTOR = Row::PER_VECTOR, LOADS = 16 / PER_VECTOR;
  using Handful = ::Handful<LOADS, PER_VECTOR>;
  Row row;
  Crew crew;
  int vectors;
  bool listed;

  static INLINE Tokens all(const Row& row, Crew crew) { return {row, crew, row.vectors, false}; }
  static INLINE Tokens of_chunks(const Row& row, int count) {
    return {row, Crew::alone(), count << row.chunk_shift, true};
  }

  // Calls visit(handful) until all are seen. A pass that turns back finds the end of the last one in L2.
  template <class Visit>
  INLINE void for_each(bool backward, Visit visit) const {
    const int threads = crew.threads(), stride = LOADS * threads;
    const auto vector_at = [&](int number) {
      number = at_most(vectors - 1, number);
      if (!listed) return backward ? vectors - 1 - number : number;
      return shared.chunks[number >> row.chunk_shift] << row.chunk_shift | number & ((1 << row.chunk_shift) - 1);
    };
    Array<Vector, LOADS> next = {};
    Array<int, LOADS> next_at = {};

    // Each turn starts the loads for the next. One loop serves vectors and loose values, to compile `visit` once.
    int start = crew.thread() - stride, loose_run = crew.thread_from_end();
    NO_UNROLL for (; start < vectors || loose_run < row.loose_runs(); start += stride) {
      Handful handful;
      UNROLL for (int i = 0; i < LOADS; i++) {
        const float blank = zero_or_nan(start + i * threads < vectors && next_at[i] < row.vectors);
        handful.first_indices[i] = row.first_index(next_at[i]);
        UNROLL for (int j = 0; j < PER_VECTOR; j++)
          handful.x[i * PER_VECTOR + j] = without_nan(row.value(next[i], j)) + blank;
      }
      if (start + stride < vectors) {
        UNROLL for (int i = 0; i < LOADS; i++) next_at[i] = vector_at(start + stride + i * threads);
        UNROLL for (int i = 0; i < LOADS; i++) row.load(next[i], at_most(row.vectors - 1, next_at[i]));
      }
      if (start < 0) continue;
      if (start >= vectors) {
        const auto loose = row.loose_run(loose_run);
        handful.first_indices[0] = loose.index(0);
        UNROLL for (int j = 0; j < PER_VECTOR; j++) handful.x[j] = loose.x[j];
        loose_run += threads;
      }
      visit(handful);
    }
  }
};
