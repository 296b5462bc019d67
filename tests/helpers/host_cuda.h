// Just enough of CUDA to run a generated kernel on the CPU, with a fibre for each thread. It takes the place of the
// namespace `ptx`, and checks the templates' logic, indexing and alignment. It knows nothing of fences or of speed.
#include <setjmp.h>
#include <ucontext.h>

#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

// Such a function is compiled once, with the scheduler, and not again with every kernel.
#ifdef SCHEDULER
#define ONCE
#else
#define ONCE extern inline __attribute__((gnu_inline))
#endif

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __builtin_assume(x)
#define __threadfence_system()
#define __nanosleep(x) host::yield()
#define __fdividef(a, b) ((a) / (b))
#define __ldg(pointer) *(pointer)
#define __ffs __builtin_ffs
#define threadIdx host::fibre->thread
#define blockIdx host::fibre->block->index
#define gridDim host::grid
#define shared_memory host::fibre->block->memory

struct alignas(16) uint4 {
  u32 x, y, z, w;
};
struct alignas(8) uint2 {
  u32 x, y;
};
struct float2 {
  float x, y;
};

namespace host {

// A barrier at which each of N threads leaves a value, and then sees everyone's.
template <int N> struct Meeting {
  std::array<std::array<u32, 6>, N> values[2];
  int arrived = 0, round = 0;
};

struct Block {
  struct {
    u32 x;
  } index;
  alignas(1024) u8 memory[227 * 1024];
  Meeting<32> warps[32];
  Meeting<1024> everyone, named;
};

struct Fibre {
  struct {
    u32 x;
  } thread;
  Block* block;
  static constexpr size_t STACK_BYTES = 1 << 16;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};  // not zeroed, so that its unused pages are never touched
  jmp_buf place;
  std::deque<std::vector<std::function<void()>>> copy_groups{1};  // the last is not yet committed
  bool started = false, done = false;
  const int *round = nullptr, *awaited = nullptr;  // asleep while these two are equal
};

inline Fibre* fibre;
inline jmp_buf scheduler;
extern std::function<void()> kernel;
extern std::deque<std::function<void()>> copies;
inline i64 cycles = 1;
inline bool trapped;
inline int block_threads;
inline struct Grid {
  u32 x;
} grid;

#ifdef SCHEDULER
std::function<void()> kernel;
std::deque<std::function<void()>> copies;
#endif

inline void yield() {
  if (!_setjmp(fibre->place)) _longjmp(scheduler, 1);
}

template <int N> const auto& meet(Meeting<N>& meeting, int count, int member, std::array<u32, 6> value = {}) {
  const int round = meeting.round;
  meeting.values[round % 2][member] = value;
  if (++meeting.arrived == count) meeting.arrived = 0, meeting.round++;
  fibre->round = &meeting.round, fibre->awaited = &round;
  while (meeting.round == round) yield();
  fibre->round = nullptr;
  return meeting.values[round % 2];
}

inline int lane() { return threadIdx.x % 32; }
inline const auto& exchange(std::array<u32, 6> value = {}) {
  return meet(fibre->block->warps[threadIdx.x / 32], 32, lane(), value);
}

// Returns whether the kernel trapped. For the first `late_turns`, the first block does not run, and halfway through
// them the clock jumps, as it does when a launch is preempted.
ONCE bool run(int blocks, int threads, int late_turns, std::function<void()> body) {
  kernel = body, block_threads = threads, grid.x = blocks, trapped = false, copies.clear();
  std::vector<Block> sms(blocks);
  std::deque<Fibre> fibres(blocks * threads);
  for (int i = 0; i < blocks * threads; i++) fibres[i].thread.x = i % threads, fibres[i].block = &sms[i / threads];
  for (int i = 0; i < blocks; i++) sms[i].index.x = i, memset(sms[i].memory, 0xff, sizeof(Block::memory));
  static int turn;
  turn = 0;
  for (static size_t running, next; running = 0, true; cycles += 1000) {
    if (++turn == late_turns / 2) cycles += 1ll << 36;
    for (next = 0; next < fibres.size() && !trapped; next++) {
      fibre = &fibres[next];
      running += !fibre->done;
      if (turn < late_turns && next < threads) continue;
      if (fibre->done || (fibre->round && *fibre->round == *fibre->awaited) || _setjmp(scheduler)) continue;
      if (std::exchange(fibre->started, true)) _longjmp(fibre->place, 1);
      ucontext_t context;
      getcontext(&context);
      context.uc_stack = {fibre->stack.get(), 0, Fibre::STACK_BYTES};
      makecontext(&context, [] { kernel(), fibre->done = true, _longjmp(scheduler, 1); }, 0);
      setcontext(&context);
    }
    if (trapped) return true;
    for (; !copies.empty(); copies.pop_front()) copies.front()();
    if (!running) return false;
  }
}

template <class To, class From> To bits(From from) {
  To to{};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

}  // namespace host

