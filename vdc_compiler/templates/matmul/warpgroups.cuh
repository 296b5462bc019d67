// The input and the sums of a matmul for many rows, on Hopper's warpgroup mma. Its user brings the weights, in
// registers.
//
// Each warp has sixteen columns. The input is too large to hold. It passes through a few stages in the arena, copied by
// the compute warps themselves: in the ring it would make the weights wait for the hop before it.
//
// Few columns take as long as many, and one warpgroup would multiply them no faster than they arrive. So both
// warpgroups then have the same columns, and each a half of every stage.
#pragma once
#include "engine/compute.cuh"

template <class P> struct Warpgroups {
  using T = typename P::Type;
  static constexpr int N = P::PADDED_ROWS;  // of the mma: the rows of x
  static constexpr int STEP_BYTES = 32;     // of x's depth, in one mma
  static constexpr int LINE_STEPS = LINE_BYTES / STEP_BYTES;
  static constexpr int STAGE_LINES = P::STAGE_BYTES / (N * LINE_BYTES), STAGE_STEPS = STAGE_LINES * LINE_STEPS;
  static constexpr int HALVES = P::ITEM_COLUMNS <= 64 ? 2 : 1, COLUMN_WARPS = COMPUTE_WARPS / HALVES;
  static constexpr int OWN_STEPS = STAGE_STEPS / HALVES;  // of a stage
  static constexpr bool RAGGED = P::DEPTH_BYTES % P::PIECE_BYTES;
  static_assert(P::ROWS <= N && P::ITEM_COLUMNS <= 16 * COMPUTE_WARPS && OWN_STEPS % LINE_STEPS == 0 && P::STAGES >= 2);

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
                          engine.instruction->step * P::X_DEPTH_BYTES + own_line() * LINE_BYTES + own_unit() * 16;
  float accumulators[N / 2] = {};
  Cursor fetched, used;
  int fetched_bytes = 0;

  // The first 16 bytes that this thread copies.
  DEVICE static int own_row() { return thread_number() / 8 % N; }
  DEVICE static int own_line() { return N < 32 ? thread_number() / 8 / N : 0; }
  DEVICE static int own_unit() { return thread_number() % 8; }

  DEVICE static int first_column() { return 16 * (warp() % COLUMN_WARPS); }
  DEVICE static int first_step() { return HALVES > 1 ? warp() / COLUMN_WARPS * OWN_STEPS : 0; }

  DEVICE void begin() {
#pragma unroll 1
    for (int stage = 1; stage < P::STAGES; stage++) fetch();
  }

  // Gives the address of this warpgroup's part.
  DEVICE u32 begin_stage() {
    ptx::await_copies<P::STAGES - 2>();
    ptx::fence_shared_for_bulk();  // our copies, before the tensor cores read them
    engine.sync();                 // this stage is whole, and everyone is done with the one before
    // The shuffle shows the compiler that all lanes have the same address. It then counts in uniform registers.
    const u32 own = stages + used.slot * P::STAGE_BYTES + first_step() / LINE_STEPS * N * LINE_BYTES;
    return __shfl_sync(ALL_LANES, own, 0);
  }

  // Starts the mmas of some steps of that part, from number `first` on. They are done by the stage's end.
  template <int STEPS> DEVICE void multiply(const uint4 (&weights)[STEPS], u32 part, int first = 0) {
    ptx::begin_warpgroup(accumulators);
#pragma unroll
    for (int i = first; i < first + STEPS; i++)
      ptx::warpgroup_mma<T>(accumulators, weights[i - first], part,
                            i / LINE_STEPS * N * LINE_BYTES + i % LINE_STEPS * STEP_BYTES);
    ptx::commit_warpgroup();
  }

  DEVICE void end_stage() {
    fetch();
    ptx::await_warpgroup(accumulators);
    used.advance(P::STAGES);
  }

  DEVICE void end() {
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
  DEVICE void fetch() {
#pragma unroll
    for (int i = 0; i < STAGE_LINES * N / 32; i++) {
      const int down = 32 * i % N, line = 32 * i / N, row = own_row() + down, byte = fetched_bytes + line * LINE_BYTES;
      const bool exists = row < rows && (RAGGED ? byte + own_line() * LINE_BYTES : fetched_bytes) < P::X_DEPTH_BYTES;
      const u32 place = (32 * i + thread_number() / 8) * LINE_BYTES + (own_unit() ^ own_row() % 8) * 16;
      ptx::copy_or_zero(stages + fetched.slot * P::STAGE_BYTES + place, own_x + down * i64(P::X_STRIDE_BYTES) + byte,
                        exists);
    }
    ptx::commit_copies();
    fetched_bytes += STAGE_LINES * LINE_BYTES;
    fetched.advance(P::STAGES);
  }
};
