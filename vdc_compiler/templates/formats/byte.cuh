// The accumulator for formats of eight bits, which supply `widen(four, pair)`: two bytes of a word as floats.
//
// After an ldmatrix of bytes, a lane has four consecutive k of each mma's sixteen. That is not the order which an mma
// expects, but any order serves if x is read in the same one.
#pragma once
#include "matmul/sweep.cuh"

template <class P> struct ByteAccumulator : TensorCoreSums<P> {
  using TensorCoreSums<P>::EIGHTS;
  using T = typename P::Type;

  struct Input {
    uint2 eights[EIGHTS][4];
  };

  DEVICE static Input input(Sweep<P> sweep, u32 x) {
    Input loaded;
#pragma unroll
    for (int i = 0; i < 4 * EIGHTS; i++) {
      const u32 four = sweep.of_x(x + lane() % 4 * 8, min(i / 4 * 8 + lane() / 4, P::ROWS - 1), i % 4 * 16);
      loaded.eights[i / 4][i % 4] = *ptx::shared_pointer<uint2>(four);
    }
    return loaded;
  }

  // Two of a word's four weights, scaled and rounded to the input's type.
  DEVICE static u32 widened(u32 four, int pair, Scale<P> scaled) {
    const float2 two = P::Format::widen(four, pair);
    if constexpr (P::SCALES_SUMS) return ptx::narrow_pair<T>(two.x, two.y);
    return ptx::narrow_pair<T>(scaled(two.x), scaled(two.y));
  }

  DEVICE void add(Sweep<P> sweep, u32 weights, const Input& x, int column) {
    const Words words(sweep, weights);
    float dots[EIGHTS][4] = {};
#pragma unroll
    for (int step = 0; step < 4; step++) {
      const auto [first, second] = words.at[step];
      const int group = sweep.group_of(16 * step);
      const Scale<P> a{column + lane() / 4, group}, b{column + lane() / 4 + 8, group};
      const uint4 weight{widened(first, 0, a), widened(second, 0, b), widened(first, 1, a), widened(second, 1, b)};
#pragma unroll
      for (int i = 0; i < EIGHTS; i++)
        ptx::mma<T>(P::SCALES_SUMS ? dots[i] : this->sums[i][step % 2], weight, x.eights[i][step]);
    }
    if constexpr (P::SCALES_SUMS) this->add_scaled(dots, column, sweep.group_of(0));
  }
};
