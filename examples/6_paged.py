"""A paged cache. The gather through the block table copies nothing: the load engine fetches rows where they lie."""

import torch
from torch.nn.functional import scaled_dot_product_attention

PAGE, HEADS, SIZE = 16, 2, 64

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_default_dtype(torch.bfloat16)
keys, values = (torch.randn(100, PAGE, HEADS, SIZE) for _ in range(2))
table, lengths = torch.randperm(100)[:60].view(3, 20), torch.tensor([300, 17, 64])


def step(query, key, value, keys, values):
    page, row = table.gather(1, lengths[:, None] // PAGE)[:, 0], lengths % PAGE
    keys[page, row], values[page, row] = key, value
    keys, values = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (keys, values))
    live = torch.arange(keys.shape[2], device=keys.device) <= lengths[:, None, None, None]
    return scaled_dot_product_attention(query, keys, values, live, enable_gqa=True)


new = torch.randn(3, 4 * HEADS, 1, SIZE), torch.randn(3, HEADS, SIZE), torch.randn(3, HEADS, SIZE)
expected = step(*new, keys.clone(), values.clone())
result = torch.compile(step, backend="vdcores", options={"fallback": "error"})(*new, keys, values)
torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02)
print("matches eager")