using std::acos, std::acosh, std::asin, std::asinh, std::atan, std::atan2, std::atanh, std::cosh, std::sinh;
using std::ceil, std::floor, std::rint, std::sin, std::sqrt, std::tan, std::tanh, std::trunc;
using std::copysign, std::erfc, std::fmod, std::hypot, std::log10;
using std::cos, std::erf, std::exp, std::exp2, std::expm1, std::fabs, std::log, std::log1p, std::log2, std::pow;
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
template <class A, class B> std::common_type_t<A, B> min(A a, B b) { return a < b ? a : b; }
template <class A, class B> std::common_type_t<A, B> max(A a, B b) { return a > b ? a : b; }
inline float __uint_as_float(u32 x) { return host::bits<float>(x); }
inline float __int_as_float(u32 x) { return host::bits<float>(x); }
inline double __longlong_as_double(u64 x) { return host::bits<double>(x); }
inline u32 __vmaxu2(u32 a, u32 b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
inline u32 __vminu2(u32 a, u32 b) { return min(a >> 16, b >> 16) << 16 | min(a & 0xffff, b & 0xffff); }
ONCE u32 __byte_perm(u32 low, u32 high, u32 picks) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= u32(u8((u64(high) << 32 | low) >> 8 * (picks >> 4 * i & 7))) << 8 * i;
  return result;
}
template <class T> T atomicExch(T* at, int value) { return std::exchange(*at, value); }
inline int atomicAdd(int* at, int value) { return std::exchange(*at, *at + value); }
inline u32 atomicCAS(u32* at, u32 old, u32 value) { return std::exchange(*at, *at == old ? value : *at); }
inline void __trap() { host::trapped = true, host::yield(); }
inline i64 clock64() { return host::cycles; }
inline int __float_as_int(float x) { return host::bits<int>(x); }
ONCE void __syncwarp() { host::exchange(); }
ONCE void __syncthreads() { host::meet(host::fibre->block->everyone, host::block_threads, threadIdx.x); }
template <class T> T __shfl_sync(u32, T value, int from) {
  return host::bits<T>(host::exchange(host::bits<std::array<u32, 6>>(value))[from]);
}
template <class T> T __shfl_xor_sync(u32 mask, T value, int distance) {
  return __shfl_sync(mask, value, host::lane() ^ distance);
}
ONCE u32 __ballot_sync(u32, bool flag) {
  u32 result = 0, lane = 0;
  for (const auto& value : host::exchange({flag})) result |= value[0] << lane++;
  return result;
}
ONCE int __reduce_max_sync(u32, int best) {
  for (const auto& value : host::exchange({u32(best)})) best = max(best, int(value[0]));
  return best;
}
ONCE bool __any_sync(u32 mask, bool flag) { return __ballot_sync(mask, flag); }

namespace ptx {

inline u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - shared_memory; }
template <class T> const T* shared_pointer(u32 address) { return reinterpret_cast<const T*>(shared_memory + address); }
inline bool elected() { return host::lane() == 0; }
inline u64 nanoseconds() { return host::cycles; }
using std::exp2;
inline float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
inline float widen(f16 value) { return host::bits<_Float16>(value); }
ONCE float2 widen_e4m3_pair(u16 pair) {
  const auto one = [](int bits) {
    const int exponent = bits >> 3 & 15, fraction = bits & 7;
    const float size = exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9);
    return (bits & 127) == 127 ? NAN : bits & 128 ? -size : size;
  };
  return {one(pair), one(pair >> 8)};
}
template <class T> T narrow(float value) {
  const u32 word = host::bits<u32>(value);
  if (value != value) return {0x7fff};
  return same_type<T, f16> ? host::bits<T>(_Float16(value)) : T{u16((word + 0x7fff + (word >> 16 & 1)) >> 16)};
}
template <class T> u32 narrow_pair(float low, float high) { return narrow<T>(low).bits | narrow<T>(high).bits << 16; }

struct Barrier {
  u32 arrivals : 15, pending : 15, phase : 1;
  int bytes;

  void init(u32 count) { *this = {count, count, 0, 0}; }
  void settle() {
    if (!pending && !bytes) pending = arrivals, phase ^= 1;
  }
  void arrive() { pending--, settle(); }
  void arrive_expecting(u32 more) { bytes += more, arrive(); }
  bool passed(u32 parity) const { return phase != parity || (host::yield(), false); }
};

template <int THREADS> bool sync_threads_or(bool flag) {
  const auto& values = host::meet(host::fibre->block->named, THREADS, threadIdx.x, {flag});
  for (int i = 0; i < THREADS; i++) flag |= values[i][0];
  return flag;
}
template <int THREADS> void sync_threads() { host::meet(host::fibre->block->named, THREADS, threadIdx.x); }

ONCE int load_acquire(const int* counter) { return host::yield(), *counter; }
inline void increment_release(int* counter) { ++*counter; }
inline int increment_acquire_release(int* counter) { return (*counter)++; }

