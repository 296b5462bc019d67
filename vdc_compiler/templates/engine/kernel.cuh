// One persistent block on each SM, its warps split into engines.
#pragma once
#include "engine/compute.cuh"
#include "engine/load.cuh"
#include "engine/tiler.cuh"

// A warp initialises its barriers one lane after another, so each array goes to a different warp.
template <int N> DEVICE void init(int by_warp, ptx::Barrier (&barriers)[N], u32 arrivals) {
  static_assert(N <= 32);
  if (warp() == by_warp && lane() < N) barriers[lane()].init(arrivals);
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void vdcores(const __grid_constant__ Launch launch) {
  constexpr int LOAD_THREADS = WARP_LOADS ? 32 : 1;  // each thread arrives for its own accesses
  init(1, control().landed, LOAD_THREADS), init(2, control().freed, COMPUTE_THREADS);
  init(3, control().listed, 1), init(4, control().taken, LOADERS * LOAD_THREADS + bool(launch.prefetch));
  init(5, control().decoded, 32), init(6, control().finished, COMPUTE_THREADS);
  if (threadIdx.x == 0) {
    control().launch = &launch, control().watchdog = {};
    control().zeros = {}, control().tiles_issued = 0, control().computing = 0;
  }
  const bool stopped = !is_whole_call(launch) && ptx::load_acquire(stop_word(launch)) == 0;  // by an earlier launch
  ptx::fence_shared_for_bulk();  // orders the barriers' initialisation before any copy that completes on one
  __syncthreads();

  if (warp() < COMPUTE_WARPS) run_compute_engine(launch, stopped);
  else if (__any_sync(ALL_LANES, stopped)) return;
  else if (warp() == SEQUENCER_WARP) run_sequencer(launch);
  else if constexpr (!LOADS) return;  // so that NVRTC need not compile the three engines below
  else if (u32(LOAD_WARP - warp()) < LOADERS) run_load_engine(launch, LOADERS > 1 && warp() != LOAD_WARP);
  else if (warp() == PREFETCH_WARP) run_prefetch_engine(launch);
  else run_tiler(launch);
}
