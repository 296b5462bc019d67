// sums[row, column] (+)= x[row, :] @ weight[column, :], with the weight's tiles popped from the ring.
//
// Tiles come in pairs: sixteen weight rows, the large operand of an mma. The warps divide a pair's depth, in sweeps of
// 64 bytes each, and their sums meet in `partials`. Unless it `ADDS_UP`, they stay there for the epilogue. Shared
// memory's speed is the limit here.
#pragma once
#include "matmul/sweep.cuh"

template <class P, class Sums = typename P::Format::template Accumulator<P>> struct Mma {
  static constexpr int PAIR = 2 * PIECES, DEPTH_PIECES = ceil_div(P::DEPTH_BYTES, P::PIECE_BYTES);
  static constexpr int SWEEPS = Sweep<P>::EACH_PIECE, WARP_SUMS = P::ROWS * P::BATCHED;
  // A small x is read into registers once, before the first tile. With half weights that pays even for a single pair.
  static constexpr bool X_IS_SMALL = DEPTH_PIECES <= 2 && sizeof(typename Sums::Input) <= (DEPTH_PIECES == 1 ? 64 : 16);
  static constexpr bool KEEPS_X = X_IS_SMALL && !P::HAS_TABLE && (P::ITEM_COLUMNS > PAIR || P::Format::BITS == 16);
  static_assert(P::ADDS_UP || (P::ITEM_COLUMNS <= P::BATCHED && !P::ACCUMULATE));
  static_assert(P::PIECE_BYTES <= PIECE_BYTES && P::ITEM_COLUMNS % PIECES == 0 && P::BATCHED % PAIR == 0);

  Compute& engine;
  u32 x;
  float *sums, *partials;
  typename Sums::Input kept[KEEPS_X ? DEPTH_PIECES : 1][SWEEPS];
  const Sums blank = Sums();  // made once, since that may fill a table in the arena

  DEVICE void run() {
    const int start = engine.instruction->work_item() % ceil_div(P::COLUMNS, P::ITEM_COLUMNS) * P::ITEM_COLUMNS;
    const int columns = P::COLUMNS % P::ITEM_COLUMNS ? min(P::ITEM_COLUMNS, P::COLUMNS - start) : P::ITEM_COLUMNS;
#pragma unroll
    for (int i = 0; i < KEEPS_X * DEPTH_PIECES * SWEEPS; i++)
      kept[i / SWEEPS][i % SWEEPS] = Sums::input({i / SWEEPS, i % SWEEPS}, x);

#pragma unroll 1
    for (int first = 0; first < columns; first += PAIR) {
      const Sums pair_sums = multiply_pair(first, first + PIECES < columns);
      const int in_batch = u32(first) % P::BATCHED;
      if (first && !in_batch) engine.sync();  // the batch before has been added up
      pair_sums.for_sums([&](int row, int column, float sum) { partial(warp(), row, in_batch + column) = sum; });
      if (P::ADDS_UP && (in_batch + PAIR == P::BATCHED || first + PAIR >= columns)) add_up(first - in_batch, columns);
    }
  }

  // If the last pair has only one tile, that tile is used twice, and nobody reads the second one's sums.
  DEVICE Sums multiply_pair(int column, bool paired) {
    constexpr int UNROLL = KEEPS_X ? DEPTH_PIECES : 1;
    // A sweep of lookups is long code. Only one row leaves registers for two at once.
    constexpr int UNROLLED_SWEEPS = !P::HAS_TABLE ? SWEEPS : P::ROWS == 1 ? 2 : 1;
    Sums pair_sums = blank;
#pragma unroll UNROLL
    for (int piece = 0; piece < DEPTH_PIECES; piece++) {
      const u32 first = engine.pop_tile(), second = paired ? engine.pop_tile() : first;
      const u32 weights = tile_row<P>(engine.slot(lane() & 8 ? second : first), lane() % 8);
#pragma unroll UNROLLED_SWEEPS
      for (int i = 0; i < SWEEPS; i++)
        pair_sums.add({piece, i}, weights, KEEPS_X ? kept[piece][i] : Sums::input({piece, i}, x), column);
      engine.free_tiles(first, second);
    }
    return pair_sums;
  }

  // Swizzled for `add_up`, so that the four pairs of rows which a warp writes at once lie in different banks.
  DEVICE float& partial(int of_warp, u32 row, int column) const {
    const u32 swizzle = P::ADDS_UP && P::ROWS % 2 == 0 ? row / 2 % 4 * 8 : 0;
    return partials[of_warp * WARP_SUMS + ((row * P::BATCHED + column) ^ swizzle)];
  }

  DEVICE void add_up(int first, int columns) {
    engine.sync();
#pragma unroll
    for (int round = 0; round < ceil_div(WARP_SUMS, COMPUTE_THREADS); round++) {
      const u32 at = round * COMPUTE_THREADS + thread_number(), row = at / P::BATCHED;
      const int column = at % P::BATCHED;
      if (at >= WARP_SUMS || first + column >= columns) continue;
      float sum = partial(0, row, column);
#pragma unroll
      for (int from = 1; from < COMPUTE_WARPS; from++) sum += partial(from, row, column);
      float& total = sums[row * P::ITEM_COLUMNS + first + column];
      total = P::ACCUMULATE ? total + sum : sum;
    }
  }
};
