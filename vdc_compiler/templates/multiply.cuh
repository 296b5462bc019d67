// sums[row, column] (+)= x[row, :] @ weight[column, :], with the weight's tiles popped from the ring.
//
// Tiles come in pairs: sixteen weight rows, the large operand of an mma. The warps divide a pair's depth, in sweeps of
// 64 bytes each, and their sums meet in `partials`. Shared memory's speed is the limit here.
#pragma once
#include "compute.cuh"

// A warp's 64 bytes of the depth. Past the end of a ragged depth, both operands are zeros.
template <class P> struct Sweep {
  static constexpr int BYTES = COMPUTE_WARPS * 64, EACH_PIECE = ceil_div(P::PIECE_BYTES, BYTES);
  static constexpr bool RAGGED = P::PIECE_BYTES % BYTES || P::DEPTH_BYTES % P::PIECE_BYTES;
  int piece, number;

  DEVICE u32 at(u32 piece_start, int offset) const {
    const int byte = number * BYTES + warp() * 64 + offset;
    const bool exists = !RAGGED || byte < min(P::PIECE_BYTES, P::DEPTH_BYTES - piece * P::PIECE_BYTES);
    return exists ? piece_start + byte : ptx::shared_address(&control().zeros);
  }
  DEVICE u32 of_x(u32 x, int row, int offset) const {
    return at(x + row * P::X_PITCH_BYTES + piece * P::PIECE_BYTES, offset);
  }
};

// The sums of one warp for sixteen columns: on tensor cores for the half types...
template <class T, class P> struct Accumulator {
  static constexpr int EIGHTS = ceil_div(P::ROWS, 8);
  float sums[EIGHTS][2][4] = {};  // two chains of dependent mmas, each half as long

  struct Input {
    uint4 eights[EIGHTS];
  };

  DEVICE static Input input(Sweep<P> sweep, u32 x) {
    Input own;
#pragma unroll
    for (int i = 0; i < EIGHTS; i++)
      own.eights[i] = ptx::load_matrices_4(sweep.of_x(x, min(8 * i + lane() % 8, P::ROWS - 1), lane() / 8 * 16));
    return own;
  }

  DEVICE void add(Sweep<P> sweep, u32 weights, const Input& x) {
    const uint4 low = ptx::load_matrices_4(sweep.at(weights, lane() / 16 * 16));
    const uint4 high = ptx::load_matrices_4(sweep.at(weights, lane() / 16 * 16 + 32));
#pragma unroll
    for (int i = 0; i < EIGHTS; i++) {
      ptx::mma<T>(sums[i][0], low, {x.eights[i].x, x.eights[i].y});
      ptx::mma<T>(sums[i][1], high, {x.eights[i].z, x.eights[i].w});
    }
  }

  template <class Visit> DEVICE void for_sums(Visit visit) const {
#pragma unroll
    for (int eight = 0; eight < EIGHTS; eight++)
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (const int row = 8 * eight + lane() % 4 * 2 + i % 2; row < P::ROWS)
          visit(row, i / 2 * 8 + lane() / 4, sums[eight][0][i] + sums[eight][1][i]);
  }
};

// ...and in full precision for float32, which tensor cores would round.
template <class P> struct Accumulator<float, P> {
  float sums[P::ROWS] = {};

  using Input = u32;
  DEVICE static Input input(Sweep<P>, u32 x) { return x; }

  DEVICE void add(Sweep<P> sweep, u32 weights, Input x) {
#pragma unroll 1
    for (int offset = lane() / 16 * 16; offset < 64; offset += 32) {
      const auto weight = read<4>(ptx::shared_pointer<float>(sweep.at(weights, offset)));
#pragma unroll
      for (int row = 0; row < P::ROWS; row++) {
        const auto own = read<4>(ptx::shared_pointer<float>(sweep.of_x(x, row, offset)));
#pragma unroll
        for (int i = 0; i < 4; i++) sums[row] = fmaf(own.at[i], weight.at[i], sums[row]);
      }
    }
  }

  template <class Visit> DEVICE void for_sums(Visit visit) const {
#pragma unroll
    for (int row = 0; row < P::ROWS; row++) {
      const float sum = sums[row] + __shfl_xor_sync(ALL_LANES, sums[row], 16);
      if (lane() < 16) visit(row, lane(), sum);
    }
  }
};

