// sums[row, column] = x[row, :] @ weight[column, :] for many rows and a half weight.
//
// Each warp takes its weights from the ring into registers, and frees their tile at once.
#pragma once
#include "matmul/warpgroups.cuh"
#include "matmul/weight_tile.cuh"

template <class P> struct Wgmma {
  using Groups = Warpgroups<P>;
  static constexpr int STEP_BYTES = Groups::STEP_BYTES, STAGE_STEPS = Groups::STAGE_STEPS,
                       OWN_STEPS = Groups::OWN_STEPS;
  static constexpr int PIECE_STAGES = P::PIECE_BYTES / (STAGE_STEPS * STEP_BYTES);
  static_assert(P::PIECE_BYTES % (STAGE_STEPS * STEP_BYTES) == 0);

  Groups groups;
  uint4 weights[PIECE_STAGES][OWN_STEPS] = {};

  DEVICE void run() {
    groups.begin();
#pragma unroll 1
    for (int at = 0; at < P::DEPTH_BYTES; at += P::PIECE_BYTES) {
      take_weights(at);
#pragma unroll
      for (int stage = 0; stage < PIECE_STAGES; stage++) {
        groups.multiply(weights[stage], groups.begin_stage());
        groups.end_stage();
      }
    }
    groups.end();
  }

  DEVICE void take_weights(int at) {
    Compute& engine = groups.engine;
#pragma unroll 1
    for (int first = 0; first < groups.columns; first += P::TILE_COLUMNS) {
      const u32 tile = engine.pop_tile(), column = Groups::first_column() - first;
      if (column < P::TILE_COLUMNS) {
        const u32 row = tile_row<P>(engine.slot(tile), column + lane() % 16);
#pragma unroll
        for (int i = 0; i < PIECE_STAGES * OWN_STEPS; i++) {
          const int byte = (i / OWN_STEPS * STAGE_STEPS + i % OWN_STEPS) * STEP_BYTES, within = byte % LINE_BYTES;
          const bool exists = !Groups::RAGGED || at + byte + Groups::first_step() * STEP_BYTES < P::DEPTH_BYTES;
          const u32 place =
              in_row<P>(row, lane() / 16 * 16 + within, Groups::first_step() * STEP_BYTES + byte - within);
          weights[i / OWN_STEPS][i % OWN_STEPS] =
              ptx::load_matrices_4(exists ? place : ptx::shared_address(&control().zeros));
        }
      }
      engine.free_tiles(tile, tile);
    }
  }
};
