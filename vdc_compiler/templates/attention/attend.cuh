// Attention of up to 128 query rows over blocks of keys and values popped from the ring.
//
// A block takes three phases. For the dot products the warps divide the rows, the keys and, if some are left, the
// depth. A team of lanes then takes each row's softmax. For the values the warps divide the head's columns, so no sums
// need to meet at the end.
//
// ldmatrix takes an address for each row, which is used three ways: the eight keys of an mma come from eight pieces,
// free of bank conflicts; a new KV row is read from the arena in place of the stale one; and a dead key's value is read
// from a row of zeros, so that a NaN in it goes nowhere.
//
// Latent keys are a row of the first tile and one of the second, side by side. The first is then also the value.
#pragma once
#include "attention/finalise.cuh"

template <class A> struct Attend {
  using T = typename A::Type;
  static constexpr int KEY_SIZE = A::KEY_BYTES / sizeof(T), VALUE_SIZE = A::VALUE_BYTES / sizeof(T);
  static constexpr int QUERY_SIZE = KEY_SIZE + A::IS_LATENT * VALUE_SIZE, SIZE = Finalise<A>::SIZE;
  static constexpr int BLOCK_KEYS = PIECES * A::PIECE_KEYS;
  static constexpr int TILES = ceil_div(A::ROWS, 16), HALVES = A::ROWS > 8 ? 2 : 1;  // of an mma's 16 rows
  static constexpr int TILE_WARPS = A::KEY_WARPS * A::DEPTH_WARPS;
  static constexpr int STEPS = ceil_div(QUERY_SIZE / 16, A::DEPTH_WARPS);  // of a dot product, for each warp
  static constexpr int LANES = 4 * TILE_WARPS / HALVES;                    // of a row's softmax
  static constexpr int BANDS = ceil_div(SIZE, 8 * COMPUTE_WARPS);          // of eight columns, for each warp
  static_assert(TILES * TILE_WARPS <= COMPUTE_WARPS && KEY_SIZE % 16 == 0 && VALUE_SIZE % 16 == 0 &&
                A::PIECE_KEYS % 2 == 0 && COMPUTE_WARPS == 8);

  // Column 8 * n + piece of a block is key n of that piece.
  struct alignas(16) Work {
    float dots[A::DEPTH_WARPS][A::ROWS][BLOCK_KEYS + 8];
    T weights[A::ROWS][BLOCK_KEYS + 8];
    T zeros[SIZE];
    u32 value_rows[BLOCK_KEYS];
    u32 live_rows[2][BLOCK_KEYS];  // those, or the zeros. One block's are written while the last one's are read.
    float fades[A::ROWS];          // of each row's earlier sums
    typename Finalise<A>::Work end;
  };
  static_assert(sizeof(Work) <= A::WORK_BYTES);

  // KV rows that this launch computes, in the arena.
  template <class Position> struct NewRows {
    const Position* positions;
    const T *keys, *values;
  };
  // The new rows of all requests, with their offsets in a paged cache. They are staged only if they are `needed`.
  struct SharedRows {
    bool needed;
    NewRows<i64> rows;
    const i64* page_starts;
    i64 pages, key_stride;
  };
  struct Mask {
    const typename A::Mask* entries;
    i64 strides[4];
  };

  Finalise<A> item;
  const T* query;
  NewRows<int> new_rows;
  SharedRows shared;
  Work& work;
  Mask mask;

  Compute& engine = item.engine;
  const KvSplit& split = item.split;
  const int live = split.live, end = split.end;
  const bool dense = !A::MASKED || split.dense;
  float sums[TILES][BANDS][4] = {};
  float top = dead_score(), total = 0;  // of the row `softmax_row()`; each of its lanes has a part of the total

  // Whether a key of the split's blocks is between its request's first live key and its last.
  DEVICE bool in_span(int key) const { return key < end && (!A::IN_ONE_PAGE || key >= live); }
  DEVICE static int sums_row(int tile, int half) { return 16 * tile + 8 * half + lane() / 4; }
  DEVICE static bool has_half(int tile, int half) { return 16 * tile + 8 * half < A::ROWS; }
  DEVICE static int softmax_row() { return thread_number() / LANES; }
  DEVICE static int warp_tile() { return TILES > 1 ? warp() / TILE_WARPS : 0; }
  DEVICE static int depth_warp() { return warp() / A::KEY_WARPS % A::DEPTH_WARPS; }

  // Where in the depth one of this warp's steps lies. The last step may be past its end.
  DEVICE static int depth_of(int step) { return 16 * (step * A::DEPTH_WARPS + depth_warp()); }

  // The large operand of an mma. Shared memory's speed is the limit here, so rows that do not exist are not read.
  DEVICE uint4 load_tile(const T* first_row, int pitch, int tile) const {
    const int rows = A::ROWS < A::BLOCK_ROWS ? min(A::ROWS, A::BLOCK_ROWS - item.slice * A::ROWS) : A::ROWS;
    const int row = min(16 * tile + lane() % (8 * HALVES), rows - 1);
    const u32 address = ptx::shared_address(first_row + row * pitch + lane() / (8 * HALVES) % 2 * 8);
    if (HALVES == 2) return ptx::load_matrices_4(address);
    const uint2 low = ptx::load_matrices_2(address);
    return {low.x, 0, low.y, 0};
  }

  DEVICE void run() {
    if (split.index >= split.count) return;
    uint4 queries[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; step++)
      queries[step] = load_tile(query + min(depth_of(step), QUERY_SIZE - 16), A::QUERY_PITCH, warp_tile());
#pragma unroll
    for (int first = 0; first < SIZE; first += COMPUTE_THREADS)
      if (first + thread_number() < SIZE) work.zeros[first + thread_number()] = {};

#pragma unroll 1
    for (int first = split.first, side = 0; first < end; first += BLOCK_KEYS, side ^= 1) {
      const u32 key_tile = engine.pop_tile(), value_tile = engine.pop_tile();
      if (warp_tile() < TILES) multiply_keys(queries, first, {engine.slot(key_tile), engine.slot(value_tile)}, side);
      engine.sync();
      if (32 / LANES * warp() < A::ROWS) weigh(first, side);
      engine.sync();
      add_values(side);
      engine.free_tiles(key_tile, value_tile);
    }
    total = fold_lanes<LANES>(total, [](float a, float b) { return a + b; });
    if (lane() % LANES == 0 && softmax_row() < A::ROWS) work.end.totals[softmax_row()] = {top, total};
    engine.sync();
    item.finalise(work.end, *this);
  }

  struct Row {
    u32 key, value;  // addresses in shared memory

    template <class Position> DEVICE static Row among(const NewRows<Position>& rows, int number) {
      return {ptx::shared_address(rows.keys + number * KEY_SIZE),
              ptx::shared_address(rows.values + number * VALUE_SIZE)};
    }
  };

  // False only if none of the request's new rows lies in the block. One is compared as quickly as it is searched for.
  DEVICE bool may_have_new_rows(int first) const {
    static_assert(A::NEW_ROWS <= 32);
    if constexpr (A::NEW_ROWS <= 1) return true;
    else return __any_sync(ALL_LANES, u32(new_rows.positions[min(lane(), A::NEW_ROWS - 1)] - first) < BLOCK_KEYS);
  }

  // Where a key's row is: in the tiles, unless this launch replaces it.
  DEVICE Row row_of(int key, Row row, bool may_be_new) const {
    if (A::SHARED_ROWS && shared.needed && key < end) {
      const i64 page_start = shared.page_starts[split.request * shared.pages + u32(key) / A::PAGE_KEYS];
      const i64 offset = page_start + u32(key) % A::PAGE_KEYS * shared.key_stride;
#pragma unroll 1
      for (int number = 0; number < A::SHARED_ROWS; number++)
        if (offset == shared.rows.positions[number]) row = Row::among(shared.rows, number);
    }
#pragma unroll
    for (int token = 0; may_be_new && token < A::NEW_ROWS; token++)
      if (key == new_rows.positions[token]) row = Row::among(new_rows, token);
    return row;
  }

  DEVICE void multiply_keys(const uint4 (&queries)[STEPS], int first, Row tiles, int side) {
    const int piece = lane() % PIECES, place = piece * PITCH_BYTES;
    const bool may_be_new = may_have_new_rows(first);
    // Many rows leave registers for a second round only if it is the last.
    constexpr int UNROLL = TILES > 1 && A::PIECE_KEYS > 2 * A::KEY_WARPS ? 1 : 2;
#pragma unroll UNROLL
    for (int round = 0; round < ceil_div(A::PIECE_KEYS, A::KEY_WARPS); round++) {
      const int n = round * A::KEY_WARPS + warp() % A::KEY_WARPS, key = first + piece * A::PIECE_KEYS + n;
      if (A::PIECE_KEYS % A::KEY_WARPS && n >= A::PIECE_KEYS) break;
      const Row in_tiles{tiles.key + place + n * A::KEY_BYTES, tiles.value + place + n * A::VALUE_BYTES};
      const Row source = row_of(key, in_tiles, may_be_new);
      float dots[2][4] = {};  // two chains of dependent mmas, each half as long
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
        const int depth = depth_of(step);
        if (QUERY_SIZE / 16 % A::DEPTH_WARPS && depth >= QUERY_SIZE) break;
        const u32 row = !A::IS_LATENT || depth < KEY_SIZE ? source.key : source.value - A::KEY_BYTES;
        ptx::mma<T>(dots[step % 2], queries[step], ptx::load_matrices_2(row + 2 * depth + lane() / 8 % 2 * 16));
      }
#pragma unroll
      for (int half = 0, i = 0; half < HALVES; half++, i += 2)
        if (const int row = sums_row(warp_tile(), half); row < A::ROWS)
          write(&work.dots[depth_warp()][row][8 * n + lane() % 4 * 2],
                Pack<float, 2>{dots[0][i] + dots[1][i], dots[0][i + 1] + dots[1][i + 1]});
      if (lane() < PIECES && (A::KEY_WARPS == COMPUTE_WARPS || warp() < A::KEY_WARPS)) {
        const u32 value = work.value_rows[8 * n + piece] = A::IS_LATENT ? source.key : source.value;
        work.live_rows[side][8 * n + piece] = dense && in_span(key) ? value : ptx::shared_address(work.zeros);
      }
    }
  }

  // The score under the mask. A key that any row attends to gets its value back.
  DEVICE float masked(float score, int key, int column, int side) const {
    const int row = item.first_row + softmax_row(), head = item.head * A::GROUP + row / item.tokens;
    if (softmax_row() >= item.rows) return dead_score();
    const auto entry = mask.entries[split.request * mask.strides[0] + head * mask.strides[1] +
                                    row % item.tokens * mask.strides[2] + key * mask.strides[3]];
    constexpr bool ADDS = !same_type<typename A::Mask, bool>;
    if (ADDS ? cast<float>(entry) == dead_score() : !cast<bool>(entry)) return dead_score();
    work.live_rows[side][column] = work.value_rows[column];
    return ADDS ? A::masked_score(score + cast<float>(entry)) : score;
  }

  // A lane takes some runs of neighbouring columns.
  static constexpr int RUN = BLOCK_KEYS > 2 * LANES ? 4 : BLOCK_KEYS > LANES ? 2 : 1;
  static constexpr int RUNS = ceil_div(BLOCK_KEYS, RUN* LANES);
  template <class Visit> DEVICE static void for_scores(Visit visit) {
#pragma unroll
    for (int i = 0; i < RUNS * RUN; i++) visit(i / RUN, i % RUN);
  }

  // One step of the online softmax.
  DEVICE void weigh(int first, int side) {
    const int row = min(softmax_row(), A::ROWS - 1);
    const auto column = [](int run) { return (run * LANES + lane() % LANES) * RUN; };
    const auto exists = [&](int run) { return BLOCK_KEYS % (RUN * LANES) == 0 || column(run) < BLOCK_KEYS; };
    const auto key_of = [&](int column) { return first + column % PIECES * A::PIECE_KEYS + column / PIECES; };
    Pack<float, RUN> scores[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; run++)
#pragma unroll
      for (int part = 0; part < A::DEPTH_WARPS; part++) {
        const auto dots = read<RUN>(&work.dots[part][row][exists(run) ? column(run) : 0]);
#pragma unroll
        for (int i = 0; i < RUN; i++) scores[run].at[i] = part ? scores[run].at[i] + dots.at[i] : dots.at[i];
      }
    const auto counts = [&](int run, int i) { return exists(run) && in_span(key_of(column(run) + i)); };
    for_scores(
        [&](int run, int i) { scores[run].at[i] = counts(run, i) ? A::score(scores[run].at[i]) : dead_score(); });
    if (!dense)
      for_scores([&](int run, int i) {
        const int at = column(run) + i;
        if (counts(run, i)) scores[run].at[i] = masked(scores[run].at[i], key_of(at), at, side);
      });

    float higher = top;
    for_scores([&](int run, int i) { higher = fmaxf(higher, scores[run].at[i]); });
    higher = team_maximum(higher);
    const float fade = weight(top, higher);
    top = higher, total *= fade;
    Pack<T, RUN> weights[RUNS];
    for_scores([&](int run, int i) {
      const float each = weight(scores[run].at[i], top);
      total += each, weights[run].at[i] = cast<T>(each);
    });
    if (softmax_row() >= A::ROWS) return;
    if (lane() % LANES == 0) work.fades[row] = fade;
#pragma unroll
    for (int run = 0; run < RUNS; run++)
      if (exists(run)) write(&work.weights[row][column(run)], weights[run]);
  }

  // A warp reduces integers in one instruction. Floats order like integers once the negative ones' bits are flipped.
  DEVICE static float team_maximum(float value) {
    if constexpr (LANES < 32) return fold_lanes<LANES>(value, [](float a, float b) { return fmaxf(a, b); });
    const auto ordered = [](int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
    return __int_as_float(ordered(__reduce_max_sync(ALL_LANES, ordered(__float_as_int(value)))));
  }

  DEVICE static int band_column(int band) { return 8 * (band * COMPUTE_WARPS + warp()); }
  DEVICE static bool has_band(int band) { return SIZE % (8 * COMPUTE_WARPS) == 0 || band_column(band) < SIZE; }

  DEVICE void add_values(int side) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int half = 0; half < HALVES && has_half(tile, half); half++) {
        const float fade = work.fades[min(sums_row(tile, half), A::ROWS - 1)];
#pragma unroll
        for (auto& band : sums[tile]) band[2 * half] *= fade, band[2 * half + 1] *= fade;
      }
    u32 rows[BLOCK_KEYS / 16];