template <class P> struct Multiply {
  using Sums = Accumulator<typename P::Type, P>;
  static constexpr int PAIR = 2 * PIECES, DEPTH_PIECES = ceil_div(P::DEPTH_BYTES, P::PIECE_BYTES);
  static constexpr int SWEEPS = Sweep<P>::EACH_PIECE, WARP_SUMS = P::ROWS * P::BATCHED;
  static constexpr bool KEEPS_X = P::SHARE > PAIR && (DEPTH_PIECES == 1 || (DEPTH_PIECES == 2 && P::ROWS <= 8));
  static_assert(P::PIECE_BYTES <= PIECE_BYTES && P::SHARE % PIECES == 0 && P::BATCHED % PAIR == 0);

  Compute& engine;
  u32 x;
  float *sums, *partials;
  typename Sums::Input kept[KEEPS_X ? DEPTH_PIECES : 1][SWEEPS];  // in registers

  DEVICE void run() {
    const int start = engine.instruction->part() % ceil_div(P::COLUMNS, P::SHARE) * P::SHARE;
    const int columns = P::COLUMNS % P::SHARE ? min(P::SHARE, P::COLUMNS - start) : P::SHARE;
#pragma unroll
    for (int i = 0; i < KEEPS_X * DEPTH_PIECES * SWEEPS; i++)
      kept[i / SWEEPS][i % SWEEPS] = Sums::input({i / SWEEPS, i % SWEEPS}, x);

#pragma unroll 1
    for (int first = 0; first < columns; first += PAIR) {
      const Sums own = multiply_pair(first + PIECES < columns);
      const int in_batch = u32(first) % P::BATCHED;
      if (first && !in_batch) engine.sync();  // the batch before has been added up
      own.for_sums([&](int row, int column, float sum) { partial(warp(), row, in_batch + column) = sum; });
      if (in_batch + PAIR == P::BATCHED || first + PAIR >= columns) add_up(first - in_batch, columns);
    }
  }

  // A last pair may be a single tile. It then stands in for its partner too, whose sums nobody reads.
  DEVICE Sums multiply_pair(bool paired) {
    constexpr int UNROLL = KEEPS_X ? DEPTH_PIECES : 1;
    Sums own;
#pragma unroll UNROLL
    for (int piece = 0; piece < DEPTH_PIECES; piece++) {
      const u32 first = engine.pop_tile(), second = paired ? engine.pop_tile() : first;
      const u32 weights = engine.slot(lane() & 8 ? second : first) + lane() % 8 * PITCH_BYTES;
#pragma unroll
      for (int i = 0; i < SWEEPS; i++)
        own.add({piece, i}, weights, KEEPS_X ? kept[piece][i] : Sums::input({piece, i}, x));
      engine.free_tiles(first, second);
    }
    return own;
  }

  // Swizzled, so that the four pairs of rows which a warp writes at once lie in different banks.
  DEVICE float& partial(int own_warp, u32 row, int column) const {
    return partials[own_warp * WARP_SUMS + ((row * P::BATCHED + column) ^ (P::ROWS % 2 ? 0 : row / 2 % 4 * 8))];
  }

  DEVICE void add_up(int first, int columns) {
    engine.sync();
#pragma unroll
    for (int round = 0; round < ceil_div(WARP_SUMS, COMPUTE_THREADS); round++) {
      const u32 at = round * COMPUTE_THREADS + threadIdx.x, row = at / P::BATCHED;
      const int column = at % P::BATCHED;
      if (at >= WARP_SUMS || first + column >= columns) continue;
      float sum = partial(0, row, column);
#pragma unroll
      for (int from = 1; from < COMPUTE_WARPS; from++) sum += partial(from, row, column);
      float& total = sums[row * P::SHARE + first + column];
      total = P::ACCUMULATE ? total + sum : sum;
    }
  }
};
