// What `Mma` shares with the weight formats. A format is a struct with `BITS` and a template `Accumulator<P>`, which
// holds one warp's sums for sixteen columns:
//
//   Input, input(sweep, x)               what a sweep needs of x, which may stay in registers for several columns
//   add(sweep, weights, input, column)   multiplies a sweep's weights from that column on; each lane has one's address
//   for_sums(visit)                      calls visit(row, column, sum) for this lane's sums
#pragma once
#include "matmul/weight_tile.cuh"

// Each warp takes 64 bytes of the depth in a sweep, or 96 if values have twelve bits. Past the end of a ragged depth,
// both operands read as zeros.
template <class P> struct Sweep {
  static constexpr int BITS = P::Format::BITS, THIRDS = BITS % 3 ? 1 : 3, WARP_BYTES = BITS % 3 ? 64 : 96;
  static constexpr int BYTES = COMPUTE_WARPS * WARP_BYTES, EACH_PIECE = ceil_div(P::PIECE_BYTES, BYTES);
  static constexpr int LAST_PIECE_BYTES = (P::DEPTH_BYTES - 1) % P::PIECE_BYTES + 1;
  int piece, number;

  DEVICE bool may_be_ragged() const { return number >= LAST_PIECE_BYTES / BYTES; }

  DEVICE int byte(int offset) const { return number * BYTES + warp() * WARP_BYTES + offset; }  // within the piece
  DEVICE u32 unless_past_end(int offset, u32 address) const {
    const bool exists = !may_be_ragged() || byte(offset) < min(P::PIECE_BYTES, P::DEPTH_BYTES - piece * P::PIECE_BYTES);
    return exists ? address : ptx::shared_address(&control().zeros);
  }
  DEVICE u32 at(u32 weights, int offset) const {
    return unless_past_end(offset, in_row<P>(weights, warp() * WARP_BYTES + offset, number * BYTES));
  }
  DEVICE u32 of_x(u32 x, int row, int offset) const {
    constexpr int WIDER = 8 * sizeof(typename P::Type) * THIRDS / BITS;
    return unless_past_end(offset,
                           x + row * P::X_PITCH_BYTES + (piece * P::PIECE_BYTES + byte(offset)) / THIRDS * WIDER);
  }

  // For value `k` of the sweep: its place in the depth, and the group whose scales it takes.
  DEVICE int depth_of(int k) const { return (piece * P::PIECE_BYTES + byte(0)) * 8 / BITS + k; }
  DEVICE int group_of(int k) const {
    constexpr int DEPTH = P::DEPTH_BYTES * 8 / BITS, VALUES = WARP_BYTES * 8 / BITS;
    if constexpr (P::GROUP >= DEPTH) return 0;
    const int at = depth_of(P::GROUP % VALUES ? k : 0);
    return u32(may_be_ragged() ? min(at, DEPTH - 1) : at) / P::GROUP;
  }
};

// A lane's share of a sweep: four bytes of every sixteen, in two columns that are eight apart.
struct Words {
  uint2 at[4];

  template <class P> DEVICE Words(Sweep<P> sweep, u32 weights) {
    const uint4 low = ptx::load_matrices_4(sweep.at(weights, lane() / 16 * 16));
    const uint4 high = ptx::load_matrices_4(sweep.at(weights, lane() / 16 * 16 + 32));
    at[0] = {low.x, low.y}, at[1] = {low.z, low.w}, at[2] = {high.x, high.y}, at[3] = {high.z, high.w};
  }
};

// What a group of a quantized weight's values is multiplied by, and what is then added. Generated code computes both.
template <class P> struct Scale {
  float factor = 1, offset = 0;

  // The warps cover columns in runs of `span`. Past the work item's last, other warps may be writing.
  DEVICE Scale(int column, int group, int span = 2 * PIECES) {
    if (P::ITEM_COLUMNS % span) column = min(column, P::ITEM_COLUMNS - 1);
    if constexpr (P::SCALES > 0) factor = P::factor(column, group);
    if constexpr (P::SCALES > 1) offset = P::offset(column, group);
  }
  DEVICE float operator()(float value) const { return P::SCALES > 1 ? fmaf(value, factor, offset) : value * factor; }
};

// A conversion from an integer is slow. Placed in the last byte of the float 2^23, it takes only a subtraction.
// With that float as the second operand, ptxas would move each selector into a register of its own.
DEVICE float byte_as_float(u32 four, int which, float less = 0) {
  return __uint_as_float(__byte_perm(0x4b000000, four, 0x3214 + which)) - (0x1p23f + less);
}

// The sums of an accumulator that uses mma.sync, with the weight as the large operand.
template <class P> struct TensorCoreSums {
  static constexpr int EIGHTS = ceil_div(P::ROWS, 8);
  float sums[EIGHTS][2][4] = {};  // two chains of dependent mmas, each half as long

  // For weights that share their factor over a sweep, which is then cheaper to apply to the sweep's sums.
  DEVICE void add_scaled(const float (&dots)[EIGHTS][4], int column, int group) {
    const Scale<P> scales[] = {{column + lane() / 4, group}, {column + lane() / 4 + 8, group}};
#pragma unroll
    for (int i = 0; i < 4 * EIGHTS; i++) {
      float& sum = sums[i / 4][0][i % 4];
      sum = fmaf(dots[i / 4][i % 4], scales[i % 4 / 2].factor, sum);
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
