// Integer matmuls for 4-bit weights. Widening every weight would take longer than loading it, so the input is converted
// instead, once for all columns: each span of a row becomes multiples of one unit, written as two int8 digits.
//
// The digits are two of an mma's eight columns, so each of a quad's four lanes ends up with both sums of one span. With
// spans of 128 those are of four rows. With spans of 32 they are the four spans of one row: there, each pair of columns
// is zero outside its own span.
#pragma once
#include "matmul/sweep.cuh"

// Eight values of the input, which one thread converts in place: to their low digits, and then their high ones, in the
// format's order. The lanes of a span are neighbours.
template <class P> struct Eight {
  using T = typename P::Type;
  static constexpr int LANES = P::SPAN / 8, IN_A_ROW = ceil_div(P::DEPTH, P::SPAN) * LANES, GREATEST = 127 * 256 + 127;
  // Added to this, a multiple is rounded into the last two bytes. The 128 makes the low digit a signed one.
  static constexpr float ROUNDER = 0x1.8p23f + 128;

  u32 row, number;
  Pack<u32, 4> words;  // pairs of values, and later the digits
  float unit;
  int total;  // of the span's multiples

  DEVICE bool exists() const { return row < P::ROWS && 8 * number < P::DEPTH; }
  DEVICE u32* place(T* x) const { return reinterpret_cast<u32*>(x + row * P::PITCH + 8 * number); }

  DEVICE void load(T* x, u32 index) {
    row = index / IN_A_ROW, number = index % IN_A_ROW;
    words = exists() ? read<4>(place(x)) : Pack<u32, 4>{};
  }

  // Sizes order like their bits, with NaN as the greatest. An infinity makes the unit NaN too.
  DEVICE void find_unit() {
    u32 tops = 0;
#pragma unroll
    for (const u32 pair : words.at) tops = __vmaxu2(tops, pair & 0x7fff7fff);
    const u16 bits = fold_lanes<LANES>(max(tops >> 16, tops & 0xffff), [](u32 a, u32 b) { return max(a, b); });
    const float top = maximum(ptx::widen(T{bits}), 0x1p-110f);
    unit = top * (1.0f / GREATEST) + (top - top);
  }

  DEVICE void convert() {
    const float per_unit = __fdividef(1, unit);
    u32 multiples[8], sum = 0;
#pragma unroll
    for (int k = 0; k < 8; k++) {
      const float value = ptx::widen(T{u16(words.at[k / 2] >> k % 2 * 16)});
      sum += multiples[P::Format::place(k)] = __float_as_int(fmaf(value, per_unit, ROUNDER));
    }
    total = fold_lanes<LANES>(sum - 8u * __float_as_int(ROUNDER), [](u32 a, u32 b) { return a + b; });
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const u32* four = multiples + 4 * half;
      const u32 a = __byte_perm(four[0], four[1], 0x5140), b = __byte_perm(four[2], four[3], 0x5140);
      words.at[half] = __byte_perm(a, b, 0x5410) ^ 0x80808080, words.at[2 + half] = __byte_perm(a, b, 0x7632);
    }
  }

  DEVICE void store(T* x, float* units) const {
    if (exists()) write(place(x), words);
    if (exists() && number % LANES == 0)
      write(units + 2 * (row * P::UNITS_PITCH + number / LANES), Pack<float, 2>{unit, unit * total});
  }
};

// Each step is taken for several eights at once, since one alone would mostly wait for its shuffles.
template <class P> DEVICE void to_digits(typename P::Type* x, float* units) {
  constexpr int EIGHTS = P::ROWS * Eight<P>::IN_A_ROW, ROUNDS = ceil_div(EIGHTS, COMPUTE_THREADS);
  constexpr int AT_ONCE = ceil_div(ROUNDS, ceil_div(ROUNDS, 4));
#pragma unroll 1
  for (int first = 0; first < EIGHTS; first += AT_ONCE * COMPUTE_THREADS) {
    Eight<P> eights[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) eights[i].load(x, first + i * COMPUTE_THREADS + thread_number());
#pragma unroll
    for (auto& eight : eights) eight.find_unit();
#pragma unroll
    for (auto& eight : eights) eight.convert();
#pragma unroll
    for (const auto& eight : eights) eight.store(x, units);
  }
}

