// sums[row, column] = x[row, :] @ weight[column, :] for many rows and a weight of four or eight bits.
//
// A weight is widened once for all rows, while the tensor cores multiply the steps before it. Widened, a piece would
// not fit into the registers. So its one or two tiles stay in the ring until their last stage is done.
#pragma once
#include "matmul/sweep.cuh"
#include "matmul/warpgroups.cuh"

template <class P> struct WideningWgmma {
  using Groups = Warpgroups<P>;
  static constexpr int BITS = P::Format::BITS, STEP_BYTES = 16 * BITS / 8, UNIT_STEPS = 16 / STEP_BYTES;
  static constexpr int STAGE_BYTES = Groups::STAGE_STEPS * STEP_BYTES;  // of a weight's row
  static constexpr int BATCH = 4;                                       // steps that are started together
  static_assert(P::SWIZZLED && P::ITEM_COLUMNS <= 2 * P::TILE_COLUMNS);
  static_assert(P::PIECE_BYTES % STAGE_BYTES == 0 && P::DEPTH_BYTES % STAGE_BYTES == 0);

  Groups groups;

  DEVICE void run() {
    Compute& engine = groups.engine;
    groups.begin();
#pragma unroll 1
    for (int piece = 0; piece < P::DEPTH_BYTES; piece += P::PIECE_BYTES) {
      const u32 first = engine.pop_tile(), second = groups.columns > P::TILE_COLUMNS ? engine.pop_tile() : first;
      const u32 row = tile_row<P>(engine.slot(column() < P::TILE_COLUMNS ? first : second), column() % P::TILE_COLUMNS);
#pragma unroll 1
      for (int at = 0; at < min(P::PIECE_BYTES, P::DEPTH_BYTES - piece); at += STAGE_BYTES) {
        const u32 own = at + Groups::first_step() * STEP_BYTES;
        multiply_stage(in_row<P>(row, own), (piece + own) * (8 / BITS));
      }
      engine.free_tiles(first, second);
    }
    groups.end();
  }

  // This lane's first column. Its other one is eight further.
  DEVICE static u32 column() { return Groups::first_column() + lane() / 4; }

  // The warp's part starts at value `k` of the depth, which lies at `row` for this lane's first column.
  DEVICE void multiply_stage(u32 row, u32 k) {
    const u32 part = groups.begin_stage();
#pragma unroll
    for (int first = 0; first < Groups::OWN_STEPS; first += BATCH) {
      uint4 weights[BATCH];
#pragma unroll
      for (int step = first; step < first + BATCH; step++) {
        const uint2 a = widened(row, k, step, 0), b = widened(row, k, step, 8);
        weights[step - first] = {a.x, b.x, a.y, b.y};
      }
      groups.multiply(weights, part, first);
    }
    groups.end_stage();
  }

  // The lane's two pairs of a step, in the column that is `further` from its first.
  DEVICE static uint2 widened(u32 row, u32 k, int step, int further) {
    using Widening = typename P::Format::template Accumulator<P>;
    const Scale<P> scale{int(column()) + further, group_of(k, step), 16 * Groups::COLUMN_WARPS};
    const auto [low, high] = own_pairs(in_row<P>(row, step / UNIT_STEPS * 16) + further * LINE_BYTES);
    if constexpr (BITS == 8) return {Widening::widened(low, 0, scale), Widening::widened(high, 0, scale)};
    const u32 word = __byte_perm(low, high, 0x5410);
    return {Widening::widened(word, step % 2 * 2, scale), Widening::widened(word, step % 2 * 2 + 1, scale)};
  }

  // Mostly, a part holds whole groups or lies within one, and one division serves all its steps.
  DEVICE static int group_of(u32 k, int step) {
    constexpr int VALUES = 16 * Groups::OWN_STEPS;
    return VALUES % P::GROUP && P::GROUP % VALUES ? (k + 16 * step) / P::GROUP : k / P::GROUP + 16 * step / P::GROUP;
  }

  // The tensor cores read x in its own order, in which a lane has every fourth pair. Of a unit of sixteen bytes, this
  // gives the lane's two bytes from each half.
  DEVICE static uint2 own_pairs(u32 unit) {
    const uint4 all = *ptx::shared_pointer<uint4>(unit);
    const u32 own = BITS == 4 ? 0x40 + lane() % 4 * 0x11 : 0x10 + lane() % 4 * 0x22;
    return {ptx::permute(all.x, all.y, own), ptx::permute(all.z, all.w, own)};
  }
};
