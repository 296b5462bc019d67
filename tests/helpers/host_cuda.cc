// What `host_cuda.h` declares: the scheduler of fibres, and the instructions. It is compiled once, and optimized.
#include <setjmp.h>
#include <ucontext.h>

#include <array>
#include <cstdlib>
#include <deque>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace host {

// A barrier at which each of N threads leaves a value, and then sees everyone's.
template <int N> struct Meeting {
  std::array<std::array<u32, 6>, N> values[2];
  int arrived = 0, round = 0;
};

struct Block {
  alignas(1024) u8 memory[SMEM_BYTES];
  Meeting<32> warps[32];
  Meeting<1024> everyone, named;
};

// Fibres outlive a launch, since making one takes system calls and page faults.
struct Fibre : Thread {
  Fibre();

  Block* sm;
  jmp_buf start, place;
  std::deque<std::vector<std::function<void()>>> copy_groups;  // the last is not yet committed
  bool done;
  const int *round, *awaited;  // asleep while these two are equal
  alignas(16) char stack[1 << 16];
};

Thread* running;
Index grid;
static Fibre* fibre;
static jmp_buf scheduler;
static std::function<void()> kernel;
static std::deque<std::function<void()>> copies;
static i64 cycles = 1;
static bool trapped;
static int block_threads;

void yield() {
  if (!_setjmp(fibre->place)) _longjmp(scheduler, 1);
}

Fibre::Fibre() {
  ucontext_t maker, context;
  static ucontext_t* back;
  fibre = this, back = &maker;
  getcontext(&context);
  context.uc_stack = {stack, 0, sizeof(stack)};
  const auto body = [] {
    if (!_setjmp(fibre->start)) setcontext(back);
    kernel(), fibre->done = true, _longjmp(scheduler, 1);
  };
  makecontext(&context, body, 0);
  swapcontext(&maker, &context);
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

static int lane() { return threadIdx.x % 32; }
static const auto& exchange(std::array<u32, 6> value = {}) {
  return meet(fibre->sm->warps[threadIdx.x / 32], 32, lane(), value);
}

uint4 shuffle(uint4 value, int from) { return bits<uint4>(exchange({value.x, value.y, value.z, value.w})[from]); }

// Returns whether the kernel trapped. For the first `late_turns`, the first block does not run, and halfway through
// them the clock jumps, as it does when a launch is preempted.
extern "C" int emulated_launch(void (*entry)(void*), void* words, int blocks, int threads, int late_turns) {
  kernel = [=] { entry(words); };
  block_threads = threads, grid.x = blocks, trapped = false, copies.clear();
  std::vector<Block> sms(blocks);
  static std::deque<Fibre> made;
  while (made.size() < blocks * threads) made.emplace_back();
  std::vector<Fibre*> fibres;
  static u64 launches;
  launches++;
  for (u32 i = 0; i < blocks * threads; i++) {
    Fibre& fresh = *fibres.emplace_back(&made[i]);
    fresh.sm = &sms[i / threads], fresh.done = false, fresh.round = nullptr, fresh.copy_groups.assign(1, {});
    static_cast<Thread&>(fresh) = {{i % threads}, {i / threads}, fresh.sm->memory, launches << 24};
    memcpy(fresh.place, fresh.start, sizeof(jmp_buf));
  }
  for (Block& block : sms) memset(block.memory, 0xff, sizeof(Block::memory));
  static int turn;
  turn = 0;
  for (static size_t left, next; left = 0, true; cycles += 1000) {
    if (++turn == late_turns / 2) cycles += 1ll << 36;
    for (next = 0; next < fibres.size() && !trapped; next++) {
      running = fibre = fibres[next];
      left += !fibre->done;
      if (turn < late_turns && next < threads) continue;
      if (fibre->done || (fibre->round && *fibre->round == *fibre->awaited)) continue;
      if (!_setjmp(scheduler)) _longjmp(fibre->place, 1);
    }
    if (trapped) return true;
    for (; !copies.empty(); copies.pop_front()) copies.front()();
    if (!left) return false;
  }
}

}  // namespace host

