// Where a weight's tile lies in its slot. Either way, an ldmatrix of eight rows meets no bank conflict.
//
// A padded tile has one row after another. A swizzled one has the first line of every row, then the second, and so on,
// and the 16-byte units of each line are permuted by the line's address.
#pragma once
#include "engine/compute.cuh"

template <class P> DEVICE u32 tile_row(u32 slot, u32 row) {
  if constexpr (!P::SWIZZLED) return slot + row * PITCH_BYTES;
  const u32 line = slot + row * LINE_BYTES;
  return line + line / LINE_BYTES % 8 * 16;
}

// The address of byte `ahead + byte`. `ahead` is whole lines: if it is a constant, it takes no instruction.
template <class P> DEVICE u32 in_row(u32 row, u32 byte, u32 ahead = 0) {
  if constexpr (!P::SWIZZLED) return row + byte + ahead;
  return (row ^ byte % LINE_BYTES) + (byte - byte % LINE_BYTES) * P::TILE_COLUMNS + ahead * P::TILE_COLUMNS;
}
