// Finds races between the compute engine's warps: two touch a byte of shared memory with no barrier between them, and
// one changes it. Kernels are compiled for ThreadSanitizer, whose hooks are defined here in place of its library.
#include <cstdlib>
#include <vector>

namespace host {

// The warps that have touched a byte since a barrier, as masks.
struct Touches {
  u64 barrier : 48, readers : 8, writers : 8;
};

// Warps may all write the same value. A hook comes before its write, so the next one sees whether they have.
struct Rewrite {
  const u8* at;
  u8 before;
  u32 byte;
};

extern "C" {
int emulated_race = -1;  // a byte that has had one
}

void touch(const void* start, u64 bytes, bool writes) {
  constexpr u32 MAX_BLOCKS = 256, COMPUTE_WARPS = 8;
  static const auto touches = static_cast<Touches(*)[SMEM_BYTES]>(calloc(MAX_BLOCKS, sizeof(Touches[SMEM_BYTES])));
  static std::vector<Rewrite> rewrites;
  for (; !rewrites.empty(); rewrites.pop_back())
    if (const Rewrite& last = rewrites.back(); *last.at != last.before) emulated_race = last.byte;

  const u64 first = static_cast<const u8*>(start) - shared_memory;
  if (first >= SMEM_BYTES || threadIdx.x / 32 >= COMPUTE_WARPS) return;
  const u32 warp = 1 << threadIdx.x / 32;
  for (u32 byte = first; byte < first + bytes; byte++) {
    Touches& by = touches[blockIdx.x][byte];
    if (by.barrier != running->barrier) by = {running->barrier, 0, 0};
    if ((writes ? by.readers : by.writers) & ~warp) emulated_race = byte;
    if (writes && by.writers & ~warp) rewrites.push_back({shared_memory + byte, shared_memory[byte], byte});
    if (writes) by.writers |= warp;
    else by.readers |= warp;
  }
}

}  // namespace host

#define HOOKS(KIND, BYTES)                                                           \
  void __tsan_##KIND##read##BYTES(const void* at) { host::touch(at, BYTES, false); } \
  void __tsan_##KIND##write##BYTES(const void* at) { host::touch(at, BYTES, true); }
#define ALL_HOOKS(KIND) HOOKS(KIND, 1) HOOKS(KIND, 2) HOOKS(KIND, 4) HOOKS(KIND, 8) HOOKS(KIND, 16)

extern "C" {
ALL_HOOKS()
ALL_HOOKS(unaligned_)
void __tsan_init() {}
void* __tsan_memset(void* to, int value, u64 bytes) { return host::touch(to, bytes, true), memset(to, value, bytes); }
void* __tsan_memcpy(void* to, const void* from, u64 bytes) {
  return host::touch(from, bytes, false), host::touch(to, bytes, true), memcpy(to, from, bytes);
}
void* __wrap_memcpy(void* to, const void* from, u64 bytes) {
  return __tsan_memcpy(to, from, bytes);
}  // before clang 16
}
