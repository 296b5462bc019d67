// The load engine and the prefetch engine. Each is one thread, and both go through the tiler's list.
//
// After a hop they have to catch up with the memory, so a tile may cost them only a small fraction of the time it takes
// to arrive. Most weights' tiles are a single copy, of a box.
//
// The rows in short pages, or of a strip that has no box, are too short for bulk copies, and GPUs before sm_90 have
// none. The load engine then runs on its whole warp, whose lanes copy 16 bytes each. Where one warp would be too slow,
// the prefetch engine's is a second load engine, and the two alternate: each has every other tile, and every other
// slot.
#pragma once
#include "engine/machine.cuh"

constexpr bool WARP_LOADS = GATHERS || WARP_STRIPS || !HAS_BULK_COPIES;

// An engine of one thread, or of a warp whose lanes keep in step.
template <bool WHOLE_WARP> struct Mover : Engine {
  DEVICE static bool leads() { return !WHOLE_WARP || ptx::elected(); }

  DEVICE bool passes(const ptx::Barrier& barrier, u32 parity, Cause cause) {
    const bool passed = await(barrier, parity, cause);
    return WHOLE_WARP ? !__any_sync(ALL_LANES, !passed) : passed;
  }

  // Visits the listed tiles until the list ends, or `visit` gives false.
  template <class Visit> DEVICE void for_tiles(Visit visit) {
    u32 marked = ~0u;
    for (Cursor next; passes(control().listed[next.slot], next.parity, QUEUE_TIMEOUT); next.advance(LISTED_TILES)) {
      const Tile tile = control().tiles[next.slot];
      control().taken[next.slot].arrive();
      if (!tile.bytes) return;
      op = tile.op;
      if (tile.op != marked) marked = tile.op, mark(BEGUN), mark(SIGNALLED);
      if (!visit(tile)) return;
      mark(ENDED);
    }
  }
};

// Calls `visit(offset in the slot, source, bytes)` for each of a tile's pieces.
template <class Visit> DEVICE void for_pieces(const Tile& tile, Visit visit) {
  const u8* from = tile.start;
  if (tile.bytes == PIECES * tile.piece_bytes) {
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++, from += tile.stride_bytes)
      visit(piece * PITCH_BYTES, from, tile.piece_bytes);
    return;
  }
#pragma unroll 1
  for (int left = tile.bytes, place = 0; left > 0;
       place += PITCH_BYTES, from += tile.stride_bytes, left -= tile.piece_bytes)
    visit(place, from, min(left, tile.piece_bytes));
}

DEVICE void copy_pieces(const Tile& tile, u32 slot, ptx::Barrier& landed, u64 policy) {
  for_pieces(tile, [&](int place, const u8* from, int bytes) {
#pragma unroll
    for (int round = 0; round < PIECE_BYTES / (32 * 16); round++)
      if (const int at = (32 * round + lane()) * 16; at < bytes) ptx::copy(slot + place + at, from + at, policy);
  });
  ptx::arrive_once_copied(landed);
}

// A team of up to eight lanes copies 128 bytes of a row. A branch between two copies would take longer than both, so
// past any end a lane repeats the last copy.
DEVICE void copy_strip(const Tile& tile, u32 slot, ptx::Barrier& landed, u64 policy) {
  constexpr int ROUNDS = 4;
  const int shift = tile.row_bytes > 64 ? 3 : tile.row_bytes > 32 ? 2 : 1, teams = 32 >> shift;
  const int team = lane() >> shift, member = lane() - (team << shift);
#pragma unroll 1
  for (int first = 0; first < tile.rows; first += ROUNDS * teams) {
    const u8* from[ROUNDS];
    u32 to[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const u32 row = min(first + round * teams + team, tile.rows - 1);
      from[round] = tile.start + row * tile.stride_bytes, to[round] = slot + row * tile.pitch_bytes;
    }
#pragma unroll 1
    for (int line = 0; line < tile.row_bytes; line += 128) {
      const u32 at = min(line + 16 * member, tile.row_bytes - 16);
#pragma unroll
      for (int round = 0; round < ROUNDS; round++) ptx::copy(to[round] + at, from[round] + at, policy);
    }
  }
  ptx::arrive_once_copied(landed);
}

// Gathers paged rows. A team of eight lanes copies 128 bytes of one row in every piece, and each member looks up the
// address for one of the pieces. Past any end a lane repeats the last copy, which is quicker than testing each.
DEVICE void gather(const Tile& tile, u32 slot, ptx::Barrier& landed, u64 policy) {
  constexpr int AT_ONCE = 32 / PIECES, ROUNDS = MAX_PIECE_KEYS / AT_ONCE;
  const int member = lane() % PIECES, team = lane() / PIECES;
  const auto in_piece = [&](int round) { return min(round * AT_ONCE + team, tile.piece_rows - 1); };
  u32 places[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; round++) {
    const u32 key = tile.first_key + min(member * tile.piece_rows + in_piece(round), tile.rows - 1);
    const u32 page = key >> tile.page_shift;
    places[round] = tile.pages[page] + (key - (page << tile.page_shift)) * u32(tile.stride_bytes / 16);
  }
#pragma unroll 1
  for (int line = 0; line < tile.row_bytes; line += 128) {
    const u32 at = min(line + 16 * member, tile.row_bytes - 16);
    const u8* start = ptx::add(tile.start, at);
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      if (round * AT_ONCE >= tile.piece_rows) break;
      const u8* rows[PIECES];
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++)
        rows[piece] = start + u64(__shfl_sync(ALL_LANES, places[round], team * PIECES + piece)) * 16;
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++)
        ptx::copy(slot + in_piece(round) * tile.row_bytes + at + piece * PITCH_BYTES, rows[piece], policy);
    }
  }
  ptx::arrive_once_copied(landed);
}

