// The compute engine, and the warp that serves it by decoding its instructions and raising its signals.
#pragma once
#include "engine/poison.cuh"

struct Compute : Engine {
  const Decoded<ComputeInstruction>* instruction = nullptr;
  Cursor ring;

  DEVICE static void sync() { ptx::sync_threads<COMPUTE_THREADS>(); }

  // Called when a micro-op's waits are over.
  DEVICE void begin() {
    mark(SIGNALLED);
    if (!RUN_AHEAD && threadIdx.x == 0) control().computing = op;
  }

  // A barrier with a vote: if any thread has failed, all do. Returns true if none has.
  DEVICE bool sync_is_sound() { return !(failed = ptx::sync_threads_or<COMPUTE_THREADS>(failed)); }

  // Moves on to a further micro-op of the instruction.
  DEVICE void go_on(u32 distance) {
    mark(ENDED);
    op = instruction->op + distance;
    mark(BEGUN), begin();
  }

  // Every thread pops and frees every tile, in the order of the load stream. A tile is named by its slot.
  DEVICE u32 pop_tile() {
    const u32 tile = ring.slot;
    const u64 start = TRACED ? ptx::nanoseconds() : 0;
    await(control().landed[tile], ring.parity, SLOT_TIMEOUT);
    if (TRACED) starved_ns += ptx::nanoseconds() - start;
    ring.advance(launch.slots);
    return tile;
  }
  DEVICE void free_tiles(u32 first, u32 second) {
    control().freed[first].arrive();
    if (second != first) control().freed[second].arrive();
  }

  // Checks an index that is data. A bad one stops the launch, and is replaced by zero while the launch winds down.
  DEVICE i64 checked(i64 index, i64 extent) {
    if (u64(index) < u64(extent)) return index;
    if (!failed) report(BAD_INDEX, op, index);
    failed = true;
    return 0;
  }
};

// Generated: a switch over the bundles of the program.
DEVICE void run_bundle(Compute& engine, u32 bundle);

DEVICE void run_compute_engine(const Launch& launch, bool stopped) {
  Compute engine{{launch, 0, stopped}};
  for (Cursor queue;; queue.advance(QUEUE_SLOTS)) {
    engine.await(control().decoded[queue.slot], queue.parity, QUEUE_TIMEOUT);
    const auto& instruction = *(engine.instruction = &control().queue[queue.slot]);
    if (!engine.failed) {
      engine.op = instruction.op;
      if (instruction.opcode != HALT) engine.mark(BEGUN);
      engine.await_signals(instruction, threadIdx.x);
    }
    // This barrier publishes the arena and the acquired signals to all threads, which also agree on whether to stop.
    if (ptx::sync_threads_or<COMPUTE_THREADS>(engine.failed)) return depart(launch), poison_outputs();
    const u32 opcode = instruction.opcode;
    if (opcode >= RUN) {
      engine.begin();
      run_bundle(engine, opcode - RUN);
      if (TRACED) engine.sync(), engine.mark(ENDED);
    }
    if (!engine.failed) control().finished[queue.slot].arrive();  // no signal follows a fault
    if (opcode == HALT) return depart(launch);
  }
}

// As each instruction finishes, makes its stores known to other SMs and puts a new one in its place. Both take a trip
// to L2, which the compute engine need not wait for.
DEVICE void run_sequencer(const Launch& launch) {
  Engine engine{launch};
  Reader<ComputeInstruction> reader(launch, launch.compute_stream, launch.compute_length);
  bool more = true, lapped = false;
  for (Cursor queue;; queue.advance(QUEUE_SLOTS), lapped |= queue.parity) {
    auto& instruction = control().queue[queue.slot];
    if (lapped) {
      engine.await(control().finished[queue.slot], queue.parity ^ 1, QUEUE_TIMEOUT);
      if (!engine.warp_is_sound() || instruction.opcode == HALT) return;
      if (lane() == 0 && instruction.signal != NO_SIGNAL)
        ptx::increment_release(signal_word(launch, instruction.signal));
    }
    if (!more) continue;
    more = reader.read(instruction);
    control().decoded[queue.slot].arrive();
  }
}