#pragma unroll
    for (int i = 0; i < BLOCK_KEYS / 16; i++) rows[i] = work.live_rows[side][16 * i + lane() % 16];
#pragma unroll
    for (int i = 0; i < BLOCK_KEYS / 16; i++) {
      uint2 values[BANDS] = {};
#pragma unroll
      for (int band = 0; band < BANDS; band++)
        if (has_band(band)) values[band] = ptx::load_matrices_2_transposed(rows[i] + band_column(band) * sizeof(T));
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        const uint4 weights = load_tile(&work.weights[0][16 * i], BLOCK_KEYS + 8, tile);
#pragma unroll
        for (int band = 0; band < BANDS; band++) ptx::mma<T>(sums[tile][band], weights, values[band]);
      }
    }
  }

  template <class Visit> DEVICE void for_sums(Visit visit) const {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int half = 0; half < HALVES; half++) {
        // With many rows, one branch around all of a row's pairs lets them share the work on their address.
        if (TILES > 1 && !(has_half(tile, half) && sums_row(tile, half) < item.rows)) continue;
#pragma unroll
        for (int band = 0; band < BANDS; band++)
          if (const float* pair = sums[tile][band] + 2 * half; sums_row(tile, half) < item.rows && has_band(band))
            visit(sums_row(tile, half), band_column(band) + lane() % 4 * 2, Pack<float, 2>{pair[0], pair[1]});
      }
  }
};
