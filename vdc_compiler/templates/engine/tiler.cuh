// The tiler: one warp that turns the load stream into a list of tiles, well ahead of the engines that move them.
// Decoding an instruction takes as long as a tile takes to arrive, and the load engine must be much quicker than that.
#pragma once
#include "engine/machine.cuh"

// The matrix of a work item's block of rows. It is negative if the block has no rows, and then there are no tiles.
DEVICE i64 matrix_of(const Decoded<LoadInstruction>& load, u32 matrix_stride, u32 column_blocks) {
  return matrix_stride ? load.operand<int>(1)[load.work_item() / column_blocks] : 0;
}

// The tile whose box is the program's `number`th, less the first rounds of its two loops. `start` is where those would
// begin. `runtime/tensor_maps.py` explains the coordinates.
DEVICE Tile box_tile(const Launch& launch, u32 number, int box_bytes, const u8* start, u32 inner, u32 outer) {
  const u64 offset = u64(start) - launch.maps_table;
  Tile tile{};
  tile.corner = {inner, outer, u32(offset % (1ull << FAR_SHIFT) / 16), u32(offset >> FAR_SHIFT)};
  tile.map = reinterpret_cast<const TensorMap*>(launch.maps_table) + number - 1;
  tile.bytes = box_bytes, tile.kind = Tile::BOX;  // what is out of bounds arrives as zeros
  return tile;
}

DEVICE Tile as_box(const Launch& launch, const LoadWeights& weights, const Tile& tile, u32 rows) {
  const u32 row_bytes = min(weights.piece_bytes, weights.depth_bytes);
  const u32 skipped_rows = weights.tile_columns - rows, skipped_bytes = row_bytes - tile.piece_bytes;
  const u8* start = tile.start - skipped_rows * tile.stride_bytes - skipped_bytes;
  return box_tile(launch, weights.box, weights.tile_columns * row_bytes, start, skipped_rows,
                  skipped_bytes / LINE_BYTES);
}

DEVICE Tile as_box(const Launch& launch, const LoadStrip& strip, const Tile& tile, bool is_last) {
  const u32 skipped_rows = strip.tile_rows - tile.rows;
  const u8* start = tile.start - skipped_rows * tile.stride_bytes;
  return box_tile(launch, is_last ? strip.last_box : strip.box, strip.tile_rows * strip.pitch_bytes, start, 0,
                  skipped_rows / STRIP_STEP);
}

// The order is that of `WeightTiling.tile_groups`.
template <class Visit>
DEVICE void for_weight_tiles(const Launch& launch, const Decoded<LoadInstruction>& load, Visit visit) {
  const LoadWeights& weights = load.weights;
  const int item_columns = weights.item_columns, depth_bytes = weights.depth_bytes, piece_bytes = weights.piece_bytes;
  const u32 column_blocks = ceil_div(weights.columns, item_columns);
  const int first = load.work_item() % column_blocks * item_columns;
  const int end = min(first + item_columns, int(weights.columns));
  const i64 matrix = matrix_of(load, weights.matrix_stride, column_blocks);
  if (matrix < 0) return;
  const u64 stride_bytes = u64(weights.row_stride) * 16;
  const u8* start = load.operand<u8>(0) + (weights.start + matrix * weights.matrix_stride) * 16;
  const int tile_columns = weights.tile_columns;
  const int group_columns = tile_columns == PIECES ? 2 * PIECES : item_columns;
  for (int group = first; group < end; group += group_columns)
    for (int at = 0; at < depth_bytes; at += piece_bytes)
#pragma unroll 1
      for (int column = group; column < min(group + group_columns, end); column += tile_columns) {
        const int length = min(piece_bytes, depth_bytes - at), pieces = min(tile_columns, end - column);
        const Tile tile{{{start + column * stride_bytes + at, stride_bytes}}, length, pieces * length};
        if (!visit(BOXES && weights.box ? as_box(launch, weights, tile, pieces) : tile)) return;
      }
}

template <class Visit>
DEVICE void for_strip_tiles(const Launch& launch, const Decoded<LoadInstruction>& load, Visit visit) {
  const LoadStrip& strip = load.strip;
  const u32 column_blocks = ceil_div(strip.columns, strip.item_columns);
  const u32 first = load.work_item() % column_blocks * strip.item_columns;
  const i64 matrix = matrix_of(load, strip.matrix_stride, column_blocks);
  if (matrix < 0) return;
  Tile tile{{{load.operand<u8>(0) + (strip.start + matrix * strip.matrix_stride) * 16 + 2 * first,
              u64(strip.row_stride) * 16}}};
  tile.kind = Tile::STRIP, tile.pitch_bytes = strip.pitch_bytes;
  tile.row_bytes = 2 * min(strip.item_columns, strip.columns - first);
#pragma unroll 1
  for (int left = strip.depth; left > 0; left -= tile.rows, tile.start += tile.rows * tile.stride_bytes) {
    tile.rows = min(int(strip.tile_rows), left), tile.bytes = tile.rows * tile.row_bytes;
    const bool is_box = BOXES && (!WARP_STRIPS || strip.box);
    if (!visit(is_box ? as_box(launch, strip, tile, first + strip.item_columns >= strip.columns) : tile)) return;
  }
}

