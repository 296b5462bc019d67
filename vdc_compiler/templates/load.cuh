// The load engine and the prefetch engine. Each is one warp, and both walk the load stream tile by tile.
#pragma once
#include "machine.cuh"

struct Tile {
  const u8* start;
  u64 stride_bytes;  // between two pieces, in global memory
  u32 pitch_bytes;   // and in the slot
  u32 piece_bytes, bytes;

  // Lane n moves piece n. A last tile may have fewer pieces, and a shorter last one.
  DEVICE const u8* own_start() const { return start + lane() * stride_bytes; }
  DEVICE u32 own_bytes() const { return min(max(int(bytes - lane() * piece_bytes), 0), int(piece_bytes)); }
};

template <class Visit> DEVICE void for_weight_tiles(const Decoded<LoadInstruction>& load, Visit visit) {
  const int share = load.share, depth_bytes = load.depth_bytes, piece_bytes = load.piece_bytes;
  const int first = load.part() % ceil_div(load.columns, share) * share, end = min(first + share, int(load.columns));
  const u64 stride_bytes = u64(load.outer_strides[0]) * 16;
  const u8* weight = load.operand<u8>(0) + u64(load.starts[0]) * 16;
  for (int column = first; column < end; column += PIECES)
    for (int at = 0; at < depth_bytes; at += piece_bytes) {
      const u32 length = min(piece_bytes, depth_bytes - at), pieces = min(PIECES, end - column);
      if (!visit(Tile{weight + column * stride_bytes + at, stride_bytes, WEIGHT_PITCH_BYTES, length, pieces * length}))
        return;
    }
}

template <class Visit> DEVICE void for_key_tiles(const Decoded<LoadInstruction>& load, Visit visit) {
  const int unit = load.part() / load.splits / load.row_blocks, request = unit / load.heads, head = unit % load.heads;
  const int block_keys = PIECES * load.piece_keys;
  const u32 row_bytes = load.row_bytes, piece_bytes = load.piece_keys * row_bytes;
  const int* span = load.operand<int>(2) + 3 * request;
  const KeyShare keys =
      share_keys(span[0], span[1], load.part() % load.splits, load.splits, block_keys, load.split_blocks);
  for (int key = keys.first; key < keys.end; key += block_keys)
    for (int source = 0; source < 2; source++) {
      const u64 place =
          load.starts[source] + u64(request) * load.outer_strides[source] + u64(head) * load.inner_strides[source];
      const u8* start = load.operand<u8>(source) + place * 16 + u64(key) * row_bytes;
      if (!visit(Tile{start, piece_bytes, KEY_PITCH_BYTES, piece_bytes, min(block_keys, keys.end - key) * row_bytes}))
        return;
    }
}

template <class Visit> DEVICE void for_tiles(Engine& engine, Decoded<LoadInstruction>& load, Visit visit) {
  const Launch& launch = engine.launch;
  const auto step = [&](const Tile& tile) { return visit(tile), engine.warp_is_sound(); };
  for (Reader<LoadInstruction> reader(launch, launch.load_stream, launch.load_length);
       engine.warp_is_sound() && reader.read(load);) {
    engine.op = load.op;
    engine.mark(BEGUN);
    if (load.counts[0]) {
      engine.await_signals(load, lane());
      __syncwarp();
      ptx::fence_global_for_bulk();  // what other SMs stored, before our copies of it
      if (!engine.warp_is_sound()) return;
    }
    engine.mark(SIGNALLED);
    if (load.opcode == LOAD_WEIGHTS) for_weight_tiles(load, step);
    if (load.opcode == LOAD_KEYS) for_key_tiles(load, step);
    engine.mark(ENDED);
  }
}

// Runs ahead of the compute engine, across micro-ops, as far as the ring allows.
DEVICE void run_load_engine(const Launch& launch) {
  Engine engine{launch, true};
  const u32 slots = launch.slots, cap = launch.in_flight;
  const u64 policy = ptx::evict_first_policy();  // a tile is read once: activations keep their place in L2
  Cursor next, oldest;
  u32 issued = 0, in_flight = 0;
  const auto await_oldest = [&] {
    engine.await(control().landed[oldest.slot], oldest.parity, SLOT_TIMEOUT);
    if (!engine.failed) oldest.advance(slots), in_flight--;
  };

  for_tiles(engine, control().loading, [&](const Tile& tile) {
    if (in_flight == cap) await_oldest();
    engine.await(control().freed[next.slot], next.parity ^ 1, SLOT_TIMEOUT);
    if (!engine.warp_is_sound()) return;
    ptx::fence_shared_for_bulk();  // the compute engine's reads of the slot, before its refill
    ptx::Barrier& landed = control().landed[next.slot];
    in_flight++, issued++;
    if (lane() == 0) control().tiles_issued = issued, landed.arrive_expecting(tile.bytes);
    __syncwarp();
    if (const u32 bytes = tile.own_bytes())
      ptx::bulk_load(engine.slot(next.slot) + lane() * tile.pitch_bytes, tile.own_start(), bytes, landed, policy);
    next.advance(slots);
  });

  // Even after a fault, no copy may land in shared memory that the next block already owns.
  for (engine.failed = false; in_flight && !engine.failed;) await_oldest();
}

// While the ring is full, keeps the memory busy by pulling the next tiles into L2, no faster than the SM's fair share.
DEVICE void run_prefetch_engine(const Launch& launch) {
  if (!launch.prefetch) return;
  Engine engine{launch, true};
  const u32 lead = launch.prefetch, pace_cycles = launch.pace_cycles;
  u32 index = 0;
  i64 due = clock64();
  for_tiles(engine, control().prefetching, [&](const Tile& tile) {
    u32 issued;
    const auto overtaken_or_due = [&] {
      issued = control().tiles_issued;
      const bool ready = index < issued || (index < issued + lead && clock64() >= due);
      if (!ready) __nanosleep(20);
      return ready;
    };
    engine.await(overtaken_or_due, SLOT_TIMEOUT);
    due = clock64() + pace_cycles * tile.bytes / (PIECES * PIECE_BYTES);
    if (const u32 bytes = tile.own_bytes(); bytes && index >= issued) ptx::bulk_prefetch(tile.own_start(), bytes);
    index++;
  });
}
