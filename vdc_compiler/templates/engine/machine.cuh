// What the engines of one SM share: barriers, rings, signals, and waits that cannot last for ever.
#pragma once
#include "layout.cuh"
#include "engine/pack.cuh"
#include "engine/scalar.cuh"

constexpr int QUEUE_SLOTS = 6, LISTED_TILES = 24;
enum { SEQUENCER_WARP = COMPUTE_WARPS, PREFETCH_WARP, LOAD_WARP, TILER_WARP, WARPS };
static_assert(THREADS == 32 * WARPS);

// An instruction, with its operands turned into addresses.
template <class Instruction> struct Decoded : Instruction {
  u8* addresses[Instruction::OPERANDS];

  DEVICE u32 work_item() const { return this->first_work_item + blockIdx.x - this->first_sm; }

  template <class T> DEVICE T* operand(int index) const {
    T* address = reinterpret_cast<T*>(addresses[index]);
    __builtin_assume(__isGlobal(address));
    return address;
  }
};

struct TensorMap {
  u8 opaque[TENSOR_MAP_BYTES];
};

struct alignas(16) Tile {
  enum Kind : u8 { RUNS, BOX, STRIP, PAGED_ROWS };

  union {
    struct {
      const u8* start;
      u64 stride_bytes;  // between two pieces in global memory or, where rows are copied one by one, two rows
    };
    uint4 corner;  // of a box
  };
  int piece_bytes, bytes;  // a last tile may have fewer pieces, and a shorter last one
  u32 op;
  union {
    u32 first_key, pitch_bytes;  // of paged rows, and of a strip's rows in the slot
  };
  union {
    const u32* pages;
    const TensorMap* map;
  };
  u16 rows, piece_rows, row_bytes;
  u8 page_shift;
  Kind kind;

  DEVICE bool is_box() const { return BOXES && kind == BOX; }
  DEVICE bool is_strip() const { return WARP_STRIPS && kind == STRIP; }
  DEVICE bool is_gathered() const { return GATHERS && kind == PAGED_ROWS; }
};

// For how long one SM has seen the launch make no progress. Its times are in ticks of 2^TICK_SHIFT cycles.
constexpr int TICK_SHIFT = 16;
struct Watchdog {
  int progress = -1, checked_at = 0, stalled = 0;
};

struct Control {
  ptx::Barrier landed[MAX_SLOTS], freed[MAX_SLOTS];          // the ring of tiles
  ptx::Barrier decoded[QUEUE_SLOTS], finished[QUEUE_SLOTS];  // the compute engine's queue of instructions
  Decoded<ComputeInstruction> queue[QUEUE_SLOTS];
  ptx::Barrier listed[LISTED_TILES], taken[LISTED_TILES];  // the list of tiles to come
  Tile tiles[LISTED_TILES];
  Decoded<LoadInstruction> loading;
  uint4 zeros;
  const Launch* launch;  // for the functions that are not inlined
  Watchdog watchdog;
  u32 tiles_issued;
  volatile u32 computing;  // the micro-op, if loads may not run ahead of it
};
static_assert(sizeof(Control) <= CONTROL_BYTES);

extern __shared__ __align__(1024) u8 shared_memory[];

DEVICE Control& control() { return *reinterpret_cast<Control*>(shared_memory); }
template <class T> DEVICE T* arena(int start_bytes) {
  return reinterpret_cast<T*>(shared_memory + CONTROL_BYTES + start_bytes);
}

// What all routines derive from this is computed once and kept in registers, unless a routine needs those itself.
DEVICE u32 thread_number() {
  const u32 number = SCARCE_REGISTERS ? ptx::opaque_thread_number() : threadIdx.x;
  __builtin_assume(number < THREADS);
  return number;
}
DEVICE int lane() { return thread_number() % 32; }
DEVICE int warp() { return thread_number() / 32; }

// A position in a ring. Barriers tell laps apart by parity alone, so a producer may never be a whole lap ahead.
struct Cursor {
  u32 slot = 0, parity = 0;

  DEVICE void advance(u32 slots) {
    if (++slot == slots) slot = 0, parity ^= 1;
  }
};

