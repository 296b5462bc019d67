// All the inline PTX. NVRTC comes with no headers, so the basic types are here too.
#pragma once

#define DEVICE __device__ __forceinline__
#ifndef ARCH  // whose instructions may be used: that of the GPU, or an earlier one
#define ARCH (__CUDA_ARCH__ / 10)
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};

enum class e4m3 : u8 {};  // NVRTC 13.0 fails on the address of a struct of one byte

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

constexpr u32 ALL_LANES = ~0u;
constexpr bool HAS_BULK_COPIES = ARCH >= 90;

namespace ptx {

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <class T> DEVICE const T* shared_pointer(u32 address) {
  return static_cast<const T*>(__cvta_shared_to_generic(address));
}

// True in one lane, always the same one. Unlike `lane() == 0`, it tells the compiler that a single thread is active.
DEVICE bool elected() {
  if constexpr (ARCH < 90) return threadIdx.x % 32 == 0;
  u32 result;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(result));
  return result;
}

// The optimiser cannot move this, and so computes nothing from it ahead of where it is asked for.
DEVICE u32 opaque_thread_number() {
  u32 number;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
  return number;
}

// One clock for all SMs.
DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

DEVICE float exp2(float power) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
}

// Each of the four low nibbles of `picks` picks a byte or, if its top bit is set, eight copies of that byte's sign.
DEVICE u32 permute(u32 low, u32 high, u32 picks) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(picks));
  return result;
}

// Conversions, all to nearest even.

DEVICE float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float widen(f16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

DEVICE float2 widen_e4m3_pair(u16 pair) {
  if constexpr (ARCH < 89) {  // shifted into an f16, the bits give a 256th of the value, except for NaN
    const auto one = [](u32 bits) {
      return 256 * widen(f16{u16(bits % 128 == 127 ? 0x7fff : (bits & 128) << 8 | bits % 128 << 7)});
    };
    return {one(pair % 256), one(pair / 256)};
  }
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return {widen(f16{u16(halves)}), widen(f16{u16(halves >> 16)})};
}

template <class T> DEVICE T narrow(float value) {
  T result;
  if constexpr (same_type<T, bf16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  else asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
}

template <class T> DEVICE u32 narrow_pair(float low, float high) {
  u32 result;
  if constexpr (same_type<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

// Barriers in shared memory. Arriving releases, and a successful wait acquires, within the SM.

struct Barrier {
  u64 state;

  DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
#define VDC_WAIT(KIND)                                                                                         \
  asm volatile("{ .reg .pred p; mbarrier." KIND ".parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" \
               : "=r"(result)                                                                                  \
               : "r"(shared_address(this)), "r"(parity)                                                        \
               : "memory")
  // Whether the phase with this parity has completed.
  DEVICE bool is_past(u32 parity) const {
    u32 result;
    VDC_WAIT("test_wait");
    return result;
  }
  // The same, but it may suspend the thread for a bounded time.
  DEVICE bool passed(u32 parity) const {
    u32 result;
    if constexpr (ARCH >= 90) VDC_WAIT("try_wait");
    else if (!(result = is_past(parity))) __nanosleep(20);  // leaves issue slots to the warps that are being waited for
    return result;
  }
#undef VDC_WAIT
};

template <int THREADS> DEVICE void sync_threads() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

template <int THREADS> DEVICE bool sync_threads_or(bool flag) {
  u32 result;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(result)
               : "r"(u32(flag)), "n"(THREADS)
               : "memory");
  return result;
}

// Ordering between SMs.

DEVICE int load_acquire(const int* counter) {
  int result;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(result) : "l"(counter) : "memory");
  return result;
}
DEVICE void increment_release(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}
DEVICE int increment_acquire_release(int* counter) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return before;
}

// Accesses that may race with another SM's. They go to L2, order nothing, and never tear an element.

template <int BYTES> DEVICE uint4 load_relaxed(const void* from) {
  uint4 v{};
  if constexpr (BYTES == 2) asm volatile("ld.relaxed.gpu.global.u16 %0, [%1];" : "=r"(v.x) : "l"(from));
  if constexpr (BYTES == 4) asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(v.x) : "l"(from));
  if constexpr (BYTES == 8)
    asm volatile("ld.relaxed.gpu.global.v2.u32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from));
  if constexpr (BYTES == 16)
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
  return v;
}

template <int BYTES> DEVICE void store_relaxed(void* to, uint4 v) {
  if constexpr (BYTES == 2) asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(to), "r"(v.x));
  if constexpr (BYTES == 4) asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(v.x));
  if constexpr (BYTES == 8) asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1,%2};" ::"l"(to), "r"(v.x), "r"(v.y));
  if constexpr (BYTES == 16)
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

// Bulk copies run in the async proxy. These fences order earlier ordinary accesses before later bulk copies.