inline void require_multiple(u64 value, int unit) {
  if (value % unit) abort();
}
template <int BYTES> uint4 load_relaxed(const void* from) {
  uint4 v{};
  return host::yield(), require_multiple(u64(from), BYTES), memcpy(&v, from, BYTES), v;
}
template <int BYTES> void store_relaxed(void* to, uint4 v) { require_multiple(u64(to), BYTES), memcpy(to, &v, BYTES); }

inline void fence_shared_for_bulk() {}
inline void fence_global_for_bulk() {}
inline const u8* add(const u8* address, u64 bytes) { return address + bytes; }
inline u64 evict_first_policy() { return 0; }
inline void bulk_prefetch(const void* from, u32 bytes) { require_multiple(u64(from) | bytes, 16); }
ONCE void bulk_load(u32 address, const void* from, u32 bytes, Barrier& landed, u64) {
  u8* to = shared_memory + address;
  require_multiple(u64(to) | u64(from) | bytes, 16);
  host::copies.push_back([=, &landed] { memcpy(to, from, bytes), landed.bytes -= bytes, landed.settle(); });
}

// A copy lands as late as it may.
ONCE void copy_or_zero(u32 address, const void* from, bool copies) {
  u8* to = shared_memory + address;
  require_multiple(u64(to) | u64(from), 16);
  memset(to, 0xff, 16);
  host::fibre->copy_groups.back().push_back([=] { copies ? memcpy(to, from, 16) : memset(to, 0, 16); });
}
ONCE void copy(u32 address, const void* from, u64) { copy_or_zero(address, from, true); }
ONCE void arrive_once_copied(Barrier& landed) {
  for (const auto& copy : std::exchange(host::fibre->copy_groups.back(), {})) host::copies.push_back(copy);
  host::copies.push_back([&landed] { landed.arrive(); });
}
ONCE void commit_copies() { host::fibre->copy_groups.emplace_back(); }
ONCE void await_copies(size_t pending) {
  for (auto& groups = host::fibre->copy_groups; groups.size() > pending + 1; groups.pop_front())
    for (const auto& copy : groups.front()) copy();
}
template <int PENDING> void await_copies() { await_copies(PENDING); }

template <int N> void begin_warpgroup(float (&)[N]) {}
inline void commit_warpgroup() {}
template <int N> void await_warpgroup(float (&)[N]) {}
template <class T, int N> void warpgroup_mma(float (&d)[N], uint4 a, u32 b) {
  const auto& lanes = host::exchange({a.x, a.y, a.z, a.w});
  for (int i = 0; i < N; i++)
    for (int k = 0; k < 16; k++) {
      const u32 plain = b + (i / 4 * 8 + host::lane() % 4 * 2 + i % 2) * 128 + 2 * k;
      const T element{u16(lanes[host::lane() / 4 * 4 + k % 8 / 2][i / 2 % 2 + k / 8 * 2] >> k % 2 * 16)};
      d[i] += widen(element) * widen(*shared_pointer<T>(plain ^ (plain >> 3 & 0x70)));
    }
}

ONCE void mma(float (&d)[4], uint4 a, uint2 b, bool is_f16) {
  const auto& lanes = host::exchange({a.x, a.y, a.z, a.w, b.x, b.y});
  const auto element = [&](int line, int word, int k) {
    const u16 bits = lanes[4 * line + k % 8 / 2][word] >> k % 2 * 16;
    return is_f16 ? widen(f16{bits}) : widen(bf16{bits});
  };
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++)
      d[i] += element(host::lane() / 4, i / 2 + k / 8 * 2, k) * element(host::lane() % 4 * 2 + i % 2, 4 + k / 8, k);
}
template <class T> void mma(float (&d)[4], uint4 a, uint2 b) { mma(d, a, b, same_type<T, f16>); }

template <class Result, bool TRANSPOSED> Result load_matrices(u32 row) {
  require_multiple(row, 16);
  const auto& rows = host::exchange({row});
  std::array<u16, 8> halves{};
  for (u32 i = 0; i < sizeof(Result) / 2; i++) {
    const int line = host::lane() / 4, pair = host::lane() % 4 * 2 + i % 2;
    memcpy(&halves[i], shared_memory + rows[i / 2 * 8 + (TRANSPOSED ? pair : line)][0] + 2 * (TRANSPOSED ? line : pair),
           2);
  }
  return host::bits<Result>(halves);
}
ONCE uint4 load_matrices_4(u32 row) { return load_matrices<uint4, false>(row); }
ONCE uint4 load_matrices_4_transposed(u32 row) { return load_matrices<uint4, true>(row); }
ONCE uint2 load_matrices_2(u32 row) { return load_matrices<uint2, false>(row); }
ONCE uint2 load_matrices_2_transposed(u32 row) { return load_matrices<uint2, true>(row); }

}  // namespace ptx