// Scratch memory starts with the stop word and these status words. Like signals and tickets, they are -1 when a launch
// begins. A fault sets the stop word to zero. If a call has several launches, they use one stop word outside scratch.
enum StatusWord { DEPARTURES = 1, POISONER, PROGRESS };
DEVICE int* status_word(const Launch& launch, StatusWord word) { return reinterpret_cast<int*>(launch.scratch) + word; }
DEVICE int* stop_word(const Launch& launch) { return reinterpret_cast<int*>(launch.stop); }
DEVICE bool is_whole_call(const Launch& launch) { return launch.stop == launch.scratch; }
DEVICE int* signal_word(const Launch& launch, u32 signal) {
  return reinterpret_cast<int*>(launch.scratch + u64(signal + 1) * SIGNAL_BYTES);
}

// An instruction's word is a constant or, with SIZE_BIT, the number of the argument that holds the value.
DEVICE u64 resolved(const Launch& launch, u32 word) {
  return SIZES_VARY && word & SIZE_BIT ? launch.arguments[word ^ SIZE_BIT] : word;
}

// Most code runs only once for each layer, so its time is mostly instruction fetch. Rare paths are therefore kept out
// of line, with few arguments, which keeps the common path short.
#define OUT_OF_LINE __device__ __noinline__

// Stops the launch. Its first fault goes to the host's mailbox, unless an earlier launch's fault is still there.
OUT_OF_LINE void report(Cause cause, u32 op, i64 detail) {
  const Launch& launch = *control().launch;
  volatile Mailbox& mailbox = *reinterpret_cast<Mailbox*>(launch.mailbox);
  if (atomicExch(stop_word(launch), 0) == 0) return;
  if (!mailbox.cause) {
    mailbox.kernel = launch.kernel;
    mailbox.sm = blockIdx.x;
    mailbox.loading = warp() >= PREFETCH_WARP;
    mailbox.op = op;
    mailbox.detail = detail;
    __threadfence_system();  // orders the fields before the cause, which tells the host to read them
    mailbox.cause = cause;
    __threadfence_system();  // orders the cause before the trap
  }
  // Not `assert`: that is an external call, and ptxas serialises every wgmma in a kernel that has one.
  if (launch.traps) __trap();
}

// Whether the launch has made no progress for this many deadlines. Only long waits call it, so short ones pay nothing.
// A new long wait on any SM counts as progress, because none begins in a launch that hangs.
DEVICE bool has_stalled(const Launch& launch, bool new_wait, int deadlines) {
  Watchdog& watchdog = control().watchdog;
  if (new_wait) ptx::increment_release(status_word(launch, PROGRESS));
  const int progress = ptx::load_acquire(status_word(launch, PROGRESS));
  const int deadline = launch.deadline_cycles >> TICK_SHIFT, now = clock64() >> TICK_SHIFT;
  const int gap = u32(now) - u32(atomicExch(&watchdog.checked_at, now));
  if (atomicExch(&watchdog.progress, progress) != progress) return atomicExch(&watchdog.stalled, 0), false;
  // A long gap between two checks means that the launch was preempted, so only a little of it counts.
  return atomicAdd(&watchdog.stalled, min(max(gap, 0), deadline / 16)) > deadlines * deadline;
}

constexpr u32 POLLS_PER_CHECK = 1024;

// Whether a long wait must end, because the launch has stopped or has just passed its deadline. A lost hand-over also
// stalls every ring behind it. Waits on rings get twice the time, so that the hand-over is the fault that is reported.
OUT_OF_LINE bool give_up(Cause cause, u32 op, u32 detail, u32 polls) {
  const Launch& launch = *control().launch;
  if (has_stalled(launch, polls == POLLS_PER_CHECK, cause <= DATA_TIMEOUT ? 1 : 2)) report(cause, op, detail);
  return ptx::load_acquire(stop_word(launch)) == 0;
}

// Returns false if the launch has stopped. A hop waits for its first poll, so the counting comes after that one.
template <class Ready> DEVICE bool spin_until(Ready ready, Cause cause, u32 op, u32 detail = 0) {
  u32 polls = 0;
#pragma unroll 1
  while (!ready())
    if (++polls % POLLS_PER_CHECK == 0) {
      if (give_up(cause, op, detail, polls)) return false;
      polls = POLLS_PER_CHECK;  // if the count wrapped round, the wait would look like a new one
    }
  return true;
}

