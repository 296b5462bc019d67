// Attention of up to 16 query rows over blocks of keys and values popped from the ring.
//
// Each block takes two phases. For the scores, the warps divide the keys; for the softmax and the values, they divide
// the head's columns, so no sums need to meet at the end. ldmatrix takes an address for each row, which is used three
// ways: the eight keys of an mma come from eight pieces, free of bank conflicts; a fresh row is read from the arena in
// place of the stale one; and a dead key's value is read from a row of zeros, so that a NaN in it goes nowhere.
#pragma once
#include "compute.cuh"

template <class A> struct Attend {
  using T = typename A::Type;
  static constexpr int SIZE = A::ROW_BYTES / sizeof(T), BLOCK_KEYS = PIECES * A::PIECE_KEYS;
  static constexpr int HALVES = ceil_div(A::ROWS, 8);              // of an mma's 16 rows
  static constexpr int BANDS = ceil_div(SIZE, 8 * COMPUTE_WARPS);  // of eight columns, for each warp
  static constexpr int PARTIAL_PITCH = SIZE + 4;                   // a row's sums, its greatest score, its total weight
  static_assert(A::ROWS <= 16 && SIZE % 16 == 0 && A::PIECE_KEYS % 2 == 0);

  struct Work {
    float scores[2][A::ROWS][BLOCK_KEYS + 8];  // one block's are written while the last one's are read
    u32 value_rows[2][BLOCK_KEYS];
    T zeros[SIZE];
    alignas(16) int ticket;
  };
  static_assert(sizeof(Work) <= A::WORK_BYTES);

  Compute& engine;
  const T* query;
  const int *span, *positions;
  const T *fresh_keys, *fresh_values;
  Work& work;
  T* result;
  float* partials;
  int* tickets;
  const typename A::Mask* mask;

  const int part = engine.instruction->part(), unit = part / A::SPLITS, head = unit / A::ROW_BLOCKS;  // of all requests
  const int first_row = unit % A::ROW_BLOCKS * A::ROWS, rows = min(A::ROWS, A::GROUP* A::TOKENS - first_row);
  const KeyShare keys = share_keys(span[0], span[1], part % A::SPLITS, A::SPLITS, BLOCK_KEYS, A::SPLIT_BLOCKS);
  const bool dense = !A::MASKED || span[2];
  float sums[BANDS][4] = {}, tops[HALVES], totals[HALVES] = {};

  DEVICE static float lowest() { return __int_as_float(0xff800000); }
  DEVICE static float weight(float score, float top) {
    constexpr float LOG2_E = 1.44269504f;
    return ptx::exp2((score - (top == lowest() ? 0.f : top)) * LOG2_E);  // zero for a dead key, even among dead keys
  }
  DEVICE static int own_row(int half) { return 8 * half + lane() / 4; }

  DEVICE void run() {
    if (part % A::SPLITS >= keys.live_splits) return;
    if (threadIdx.x < SIZE) work.zeros[threadIdx.x] = {};
    uint4 queries[SIZE / 16];
    const T* row = query + min(lane() % 16, A::ROWS - 1) * A::QUERY_PITCH + lane() / 16 * 8;
#pragma unroll
    for (int i = 0; i < SIZE / 16; i++) queries[i] = ptx::load_matrices_4(ptx::shared_address(row + 16 * i));
#pragma unroll
    for (float& top : tops) top = lowest();

#pragma unroll 1
    for (int first = keys.first, side = 0; first < keys.end; first += BLOCK_KEYS, side ^= 1) {
      if (dense) score<true>(queries, first, side);
      else score<false>(queries, first, side);
      engine.sync();
      weigh(side);
    }
#pragma unroll
    for (float& total : totals) {
      total += __shfl_xor_sync(ALL_LANES, total, 1);
      total += __shfl_xor_sync(ALL_LANES, total, 2);
    }
    if (A::SPLITS == 1 || keys.live_splits == 1) finish();
    else if (leave_partials()) merge();
  }

  // The address of a key's row: in the tile, unless this launch has replaced it.
  DEVICE u32 row_of(int key, const u8* stored, const T* fresh) const {
    u32 address = ptx::shared_address(stored);
#pragma unroll
    for (int token = 0; token < A::FRESH; token++)
      if (key == positions[token]) address = ptx::shared_address(fresh + token * SIZE);
    return address;
  }

  // Whether a row attends to a key; a mask that is not boolean is also added to the score.
  DEVICE bool is_live(int row, int key, float& score) const {
    if (row >= rows || key >= keys.end) return false;
    const int query_head = head % A::HEADS * A::GROUP + (first_row + row) / A::TOKENS;
    const auto entry = mask[head / A::HEADS * A::MASK_STRIDE_0 + query_head * A::MASK_STRIDE_1 +
                            (first_row + row) % A::TOKENS * A::MASK_STRIDE_2 + key * A::MASK_STRIDE_3];
    if constexpr (same_type<typename A::Mask, bool>) return entry;
    else return score += cast<float>(entry), cast<float>(entry) != lowest();
  }

  // Whether any row attends to a piece's key, given what each lane knows of its own two keys.
  DEVICE static bool is_wanted(const bool (&wanted)[2], int piece) {
    const u32 even = __ballot_sync(ALL_LANES, wanted[0]), odd = __ballot_sync(ALL_LANES, wanted[1]);
    return (piece % 2 ? odd : even) & 0x11111111u << piece / 2;
  }

  // Column 8 * n + piece of the scores is key n of that piece.
  template <bool DENSE> DEVICE void score(const uint4 (&queries)[SIZE / 16], int first, int side) {
    const int piece = lane() % PIECES, piece_first = first + piece * A::PIECE_KEYS;
    const u8* key_rows = engine.next_tile() + piece * KEY_PITCH_BYTES;
    Cursor after = engine.ring;
    after.advance(engine.launch.slots);
    const u8* value_rows = engine.slot(after.slot) + piece * KEY_PITCH_BYTES;
    engine.await_tile();
#pragma unroll
    for (int round = 0; round < ceil_div(A::PIECE_KEYS, COMPUTE_WARPS); round++) {
      const int n = round * COMPUTE_WARPS + warp();
      if (A::PIECE_KEYS % COMPUTE_WARPS && n >= A::PIECE_KEYS) break;
      const u32 row = row_of(piece_first + n, key_rows + n * A::ROW_BYTES, fresh_keys) + lane() / 8 % 2 * 16;
      float dots[2][4] = {};
#pragma unroll
      for (int i = 0; i < SIZE / 16; i++) ptx::mma<T>(dots[i % 2], queries[i], ptx::load_matrices_2(row + 32 * i));

      bool wanted[2] = {};  // by any of this lane's rows, for each of its two keys
#pragma unroll
      for (int half = 0; half < HALVES; half++) {
        Pack<float, 2> scores;
#pragma unroll
        for (int i = 0; i < 2; i++) {
          float score = (dots[0][2 * half + i] + dots[1][2 * half + i]) * A::SCALE;
          const int key = first + (lane() % 4 * 2 + i) * A::PIECE_KEYS + n;
          const bool live = DENSE ? key < keys.end : is_live(own_row(half), key, score);
          scores.at[i] = live ? score : lowest();
          wanted[i] |= live;
        }
        if (own_row(half) < A::ROWS) write(&work.scores[side][own_row(half)][8 * n + lane() % 4 * 2], scores);
      }
      const bool live = DENSE ? piece_first + n < keys.end : is_wanted(wanted, piece);
      const u32 value = row_of(piece_first + n, value_rows + n * A::ROW_BYTES, fresh_values);
      if (lane() < PIECES) work.value_rows[side][8 * n + piece] = live ? value : ptx::shared_address(work.zeros);
    }
    engine.free_tile();
  }

  // One step of the online softmax, which every warp repeats, and the product with this warp's columns of the values.
  DEVICE void weigh(int side) {
    u32 weights[2][BLOCK_KEYS / 8] = {}, value_rows[BLOCK_KEYS / 16];
#pragma unroll
    for (int i = 0; i < BLOCK_KEYS / 16; i++) value_rows[i] = work.value_rows[side][16 * i + lane() % 16];
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      Pack<float, 2> scores[BLOCK_KEYS / 8];
      float top = tops[half];
#pragma unroll
      for (int i = 0; i < BLOCK_KEYS / 8; i++) {
        scores[i] = read<2>(&work.scores[side][min(own_row(half), A::ROWS - 1)][8 * i + lane() % 4 * 2]);
        top = fmaxf(top, fmaxf(scores[i].at[0], scores[i].at[1]));
      }
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
      const float fade = weight(tops[half], top);
      tops[half] = top;
      totals[half] *= fade;
#pragma unroll
      for (auto& band : sums) band[2 * half] *= fade, band[2 * half + 1] *= fade;
#pragma unroll
      for (int i = 0; i < BLOCK_KEYS / 8; i++) {
        const float low = weight(scores[i].at[0], top), high = weight(scores[i].at[1], top);
        totals[half] += low + high;
        weights[half][i] = ptx::narrow_pair<T>(low, high);
      }
    }
    engine.await_tile();
#pragma unroll
    for (int i = 0; i < BLOCK_KEYS / 8; i += 2) {
      const u32 row = value_rows[i / 2];
      const uint4 a{weights[0][i], weights[1][i], weights[0][i + 1], weights[1][i + 1]};
#pragma unroll
      for (int band = 0; band < BANDS; band++)
        if (SIZE % (8 * COMPUTE_WARPS) == 0 || band_column(band) < SIZE)
          ptx::mma<T>(sums[band], a, ptx::load_matrices_2_transposed(row + band_column(band) * sizeof(T)));
    }
    engine.free_tile();
  }

  DEVICE static int band_column(int band) { return 8 * (band * COMPUTE_WARPS + warp()); }

  template <class Visit> DEVICE void for_own_sums(Visit visit) const {
#pragma unroll
    for (int half = 0; half < HALVES; half++)
#pragma unroll
      for (int band = 0; band < BANDS; band++)
        if (own_row(half) < rows && band_column(band) < SIZE)
          visit(half, band_column(band) + lane() % 4 * 2,
                Pack<float, 2>{sums[band][2 * half], sums[band][2 * half + 1]});
  }

  // A row with no live key gives zeros.
  DEVICE void store(int row, int column, Pack<float, 2> sum, float total) const {
    const float scale = total == 0 ? 0.f : 1.f / total;
    T* to = result + (i64(head) * A::GROUP * A::TOKENS + first_row + row) * SIZE + column;
    write(Polled<T>{to},
          Pack<T, 2>{cast<T>(sum.at[0] * scale), cast<T>(sum.at[1] * scale)});  // serves plain readers too
  }

  DEVICE void finish() const {
    for_own_sums([&](int half, int column, Pack<float, 2> sum) { store(own_row(half), column, sum, totals[half]); });
  }

  DEVICE float* partial(int split, int row) const {
    return partials + ((unit * A::SPLITS + split) * A::ROWS + row) * PARTIAL_PITCH;
  }

  // True for the last split to do so.
  DEVICE bool leave_partials() {
    for_own_sums([&](int half, int column, Pack<float, 2> sum) {
      float* row = partial(part % A::SPLITS, own_row(half));
      write(row + column, sum);
      if (column == 0) write<2>(row + SIZE, {tops[half], totals[half]});
    });
    engine.sync();
    if (threadIdx.x == 0) work.ticket = ptx::increment_acquire_release(tickets + unit) + 1;  // our sums, and theirs
    engine.sync();
    return work.ticket == keys.live_splits - 1;
  }

  DEVICE void merge() const {
    for (int at = 2 * threadIdx.x; at < rows * SIZE; at += 2 * COMPUTE_THREADS) {
      const int row = at / SIZE, column = at % SIZE;
      float top = lowest(), total = 0;
      Pack<float, 2> sum{};
#pragma unroll 4
      for (int split = 0; split < keys.live_splits; split++) {
        const Pack<float, 2> own = read<2>(partial(split, row) + column), scale = read<2>(partial(split, row) + SIZE);
        const float higher = fmaxf(top, scale.at[0]), fade = weight(top, higher), share = weight(scale.at[0], higher);
        top = higher;
        total = fmaf(scale.at[1], share, total * fade);
        sum = {fmaf(own.at[0], share, sum.at[0] * fade), fmaf(own.at[1], share, sum.at[1] * fade)};
      }
      store(row, column, sum, total);
    }
  }
};
