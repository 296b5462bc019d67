// The scalar operations that generated code needs beyond C's, with PyTorch's meaning, and their fold over lanes.
#pragma once
#include "engine/ptx.cuh"

template <class T> constexpr bool is_half = same_type<T, bf16> || same_type<T, f16>;
template <class T> constexpr bool is_float = same_type<T, float> || same_type<T, double>;

template <class To, class From> DEVICE To cast(From value) {
  if constexpr (same_type<To, From>) return value;
  else if constexpr (same_type<From, e4m3>) return cast<To>(ptx::widen_e4m3_pair(u8(value)).x);
  else if constexpr (is_half<From>) return cast<To>(ptx::widen(value));
  else if constexpr (is_half<To>) return ptx::narrow<To>(float(value));
  else if constexpr (is_float<From> && !same_type<To, bool> && sizeof(To) < 4) return To(i64(value));  // wraps
  else return To(value);
}

// NaN wins, unlike in fmax and fmin.
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }

// Floats order like their bits, once the sign is taken for that of the rest.
DEVICE int ordinal(float value) {
  const int bits = __float_as_int(value), size = bits & 0x7fffffff;
  return value != value ? 0x7fffffff : bits < 0 ? -size : size;
}
DEVICE i64 ordinal(double value) {
  const i64 bits = __double_as_longlong(value), size = bits & ~0ull >> 1;
  return value != value ? ~0ull >> 1 : bits < 0 ? -size : size;
}

template <class T> DEVICE T absolute(T value) {
  if constexpr (is_float<T>) return fabs(value);
  else return value > 0 ? value : T(-value);
}

template <class T> DEVICE T complement(T value) {
  if constexpr (same_type<T, bool>) return !value;
  else return T(~value);
}

// A count that is negative or too great shifts every bit out.
template <class T> DEVICE T shifted_left(T value, T count) {
  return u64(count) < 8 * sizeof(T) ? u64(value) << count : 0;
}
template <class T> DEVICE T shifted_right(T value, T count) { return i64(value) >> (u64(count) < 63 ? count : 63); }

DEVICE i64 floor_div(i64 a, i64 b) { return a / b - (a % b && (a < 0) != (b < 0)); }

__host__ __device__ constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }

// Folds each group of LANES neighbouring lanes, always in the same order. Every lane gets its group's result.
template <int LANES, class T, class Fold> DEVICE T fold_lanes(T value, Fold fold) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2)
    value = fold(value, T(__shfl_xor_sync(ALL_LANES, +value, distance)));
  return value;
}
