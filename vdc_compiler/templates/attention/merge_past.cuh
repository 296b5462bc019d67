// Merges a prompt's attention to itself with its attention to the past, by the logs of their total weights.
#include "engine/pack.cuh"

// Each result is `[token, head, :]`, and its logs are `[head, token]`. For the past, only the KV heads count as heads,
// and the query heads of each count as further tokens.
struct Merge {
  void *own, *past;
  const float *own_logs, *past_logs;
  u32 tokens, kv_heads, group, size;
};

template <class T> DEVICE void merge(const Merge& m) {
  const u32 at = 8 * (blockIdx.x * blockDim.x + threadIdx.x), heads = m.kv_heads * m.group;
  const u32 token = at / m.size / heads, head = at / m.size % heads;
  if (token >= m.tokens) return;
  const u32 past_token = token * m.group + head % m.group, kv_head = head / m.group;
  auto own = read<8>(static_cast<T*>(m.own) + at);
  const auto past = read<8>(static_cast<T*>(m.past) + (past_token * m.kv_heads + kv_head) * m.size + at % m.size);
  const float lead = m.own_logs[head * m.tokens + token] - m.past_logs[kv_head * m.tokens * m.group + past_token];
  const float own_share = 1 / (1 + expf(-lead)), past_share = 1 / (1 + expf(lead));
#pragma unroll
  for (int i = 0; i < 8; i++)
    own.at[i] = cast<T>(own_share * cast<float>(own.at[i]) + past_share * cast<float>(past.at[i]));
  write(static_cast<T*>(m.own) + at, own);
}

extern "C" __global__ void merge_past(const __grid_constant__ Merge m) {
  if constexpr (IS_BFLOAT16) merge<bf16>(m);
  else merge<f16>(m);
}
