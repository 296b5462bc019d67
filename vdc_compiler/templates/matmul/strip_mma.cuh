// sums[:, row, column] (+)= x[row, :] @ weight[:, column], for a half weight that lies as [in, out].
//
// A tile is some rows of a strip of columns. ldmatrix transposes each square of 16 into the large operand of an mma. A
// warp keeps the same columns for the whole depth, so the warps never meet: the epilogue adds up those that share some.
#pragma once
#include "matmul/sweep.cuh"

template <class P> struct StripSums {
  static constexpr int COLUMN_WARPS = COMPUTE_WARPS / P::DEPTH_WARPS, SQUARES = P::ITEM_COLUMNS / STRIP_STEP;
  static constexpr int EACH = ceil_div(SQUARES, COLUMN_WARPS), EIGHTS = TensorCoreSums<P>::EIGHTS;
  static constexpr int ROUND_ROWS = STRIP_STEP * P::DEPTH_WARPS;  // a square for each warp

  const int column_warp = warp() % COLUMN_WARPS, depth_warp = warp() / COLUMN_WARPS;
  TensorCoreSums<P> totals[EACH];

  DEVICE int square(int i) const { return i * COLUMN_WARPS + column_warp; }

  // Multiplies the next tile, which has ROWS rows, by the inputs at `x`.
  template <int ROWS> DEVICE void add_tile(Compute& engine, u32 x) {
    constexpr int ROUNDS = ROWS / ROUND_ROWS;
    const u32 tile = engine.pop_tile(), slot = engine.slot(tile);
    if constexpr (ROUNDS > 0) add_rounds<ROUNDS>(slot, x, 0);
    if (STRIP_STEP * depth_warp < ROWS % ROUND_ROWS) add_rounds<1>(slot, x, ROUNDS * ROUND_ROWS);
    engine.free_tiles(tile, tile);
  }

  // No branch divides a square's rounds, so that their reads overlap.
  template <int ROUNDS> DEVICE void add_rounds(u32 slot, u32 x, int first) {
    const int k = first + STRIP_STEP * depth_warp, side_bytes = lane() / 8 % 2 * 16;
    uint2 inputs[ROUNDS][EIGHTS];
#pragma unroll
    for (int round = 0; round < ROUNDS; round++)
#pragma unroll
      for (int eight = 0; eight < EIGHTS; eight++) {
        const int row = min(8 * eight + lane() % 8, P::ROWS - 1);
        inputs[round][eight] =
            ptx::load_matrices_2(x + row * P::X_PITCH_BYTES + 2 * (k + round * ROUND_ROWS) + side_bytes);
      }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      if (square(i) >= SQUARES) break;
      u32 at = slot + (k + lane() / 16 * 8 + lane() % 8) * P::PITCH_BYTES + 2 * STRIP_STEP * square(i) + side_bytes;
      if constexpr (P::SWIZZLED) at ^= at / LINE_BYTES % (P::PITCH_BYTES / 16) * 16;
      uint4 weights[ROUNDS];
#pragma unroll
      for (int round = 0; round < ROUNDS; round++)
        weights[round] = ptx::load_matrices_4_transposed(at + round * ROUND_ROWS * P::PITCH_BYTES);
#pragma unroll
      for (int round = 0; round < ROUNDS; round++)
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight++)
          ptx::mma<typename P::Type>(totals[i].sums[eight][round % 2], weights[round], inputs[round][eight]);
    }
  }

  DEVICE void store(float* sums) {
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (square(i) < SQUARES)
        totals[i].for_sums([&](int row, int column, float sum) {
          float& total = sums[(depth_warp * P::ROWS + row) * P::ITEM_COLUMNS + STRIP_STEP * square(i) + column];
          total = P::ACCUMULATE ? total + sum : sum;
        });
  }
};

template <class P> DEVICE void multiply_strip(Compute& engine, u32 x, float* sums) {
  constexpr int LAST_ROWS = P::DEPTH % P::TILE_ROWS, WHOLE_ROWS = P::DEPTH - LAST_ROWS;
  StripSums<P> strip;
#pragma unroll 1
  for (int first = 0; first < WHOLE_ROWS; first += P::TILE_ROWS)
    strip.template add_tile<P::TILE_ROWS>(engine, x + 2 * first);
  if constexpr (LAST_ROWS > 0) strip.template add_tile<LAST_ROWS>(engine, x + 2 * WHOLE_ROWS);
  strip.store(sums);
}
