// What becomes of a KV split's sums: they are divided by their total weight, after a merge with any other splits'.
#pragma once
#include "attention/score.cuh"
#include "engine/compute.cuh"

DEVICE float weight(float score, float top) {
  constexpr float LOG2_E = 1.44269504f;
  return ptx::exp2(below_top(score, top) * LOG2_E);
}

template <class A> struct Finalise {
  using T = typename A::Type;
  static constexpr int SIZE = (A::IS_LATENT ? A::KEY_BYTES : A::VALUE_BYTES) / sizeof(T);
  static constexpr int PARTIAL_PITCH = SIZE + 4;  // a row's sums, its greatest score, its total weight

  struct Work {
    Pack<float, 2> totals[A::ROWS];  // each row's greatest score, and its total weight
    int ticket;
  };

  Compute& engine;
  const KvSplit& split;
  T* result;
  float* partials;
  int* tickets;
  const float* sinks;
  const u32 tokens;  // a constant, or else a block of rows may have none
  const int slice;   // of the block's rows, where `ROWS` are fewer

  const u32 work_item = engine.instruction->work_item(), head = work_item / A::ROW_BLOCKS % A::HEADS;
  const int first_row = work_item % A::ROW_BLOCKS * A::BLOCK_ROWS + slice * A::ROWS;
  const int rows = min(A::ROWS, int(A::GROUP* tokens) - first_row);

  // `sums.for_sums(visit)` calls `visit(row, column, pair of sums)` for those that this thread holds.
  template <class Sums> DEVICE void finalise(Work& work, const Sums& sums) {
    if (A::MAX_SPLITS == 1 || split.count == 1)
      return sums.for_sums([&](int row, int column, Pack<float, 2> sum) {
        store(row, column, sum, work.totals[row].at[0], work.totals[row].at[1]);
      });
    sums.for_sums([&](int row, int column, Pack<float, 2> sum) {
      write(partial(split.index, row) + column, sum);
      if (column == 0) write(partial(split.index, row) + SIZE, work.totals[row]);
    });
    engine.sync();
    // The ticket publishes our sums, and acquires the others'.
    if (thread_number() == 0) work.ticket = ptx::increment_acquire_release(tickets + work_item_of(0)) + 1;
    engine.sync();
    merge(work.ticket == split.count - 1);
  }

  // A row with no live key has sums of zero, and gives `empty_row`: zero or NaN.
  template <int N> DEVICE void store(int row, int column, Pack<float, N> sum, float top, float total) const {
    if (A::HAS_SINKS) total += weight(sinks[row], top);
    const float scale = total == 0 ? A::empty_row() : __fdividef(1.f, total);
    Pack<T, N> mean;
#pragma unroll
    for (int i = 0; i < N; i++) mean.at[i] = cast<T>(sum.at[i] * scale);
    T* to = result + ((i64(split.request) * A::HEADS + head) * A::GROUP * tokens + first_row + row) * SIZE + column;
    write(Polled<T>{to}, mean);  // a polled store suits readers that wait for a signal too
  }

  DEVICE u32 work_item_of(int index) const { return work_item + (index - split.index) * A::HEADS * A::ROW_BLOCKS; }
  DEVICE float* partial(int index, int row) const {
    return partials + (work_item_of(index) * A::BLOCK_ROWS + row) * PARTIAL_PITCH;
  }

  // Each round of a merge takes a trip to L2, so a thread takes more columns where that saves one.
  static constexpr int WIDTH = A::ROWS * SIZE > 2 * COMPUTE_THREADS ? 4 : 2;
  static constexpr int AT_ONCE = A::MAX_SPLITS < A::FEW_SPLITS ? A::MAX_SPLITS : A::FEW_SPLITS;  // reads in flight

  // The last split merges them all. Where that is much work and they run in one wave, each takes a share instead.
  DEVICE void merge(bool is_last) {
    const auto& wave = *engine.instruction;
    const bool are_many = A::MAX_SPLITS > AT_ONCE && split.count > AT_ONCE;
    const bool share = (are_many || A::HAS_MANY_SUMS) && work_item_of(0) >= wave.first_work_item &&
                       work_item_of(split.count - 1) < wave.first_work_item + wave.sm_count;
    if (share && !is_last) {
      const auto have_all_left = [&] { return ptx::load_acquire(tickets + work_item_of(0)) >= split.count - 1; };
      if (thread_number() == 0) engine.await(have_all_left, DATA_TIMEOUT);
      engine.sync();
    }
    const int vectors = rows * SIZE / WIDTH, each = share ? ceil_div(vectors, split.count) : vectors;
    const int first = share ? split.index * each : 0;
    if (share || is_last) merge_vectors(first, min(first + each, vectors), are_many);
  }

  // Where splits are many, several lanes divide those of one vector. The order of its sum depends only on their count.
  DEVICE void merge_vectors(int first_vector, int end_vector, bool are_many) const {
    const int splits = split.count;
    const int shift = !are_many ? 0 : splits > 4 * AT_ONCE ? 3 : splits > 2 * AT_ONCE ? 2 : 1;
    const int teams = 32 >> shift, member = lane() >> 5 - shift;
#pragma unroll 1
    for (int start = first_vector + warp() * teams; start < end_vector; start += COMPUTE_WARPS * teams) {
      const int vector = start + lane() - member * teams, at = WIDTH * min(vector, end_vector - 1);
      const int row = at / SIZE, column = at % SIZE;
      float top = dead_score(), total = 0;
      Pack<float, WIDTH> sum{};
#pragma unroll 1
      for (int first = member * AT_ONCE; first < splits; first += AT_ONCE << shift) {
        Pack<float, WIDTH> sums[AT_ONCE] = {};
        Pack<float, 2> totals[AT_ONCE];
        float higher = top;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
          totals[i] = {dead_score(), 0};
          if (const float* from = partial(first + i, row); first + i < splits)
            sums[i] = read<WIDTH>(from + column), totals[i] = read<2>(from + SIZE);
        }
#pragma unroll
        for (const auto& other : totals) higher = fmaxf(higher, other.at[0]);
        const float fade = weight(top, higher);
        top = higher, total *= fade;
#pragma unroll
        for (float& each : sum.at) each *= fade;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
          const float factor = weight(totals[i].at[0], top);
          total = fmaf(totals[i].at[1], factor, total);
#pragma unroll
          for (int j = 0; j < WIDTH; j++) sum.at[j] = fmaf(sums[i].at[j], factor, sum.at[j]);
        }
      }
#pragma unroll 1
      for (int distance = teams; distance < 32; distance *= 2) {
        const auto added = [&](float own) { return own + __shfl_xor_sync(ALL_LANES, own, distance); };
        const float higher = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance)), fade = weight(top, higher);
        top = higher, total = added(total * fade);
#pragma unroll
        for (float& each : sum.at) each = added(each * fade);
      }
      if (member == 0 && vector < end_vector) store(row, column, sum, top, total);
    }
  }
};
