// One persistent block on each SM, its warps split into engines.
#pragma once
#include "compute.cuh"
#include "load.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 1) void vdcores(const __grid_constant__ Launch launch) {
  const int thread = threadIdx.x;
  if (thread < MAX_SLOTS) control().landed[thread].init(1), control().freed[thread].init(COMPUTE_WARPS);
  if (thread < QUEUE_SLOTS) {
    control().decoded[thread].init(1), control().retired[thread].init(1);
    control().finished[thread].init(COMPUTE_WARPS);
  }
  if (thread == 0) control().tiles_issued = 0;
  ptx::fence_shared_for_bulk();  // the barriers, before any copy completes on one
  __syncthreads();

  static_assert(THREADS == COMPUTE_THREADS + 4 * 32);
  if (warp() < COMPUTE_WARPS) run_compute_engine(launch);
  else if (warp() == COMPUTE_WARPS) run_load_engine(launch);
  else if (warp() == COMPUTE_WARPS + 1) run_prefetch_engine(launch);
  else if (warp() == COMPUTE_WARPS + 2) run_decoder(launch);
  else run_publisher(launch);
}