double erfinv(double y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y * INFINITY : NAN;
  double x = 0;
  for (int i = 0; i < 64; i++) x -= (erf(x) - y) * exp(x * x) / M_2_SQRTPI;  // Newton's method
  return x;
}
float __uint_as_float(u32 x) { return host::bits<float>(x); }
float __int_as_float(u32 x) { return host::bits<float>(x); }
double __longlong_as_double(u64 x) { return host::bits<double>(x); }
i64 __double_as_longlong(double x) { return host::bits<i64>(x); }
u32 __vmaxu2(u32 a, u32 b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
u32 __vminu2(u32 a, u32 b) { return min(a >> 16, b >> 16) << 16 | min(a & 0xffff, b & 0xffff); }
u32 __byte_perm(u32 low, u32 high, u32 picks) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) result |= u32(u8((u64(high) << 32 | low) >> 8 * (picks >> 4 * i & 7))) << 8 * i;
  return result;
}
int atomicExch(int* at, int value) { return std::exchange(*at, value); }
u32 atomicExch(u32* at, int value) { return std::exchange(*at, value); }
int atomicAdd(int* at, int value) { return std::exchange(*at, *at + value); }
u32 atomicCAS(u32* at, u32 old, u32 value) { return std::exchange(*at, *at == old ? value : *at); }
void __trap() { host::trapped = true, host::yield(); }
i64 clock64() { return host::cycles; }
int __float_as_int(float x) { return host::bits<int>(x); }
void __syncwarp() { host::exchange(); }
void __syncthreads() {
  host::meet(host::fibre->sm->everyone, host::block_threads, threadIdx.x), host::running->barrier++;
}
u32 __ballot_sync(u32, bool flag) {
  u32 result = 0, lane = 0;
  for (const auto& value : host::exchange({flag})) result |= value[0] << lane++;
  return result;
}
int __reduce_max_sync(u32, int best) {
  for (const auto& value : host::exchange({u32(best)})) best = max(best, int(value[0]));
  return best;
}
bool __any_sync(u32 mask, bool flag) { return __ballot_sync(mask, flag); }

namespace ptx {

u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - shared_memory; }
bool elected() { return host::lane() == 0; }
u32 opaque_thread_number() { return threadIdx.x; }
u64 nanoseconds() { return host::cycles; }
u32 permute(u32 low, u32 high, u32 picks) {
  u32 result = __byte_perm(low, high, picks);
  for (int i = 0; i < 4; i++)
    if (picks >> 4 * i & 8) result = result >> 8 * i & 128 ? result | 255u << 8 * i : result & ~(255u << 8 * i);
  return result;
}
float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
float widen(f16 value) {
  const u32 sign = u32(value.bits >> 15) << 31, rest = u32(value.bits & 0x7fff) << 13;
  return rest >> 23 == 31 ? __uint_as_float(sign | 0x7f800000 | rest) : __uint_as_float(sign | rest) * 0x1p112f;
}
float2 widen_e4m3_pair(u16 pair) {
  const auto one = [](int bits) {
    const int exponent = bits >> 3 & 15, fraction = bits & 7;
    const float size = exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9);
    return (bits & 127) == 127 ? NAN : bits & 128 ? -size : size;
  };
  return {one(pair), one(pair >> 8)};
}
static u16 half_bits(float size) {
  if (size >= 65520) return 0x7c00;
  const int exponent = ilogbf(max(size, 0x1p-14f));
  return (exponent + 14 << 10) + int(rintf(ldexpf(size, 10 - exponent)));
}
template <class T> T narrow(float value) {
  const u32 word = host::bits<u32>(value);
  if (value != value) return {0x7fff};
  if (same_type<T, f16>) return {u16(word >> 16 & 0x8000 | half_bits(fabs(value)))};
  return {u16((word + 0x7fff + (word >> 16 & 1)) >> 16)};
}
template <class T> u32 narrow_pair(float low, float high) { return narrow<T>(low).bits | narrow<T>(high).bits << 16; }
template bf16 narrow(float);
template f16 narrow(float);
template u32 narrow_pair<bf16>(float, float);
template u32 narrow_pair<f16>(float, float);