template <class Visit>
DEVICE void for_key_tiles(const Launch& launch, const Decoded<LoadInstruction>& load, Visit visit) {
  const LoadKeys& keys = load.keys;
  const u32 unit = load.work_item() / keys.row_blocks, head = unit % keys.heads;
  const KvSplit split = load.operand<KvSplit>(2)[unit / keys.heads];
  const int piece_keys = keys.piece_keys;
  const bool pages_count_rows = UNEQUAL_ROWS && keys.row_bytes[0] != keys.row_bytes[1];
  const u32* pages = load.operand<u32>(3) + split.request * resolved(launch, keys.pages);
  const int page_shift = __ffs(keys.page_keys) - 1;
  for (int key = split.first; key < split.end; key += PIECES * piece_keys)
#pragma unroll 1
    for (int source = 0; source < 2; source++) {
      const int row_bytes = keys.row_bytes[UNEQUAL_ROWS ? source : 0], piece_bytes = piece_keys * row_bytes;
      const u64 place = keys.starts[source] + split.request * resolved(launch, keys.request_strides[source]) +
                        head * resolved(launch, keys.head_strides[source]);
      const int rows = min(PIECES * piece_keys, split.end - key);
      Tile tile{{{load.operand<u8>(source) + place * 16, u64(piece_bytes)}}, piece_bytes, rows * row_bytes};
      if (GATHERS && keys.gathers) {
        tile.kind = Tile::PAGED_ROWS, tile.stride_bytes = u64(keys.key_stride) * 16;
        tile.pages = pages, tile.first_key = key, tile.page_shift = page_shift;
        tile.rows = rows, tile.piece_rows = piece_keys, tile.row_bytes = row_bytes;
      } else if (PAGES && keys.page_keys)
        tile.start += u64(pages[key >> page_shift]) * (pages_count_rows ? row_bytes : 16) +
                      u64(key & keys.page_keys - 1) * row_bytes;
      else tile.start += u64(key) * row_bytes;
      if (!visit(tile)) return;
    }
}

// Reads a KV split's part of the page table at once, so that each lookup then finds it in L1.
DEVICE bool warm_pages(const Launch& launch, const Decoded<LoadInstruction>& load) {
  constexpr int SECTOR = 32 / sizeof(int);
  const LoadKeys& keys = load.keys;
  const KvSplit split = load.operand<KvSplit>(2)[load.work_item() / (keys.row_blocks * keys.heads)];
  const int* pages = load.operand<int>(3) + split.request * resolved(launch, keys.pages);
  const int shift = __ffs(keys.page_keys) - 1, last = (split.end - 1) >> shift;
  int any = 0;
  for (int page = (split.first >> shift) + lane() * SECTOR; page < last + SECTOR; page += 32 * SECTOR)
    any |= split.first < split.end ? pages[min(page, last)] : 0;
  return any >= 0;  // always true, but the compiler would drop reads that nothing depends on
}

DEVICE void run_tiler(const Launch& launch) {
  Engine engine{launch};
  Cursor next;  // of the elected lane
  const auto list = [&](Tile tile) {
    if (!engine.await(control().taken[next.slot], next.parity ^ 1, SLOT_TIMEOUT)) return false;
    tile.op = engine.op;
    control().tiles[next.slot] = tile;
    control().listed[next.slot].arrive();
    next.advance(LISTED_TILES);
    return true;
  };

  auto& load = control().loading;
  Reader<LoadInstruction> reader(launch, launch.load_stream, launch.load_length);
  if constexpr (BOXES)
    for (u32 map = lane(); map < launch.maps_length; map += 32)
      ptx::acquire_tensor_map(reinterpret_cast<const TensorMap*>(launch.maps_table) + map);
  while (reader.read(load)) {
    engine.op = load.op;
    if (load.counts[0]) {
      engine.await_signals(load, lane());
      __syncwarp();
      ptx::fence_global_for_bulk();  // what other SMs stored, before our copies of it
      if (!engine.warp_is_sound()) return;
    }
    if (PAGES && load.opcode == LOAD_KEYS && load.keys.page_keys) engine.failed |= !warm_pages(launch, load);
    if (ptx::elected()) {
      if (!RUN_AHEAD && load.opcode != WAIT)
        engine.await([&] { return __nanosleep(20), control().computing > load.op; }, QUEUE_TIMEOUT);
      if (load.opcode == LOAD_WEIGHTS) for_weight_tiles(launch, load, list);
      if (STRIPS && load.opcode == LOAD_STRIP) for_strip_tiles(launch, load, list);
      if (load.opcode == LOAD_KEYS) for_key_tiles(launch, load, list);
    }
    if (!engine.warp_is_sound()) return;
  }
  if (ptx::elected()) list({});
}
