// sums[row, column] (+)= x[row, :] @ weight[column, :], with the weight's tiles popped from the ring.
//
// A tile holds eight weight rows. The warps divide its depth, 64 bytes at a time; a lane takes 16 of those bytes from
// row lane / 4. That is not the order of k that an mma expects, but any order serves if x is read the same way.
#pragma once
#include "compute.cuh"

DEVICE uint4 read_or_zero(const u8* from, bool exists) {
  return exists ? *reinterpret_cast<const uint4*>(from) : uint4{};
}

// The sums of one warp for eight columns: on tensor cores for the half types...
template <class T, int ROWS> struct Accumulator {
  static constexpr int EIGHTS = ceil_div(ROWS, 8);
  static constexpr int CHAINS = 4;  // of dependent mmas: more of them, and each is shorter
  float sums[ceil_div(ROWS, 16)][CHAINS][4] = {};

  DEVICE void add(int sweep, const u8* x, int x_pitch_bytes, uint4 weight, bool exists) {
    const auto rows = [&](int eight) {
      const int row =
          8 * eight + lane() / 4;  // lanes without one stay off shared memory, whose speed is the limit here
      return read_or_zero(x + row * x_pitch_bytes, exists && eight < EIGHTS && (8 * eight + 8 <= ROWS || row < ROWS));
    };
#pragma unroll
    for (int eight = 0; eight < EIGHTS; eight += 2) {
      const uint4 low = rows(eight), high = rows(eight + 1);
      ptx::mma<T>(sums[eight / 2][2 * sweep % CHAINS], {low.x, high.x, low.y, high.y}, {weight.x, weight.y});
      ptx::mma<T>(sums[eight / 2][2 * sweep % CHAINS + 1], {low.z, high.z, low.w, high.w}, {weight.z, weight.w});
    }
  }

  DEVICE void store(float* to, int pitch) const {
#pragma unroll
    for (int eight = 0; eight < EIGHTS; eight++) {
      const auto sum = [&](int i) {
        const auto chain = [&](int which) { return sums[eight / 2][which][eight % 2 * 2 + i]; };
        return (chain(0) + chain(1)) + (chain(2) + chain(3));
      };
      if (const int row = 8 * eight + lane() / 4; row < ROWS)
        write<2>(to + row * pitch + lane() % 4 * 2, {sum(0), sum(1)});
    }
  }
};

// ...and in full precision for float32, which tensor cores would round.
template <int ROWS> struct Accumulator<float, ROWS> {
  float sums[ROWS] = {};

  DEVICE void add(int, const u8* x, int x_pitch_bytes, uint4 weight, bool exists) {
    const auto fma = [](u32 a, u32 b, float sum) { return fmaf(__uint_as_float(a), __uint_as_float(b), sum); };
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      const uint4 own = read_or_zero(x + row * x_pitch_bytes, exists);
      sums[row] = fma(own.w, weight.w, fma(own.z, weight.z, fma(own.y, weight.y, fma(own.x, weight.x, sums[row]))));
    }
  }

  DEVICE void store(float* to, int pitch) const {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      float sum = sums[row] + __shfl_xor_sync(ALL_LANES, sums[row], 1);
      sum += __shfl_xor_sync(ALL_LANES, sum, 2);
      if (lane() % 4 == 0) to[row * pitch + lane() / 4] = sum;
    }
  }
};

template <class P> DEVICE void multiply(Compute& engine, const typename P::Type* x, float* sums, float* partials) {
  constexpr int SWEEP_BYTES = COMPUTE_WARPS * 64, SWEEPS = ceil_div(P::PIECE_BYTES, SWEEP_BYTES);
  constexpr bool RAGGED = P::PIECE_BYTES % SWEEP_BYTES || P::DEPTH_BYTES % P::PIECE_BYTES;
  static_assert(P::PIECE_BYTES <= PIECE_BYTES && P::SHARE % PIECES == 0 && P::BATCHED % PIECES == 0);
  const int own_bytes = warp() * 64 + lane() % 4 * 16;
  const int columns =
      min(P::SHARE, P::COLUMNS - engine.instruction->part() % ceil_div(P::COLUMNS, P::SHARE) * P::SHARE);

  // The warps' sums meet in `partials`, BATCHED columns at a time.
#pragma unroll 1
  for (int first = 0; first < columns; first += P::BATCHED) {
    if (first) engine.sync();
#pragma unroll 1
    for (int column = 0; column < min(P::BATCHED, columns - first); column += PIECES) {
      Accumulator<typename P::Type, P::ROWS> accumulator;
#pragma unroll 1
      for (int depth = 0; depth < P::DEPTH_BYTES; depth += P::PIECE_BYTES) {
        const u8* weights = engine.next_tile() + lane() / 4 * WEIGHT_PITCH_BYTES;
        engine.await_tile();
#pragma unroll
        for (int sweep = 0; sweep < SWEEPS; sweep++) {
          const int at = sweep * SWEEP_BYTES + own_bytes;
          const bool exists = !RAGGED || at < min(P::PIECE_BYTES, P::DEPTH_BYTES - depth);
          const u8* own_x = reinterpret_cast<const u8*>(x) + depth + at;
          accumulator.add(sweep, own_x, P::X_PITCH_BYTES, read_or_zero(weights + at, exists), exists);
        }
        engine.free_tile();
      }
      accumulator.store(partials + warp() * P::ROWS * P::BATCHED + column, P::BATCHED);
    }
    engine.sync();
    for (int at = threadIdx.x; at < P::ROWS * P::BATCHED; at += COMPUTE_THREADS) {
      const int column = first + at % P::BATCHED;
      if (column >= columns) continue;
      float sum = 0;
#pragma unroll
      for (int from = 0; from < COMPUTE_WARPS; from++) sum += partials[from * P::ROWS * P::BATCHED + at];
      float& total = sums[at / P::BATCHED * P::SHARE + column];
      total = P::ACCUMULATE ? total + sum : sum;
    }
  }
}
