// Attention of up to 16 query rows over blocks of keys and values popped from the ring.
//
// A block takes three phases. The warps divide its keys for the scores, its rows for the softmax, and the head's
// columns for the values, so no sums need to meet at the end. ldmatrix takes an address for each row, which is used
// three ways: the eight keys of an mma come from eight pieces, free of bank conflicts; a new KV row is read from the
// arena in place of the stale one; and a dead key's value is read from a row of zeros, so that a NaN in it goes
// nowhere.
//
// Latent keys are a row of the first tile and one of the second, side by side. The first is then also the value.
#pragma once
#include "engine/compute.cuh"

template <class A> struct Attend {
  using T = typename A::Type;
  static constexpr int KEY_SIZE = A::KEY_BYTES / sizeof(T), VALUE_SIZE = A::VALUE_BYTES / sizeof(T);
  static constexpr int QUERY_SIZE = KEY_SIZE + A::IS_LATENT * VALUE_SIZE, SIZE = A::IS_LATENT ? KEY_SIZE : VALUE_SIZE;
  static constexpr int BLOCK_KEYS = PIECES * A::PIECE_KEYS;
  static constexpr bool KEEPS_QUERIES = QUERY_SIZE <= 256;         // in registers
  static constexpr int HALVES = ceil_div(A::ROWS, 8);              // of an mma's 16 rows
  static constexpr int BANDS = ceil_div(SIZE, 8 * COMPUTE_WARPS);  // of eight columns, for each warp
  static constexpr int PARTIAL_PITCH = SIZE + 4;                   // a row's sums, its greatest score, its total weight
  static_assert(A::ROWS <= 16 && KEY_SIZE % 16 == 0 && VALUE_SIZE % 16 == 0 && A::PIECE_KEYS % 2 == 0 &&
                COMPUTE_WARPS == 8);

  // Column 8 * n + piece of a block is key n of that piece.
  struct Work {
    float scores[A::ROWS][BLOCK_KEYS + 8];
    T weights[A::ROWS][BLOCK_KEYS + 8];
    u32 value_rows[2][BLOCK_KEYS];  // one block's are written while the last one's are read
    T zeros[SIZE];
    float fades[16];            // of each row's earlier sums
    Pack<float, 2> totals[16];  // each row's greatest score, and its total weight
    alignas(16) int ticket;
  };
  static_assert(sizeof(Work) <= A::WORK_BYTES);

  // KV rows that this launch computes, in the arena.
  template <class Position> struct NewRows {
    const Position* positions;
    const T *keys, *values;
  };
  // The new rows of all requests, with their offsets in a paged cache. They are staged only if they are `needed`.
  struct SharedRows {
    bool needed;
    NewRows<i64> rows;
    const i64* page_starts;
    i64 pages, key_stride;
  };
  struct Mask {
    const typename A::Mask* entries;
    i64 strides[4];
  };

  Compute& engine;
  const T* query;
  const KvSplit& split;
  NewRows<int> new_rows;
  SharedRows shared;
  Work& work;
  T* result;
  float* partials;
  int* tickets;
  Mask mask;
  const float* sinks;
  const u32 tokens;  // a constant, or else a block of rows may have none

  const u32 work_item = engine.instruction->work_item(), head = work_item / A::ROW_BLOCKS % A::HEADS;
  const int first_row = work_item % A::ROW_BLOCKS * A::ROWS, rows = min(A::ROWS, int(A::GROUP* tokens) - first_row);
  const int live = split.live, end = split.end;
  const bool dense = !A::MASKED || split.dense;
  float sums[BANDS][4] = {};           // of the rows `lane_row`
  float tops[HALVES], totals[HALVES];  // of the rows `warp()` and eight further

  DEVICE static float lowest() { return __int_as_float(0xff800000); }
  DEVICE static float weight(float score, float top) {
    constexpr float LOG2_E = 1.44269504f;
    return ptx::exp2((score - (top == lowest() ? 0.f : top)) * LOG2_E);  // zero for a dead key, even among dead keys
  }
  // Whether a key of the split's blocks is between its request's first live key and its last.
  DEVICE bool in_span(int key) const { return key < end && (!A::IN_ONE_PAGE || key >= live); }
  DEVICE static int lane_row(int half) { return 8 * half + lane() / 4; }

  // The large operand of an mma. Shared memory's speed is the limit here, so rows that do not exist are not read.
  DEVICE static int operand_row() { return lane() % (8 * HALVES); }
  DEVICE static int operand_column() { return lane() / (8 * HALVES) % 2 * 8; }
  DEVICE static uint4 load_rows(u32 address) {
    if (HALVES == 2) return ptx::load_matrices_4(address);
    const uint2 low = ptx::load_matrices_2(address);
    return {low.x, 0, low.y, 0};
  }

  struct Queries {
    u32 address;
    uint4 kept[KEEPS_QUERIES ? QUERY_SIZE / 16 : 1];

    DEVICE Queries(const T* row) : address(ptx::shared_address(row)) {
#pragma unroll
      for (int i = 0; i < KEEPS_QUERIES * QUERY_SIZE / 16; i++) kept[i] = load_rows(address + 32 * i);
    }
    DEVICE uint4 operator[](int i) const { return KEEPS_QUERIES ? kept[i] : load_rows(address + 32 * i); }
  };

  DEVICE void run() {
    if (split.index >= split.count) return;
    const Queries queries(query + min(operand_row(), A::ROWS - 1) * A::QUERY_PITCH + operand_column());
#pragma unroll
    for (int first = 0; first < SIZE; first += COMPUTE_THREADS)
      if (first + threadIdx.x < SIZE) work.zeros[first + threadIdx.x] = {};
#pragma unroll
    for (int half = 0; half < HALVES; half++) tops[half] = lowest(), totals[half] = 0;

#pragma unroll 1
    for (int first = split.first, side = 0; first < end; first += BLOCK_KEYS, side ^= 1) {
      const u32 key_tile = engine.pop_tile(), value_tile = engine.pop_tile();
      score(queries, first, engine.slot(key_tile), engine.slot(value_tile), work.value_rows[side]);
      engine.sync();
      weigh();
      engine.sync();
      add_values(work.value_rows[side]);
      engine.free_tiles(key_tile, value_tile);
    }
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      const float total = fold_lanes<32>(totals[half], [](float a, float b) { return a + b; });
      if (lane() == 0) work.totals[8 * half + warp()] = {tops[half], total};
    }
    engine.sync();
    if (A::MAX_SPLITS == 1 || split.count == 1) finish();
    else merge(leave_partials());
  }

  struct Row {
    u32 key, value;  // addresses in shared memory

    template <class Position> DEVICE static Row among(const NewRows<Position>& rows, int number) {
      return {ptx::shared_address(rows.keys + number * KEY_SIZE),
              ptx::shared_address(rows.values + number * VALUE_SIZE)};
    }
  };

  // Where a key's row is: in the tiles, unless this launch replaces it.
  DEVICE Row row_of(int key, Row row) const {
    if (A::SHARED_ROWS && shared.needed && key < end) {
      const i64 page_start = shared.page_starts[split.request * shared.pages + u32(key) / A::PAGE_KEYS];
      const i64 offset = page_start + u32(key) % A::PAGE_KEYS * shared.key_stride;
#pragma unroll 1
      for (int number = 0; number < A::SHARED_ROWS; number++)
        if (offset == shared.rows.positions[number]) row = Row::among(shared.rows, number);
    }
#pragma unroll
    for (int token = 0; token < A::NEW_ROWS; token++)
      if (key == new_rows.positions[token]) row = Row::among(new_rows, token);
    return row;
  }

  // Whether a row attends to a key; a mask that is not boolean is also added to the score.
  DEVICE bool is_live(int row, int key, float& score) const {
    if (row >= rows || !in_span(key)) return false;
    const int query_head = head * A::GROUP + (first_row + row) / tokens, token = (first_row + row) % tokens;
    const auto entry = mask.entries[split.request * mask.strides[0] + query_head * mask.strides[1] +
                                    token * mask.strides[2] + key * mask.strides[3]];
    if constexpr (same_type<typename A::Mask, bool>) return entry;
    else return score = A::masked_score(score + cast<float>(entry)), cast<float>(entry) != lowest();
  }

  // Whether any row attends to a piece's key, given what each lane knows of its two keys.
  DEVICE static bool is_wanted(const bool (&wanted)[2], int piece) {
    const u32 even = __ballot_sync(ALL_LANES, wanted[0]), odd = __ballot_sync(ALL_LANES, wanted[1]);
    return (piece % 2 ? odd : even) & 0x11111111u << piece / 2;
  }

  DEVICE void score(const Queries& queries, int first, u32 key_rows, u32 value_rows, u32* wanted_values) {
    const int piece = lane() % PIECES;
#pragma unroll
    for (int round = 0; round < ceil_div(A::PIECE_KEYS, COMPUTE_WARPS); round++) {
      const int n = round * COMPUTE_WARPS + warp();
      if (A::PIECE_KEYS % COMPUTE_WARPS && n >= A::PIECE_KEYS) break;
      const int key = first + piece * A::PIECE_KEYS + n, place = piece * PITCH_BYTES, side = lane() / 8 % 2 * 16;
      const Row source = row_of(key, {key_rows + place + n * A::KEY_BYTES, value_rows + place + n * A::VALUE_BYTES});
      float dots[2][4] = {};
#pragma unroll
      for (int i = 0; i < QUERY_SIZE / 16; i++) {
        const u32 part = 16 * i < KEY_SIZE ? source.key + 32 * i : source.value + 32 * i - A::KEY_BYTES;
        ptx::mma<T>(dots[i % 2], queries[i], ptx::load_matrices_2(part + side));
      }

      const auto lane_key = [&](int i) { return first + (lane() % 4 * 2 + i) * A::PIECE_KEYS + n; };
      Pack<float, 2> scores[HALVES];
#pragma unroll
      for (int i = 0; i < 2 * HALVES; i++) {
        const float dot = dots[0][i] + dots[1][i];
        scores[i / 2].at[i % 2] = in_span(lane_key(i % 2)) ? A::score(dot) : lowest();
      }
      bool is_used = in_span(key);
      if (!dense) {
        bool wanted[2] = {};  // by any of this lane's rows
#pragma unroll
        for (int i = 0; i < 2 * HALVES; i++) {
          float& score = scores[i / 2].at[i % 2];
          if (is_live(lane_row(i / 2), lane_key(i % 2), score)) wanted[i % 2] = true;
          else score = lowest();
        }
        is_used = is_wanted(wanted, piece);
      }
#pragma unroll
      for (int half = 0; half < HALVES; half++)
        if (lane_row(half) < A::ROWS) write(&work.scores[lane_row(half)][8 * n + lane() % 4 * 2], scores[half]);
      const u32 value = A::IS_LATENT ? source.key : source.value;
      if (lane() < PIECES) wanted_values[8 * n + piece] = is_used ? value : ptx::shared_address(work.zeros);
    }
  }

  // One step of the online softmax.
  DEVICE void weigh() {
    constexpr int EACH = BLOCK_KEYS > 64 ? 4 : 2;
    const bool exists = EACH * lane() < BLOCK_KEYS;
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      const int row = 8 * half + warp();
      if (row >= A::ROWS) break;
      const Pack<float, EACH> scores = read<EACH>(&work.scores[row][exists ? EACH * lane() : 0]);
      float top = tops[half];
#pragma unroll
      for (float score : scores.at) top = fmaxf(top, score);
      top = warp_maximum(top);
      const float fade = weight(tops[half], top);
      tops[half] = top;
      totals[half] *= fade;
      if (lane() == 0) work.fades[row] = fade;
      if (!exists) continue;
      Pack<u32, EACH / 2> weights;
#pragma unroll
      for (int i = 0; i < EACH; i += 2) {
        const float low = weight(scores.at[i], top), high = weight(scores.at[i + 1], top);
        totals[half] += low + high;
        weights.at[i / 2] = ptx::narrow_pair<T>(low, high);
      }
      write(reinterpret_cast<u32*>(&work.weights[row][EACH * lane()]), weights);
    }
  }

  // A warp reduces integers in one instruction. Floats order like integers once the negative ones' bits are flipped.
  DEVICE static float warp_maximum(float value) {
    const auto ordered = [](int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
    return __int_as_float(ordered(__reduce_max_sync(ALL_LANES, ordered(__float_as_int(value)))));
  }

  DEVICE void add_values(const u32* value_rows) {
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      const float fade = work.fades[min(lane_row(half), A::ROWS - 1)];
#pragma unroll
      for (auto& band : sums) band[2 * half] *= fade, band[2 * half + 1] *= fade;
    }
    const u32 weights = ptx::shared_address(&work.weights[min(operand_row(), A::ROWS - 1)][operand_column()]);
    u32 lane_values[BLOCK_KEYS / 16];
#pragma unroll
    for (int i = 0; i < BLOCK_KEYS / 16; i++) lane_values[i] = value_rows[16 * i + lane() % 16];
#pragma unroll
    for (int i = 0; i < BLOCK_KEYS / 16; i++) {
      const uint4 a = load_rows(weights + 32 * i);
#pragma unroll
      for (int band = 0; band < BANDS; band++)
        if (SIZE % (8 * COMPUTE_WARPS) == 0 || band_column(band) < SIZE)
          ptx::mma<T>(sums[band], a, ptx::load_matrices_2_transposed(lane_values[i] + band_column(band) * sizeof(T)));
    }
  }

  DEVICE static int band_column(int band) { return 8 * (band * COMPUTE_WARPS + warp()); }

  template <class Visit> DEVICE void for_lane_sums(Visit visit) const {
#pragma unroll
    for (int half = 0; half < HALVES; half++)
#pragma unroll
      for (int band = 0; band < BANDS; band++)
        if (lane_row(half) < rows && band_column(band) < SIZE)
          visit(lane_row(half), band_column(band) + lane() % 4 * 2,
                Pack<float, 2>{sums[band][2 * half], sums[band][2 * half + 1]});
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

  DEVICE void finish() const {
    for_lane_sums([&](int row, int column, Pack<float, 2> sum) {
      store(row, column, sum, work.totals[row].at[0], work.totals[row].at[1]);
    });
  }

  DEVICE u32 work_item_of(int index) const { return work_item + (index - split.index) * A::HEADS * A::ROW_BLOCKS; }
  DEVICE float* partial(int index, int row) const {
    return partials + (work_item_of(index) * A::ROWS + row) * PARTIAL_PITCH;
  }

  // Stores this KV split's sums and takes a ticket. Gives true for the split that does so last.
  DEVICE bool leave_partials() {
    for_lane_sums([&](int row, int column, Pack<float, 2> sum) {
      write(partial(split.index, row) + column, sum);
      if (column == 0) write(partial(split.index, row) + SIZE, work.totals[row]);
    });
    engine.sync();
    if (threadIdx.x == 0)
      work.ticket = ptx::increment_acquire_release(tickets + work_item_of(0)) +
                    1;  // publishes our sums, and acquires the others'
    engine.sync();
    return work.ticket == split.count - 1;
  }

  // Each round of a merge takes a trip to L2, so a thread takes more columns where that saves one.
  static constexpr int WIDTH = A::ROWS * SIZE > 2 * COMPUTE_THREADS ? 4 : 2;
  static constexpr int AT_ONCE = A::MAX_SPLITS < A::FEW_SPLITS ? A::MAX_SPLITS : A::FEW_SPLITS;  // reads in flight

  // The last of a few splits merges them. Many wait for each other and take a share each, if they run in one wave.
  DEVICE void merge(bool is_last) {
    const auto& wave = *engine.instruction;
    const bool are_many = A::MAX_SPLITS > AT_ONCE && split.count > AT_ONCE;
    const bool share = are_many && work_item_of(0) >= wave.first_work_item &&
                       work_item_of(split.count - 1) < wave.first_work_item + wave.sm_count;
    if (share && !is_last) {
      const auto have_all_left = [&] { return ptx::load_acquire(tickets + work_item_of(0)) >= split.count - 1; };
      if (threadIdx.x == 0) engine.await(have_all_left, DATA_TIMEOUT);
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
      float top = lowest(), total = 0;
      Pack<float, WIDTH> sum{};
#pragma unroll 1
      for (int first = member * AT_ONCE; first < splits; first += AT_ONCE << shift) {
        Pack<float, WIDTH> sums[AT_ONCE] = {};
        Pack<float, 2> totals[AT_ONCE];
        float higher = top;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
          totals[i] = {lowest(), 0};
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
