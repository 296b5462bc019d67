// The accumulator that widens formats of four bits to the input's type. Such a format supplies:
//
//   integers(word)   the word's eight values as bytes below 128
//   place(k)         which of those bytes holds value k
//
// After an ldmatrix, a lane has eight consecutive k of every 32, which is its part of two mmas. That is not the order
// which they expect, but any order serves if x is read in the same one.
#pragma once
#include "matmul/sweep.cuh"

// The two mmas of 32 k, for one eight of the input's rows. `a` and `b` are the lane's weights in its two columns.
template <class P>
DEVICE void multiply_step(float (&first)[4], float (&second)[4], uint4 a, uint4 b, Sweep<P> sweep, u32 x, int eight,
                          int step) {
  const int row = min(8 * eight + lane() / 4, P::ROWS - 1);
  const uint4 values = *ptx::shared_pointer<uint4>(sweep.of_x(x + lane() % 4 * 16, row, 16 * step));
  ptx::mma<typename P::Type>(first, {a.x, b.x, a.y, b.y}, {values.x, values.y});
  ptx::mma<typename P::Type>(second, {a.z, b.z, a.w, b.w}, {values.z, values.w});
}

template <class P> struct NibbleAccumulator : TensorCoreSums<P> {
  using TensorCoreSums<P>::EIGHTS;
  using T = typename P::Type;

  using Input = u32;
  DEVICE static Input input(Sweep<P>, u32 x) { return x; }

  // After the byte 0x43, an integer spells 128 more as a float. The offset takes that back.
  DEVICE static float value(uint2 integers, int k, Scale<P> scaled) {
    const int place = P::Format::place(k);
    const u32 four = place < 4 ? integers.x : integers.y;
    if constexpr (P::HAS_TABLE) return scaled(P::table(__byte_perm(four, 0, 0x4440 + place % 4)));
    const float more = __uint_as_float(__byte_perm(0x43000000, four, 0x3400 + place % 4 * 0x100));
    return fmaf(more, scaled.factor, fmaf(-128, scaled.factor, scaled.offset));
  }

  // Two of a word's eight weights, scaled and rounded to the input's type.
  DEVICE static u32 widened(u32 word, int pair, Scale<P> scaled) {
    const uint2 integers = P::Format::integers(word);
    return ptx::narrow_pair<T>(value(integers, 2 * pair, scaled), value(integers, 2 * pair + 1, scaled));
  }
  DEVICE static uint4 widened(u32 word, Scale<P> scaled) {
    return {widened(word, 0, scaled), widened(word, 1, scaled), widened(word, 2, scaled), widened(word, 3, scaled)};
  }

  DEVICE void add(Sweep<P> sweep, u32 weights, Input x, int column) {
    const Words words(sweep, weights);
#pragma unroll
    for (int step = 0; step < 4; step++) {
      const int group = sweep.group_of(32 * step + (P::GROUP % 32 ? lane() % 4 * 8 : 0));
      const uint4 a = widened(words.at[step].x, {column + lane() / 4, group});
      const uint4 b = widened(words.at[step].y, {column + lane() / 4 + 8, group});
#pragma unroll
      for (int i = 0; i < EIGHTS; i++) multiply_step(this->sums[i][0], this->sums[i][1], a, b, sweep, x, i, step);
    }
  }
};