DEVICE void fence_shared_for_bulk() {
  if constexpr (HAS_BULK_COPIES) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
DEVICE void fence_global_for_bulk() {
  if constexpr (HAS_BULK_COPIES) asm volatile("fence.proxy.async.global;" ::: "memory");
}

// An addition that the optimiser cannot see into, and so cannot turn into a multiplication.
DEVICE const u8* add(const u8* address, u64 bytes) {
  asm("add.s64 %0, %0, %1;" : "+l"(address) : "l"(bytes));
  return address;
}

DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
// On sm_120 and later, a copy to `.shared::cluster` compiles to a call into the driver. `.shared::cta` means the same
// for our blocks, but needs CUDA 12.8, which those GPUs need anyway.
#if __CUDA_ARCH__ >= 1200
#define VDC_SHARED "shared::cta"
#else
#define VDC_SHARED "shared::cluster"
#endif
DEVICE void bulk_load(u32 to, const void* from, u32 bytes, Barrier& landed, u64 policy) {
  asm volatile("cp.async.bulk." VDC_SHARED
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
               "l"(from), "r"(bytes), "r"(shared_address(&landed)), "l"(policy)
               : "memory");
}
DEVICE void bulk_prefetch(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// The same for a box of a tensor map with five dimensions, which starts at zero in the first.

DEVICE void acquire_tensor_map(const void* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128; prefetch.tensormap [%0];" ::"l"(map) : "memory");
}
DEVICE void box_load(u32 to, const void* map, uint4 at, Barrier& landed, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d." VDC_SHARED
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {0, %2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&landed)), "l"(policy)
      : "memory");
}
DEVICE void box_prefetch(const void* map, uint4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {0, %1, %2, %3, %4}];" ::"l"(map), "r"(at.x), "r"(at.y),
               "r"(at.z), "r"(at.w)
               : "memory");
}

// Copies of 16 bytes, which one thread starts and waits for in groups.

DEVICE void copy_or_zero(u32 to, const void* from, bool copies) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(copies ? 16 : 0) : "memory");
}
DEVICE void copy(u32 to, const void* from, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "l"(policy)
               : "memory");
}
DEVICE void arrive_once_copied(Barrier& landed) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&landed)) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Tensor cores. A lane holds the columns 2 * (lane % 4) and the next, of the rows lane / 4 and eight further.

template <class T> DEVICE void mma(float (&d)[4], uint4 a, uint2 b) {
#define VDC_MMA(TYPE)                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "         \
      "{%0,%1,%2,%3};"                                       \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (same_type<T, bf16>) VDC_MMA("bf16");
  else VDC_MMA("f16");
#undef VDC_MMA
}

// The same for signed bytes, of which a lane holds four where it would hold two halves.
DEVICE void mma(int (&d)[4], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// wgmma. Each of four warps holds sixteen rows of `a`. `b` is 2 * N rows in shared memory, with the 128-byte swizzle.
// It is asynchronous: nothing may touch the accumulators between `begin_warpgroup` and `await_warpgroup`.

template <int N> DEVICE void pin(float (&d)[N]) {
#pragma unroll
  for (float& sum : d) asm volatile("" : "+f"(sum)::"memory");
}
template <int N> DEVICE void begin_warpgroup(float (&d)[N]) {
  pin(d);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void commit_warpgroup() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> DEVICE void await_warpgroup(float (&d)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(d);
}

template <class T, int N> DEVICE void warpgroup_mma(float (&d)[N], uint4 a, u32 b, u32 offset) {
  constexpr u64 SWIZZLED_LINES = 1ull << 62 | u64(8 * 128 / 16) << 32;  // groups of eight rows are adjacent
  const u64 descriptor = SWIZZLED_LINES | (1 << 16 | b / 16 % (1 << 14)) + offset / 16;
#define VDC_4(AT) "+f"(d[AT]), "+f"(d[AT + 1]), "+f"(d[AT + 2]), "+f"(d[AT + 3])
#define VDC_16(AT) VDC_4(AT), VDC_4(AT + 4), VDC_4(AT + 8), VDC_4(AT + 12)
#define VDC_LOW "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define VDC_HIGH "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define VDC_SHAPE(TYPE, ROWS, OPERANDS, ...)                                                                   \
  if constexpr (2 * N == ROWS)                                                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #ROWS "k16.f32." TYPE "." TYPE " " OPERANDS ", 1, 1, 1, 0;" \
               : __VA_ARGS__                                                                                   \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor))
#define VDC_WGMMA(TYPE)                                                                       \
  VDC_SHAPE(TYPE, 16, "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12", VDC_4(0), VDC_4(4)); \
  VDC_SHAPE(TYPE, 32, "{" VDC_LOW "}, {%16,%17,%18,%19}, %20", VDC_16(0));                    \
  VDC_SHAPE(TYPE, 64, "{" VDC_LOW "," VDC_HIGH "}, {%32,%33,%34,%35}, %36", VDC_16(0), VDC_16(16))
  if constexpr (same_type<T, bf16>) {
    VDC_WGMMA("bf16");
  } else {
    VDC_WGMMA("f16");
  }
}

// Each lane names one 16-byte row; eight rows make a matrix.
DEVICE uint4 load_matrices_4(u32 row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}
DEVICE uint4 load_matrices_4_transposed(u32 row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}
DEVICE uint2 load_matrices_2(u32 row) {
  uint2 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];" : "=r"(m.x), "=r"(m.y) : "r"(row) : "memory");
  return m;
}
DEVICE uint2 load_matrices_2_transposed(u32 row) {
  uint2 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
               : "=r"(m.x), "=r"(m.y)
               : "r"(row)
               : "memory");
  return m;
}

}  // namespace ptx
