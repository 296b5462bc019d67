// Causal attention of one request's new tokens, over its past and themselves. Where the past lies and how long it is
// are read from memory, so one CUDA graph serves every past.
//
// The query heads of a KV head count as further rows. A block of `attend_split` takes some rows and a split of the
// keys, and each of its warps keeps sixteen rows in registers. `merge_splits` then weighs the splits.
#include "attention/score.cuh"
#include "engine/pack.cuh"

template <bool> struct Half {
  using Type = f16;
};
template <> struct Half<true> {
  using Type = bf16;
};
using T = Half<IS_BFLOAT16>::Type;

constexpr int KEY_THREADS = THREADS / TILE_KEYS, TILE_BYTES = TILE_KEYS * PITCH_BYTES;
static_assert(SIZE % 16 == 0 && TILE_KEYS % 16 == 0 && BLOCK_ROWS == THREADS / 32 * 16);

struct Past {
  const T *keys, *values;  // [page, head, token, :]
  const i64* places;       // each key's page, then its place in that. Without them, the keys start the first page.
  i64 count, page_stride, head_stride;
};

struct Turn {
  const Past* past;
  const T *query, *keys, *values;  // [token, head, :]
  T* out;
  float *results, *logs;  // of each split, as [split, token, head]. A log is that of the total weight, to base two.
  int tokens, kv_heads, group, splits, window;
  float scale;  // which gives powers of two
};

extern __shared__ __align__(16) u8 shared_memory[];  // for each stage, a tile of keys and one of values

DEVICE float weight_of(float score, float top) { return ptx::exp2(below_top(score, top)); }

struct Split {
  const Turn& turn;
  const Past past = *turn.past;
  const int lane = threadIdx.x % 32, rows = turn.tokens * turn.group, keys = past.count + turn.tokens;
  const int split = blockIdx.x % turn.splits, kv_head = blockIdx.x / turn.splits % turn.kv_heads;
  const int first_row = blockIdx.x / turn.splits / turn.kv_heads * BLOCK_ROWS + threadIdx.x / 32 * 16 + lane / 4;

  uint4 queries[SIZE / 16];
  float sums[SIZE / 8][4] = {};
  float tops[2] = {dead_score(), dead_score()}, totals[2] = {};  // of this lane's two rows

  // Rows past the end repeat the last one.
  DEVICE int row(int half) const { return min(first_row + 8 * half, rows - 1); }
  DEVICE int token(int half) const { return row(half) / turn.group; }
  DEVICE int vector(int half) const {
    return (token(half) * turn.kv_heads + kv_head) * turn.group + row(half) % turn.group;
  }
  DEVICE static u32 stage_of(int tile) { return ptx::shared_address(shared_memory) + tile % STAGES * 2 * TILE_BYTES; }

  DEVICE void run() {
    const int tiles = ceil_div(keys, TILE_KEYS);
    const int first = tiles * split / turn.splits, end = tiles * (split + 1) / turn.splits;
    for (int tile = first; tile < first + STAGES - 1; tile++) request(tile, end);
    load_queries();
    for (int tile = first; tile < end; tile++) {
      ptx::await_copies<STAGES - 2>();
      __syncthreads();  // The tile has landed, and nobody reads the one before any more.
      request(tile + STAGES - 1, end);
      float scores[TILE_KEYS / 8][4] = {};
      multiply_keys(scores, tile);
      weigh(scores, tile);
      add_values(scores, tile);
    }
    store();
  }

  // Keys past the last are zeros.
  DEVICE void request(int tile, int end) const {
    if (tile < end) {
      const int in_tile = threadIdx.x / KEY_THREADS, wanted = tile * TILE_KEYS + in_tile, key = min(wanted, keys - 1);
      const bool is_new = key >= past.count;
      const i64 offset = is_new ? ((key - past.count) * turn.kv_heads + kv_head) * SIZE : offset_in_past(key);
      const T *from_keys = is_new ? turn.keys : past.keys, *from_values = is_new ? turn.values : past.values;
#pragma unroll
      for (int at = threadIdx.x % KEY_THREADS * 8; at < SIZE; at += KEY_THREADS * 8) {
        const u32 to = stage_of(tile) + in_tile * PITCH_BYTES + at * sizeof(T);
        ptx::copy_or_zero(to, from_keys + offset + at, key == wanted);
        ptx::copy_or_zero(to + TILE_BYTES, from_values + offset + at, key == wanted);
      }
    }
    ptx::commit_copies();
  }

  DEVICE i64 offset_in_past(int key) const {
    const i64 page = past.places ? past.places[key] : 0, place = past.places ? past.places[past.count + key] : key;
    return page * past.page_stride + kv_head * past.head_stride + place * SIZE;
  }

