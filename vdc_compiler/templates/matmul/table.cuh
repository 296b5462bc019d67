// The accumulator for 4-bit codes of any sixteen values, such as NF4's, where 32 or more weights share their factor.
// The table lies in registers, in the input's type, and the factor is applied to the sums.
//
// As in `formats/nibble.cuh`, a lane has eight consecutive k of every 32.
#pragma once
#include "formats/nibble.cuh"

template <class P> struct TableAccumulator : TensorCoreSums<P> {
  using TensorCoreSums<P>::EIGHTS;
  using T = typename P::Type;
  static constexpr int GROUP_STEPS = P::GROUP % 128 == 0 ? 4 : P::GROUP % 64 == 0 ? 2 : 1;

  u32 bytes[2][4];  // the entries' low bytes, and their high ones
  float unit;       // a power of two that they have been divided by, so that a float16 holds them

  DEVICE TableAccumulator() {
    float top = 0x1p-126f;
#pragma unroll
    for (int code = 0; code < 16; code++) top = fmaxf(top, fabsf(P::table(code)));
    unit = same_type<T, f16> ? __int_as_float(__float_as_int(top) & 0x7f800000) : 1;
    const float per_unit = __fdividef(1, unit);
    const auto pair = [&](int code) {
      return ptx::narrow_pair<T>(P::table(code) * per_unit, P::table(code + 1) * per_unit);
    };
#pragma unroll
    for (int four = 0; four < 4; four++) {
      const u32 a = pair(4 * four), b = pair(4 * four + 2);
      bytes[0][four] = __byte_perm(a, b, 0x6420), bytes[1][four] = __byte_perm(a, b, 0x7531);
    }
  }

  using Input = u32;
  DEVICE static Input input(Sweep<P>, u32 x) { return x; }

  // A permutation looks up four codes in half of the table, and a third one picks the right half for each.
  DEVICE uint2 four_widened(u32 codes, u32 halves) const {
    const auto found = [&](const u32(&table)[4]) {
      return ptx::permute(ptx::permute(table[0], table[1], codes), ptx::permute(table[2], table[3], codes), halves);
    };
    const u32 low = found(bytes[0]), high = found(bytes[1]);
    constexpr bool HIGH_FIRST = P::Format::place(0);
    return {__byte_perm(low, high, HIGH_FIRST ? 0x4051 : 0x5140), __byte_perm(low, high, HIGH_FIRST ? 0x6273 : 0x7362)};
  }

  // A word's weights, in pairs.
  DEVICE uint4 widened(u32 word) const {
    const u32 codes = word & 0x77777777, halves = word >> 1 & 0x44444444 | 0x32103210;
    const uint2 first = four_widened(codes, halves), last = four_widened(codes >> 16, halves >> 16);
    return {first.x, first.y, last.x, last.y};
  }

  DEVICE void add(Sweep<P> sweep, u32 weights, Input x, int column) {
    const Words words(sweep, weights);
#pragma unroll
    for (int first = 0; first < 4; first += GROUP_STEPS) {
      float dots[EIGHTS][4] = {};
#pragma unroll
      for (int step = first; step < first + GROUP_STEPS; step++) {
        const uint4 a = widened(words.at[step].x), b = widened(words.at[step].y);
#pragma unroll
        for (int i = 0; i < EIGHTS; i++) multiply_step(dots[i], dots[i], a, b, sweep, x, i, step);
      }
      this->add_scaled(dots, column, sweep.group_of(32 * first));
    }
  }

  template <class Visit> DEVICE void for_sums(Visit visit) const {
    TensorCoreSums<P>::for_sums([&](int row, int column, float sum) { visit(row, column, sum * unit); });
  }
};
