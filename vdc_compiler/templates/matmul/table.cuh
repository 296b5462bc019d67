// The accumulator for 4-bit codes of any sixteen values, such as NF4's, where 32 or more weights share their factor.
// Each byte looks up its pair of weights in the arena, in bfloat16, and the factor is applied to the sums.
//
// As in `formats/nibble.cuh`, a lane has eight consecutive k of every 32.
#pragma once
#include "formats/nibble.cuh"

template <class P> struct TableAccumulator : TensorCoreSums<P> {
  using TensorCoreSums<P>::EIGHTS;
  static constexpr int GROUP_STEPS = P::GROUP % 128 == 0 ? 4 : P::GROUP % 64 == 0 ? 2 : 1;
  static constexpr int COPIES = P::PAIR_COPIES;  // of each pair, side by side, so that lanes seldom meet in a bank
  static_assert(COMPUTE_THREADS == 256 && COPIES % 4 == 0 && same_type<typename P::Type, bf16>);

  // Each thread fills in the pair for one value of a byte.
  DEVICE TableAccumulator() {
    const u32 byte = thread_number();
    const auto entry = [&](int k) { return P::table(byte >> P::Format::place(k) & 15); };
    const u32 pair = ptx::narrow_pair<bf16>(entry(0), entry(1));
#pragma unroll
    for (int four = 0; four < COPIES / 4; four++)
      write(arena<u32>(P::PAIRS_START) + byte * COPIES + 4 * (byte + four) % COPIES,
            Pack<u32, 4>{pair, pair, pair, pair});
    Compute::sync();
  }

  using Input = u32;
  DEVICE static Input input(Sweep<P>, u32 x) { return x; }

  // A word's weights, in pairs.
  DEVICE static uint4 widened(u32 word) {
    const auto pair = [&](int byte) {
      constexpr u32 PITCH = 4 * COPIES;
      const u32 at = (byte ? word / ((1u << 8 * byte) / PITCH) : word * PITCH) & 255 * PITCH | lane() % COPIES * 4;
      return *reinterpret_cast<const u32*>(arena<u8>(P::PAIRS_START) + at);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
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
};