  DEVICE void load_queries() {
    const auto pairs = [&](int half) {
      return reinterpret_cast<const u32*>(turn.query + vector(half) * SIZE) + lane % 4;
    };
    const u32 *upper = pairs(0), *lower = pairs(1);
#pragma unroll
    for (int step = 0; step < SIZE / 16; step++)
      queries[step] = {upper[8 * step], lower[8 * step], upper[8 * step + 4], lower[8 * step + 4]};
  }

  DEVICE void multiply_keys(float (&scores)[TILE_KEYS / 8][4], int tile) const {
    const u32 start = stage_of(tile) + (lane / 16 * 8 + lane % 8) * PITCH_BYTES + lane / 8 % 2 * 16;
#pragma unroll
    for (int step = 0; step < SIZE / 16; step++)
#pragma unroll
      for (int band = 0; band < TILE_KEYS / 8; band += 2) {
        const uint4 b = ptx::load_matrices_4(start + 8 * band * PITCH_BYTES + 32 * step);
        ptx::mma<T>(scores[band], queries[step], {b.x, b.y});
        ptx::mma<T>(scores[band + 1], queries[step], {b.z, b.w});
      }
  }

  // One step of the online softmax. The four lanes of a row agree on its top, and each has a part of its total.
  DEVICE void weigh(float (&scores)[TILE_KEYS / 8][4], int tile) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int first_distance = past.count + token(half) - (tile * TILE_KEYS + lane % 4 * 2);
      float top = tops[half];
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 4; i++) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = u32(first_distance - (i / 2 * 8 + i % 2)) < turn.window ? score * turn.scale : dead_score();
        top = max(top, score);
      }
      top = fold_lanes<4>(top, [](float a, float b) { return max(a, b); });
      const float fade = weight_of(tops[half], top);
      tops[half] = top, totals[half] *= fade;
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 4; i++) {
        float& score = scores[i / 2][2 * half + i % 2];
        totals[half] += score = weight_of(score, top);
      }
#pragma unroll
      for (auto& band : sums) band[2 * half] *= fade, band[2 * half + 1] *= fade;
    }
  }

  DEVICE void add_values(const float (&weights)[TILE_KEYS / 8][4], int tile) {
    const u32 start = stage_of(tile) + TILE_BYTES + lane % 16 * PITCH_BYTES + lane / 16 * 16;
#pragma unroll
    for (int step = 0; step < TILE_KEYS / 16; step++) {
      const auto &left = weights[2 * step], &right = weights[2 * step + 1];
      const uint4 a{ptx::narrow_pair<T>(left[0], left[1]), ptx::narrow_pair<T>(left[2], left[3]),
                    ptx::narrow_pair<T>(right[0], right[1]), ptx::narrow_pair<T>(right[2], right[3])};
#pragma unroll
      for (int band = 0; band < SIZE / 8; band += 2) {
        const uint4 b = ptx::load_matrices_4_transposed(start + 16 * step * PITCH_BYTES + 16 * band);
        ptx::mma<T>(sums[band], a, {b.x, b.y});
        ptx::mma<T>(sums[band + 1], a, {b.z, b.w});
      }
    }
  }

  DEVICE void store() const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float total = fold_lanes<4>(totals[half], [](float a, float b) { return a + b; });
      if (first_row + 8 * half >= rows) continue;
      const int at = split * rows * turn.kv_heads + vector(half);
      const float share = total ? 1 / total : 0;
      if (lane % 4 == 0) turn.logs[at] = tops[half] + log2(total);
#pragma unroll
      for (int band = 0; band < SIZE / 8; band++)
        write(turn.results + at * SIZE + 8 * band + lane % 4 * 2,
              Pack<float, 2>{share * sums[band][2 * half], share * sums[band][2 * half + 1]});
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) attend_split(const __grid_constant__ Turn turn) {
  Split{turn}.run();
}

extern "C" __global__ void merge_splits(const __grid_constant__ Turn turn) {
  const int at = MERGED_RUN * (blockIdx.x * THREADS + threadIdx.x), vectors = turn.tokens * turn.kv_heads * turn.group;
  if (at >= vectors * SIZE) return;
  const float* logs = turn.logs + at / SIZE;
  float top = dead_score(), total = 0, sums[MERGED_RUN] = {};
#pragma unroll 8
  for (int split = 0; split < turn.splits; split++) top = max(top, logs[split * vectors]);
#pragma unroll 8
  for (int split = 0; split < turn.splits; split++) {
    const float weight = weight_of(logs[split * vectors], top);
    const auto result = read<MERGED_RUN>(turn.results + split * vectors * SIZE + at);
    total += weight;
    for (int i = 0; i < MERGED_RUN; i++) sums[i] += weight * result.at[i];
  }
  Pack<T, MERGED_RUN> merged;
  for (int i = 0; i < MERGED_RUN; i++) merged.at[i] = cast<T>(sums[i] / total);
  write(turn.out + at, merged);
}
