// sums[row, column] = x[row, :] @ weight[column, :] for many rows, on Hopper's warpgroup mma.
//
// Each warp has sixteen columns. It takes its weights from the ring into registers, and frees their tile at once. The
// input is too large to hold. It passes through a few stages in the arena, copied by the compute warps themselves: in
// the ring it would make the weights wait for the hop before it.
//
// Few columns take as long as many, and one warpgroup would multiply them no faster than they arrive. So both
// warpgroups then have the same columns, and each a half of every stage.
#pragma once
#include "matmul/weight_tile.cuh"

template <class P> struct Wgmma {
  using T = typename P::Type;
  static constexpr int N = P::PADDED_ROWS;  // of the mma: the rows of x
  static constexpr int STEP_BYTES = 32;     // of the depth, in one mma
  static constexpr int STAGE_LINES = P::STAGE_BYTES / (N * LINE_BYTES),
                       STAGE_STEPS = STAGE_LINES * LINE_BYTES / STEP_BYTES;
  static constexpr int STEPS = P::PIECE_BYTES / STEP_BYTES, PIECE_STAGES = STEPS / STAGE_STEPS;
  static constexpr int HALVES = P::ITEM_COLUMNS <= 64 ? 2 : 1, COLUMN_WARPS = COMPUTE_WARPS / HALVES;
  static constexpr int OWN_STEPS = STAGE_STEPS / HALVES;  // of a stage
  static constexpr bool RAGGED = P::DEPTH_BYTES % P::PIECE_BYTES;
  static_assert(P::ROWS <= N && P::ITEM_COLUMNS <= 16 * COMPUTE_WARPS && STEPS % STAGE_STEPS == 0 && P::STAGES >= 2);

  Compute& engine;
  const T* x;
  const int all_rows;
  u32 stages;
  float* sums;  // may overlay the stages

  static constexpr int COLUMN_BLOCKS = ceil_div(P::COLUMNS, P::ITEM_COLUMNS);
  const u32 work_item = engine.instruction->work_item();
  const int first_row = work_item / COLUMN_BLOCKS * P::ROWS, rows = min(P::ROWS, all_rows - first_row);
  const int columns = min(P::ITEM_COLUMNS, P::COLUMNS - int(work_item % COLUMN_BLOCKS) * P::ITEM_COLUMNS);
  const u8* const own_x = reinterpret_cast<const u8*>(x) + (first_row + own_row()) * i64(P::X_STRIDE_BYTES) +
                          engine.instruction->step * P::DEPTH_BYTES + own_line() * LINE_BYTES + own_unit() * 16;
  float accumulators[N / 2] = {};
  uint4 weights[PIECE_STAGES][OWN_STEPS] = {};
  Cursor fetched, used;

  // The first 16 bytes that this thread copies.
  DEVICE static int own_row() { return thread_number() / 8 % N; }
  DEVICE static int own_line() { return N < 32 ? thread_number() / 8 / N : 0; }
  DEVICE static int own_unit() { return thread_number() % 8; }

  DEVICE static int first_column() { return 16 * (warp() % COLUMN_WARPS); }
  DEVICE static int first_step() { return HALVES > 1 ? warp() / COLUMN_WARPS * OWN_STEPS : 0; }

  DEVICE void run() {
    int fetched_bytes = 0;
#pragma unroll 1
    for (int stage = 1; stage < P::STAGES; stage++) fetch(fetched_bytes);
#pragma unroll 1
    for (int at = 0; at < P::DEPTH_BYTES; at += P::PIECE_BYTES) {
      take_weights(at);
#pragma unroll
      for (int stage = 0; stage < PIECE_STAGES; stage++) {
        ptx::await_copies<P::STAGES - 2>();
        ptx::fence_shared_for_bulk();  // our copies, before the tensor cores read them
        engine.sync();                 // this stage is whole, and everyone is done with the one before
        multiply(stage);
        fetch(fetched_bytes);
        ptx::await_warpgroup(accumulators);
        used.advance(P::STAGES);
      }
    }
    ptx::await_copies<0>();
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      engine.sync();
      if (first_step() == half * OWN_STEPS) store_sums(half > 0);
    }
  }

  DEVICE void store_sums(bool adds) {
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
      const int row = i / 4 * 8 + lane() % 4 * 2 + i % 2, column = first_column() + i / 2 % 2 * 8 + lane() / 4;
      float& sum = sums[row * P::SUMS_PITCH + column];
      if (row < P::ROWS && column < P::ITEM_COLUMNS) sum = adds ? sum + accumulators[i] : accumulators[i];
    }
  }

  // A stage is lines of the depth, each for all rows, with the 16-byte units of a line swizzled by the row. What lies
  // past the last row or the depth's end is zeros.
  DEVICE void fetch(int& at) {
#pragma unroll
    for (int i = 0; i < STAGE_LINES * N / 32; i++) {
      const int down = 32 * i % N, line = 32 * i / N, row = own_row() + down, byte = at + line * LINE_BYTES;
      const bool exists = row < rows && (RAGGED ? byte + own_line() * LINE_BYTES : at) < P::DEPTH_BYTES;
      const u32 place = (32 * i + thread_number() / 8) * LINE_BYTES + (own_unit() ^ own_row() % 8) * 16;
      ptx::copy_or_zero(stages + fetched.slot * P::STAGE_BYTES + place, own_x + down * i64(P::X_STRIDE_BYTES) + byte,
                        exists);
    }
    ptx::commit_copies();
    at += STAGE_LINES * LINE_BYTES;
    fetched.advance(P::STAGES);
  }

  DEVICE void take_weights(int at) {
#pragma unroll 1
    for (int first = 0; first < columns; first += P::TILE_COLUMNS) {
      const u32 tile = engine.pop_tile(), column = first_column() - first;
      if (column < P::TILE_COLUMNS) {
        const u32 row = tile_row<P>(engine.slot(tile), column + lane() % 16);
#pragma unroll
        for (int i = 0; i < PIECE_STAGES * OWN_STEPS; i++) {
          const int byte = (i / OWN_STEPS * STAGE_STEPS + i % OWN_STEPS) * STEP_BYTES, within = byte % LINE_BYTES;
          const bool exists = !RAGGED || at + byte + first_step() * STEP_BYTES < P::DEPTH_BYTES;
          const u32 place = in_row<P>(row, lane() / 16 * 16 + within, first_step() * STEP_BYTES + byte - within);
          weights[i / OWN_STEPS][i % OWN_STEPS] =
              ptx::load_matrices_4(exists ? place : ptx::shared_address(&control().zeros));
        }
      }
      engine.free_tiles(tile, tile);
    }
  }

  DEVICE void multiply(int stage) {
    constexpr int LINE_STEPS = LINE_BYTES / STEP_BYTES;
    static_assert(OWN_STEPS % LINE_STEPS == 0);
    // The shuffle shows the compiler that all lanes have the same address. It then counts in uniform registers.
    const u32 own = stages + used.slot * P::STAGE_BYTES + first_step() / LINE_STEPS * N * LINE_BYTES;
    const u32 start = __shfl_sync(ALL_LANES, own, 0);
    ptx::begin_warpgroup(accumulators);
#pragma unroll
    for (int i = 0; i < OWN_STEPS; i++)
      ptx::warpgroup_mma<T>(accumulators, weights[stage][i], start,
                            i / LINE_STEPS * N * LINE_BYTES + i % LINE_STEPS * STEP_BYTES);
    ptx::commit_warpgroup();
  }
};
