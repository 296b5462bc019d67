// sums[:, row, column] (+)= x[row, :] @ weight[:, column], for a half weight that lies as [in, out].
//
// A tile is some rows of a strip of columns. ldmatrix transposes each square of 16 into the large operand of an mma. A
// warp keeps the same columns for the whole depth, so the warps never meet: the epilogue adds up those that share some.
#pragma once
#include "matmul/sweep.cuh"

template <class P> DEVICE void multiply_strip(Compute& engine, u32 x, float* sums) {
  constexpr int COLUMN_WARPS = COMPUTE_WARPS / P::DEPTH_WARPS, SQUARES = P::ITEM_COLUMNS / 16;
  constexpr int EACH = ceil_div(SQUARES, COLUMN_WARPS), STEPS = ceil_div(P::TILE_ROWS / 16, P::DEPTH_WARPS);
  constexpr int EIGHTS = TensorCoreSums<P>::EIGHTS, PITCH = strip_pitch_bytes(P::ITEM_COLUMNS);
  const int column_warp = warp() % COLUMN_WARPS, depth_warp = warp() / COLUMN_WARPS;
  const auto square = [&](int i) { return i * COLUMN_WARPS + column_warp; };
  const u32 in_square = (lane() / 16 * 8 + lane() % 8) * PITCH + lane() / 8 % 2 * 16;
  TensorCoreSums<P> totals[EACH];

#pragma unroll 1
  for (int first = 0; first < P::DEPTH; first += P::TILE_ROWS) {
    const u32 tile = engine.pop_tile();
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const int k = 16 * (step * P::DEPTH_WARPS + depth_warp);
      if (k >= min(P::TILE_ROWS, P::DEPTH - first)) break;
      uint2 inputs[EIGHTS];
#pragma unroll
      for (int eight = 0; eight < EIGHTS; eight++) {
        const int row = min(8 * eight + lane() % 8, P::ROWS - 1);
        inputs[eight] = ptx::load_matrices_2(x + row * P::X_PITCH_BYTES + 2 * (first + k) + lane() / 8 % 2 * 16);
      }
#pragma unroll
      for (int i = 0; i < EACH; i++) {
        if (square(i) >= SQUARES) break;
        const uint4 weights =
            ptx::load_matrices_4_transposed(engine.slot(tile) + k * PITCH + 32 * square(i) + in_square);
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight++)
          ptx::mma<typename P::Type>(totals[i].sums[eight][step % 2], weights, inputs[eight]);
      }
    }
    engine.free_tiles(tile, tile);
  }

#pragma unroll
  for (int i = 0; i < EACH; i++)
    if (square(i) < SQUARES)
      totals[i].for_sums([&](int row, int column, float sum) {
        float& total = sums[(depth_warp * P::ROWS + row) * P::ITEM_COLUMNS + 16 * square(i) + column];
        total = P::ACCUMULATE ? total + sum : sum;
      });
}
