// Reads and writes of a few elements at once, in plain buffers and in polled ones.
#pragma once
#include "engine/scalar.cuh"

// N neighbouring elements that move as one.
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  T at[N];
};

template <int N, class T> DEVICE Pack<T, N> read(const T* from) { return *reinterpret_cast<const Pack<T, N>*>(from); }
template <int N, class T> DEVICE void write(T* to, Pack<T, N> pack) { *reinterpret_cast<Pack<T, N>*>(to) = pack; }

// A polled buffer is all ones until it is written. That is a NaN, so a store of that NaN writes another one instead.
template <class T> struct Polled {
  T* elements;

  DEVICE Polled operator+(i64 offset) const { return {elements + offset}; }
};

template <class T> DEVICE u32 most(u32 a, u32 b) { return sizeof(T) == 2 ? __vmaxu2(a, b) : max(a, b); }
template <class T> DEVICE u32 written(u32 word) { return sizeof(T) == 2 ? __vminu2(word, 0xfffefffe) : min(word, ~1u); }

// Every poll goes to L2, so one that is not `wanted` gives zeros.
template <int N, class T> DEVICE Pack<T, N> poll(const T* from, bool wanted) {
  constexpr int BYTES = alignof(Pack<T, N>);
  Pack<T, N> pack;
#pragma unroll
  for (int at = 0; at < N; at += BYTES / sizeof(T)) {
    const uint4 v = wanted ? ptx::load_relaxed<BYTES>(from + at) : uint4{};
    memcpy(pack.at + at, &v, BYTES);
  }
  return pack;
}

// Whether any of the elements that a poll has read was not written yet.
template <int N, class T> DEVICE bool is_unwritten(const Pack<T, N>& pack) {
  u32 words[ceil_div(sizeof(pack), 4)] = {}, top = 0;
  memcpy(words, &pack, sizeof(pack));
#pragma unroll
  for (const u32 word : words) top = most<T>(top, word);
  return written<T>(top) != top;
}

template <int N, class T> DEVICE void write(Polled<T> to, Pack<T, N> pack) {
  constexpr int BYTES = alignof(Pack<T, N>);
#pragma unroll
  for (int at = 0; at < N; at += BYTES / sizeof(T)) {
    uint4 v{};
    memcpy(&v, pack.at + at, BYTES);
    ptx::store_relaxed<BYTES>(to.elements + at, {written<T>(v.x), written<T>(v.y), written<T>(v.z), written<T>(v.w)});
  }
}
