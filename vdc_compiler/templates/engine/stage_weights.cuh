// Copies a work item's rows of a pooled weight from the ring into the staging buffer, where they wait for their matmul.
#pragma once
#include "matmul/weight_tile.cuh"

template <class P> DEVICE void stage_weights(Compute& engine, u8* staging) {
  const int start = engine.instruction->work_item() * P::ITEM_COLUMNS, end = min(start + P::ITEM_COLUMNS, P::COLUMNS);
  u8* const to = staging + u64(engine.instruction->step) * PIECE_BYTES;
#pragma unroll 1
  for (int first = start; first < end; first += PIECES) {
    const u32 tile = engine.pop_tile();
#pragma unroll
    for (int at = 0; at < PIECES * PIECE_BYTES; at += 16 * COMPUTE_THREADS) {
      const u32 piece = (at + 16 * threadIdx.x) / PIECE_BYTES, byte = (at + 16 * threadIdx.x) % PIECE_BYTES;
      const u32* from = ptx::shared_pointer<u32>(in_row<P>(tile_row<P>(engine.slot(tile), piece), byte));
      if (first + piece < end) write(reinterpret_cast<u32*>(to + (first + piece) * PIECE_BYTES + byte), read<4>(from));
    }
    engine.free_tiles(tile, tile);
  }
}
