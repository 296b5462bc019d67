// Just enough of CUDA to run a generated kernel on the CPU, with a fibre for each thread. It takes the place of the
// namespace `ptx`, and checks the templates' logic, indexing and alignment. It knows nothing of fences or of speed.
//
// This part is compiled with every kernel, so all that can be is in `host_cuda.cc`.
#include <cmath>
#include <cstring>

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__ inline
#define __launch_bounds__(...)
#define __builtin_assume(x)
#define __threadfence_system()
#define __nanosleep(x) host::yield()
#define __fdividef(a, b) ((a) / (b))
#define __ldg(pointer) *(pointer)
#define __ffs __builtin_ffs
#define threadIdx host::running->thread
#define blockIdx host::running->block
#define gridDim host::grid
#define shared_memory host::running->memory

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

struct Index {
  u32 x;
};
struct Thread {
  Index thread, block;
  u8* memory;
  u64 barrier;  // a number for the last one that it has passed
};
constexpr u32 SMEM_BYTES = 227 * 1024;
extern Thread* running;
extern Index grid;

void yield();
void touch(const void* start, u64 bytes, bool writes);
uint4 shuffle(uint4 value, int from);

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
template <class A, class B> decltype(true ? A() : B()) min(A a, B b) { return a < b ? a : b; }
template <class A, class B> decltype(true ? A() : B()) max(A a, B b) { return a > b ? a : b; }
double erfinv(double);
float __uint_as_float(u32), __int_as_float(u32);
int __float_as_int(float);
double __longlong_as_double(u64);
i64 __double_as_longlong(double);
u32 __vmaxu2(u32, u32), __vminu2(u32, u32), __byte_perm(u32 low, u32 high, u32 picks);
int atomicExch(int* at, int value), atomicAdd(int* at, int value);
u32 atomicExch(u32* at, int value), atomicCAS(u32* at, u32 old, u32 value);
i64 clock64();
void __trap(), __syncwarp(), __syncthreads();
u32 __ballot_sync(u32, bool flag);
int __reduce_max_sync(u32, int value);
bool __any_sync(u32, bool flag);
template <class T> T __shfl_sync(u32, T value, int from) {
  return host::bits<T>(host::shuffle(host::bits<uint4>(value), from));
}
template <class T> T __shfl_xor_sync(u32 mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

namespace ptx {

u32 shared_address(const void* pointer);
template <class T> const T* shared_pointer(u32 address) { return reinterpret_cast<const T*>(shared_memory + address); }
bool elected();
u32 opaque_thread_number();
u64 nanoseconds();
using std::exp2;
u32 permute(u32 low, u32 high, u32 picks);
float widen(bf16), widen(f16);
float2 widen_e4m3_pair(u16 pair);
template <class T> T narrow(float value);
template <class T> u32 narrow_pair(float low, float high);

struct Barrier {
  u32 arrivals : 15, pending : 15, phase : 1;
  int bytes;

  void init(u32 count), settle(), arrive(), arrive_expecting(u32 more);
  bool passed(u32 parity) const;
  bool is_past(u32 parity) const { return passed(parity); }
};

bool sync_threads_or(int threads, bool flag);
template <int THREADS> bool sync_threads_or(bool flag) { return sync_threads_or(THREADS, flag); }
template <int THREADS> void sync_threads() { sync_threads_or(THREADS, false); }

int load_acquire(const int* counter), increment_acquire_release(int* counter);
void increment_release(int* counter);
uint4 load_relaxed(const void* from, int bytes);
void store_relaxed(void* to, uint4 value, int bytes);
template <int BYTES> uint4 load_relaxed(const void* from) { return load_relaxed(from, BYTES); }
template <int BYTES> void store_relaxed(void* to, uint4 value) { store_relaxed(to, value, BYTES); }

inline void fence_shared_for_bulk() {}
inline void fence_global_for_bulk() {}
inline const u8* add(const u8* address, u64 bytes) { return address + bytes; }
inline u64 evict_first_policy() { return 0; }
void bulk_prefetch(const void* from, u32 bytes);
void bulk_load(u32 address, const void* from, u32 bytes, Barrier& landed, u64 policy);
inline void acquire_tensor_map(const void*) {}
inline void box_prefetch(const void*, uint4) {}
void box_load(u32 address, const void* map, uint4 at, Barrier& landed, u64 policy);
void copy_or_zero(u32 address, const void* from, bool copies);
void copy(u32 address, const void* from, u64 policy);
void arrive_once_copied(Barrier& landed);
void commit_copies(), await_copies(u32 pending);
template <int PENDING> void await_copies() { await_copies(PENDING); }

template <int N> void begin_warpgroup(float (&)[N]) {}
inline void commit_warpgroup() {}
template <int N> void await_warpgroup(float (&)[N]) {}
template <class T> void warpgroup_mma(float* d, int count, uint4 a, u32 b);
template <class T, int N> void warpgroup_mma(float (&d)[N], uint4 a, u32 b, u32 offset) {
  warpgroup_mma<T>(d, N, a, b + offset);
}
template <class T> void mma(float (&d)[4], uint4 a, uint2 b);
void mma(int (&d)[4], uint4 a, uint2 b);

uint4 load_matrices_4(u32 row), load_matrices_4_transposed(u32 row);
uint2 load_matrices_2(u32 row), load_matrices_2_transposed(u32 row);

}  // namespace ptx