OUT_OF_LINE bool spin_on_barrier(u32 barrier, u32 parity, Cause cause, u32 op) {
  return spin_until([&] { return ptx::shared_pointer<ptx::Barrier>(barrier)->passed(parity); }, cause, op);
}

// Each thread of an engine has one. Once it has failed, its waits fall through and its engine winds down.
struct Engine {
  const Launch& launch;
  u32 op = 0;
  bool failed = false;
  u32 starved_ns = 0;  // spent waiting for tiles since the last mark

  // For `vdc trace`. In any other kernel this is no code at all.
  DEVICE void mark(Mark which) {
    if (!TRACED || (threadIdx.x != 0 && warp() != LOAD_WARP)) return;
    u64* marks = reinterpret_cast<u64*>(launch.marks) + (u64(op) * gridDim.x + blockIdx.x) * (STARVED + 1);
    marks[which] = ptx::nanoseconds();
    marks[STARVED] = starved_ns;
    starved_ns = 0;
  }

  template <class Ready> DEVICE void await(Ready ready, Cause cause, u32 detail = 0) {
    if (!failed && !spin_until(ready, cause, op, detail)) failed = true;
  }

  // Returns false if the launch stopped before the barrier's phase completed.
  DEVICE bool await(const ptx::Barrier& barrier, u32 parity, Cause cause) {
    if (barrier.passed(parity) || (!failed && spin_on_barrier(ptx::shared_address(&barrier), parity, cause, op)))
      return true;
    failed = true;
    return false;
  }

  // One thread waits for each signal. The caller's barrier passes on what they have acquired.
  template <class Instruction> DEVICE void await_signals(const Instruction& instruction, u32 thread) {
    if (thread >= MAX_WAITS || !instruction.counts[thread]) return;
    const u32 signal = instruction.signals[thread];
    const int last = instruction.counts[thread] - 1;
    await([&] { return ptx::load_acquire(signal_word(launch, signal)) >= last; }, SIGNAL_TIMEOUT, signal);
  }

  // For an engine of one warp: if any lane has failed, all do, so that they stay converged. Returns true if none has.
  DEVICE bool warp_is_sound() { return !(failed = __any_sync(ALL_LANES, failed)); }

  DEVICE i64 size(int symbol) const { return launch.arguments[symbol]; }

  DEVICE u32 slot(u32 index) const {
    return ptx::shared_address(shared_memory) + u32(launch.ring_start_bytes) + index * SLOT_BYTES;
  }
};

// A warp's view of a stream: the instructions for this SM, each fetched while the one before it is in use.
template <class Instruction> struct Reader {
  const Launch& launch;
  const Instruction* stream;
  const int length;
  int page = -32;  // the warp looks through 32 instructions at a time
  u32 ours = 0, word;

  DEVICE Reader(const Launch& launch, u64 stream, u64 length)
      : launch(launch), stream(reinterpret_cast<const Instruction*>(stream)), length(length) {
    fetch();
  }

  DEVICE void fetch() {
    while (!ours && (page += 32) < length) {
      const Instruction& seen = stream[min(page + lane(), length - 1)];
      const bool covers = blockIdx.x - __ldg(&seen.first_sm) < __ldg(&seen.sm_count);
      ours = __ballot_sync(ALL_LANES, covers && page + lane() < length);
    }
    word = ours ? __ldg(reinterpret_cast<const u32*>(stream + page + __ffs(ours) - 1) + lane()) : u32(HALT);
    ours &= ours - 1;
  }

  // Decodes the next instruction. Returns false at the stream's end.
  DEVICE bool read(Decoded<Instruction>& into) {
    __syncwarp();  // every lane is done with the instruction before
    reinterpret_cast<u32*>(&into)[lane()] = word;
    if (const int operand = lane() - (32 - Instruction::OPERANDS); operand >= 0) {
      const u64 address =
          word & SCRATCH_BIT ? launch.scratch + resolved(launch, word ^ SCRATCH_BIT) * 16 : launch.arguments[word];
      into.addresses[operand] = reinterpret_cast<u8*>(address);
    }
    const bool more = __shfl_sync(ALL_LANES, word, 0) != HALT;
    __syncwarp();
    if (SIZES_VARY) {
      if (lane() == 0 && into.live_items && into.work_item() >= resolved(launch, into.live_items)) into.opcode = WAIT;
      __syncwarp();
    }
    fetch();
    return more;
  }
};
