// sums[span] = x[span % ROW_SPANS, :] . weight[span, :], for one row of x and a weight that arrives in memory order.
//
// Each warp takes a contiguous 4 KB of a pair of tiles: one or more spans, none of which crosses the end of a weight's
// row. Both operands are read as 8 x 8 matrices of consecutive elements, so their product's diagonal sums to the
// result.
#pragma once
#include "matmul/weight_tile.cuh"

template <class P> struct Gemv {
  static constexpr int PAIR = 2 * PIECES, FRAGMENTS = GEMV_WARP_BYTES / GEMV_FRAGMENT_BYTES;
  static constexpr int WARP_SPANS = GEMV_WARP_BYTES / P::SPAN_BYTES, SPAN_FRAGMENTS = FRAGMENTS / WARP_SPANS;
  static_assert(PAIR * PIECE_BYTES == COMPUTE_WARPS * GEMV_WARP_BYTES && P::PRELOADED_PAIRS * PAIR <= P::ITEM_COLUMNS);
  static_assert(SPAN_FRAGMENTS * WARP_SPANS == FRAGMENTS && sizeof(typename P::Type) == 2);

  struct Operand {
    uint4 fragments[FRAGMENTS];
  };

  Compute& engine;
  const int pieces;                                                // of this work item
  Operand preloaded[P::PRELOADED_PAIRS ? P::PRELOADED_PAIRS : 1];  // they wait for x here, so their slots are free

  DEVICE static int pieces_of(int item) { return min(max(P::COLUMNS - item * P::ITEM_COLUMNS, 0), P::ITEM_COLUMNS); }

  DEVICE explicit Gemv(Compute& engine)
      : engine(engine),
        pieces(P::COLUMNS % P::ITEM_COLUMNS ? pieces_of(engine.instruction->work_item()) : P::ITEM_COLUMNS) {
#pragma unroll
    for (int pair = 0; pair < P::PRELOADED_PAIRS; pair++)
      preloaded[pair] = pair * PAIR < pieces ? pop(pair) : Operand{};
    engine.starved_ns = 0;  // that wait overlapped the hop
  }

  DEVICE static u32 first_span(int pair) { return (pair * COMPUTE_WARPS + warp()) * WARP_SPANS; }

  DEVICE void run(u32 x, float* sums) const {
    Operand input = input_for(0, x);
    const auto multiply = [&](int pair, const Operand& weights) {
#pragma unroll
      for (int span = 0; span < WARP_SPANS; span++) {
        const float sum = dot(weights, input, span);
        if (lane() == 0) sums[first_span(pair) + span] = sum;
      }
      if (COMPUTE_WARPS * WARP_SPANS % P::ROW_SPANS) input = input_for(pair + 1, x);  // else it is the same again
    };
#pragma unroll
    for (int pair = 0; pair < P::PRELOADED_PAIRS; pair++) multiply(pair, preloaded[pair]);
#pragma unroll 1
    for (int pair = P::PRELOADED_PAIRS; pair * PAIR < pieces; pair++) multiply(pair, pop(pair));
  }

  // If the last pair has only one tile, that tile is used twice. Nobody reads the sums of pieces that do not exist.
  DEVICE Operand pop(int pair) const {
    const u32 first = engine.pop_tile(), second = pair * PAIR + PIECES < pieces ? engine.pop_tile() : first;
    const u32 piece = 2 * warp(), slot = engine.slot(piece < PIECES ? first : second);
    Operand weights;
#pragma unroll
    for (int at = 0; at < GEMV_WARP_BYTES; at += GEMV_FRAGMENT_BYTES) {
      const u32 row = tile_row<P>(slot, piece % PIECES + at / PIECE_BYTES);
      weights.fragments[at / GEMV_FRAGMENT_BYTES] = ptx::load_matrices_4(in_row<P>(row, 16 * lane(), at % PIECE_BYTES));
    }
    engine.free_tiles(first, second);
    return weights;
  }

  // The even matrices of a weight's fragment form the upper rows of an mma, so x's matrices load in the order 0, 2,
  // 1, 3.
  DEVICE static Operand input_for(int pair, u32 x) {
    const u32 matrix = lane() / 16 + lane() / 8 % 2 * 2, start = x + matrix * 128 + lane() % 8 * 16;
    Operand input;
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++) {
      const u32 span = (first_span(pair) + i / SPAN_FRAGMENTS) % P::ROW_SPANS;
      input.fragments[i] =
          ptx::load_matrices_4(start + span * P::SPAN_BYTES + i % SPAN_FRAGMENTS * GEMV_FRAGMENT_BYTES);
    }
    return input;
  }

  DEVICE static float dot(const Operand& weights, const Operand& x, int span) {
    float upper[4] = {}, lower[4] = {};
#pragma unroll
    for (int i = span * SPAN_FRAGMENTS; i < (span + 1) * SPAN_FRAGMENTS; i++) {
      ptx::mma<typename P::Type>(upper, weights.fragments[i], {x.fragments[i].x, x.fragments[i].y});
      ptx::mma<typename P::Type>(lower, weights.fragments[i], {x.fragments[i].z, x.fragments[i].w});
    }
    const int row = lane() / 4;
    const float diagonal = row % 2 ? upper[1] + lower[3] : upper[0] + lower[2];
    return fold_lanes<32>(lane() % 4 == row / 2 ? diagonal : 0.f, [](float a, float b) { return a + b; });
  }
};
