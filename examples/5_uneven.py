"""Requests of very different lengths. The device reads them from the mask, and gives the long one most of the SMs."""

import torch
from torch.nn.functional import scaled_dot_product_attention

device = "cuda" if torch.cuda.is_available() else "cpu"
query = torch.randn(4, 8, 1, 64, dtype=torch.bfloat16, device=device)
keys, values = torch.randn(2, 4, 2, 8192, 64, dtype=torch.bfloat16, device=device)


def attend(query, keys, values, lengths):
    live = torch.arange(keys.shape[2], device=device) < lengths[:, None, None, None]
    return scaled_dot_product_attention(query, keys, values, live, enable_gqa=True)


compiled = torch.compile(attend, backend="vdcores", options={"fallback": "error"})
for lengths in torch.tensor([[8000, 100, 30, 250], [40, 4000, 4000, 9]], device=device):  # one kernel serves both
    inputs = query, keys, values, lengths.clone()
    torch.testing.assert_close(compiled(*inputs), attend(*inputs), rtol=0.02, atol=0.02)
    print("matches eager at lengths", lengths.tolist())
