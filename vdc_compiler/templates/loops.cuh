// The two loops that generated scalar code runs in. Each computes UNROLL points before it uses any, so that their
// reads are in flight together, and starts at thread FIRST, so that small loops of one routine run side by side.
#pragma once
#include "compute.cuh"

template <class T, int N> struct Point {
  bool live;
  i64 offset;
  Pack<T, N> values;
};

template <int FIRST> DEVICE int thread_from() { return (threadIdx.x + COMPUTE_THREADS - FIRST) % COMPUTE_THREADS; }

// Computes `point(u, early)` for each u, and again for as long as any of them has read data that is not there yet.
template <class P, int UNROLL, class Each> DEVICE void await_points(Compute& engine, P (&points)[UNROLL], Each point) {
  const auto complete = [&] {
    bool early = false;
#pragma unroll
    for (int u = 0; u < UNROLL; u++) points[u] = point(u, early);
    return !early;
  };
  engine.await(complete, DATA_TIMEOUT);
}

// `body(item, early)` gives a point. Nothing is written after a bad index: it might be the offset.
template <auto ITEMS, int FIRST, int UNROLL, class Target, class Body>
DEVICE void map(Compute& engine, Target target, Body body) {
#pragma unroll 1
  for (decltype(ITEMS) first = thread_from<FIRST>(); first < ITEMS; first += UNROLL * COMPUTE_THREADS) {
    const auto exists = [&](int u) {
      return ITEMS % (UNROLL * COMPUTE_THREADS) == 0 || first + u * COMPUTE_THREADS < ITEMS;
    };
    decltype(body(first, engine.failed)) points[UNROLL];
    await_points(engine, points,
                 [&](int u, bool& early) { return body(exists(u) ? first + u * COMPUTE_THREADS : first, early); });
#pragma unroll
    for (int u = 0; u < UNROLL; u++)
      if (exists(u) && points[u].live && !engine.failed) write(target + points[u].offset, points[u].values);
  }
}

// LANES lanes fold the TERMS points `body(item, term, early)` of each item, always in the same order.
template <auto ITEMS, int TERMS, int LANES, int FIRST, int UNROLL, class Target, class T, class Fold, class Body>
DEVICE void reduce(Compute& engine, Target target, T neutral, Fold fold, Body body) {
  static_assert(32 % LANES == 0 && LANES <= TERMS);
#pragma unroll 1
  for (decltype(ITEMS) first = thread_from<FIRST>() / 32 * (32 / LANES); first < ITEMS;
       first += COMPUTE_THREADS / LANES) {
    const auto item = first + lane() / LANES;
    Point<T, 1> points[UNROLL];
    T total = neutral;
#pragma unroll 1
    for (int term = lane() % LANES; term < TERMS; term += UNROLL * LANES) {
      const auto exists = [&](int u) { return TERMS % (UNROLL * LANES) == 0 || term + u * LANES < TERMS; };
      await_points(engine, points, [&](int u, bool& early) {
        return body(item < ITEMS ? item : first, exists(u) ? term + u * LANES : term, early);
      });
#pragma unroll
      for (int u = 0; u < UNROLL; u++)
        if (exists(u)) total = fold(total, points[u].values.at[0]);
    }
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
      total = fold(total, T(__shfl_xor_sync(ALL_LANES, +total, distance)));
    if (lane() % LANES == 0 && item < ITEMS && points[0].live && !engine.failed)
      write(target + points[0].offset, Pack<T, 1>{total});
  }
}
