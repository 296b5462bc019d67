// The two loops that generated scalar code runs in. Each computes UNROLL points before it uses any, so that their
// reads are in flight together, and runs on a team of warps, so that the loops of one routine run side by side.
// Most counts are constants, and then the tests on them cost nothing.
#pragma once
#include "engine/compute.cuh"

template <class T, int N> struct Point {
  bool live;
  i64 offset;
  Pack<T, N> values;
};

template <int FIRST_WARP, int WARPS> struct Team {
  static constexpr int THREADS = 32 * WARPS;

  DEVICE static u32 thread() { return threadIdx.x - 32 * FIRST_WARP; }
  DEVICE static bool is_member() { return WARPS == COMPUTE_WARPS || thread() < THREADS; }
};

// A point is computed in two steps. `fetch(u)` starts its reads of global memory, and gives a function that finishes
// it. All reads stand before any use here, because the assembler moves a read up only if its address is a constant
// offset.
template <int U, class Fetch, class Point, int UNROLL>
DEVICE void compute_points(Fetch fetch, Point (&points)[UNROLL], int& late) {
  const auto finish = fetch(U);
  if constexpr (U + 1 < UNROLL) compute_points<U + 1>(fetch, points, late);
  bool unwritten = false;
  points[U] = finish(unwritten);
  if (unwritten && late < 0) late = U;
}

// Computes the points until none of them reads data that is not there yet, and then uses them.
// While it waits it polls only one late point, since every SM polling all of them would slow the weights' stream.
template <int UNROLL, class Fetch, class Use> DEVICE void for_points(Compute& engine, Fetch fetch, Use use) {
  int late = -1;
  const auto complete = [&] {
    if (bool unwritten = false; UNROLL > 2 && late >= 0 && (fetch(late)(unwritten), unwritten)) return false;
    late = -1;
    decltype(fetch(0)(engine.failed)) points[UNROLL];
    compute_points<0>(fetch, points, late);
    if (late >= 0) return false;
#pragma unroll
    for (int u = 0; u < UNROLL; u++) use(u, points[u]);
    return true;
  };
  engine.await(complete, DATA_TIMEOUT);
}

// `body(item)` fetches a point. Nothing is written after a bad index: it might be the offset.
template <class Team, int UNROLL, class Target, class Item, class Body>
DEVICE void map(Compute& engine, Target target, Item items, Body body) {
  if (!Team::is_member()) return;
#pragma unroll 1
  for (Item first = Team::thread(); first < items; first += UNROLL * Team::THREADS) {
    const auto exists = [&](int u) {
      const Item fewest = items <= UNROLL * Team::THREADS ? items / Team::THREADS : 1;  // of any thread
      return u < fewest || items % (UNROLL * Team::THREADS) == 0 || first + u * Team::THREADS < items;
    };
    for_points<UNROLL>(
        engine, [&](int u) { return body(exists(u) ? first + u * Team::THREADS : first); },
        [&](int u, const decltype(body(first)(engine.failed))& point) {
          if (exists(u) && point.live && !engine.failed) write(target + point.offset, point.values);
        });
    if (items <= UNROLL * Team::THREADS) return;
  }
}

// LANES lanes fold the points `body(item, term)` of each item, always in the same order.
template <int LANES, class Team, int UNROLL, class Target, class Item, class Term, class T, class Fold, class Body>
DEVICE void reduce(Compute& engine, Target target, Item items, Term terms, T neutral, Fold fold, Body body) {
  static_assert(32 % LANES == 0);
  if (!Team::is_member()) return;
#pragma unroll 1
  for (Item first = Team::thread() / 32 * (32 / LANES); first < items; first += Team::THREADS / LANES) {
    const Item item = first + lane() / LANES;
    Point<T, 1> total{false, 0, {neutral}};
#pragma unroll 1
    for (Term term = lane() % LANES; term < terms; term += UNROLL * LANES) {
      const auto exists = [&](int u) { return terms % (UNROLL * LANES) == 0 || term + u * LANES < terms; };
      for_points<UNROLL>(
          engine, [&](int u) { return body(item < items ? item : first, exists(u) ? term + u * LANES : term); },
          [&](int u, const Point<T, 1>& point) {
            if (exists(u)) total = {point.live, point.offset, {fold(total.values.at[0], point.values.at[0])}};
          });
    }
    const Pack<T, 1> folded{fold_lanes<LANES>(total.values.at[0], fold)};
    if (lane() % LANES == 0 && item < items && total.live && !engine.failed) write(target + total.offset, folded);
    if (items <= Team::THREADS / LANES) return;
  }
}
