// The load engine and the prefetch engine. Each is one thread, and both go through the tiler's list.
//
// After a hop they have to catch up with the memory, so a tile may cost them only a small part of the time it takes
// to arrive. One thread cannot issue narrow pieces that quickly. So where there are some, the prefetch engine's warp
// is a second load engine, and the two take turns: each has every other tile, and every other slot.
#pragma once
#include "machine.cuh"

// Until the list ends, or `visit` gives false.
template <class Visit> DEVICE void for_tiles(Engine& engine, Visit visit) {
  u32 marked = ~0u;
  for (Cursor next; engine.await(control().listed[next.slot], next.parity, QUEUE_TIMEOUT); next.advance(LISTED_TILES)) {
    const Tile tile = control().tiles[next.slot];
    control().taken[next.slot].arrive();
    if (!tile.bytes) return;
    engine.op = tile.op;
    if (tile.op != marked) marked = tile.op, engine.mark(BEGUN), engine.mark(SIGNALLED);
    if (!visit(tile)) return;
    engine.mark(ENDED);
  }
}

// Left to itself, the compiler turns a long run of sums into products, which take a quarter more instructions.
DEVICE const u8* after(const u8* address, u64 bytes) { return WIDE_TILES ? ptx::add(address, bytes) : address + bytes; }

// `visit(place in the slot, from, bytes)`
template <class Visit> DEVICE void for_pieces(const Tile& tile, Visit visit) {
  const u8* from = tile.start;
  int left = tile.bytes, place = 0;
#pragma unroll
  for (; place < PIECE_BYTES && left >= PIECES * tile.piece_bytes; place += NARROW_PIECE_BYTES) {
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++, from = after(from, tile.stride_bytes))
      visit(place + piece * PITCH_BYTES, from, tile.piece_bytes);
    if (!WIDE_TILES) return;
    left -= PIECES * tile.piece_bytes;
  }
#pragma unroll 1
  for (; left > 0; place += PITCH_BYTES, from += tile.stride_bytes, left -= tile.piece_bytes)
    visit(place, from, min(left, tile.piece_bytes));
}

// Runs ahead of the compute engine, across micro-ops, as far as the ring allows.
DEVICE void run_load_engine(const Launch& launch, u32 turn) {
  if (!ptx::elected()) return;
  Engine engine{launch};
  const u32 slots = launch.slots, cap = launch.in_flight / LOADERS;
  const u64 policy = ptx::evict_first_policy();  // a tile is read once: activations and code keep their place in L2
  Cursor next{turn}, oldest{turn};
  u32 issued = 0, in_flight = 0;
  const auto advance = [&](Cursor& cursor) {
    for (int i = 0; i < LOADERS; i++) cursor.advance(slots);
  };
  const auto await_oldest = [&] {
    if (!engine.await(control().landed[oldest.slot], oldest.parity, SLOT_TIMEOUT)) return false;
    return advance(oldest), in_flight--, true;
  };

  for_tiles(engine, [&](const Tile& tile) {
    if (issued++ % LOADERS != turn) return true;
    if (!engine.await(control().freed[next.slot], next.parity ^ 1, SLOT_TIMEOUT)) return false;
    ptx::fence_shared_for_bulk();  // the compute engine's reads of the slot, before its refill
    if (in_flight == cap && !await_oldest()) return false;
    ptx::Barrier& landed = control().landed[next.slot];
    const u32 slot = engine.slot(next.slot);
    landed.arrive_expecting(tile.bytes);
    for_pieces(
        tile, [&](int place, const u8* from, u32 bytes) { ptx::bulk_load(slot + place, from, bytes, landed, policy); });
    control().tiles_issued = issued;
    return advance(next), in_flight++, true;
  });

  // Even after a fault, no copy may land in shared memory that the next block already owns.
  for (engine.failed = false; in_flight && await_oldest();) continue;
}

// While the ring is full, keeps the memory busy by pulling the next tiles into L2, no faster than the SM's fair share.
DEVICE void run_prefetch_engine(const Launch& launch) {
  if (!launch.prefetch || !ptx::elected()) return;
  Engine engine{launch};
  const u32 lead = launch.prefetch, pace_cycles = launch.pace_cycles;
  u32 index = 0;
  i64 due = clock64();
  for_tiles(engine, [&](const Tile& tile) {
    u32 issued;
    const auto overtaken_or_due = [&] {
      issued = control().tiles_issued;
      const bool ready = index < issued || (index < issued + lead && clock64() >= due);
      if (!ready) __nanosleep(20);
      return ready;
    };
    engine.await(overtaken_or_due, SLOT_TIMEOUT);
    if (engine.failed) return false;
    due = clock64() + pace_cycles * tile.bytes / (PIECES * PIECE_BYTES);
    if (index++ >= issued) for_pieces(tile, [](int, const u8* from, u32 bytes) { ptx::bulk_prefetch(from, bytes); });
    return true;
  });
}