// Whether the compute engine has yet to free half of the ring before this slot.
DEVICE bool is_well_ahead(Cursor next, u32 slots) {
  const bool wraps = next.slot < slots / 2;
  return !control().freed[next.slot + wraps * slots - slots / 2].is_past(next.parity ^ wraps);
}

// Runs ahead of the compute engine, across micro-ops, as far as the ring allows.
DEVICE void run_load_engine(const Launch& launch, u32 loader) {
  if (!WARP_LOADS && !ptx::elected()) return;
  Mover<WARP_LOADS> engine{{launch}};
  const u32 slots = launch.slots, cap = launch.in_flight / LOADERS;
  const u64 policy = ptx::evict_first_policy();  // a tile is read once: activations and code keep their place in L2
  Cursor next{loader}, oldest{loader};
  u32 issued = 0, in_flight = 0, issued_at = clock64();
  const auto advance = [&](Cursor& cursor) {
    for (int i = 0; i < LOADERS; i++) cursor.advance(slots);
  };
  const auto await_oldest = [&] {
    if (!engine.passes(control().landed[oldest.slot], oldest.parity, SLOT_TIMEOUT)) return false;
    return advance(oldest), in_flight--, true;
  };

  engine.for_tiles([&](const Tile& tile) {
    if (issued++ % LOADERS != loader) return true;
    if (!engine.passes(control().freed[next.slot], next.parity ^ 1, SLOT_TIMEOUT)) return false;
    // Slots are freed just before a hop. Refilling them all at once would slow it.
    if (const u32 gap = launch.gap_cycles; LOADERS == 1 && gap) {
      while (u32(clock64()) - issued_at < gap && is_well_ahead(next, slots)) continue;
      issued_at = clock64();
    }
    // Orders the compute engine's reads of the slot before its refill.
    if (!tile.is_gathered() && !tile.is_strip()) ptx::fence_shared_for_bulk();
    // A strip's tile is smaller, and takes longer to issue. But `oldest` may never fall a whole lap behind.
    if constexpr (WARP_STRIPS) {
      while (in_flight >= min(cap + tile.is_strip(), slots / LOADERS))
        if (!await_oldest()) return false;
    } else if (in_flight == cap && !await_oldest()) return false;
    ptx::Barrier& landed = control().landed[next.slot];
    const u32 slot = engine.slot(next.slot);
    if (tile.is_gathered()) gather(tile, slot, landed, policy);
    else if (tile.is_strip()) copy_strip(tile, slot, landed, policy);
    else if constexpr (!HAS_BULK_COPIES) copy_pieces(tile, slot, landed, policy);
    else if (engine.leads()) {
      landed.arrive_expecting(tile.bytes);
      if (tile.is_box()) ptx::box_load(slot, tile.map, tile.corner, landed, policy);
      else
        for_pieces(tile,
                   [&](int at, const u8* from, u32 bytes) { ptx::bulk_load(slot + at, from, bytes, landed, policy); });
    } else landed.arrive();
    if (LOADERS == 1 && engine.leads()) atomicExch(&control().tiles_issued, issued);
    return advance(next), in_flight++, true;
  });

  // Even after a fault, no copy may land in shared memory that the next block already owns.
  for (engine.failed = false; in_flight && await_oldest();) continue;
}

// While the ring is full, keeps the memory busy by pulling the next tiles into L2, no faster than the SM's fair share.
DEVICE void run_prefetch_engine(const Launch& launch) {
  if (!HAS_BULK_COPIES || !launch.prefetch || !ptx::elected()) return;
  Mover<false> engine{{launch}};
  const u32 lead = launch.prefetch, pace_cycles = launch.pace_cycles;
  u32 index = 0;
  i64 due = clock64();
  engine.for_tiles([&](const Tile& tile) {
    u32 issued;
    const auto overtaken_or_due = [&] {
      issued = atomicCAS(&control().tiles_issued, 0, 0);
      const bool ready = index < issued || (index < issued + lead && clock64() >= due);
      if (!ready) __nanosleep(20);
      return ready;
    };
    engine.await(overtaken_or_due, SLOT_TIMEOUT);
    if (engine.failed) return false;
    due = clock64() + pace_cycles * tile.bytes / (PIECES * PIECE_BYTES);
    if (index++ < issued || tile.is_gathered()) return true;
    if (tile.is_box()) ptx::box_prefetch(tile.map, tile.corner);
    else for_pieces(tile, [](int, const u8* from, u32 bytes) { ptx::bulk_prefetch(from, bytes); });
    return true;
  });
}