void Barrier::init(u32 count) { *this = {count, count, 0, 0}; }
void Barrier::settle() {
  if (!pending && !bytes) pending = arrivals, phase ^= 1;
}
void Barrier::arrive() { pending--, settle(); }
void Barrier::arrive_expecting(u32 more) { bytes += more, arrive(); }
bool Barrier::passed(u32 parity) const { return phase != parity || (host::yield(), false); }

bool sync_threads_or(int threads, bool flag) {
  const auto& values = host::meet(host::fibre->sm->named, threads, threadIdx.x, {flag});
  for (int i = 0; i < threads; i++) flag |= values[i][0];
  host::running->barrier++;
  return flag;
}

int load_acquire(const int* counter) { return host::yield(), *counter; }
void increment_release(int* counter) { ++*counter; }
int increment_acquire_release(int* counter) { return (*counter)++; }

static void require_multiple(u64 value, int unit) {
  if (value % unit) abort();
}
uint4 load_relaxed(const void* from, int bytes) {
  uint4 v{};
  return host::yield(), require_multiple(u64(from), bytes), memcpy(&v, from, bytes), v;
}
void store_relaxed(void* to, uint4 v, int bytes) { require_multiple(u64(to), bytes), memcpy(to, &v, bytes); }

void bulk_prefetch(const void* from, u32 bytes) { require_multiple(u64(from) | bytes, 16); }
void bulk_load(u32 address, const void* from, u32 bytes, Barrier& landed, u64) {
  u8* to = shared_memory + address;
  require_multiple(u64(to) | u64(from) | bytes, 16);
  host::copies.push_back([=, &landed] { memcpy(to, from, bytes), landed.bytes -= bytes, landed.settle(); });
}

// The map is what `emulator.py` encodes.
void box_load(u32 address, const void* encoded, uint4 at, Barrier& landed, u64) {
  struct Map {
    u64 start, shape[5], strides[4], box[5], swizzle;
  };
  const auto& map = *static_cast<const Map*>(encoded);
  u8* memory = shared_memory;
  require_multiple(address, 128);
  require_multiple(2 * map.shape[0] | 2 * map.box[0] | map.strides[0] | map.strides[1], 16);
  if (map.swizzle && map.swizzle != 2 * map.box[0]) abort();
  if (map.box[0] > 256 || map.box[1] > 256 || map.box[2] > 256 || at.z >= map.shape[3] || at.w >= map.shape[4]) abort();
  host::copies.push_back([=, &landed] {
    const u64 run_units = map.box[0] / 8, units = run_units * map.box[1] * map.box[2];
    const u64 start = map.start + at.z * map.strides[2] + at.w * map.strides[3];
    for (u32 unit = 0, plain = address; unit < units; unit++, plain += 16) {
      const u64 in_run = unit % run_units, run = unit / run_units;
      const u64 inner = at.x + run % map.box[1], outer = at.y + run / map.box[1];
      const auto from =
          reinterpret_cast<const u8*>(start + inner * map.strides[0] + outer * map.strides[1] + 16 * in_run);
      u8* to = memory + (map.swizzle ? plain ^ (plain >> 3 & map.swizzle - 16) : plain);
      8 * in_run < map.shape[0] && inner < map.shape[1] && outer < map.shape[2] ? memcpy(to, from, 16)
                                                                                : memset(to, 0, 16);
    }
    landed.bytes -= 16 * units, landed.settle();
  });
}

