// sums[row, column] (+)= x[row, :] @ weight[column, :], with the weight's tiles popped from the ring.
//
// Tiles come in pairs: sixteen weight rows, the large operand of an mma. The warps divide a pair's depth, in sweeps of
// 64 bytes each.
#pragma once
#include "compute.cuh"

// Where a sweep's operands lie. Past the end of a ragged depth, both are zeros.
template <bool RAGGED> struct Sweep {
  u32 weights, x;  // of this lane's column, and of the first row
  int bytes;

  DEVICE u32 at(u32 start, int offset) const {
    return !RAGGED || offset < bytes ? start + offset : ptx::shared_address(&control().zeros);
  }
};

// The sums of one warp for sixteen columns: on tensor cores for the half types...
template <class T, class P> struct Accumulator {
  static constexpr int EIGHTS = ceil_div(P::ROWS, 8);
  float sums[EIGHTS][2][4] = {};  // two chains of dependent mmas, each half as long

  template <class S> DEVICE void add(S sweep) {
    const uint4 low = ptx::load_matrices_4(sweep.at(sweep.weights, lane() / 16 * 16));
    const uint4 high = ptx::load_matrices_4(sweep.at(sweep.weights, lane() / 16 * 16 + 32));
#pragma unroll
    for (int eight = 0; eight < EIGHTS; eight++) {
      const int row = min(8 * eight + lane() % 8, P::ROWS - 1);
      const uint4 x = ptx::load_matrices_4(sweep.at(sweep.x + row * P::X_PITCH_BYTES, lane() / 8 * 16));
      ptx::mma<T>(sums[eight][0], low, {x.x, x.y});
      ptx::mma<T>(sums[eight][1], high, {x.z, x.w});
    }
  }

  DEVICE void store(float* to) const {
#pragma unroll
    for (int eight = 0; eight < EIGHTS; eight++)
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (const int row = 8 * eight + lane() % 4 * 2 + i % 2; row < P::ROWS)
          to[row * P::BATCHED + i / 2 * 8 + lane() / 4] = sums[eight][0][i] + sums[eight][1][i];
  }
};

// ...and in full precision for float32, which tensor cores would round.
template <class P> struct Accumulator<float, P> {
  float sums[P::ROWS] = {};

  template <class S> DEVICE void add(S sweep) {
#pragma unroll 1
    for (int offset = lane() / 16 * 16; offset < 64; offset += 32) {
      const auto weights = read<4>(ptx::shared_pointer<float>(sweep.at(sweep.weights, offset)));
#pragma unroll
      for (int row = 0; row < P::ROWS; row++) {
        const auto x = read<4>(ptx::shared_pointer<float>(sweep.at(sweep.x + row * P::X_PITCH_BYTES, offset)));
#pragma unroll
        for (int i = 0; i < 4; i++) sums[row] = fmaf(x.at[i], weights.at[i], sums[row]);
      }
    }
  }

  DEVICE void store(float* to) const {
#pragma unroll
    for (int row = 0; row < P::ROWS; row++) {
      const float sum = sums[row] + __shfl_xor_sync(ALL_LANES, sums[row], 16);
      if (lane() < 16) to[row * P::BATCHED + lane()] = sum;
    }
  }
};

// A last pair may be a single tile. It then stands in for its partner too, whose sums nobody reads.
template <class P> DEVICE void multiply_pairs(Compute& engine, u32 x, bool paired, float* partials) {
  constexpr int SWEEP_BYTES = COMPUTE_WARPS * 64, SWEEPS = ceil_div(P::PIECE_BYTES, SWEEP_BYTES);
  constexpr bool RAGGED = P::PIECE_BYTES % SWEEP_BYTES || P::DEPTH_BYTES % P::PIECE_BYTES;
  Accumulator<typename P::Type, P> accumulator;
#pragma unroll 1
  for (int depth = 0; depth < P::DEPTH_BYTES; depth += P::PIECE_BYTES) {
    const u32 first = engine.pop_tile(), second = paired ? engine.pop_tile() : first;
    const u32 weights = engine.slot(lane() & 8 ? second : first) + lane() % 8 * PITCH_BYTES;
#pragma unroll
    for (int sweep = 0; sweep < SWEEPS; sweep++) {
      const int at = sweep * SWEEP_BYTES + warp() * 64;
      accumulator.add(Sweep<RAGGED>{weights + at, x + depth + at, min(P::PIECE_BYTES, P::DEPTH_BYTES - depth) - at});
    }
    engine.free_tiles(first, second);
  }
  accumulator.store(partials);
}

template <class P> DEVICE void multiply(Compute& engine, const typename P::Type* x, float* sums, float* partials) {
  static_assert(P::PIECE_BYTES <= PIECE_BYTES && P::SHARE % PIECES == 0 && P::BATCHED % (2 * PIECES) == 0);
  constexpr int WARP_SUMS = P::ROWS * P::BATCHED;
  const int start = engine.instruction->part() % ceil_div(P::COLUMNS, P::SHARE) * P::SHARE;
  const int columns = P::COLUMNS % P::SHARE ? min(P::SHARE, P::COLUMNS - start) : P::SHARE;

  // The warps' sums meet in `partials`, BATCHED columns at a time.
#pragma unroll 1
  for (int first = 0; first < columns; first += P::BATCHED) {
    if (first) engine.sync();
#pragma unroll 1
    for (int column = 0; column < min(P::BATCHED, columns - first); column += 2 * PIECES)
      multiply_pairs<P>(engine, ptx::shared_address(x), first + column + PIECES < columns,
                        partials + warp() * WARP_SUMS + column);
    engine.sync();
#pragma unroll 1
    for (u32 at = threadIdx.x; at < WARP_SUMS; at += COMPUTE_THREADS) {
      const int column = first + at % P::BATCHED;
      if (column >= columns) continue;
      float sum = partials[at];
#pragma unroll
      for (int from = 1; from < COMPUTE_WARPS; from++) sum += partials[from * WARP_SUMS + at];
      float& total = sums[at / P::BATCHED * P::SHARE + column];
      total = P::ACCUMULATE ? total + sum : sum;
    }
  }
}