template <class P> struct DigitAccumulator {
  static constexpr bool BY_SPAN = P::SPAN == 32;
  static constexpr int PASSES = BY_SPAN ? P::ROWS : ceil_div(P::ROWS, 4), LOADS = BY_SPAN ? 1 : 4;
  float sums[PASSES][2] = {};

  struct Pass {
    uint2 digits[LOADS];
    float2 unit_and_total;  // of the span whose sums this lane gets
  };
  // Further passes are read as they are multiplied, since all of them would not fit into the registers.
  struct Input {
    Pass first;
    u32 x;
  };

  DEVICE static Pass load(Sweep<P> sweep, u32 x, int pass) {
    const auto row = [&](int quarter) { return BY_SPAN ? pass : min(4 * pass + quarter, P::ROWS - 1); };
    const u32 of_lane = x + lane() % 4 * 16 + lane() / 4 % 2 * 8;
    Pass loaded;
#pragma unroll
    for (int step = 0; step < LOADS; step++)
      loaded.digits[step] =
          *ptx::shared_pointer<uint2>(sweep.of_x(of_lane, row(lane() / 8), 16 * (BY_SPAN ? lane() / 8 : step)));
    const int own = BY_SPAN ? lane() % 4 * 16 : 0, span = u32(sweep.depth_of(2 * own)) / P::SPAN;
    const u32 unit = ptx::shared_address(arena<float2>(P::UNITS_START) + row(lane() % 4) * P::UNITS_PITCH + span);
    loaded.unit_and_total = *ptx::shared_pointer<float2>(sweep.unless_past_end(own, unit));
    return loaded;
  }

  DEVICE static Input input(Sweep<P> sweep, u32 x) { return {load(sweep, x, 0), x}; }

  DEVICE void add(Sweep<P> sweep, u32 weights, const Input& input, int column) {
    const Words words(sweep, weights);
    uint4 integers[4];
#pragma unroll
    for (int step = 0; step < 4; step++) {
      const uint2 a = P::Format::integers(words.at[step].x), b = P::Format::integers(words.at[step].y);
      integers[step] = {a.x, b.x, a.y, b.y};
    }
    const int group = sweep.group_of(BY_SPAN ? lane() % 4 * 32 : 0);
    const Scale<P> scales[] = {{column + lane() / 4, group}, {column + lane() / 4 + 8, group}};
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const Pass x = pass ? load(sweep, input.x, pass) : input.first;
      int dots[4] = {};
#pragma unroll
      for (int step = 0; step < 4; step++)
        ptx::mma(dots, integers[step], BY_SPAN && lane() / 8 != step ? uint2{} : x.digits[step % LOADS]);
#pragma unroll
      for (int i = 0; i < 2; i++) {
        float& sum = sums[pass][i];
        sum = fmaf(float(dots[2 * i] + 256 * dots[2 * i + 1]) * x.unit_and_total.x, scales[i].factor, sum);
        if constexpr (P::SCALES > 1) sum = fmaf(x.unit_and_total.y, scales[i].offset, sum);
      }
    }
  }

  template <class Visit> DEVICE void for_sums(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * PASSES; i++) {
      const float sum = fold_lanes<BY_SPAN ? 4 : 1>(sums[i / 2][i % 2], [](float a, float b) { return a + b; });
      const int row = BY_SPAN ? i / 2 : i / 2 * 4 + lane() % 4;
      if (BY_SPAN ? lane() % 4 == 0 : row < P::ROWS) visit(row, i % 2 * 8 + lane() / 4, sum);
    }
  }
};