// A copy lands as late as it may.
void copy_or_zero(u32 address, const void* from, bool copies) {
  u8* to = shared_memory + address;
  require_multiple(u64(to) | u64(from), 16);
  host::touch(to, 16, true), memset(to, 0xff, 16);
  host::fibre->copy_groups.back().push_back([=] { copies ? memcpy(to, from, 16) : memset(to, 0, 16); });
}
void copy(u32 address, const void* from, u64) { copy_or_zero(address, from, true); }
void arrive_once_copied(Barrier& landed) {
  for (const auto& copy : std::exchange(host::fibre->copy_groups.back(), {})) host::copies.push_back(copy);
  host::copies.push_back([&landed] { landed.arrive(); });
}
void commit_copies() { host::fibre->copy_groups.emplace_back(); }
void await_copies(u32 pending) {
  for (auto& groups = host::fibre->copy_groups; groups.size() > pending + 1; groups.pop_front())
    for (const auto& copy : groups.front()) copy();
}

template <class T> void warpgroup_mma(float* d, int count, uint4 a, u32 b) {
  const auto& lanes = host::exchange({a.x, a.y, a.z, a.w});
  for (int i = 0; i < count; i++)
    for (int k = 0; k < 16; k++) {
      const u32 plain = b + (i / 4 * 8 + host::lane() % 4 * 2 + i % 2) * 128 + 2 * k;
      const T element{u16(lanes[host::lane() / 4 * 4 + k % 8 / 2][i / 2 % 2 + k / 8 * 2] >> k % 2 * 16)};
      d[i] += widen(element) * widen(*shared_pointer<T>(plain ^ (plain >> 3 & 0x70)));
    }
}
template void warpgroup_mma<bf16>(float*, int, uint4, u32);
template void warpgroup_mma<f16>(float*, int, uint4, u32);

template <class T> void mma(float (&d)[4], uint4 a, uint2 b) {
  const auto& lanes = host::exchange({a.x, a.y, a.z, a.w, b.x, b.y});
  const auto element = [&](int line, int word, int k) {
    return widen(T{u16(lanes[4 * line + k % 8 / 2][word] >> k % 2 * 16)});
  };
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++)
      d[i] += element(host::lane() / 4, i / 2 + k / 8 * 2, k) * element(host::lane() % 4 * 2 + i % 2, 4 + k / 8, k);
}
template void mma<bf16>(float (&)[4], uint4, uint2);
template void mma<f16>(float (&)[4], uint4, uint2);

void mma(int (&d)[4], uint4 a, uint2 b) {
  const auto& lanes = host::exchange({a.x, a.y, a.z, a.w, b.x, b.y});
  const auto element = [&](int line, int word, int k) {
    return int8_t(lanes[4 * line + k % 16 / 4][word] >> k % 4 * 8);
  };
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 32; k++)
      d[i] += element(host::lane() / 4, i / 2 + k / 16 * 2, k) * element(host::lane() % 4 * 2 + i % 2, 4 + k / 16, k);
}

template <class Result, bool TRANSPOSED> Result load_matrices(u32 row) {
  require_multiple(row, 16);
  const auto& rows = host::exchange({row});
  std::array<u16, 8> halves{};
  for (u32 i = 0; i < sizeof(Result) / 2; i++) {
    const int line = host::lane() / 4, pair = host::lane() % 4 * 2 + i % 2;
    const u8* from = shared_memory + rows[i / 2 * 8 + (TRANSPOSED ? pair : line)][0] + 2 * (TRANSPOSED ? line : pair);
    host::touch(from, 2, false), memcpy(&halves[i], from, 2);
  }
  return host::bits<Result>(halves);
}
uint4 load_matrices_4(u32 row) { return load_matrices<uint4, false>(row); }
uint4 load_matrices_4_transposed(u32 row) { return load_matrices<uint4, true>(row); }
uint2 load_matrices_2(u32 row) { return load_matrices<uint2, false>(row); }
uint2 load_matrices_2_transposed(u32 row) { return load_matrices<uint2, true>(row); }

}  // namespace ptx
