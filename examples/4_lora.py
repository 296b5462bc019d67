"""An adapter for each request, in the same launch as its layer. No adapter's weights are ever gathered."""

import torch

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_default_dtype(torch.bfloat16)
base = torch.nn.Linear(1024, 1024, bias=False).requires_grad_(False)
down, up = torch.randn(8, 1024, 16) / 32, torch.randn(8, 16, 1024) / 4  # eight adapters of rank 16


def adapted(x, ids):
    return base(x) + torch.bmm(torch.bmm(x, down[ids]), up[ids])


compiled = torch.compile(adapted, backend="vdcores", options={"fallback": "error"})
x = torch.randn(4, 1, 1024)
for ids in ([0, 1, 2, 3], [7, 7, 0, 5]):  # one kernel serves both
    torch.testing.assert_close(compiled(x, torch.tensor(ids)), adapted(x, torch.tensor(ids)), rtol=0.02, atol=0.05)
    print("matches eager with adapters", ids)
