"""A model under a budget for the GPU's memory. The weights that exceed it stream from the host, in the same launch."""

import torch
from torch import nn

import vdc_compiler

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(12))).requires_grad_(False)  # 3.2 MB, on the CPU
x = torch.randn(1, 256)
expected = model(x)

print("on the host:", *vdc_compiler.offload(model, budget=2e6, device=device))
options = {} if device == "cuda" else {"target": "tiny"}
print(vdc_compiler.explain(model, x.to(device), options=options))
torch.testing.assert_close(torch.compile(model, backend="vdcores", options=options)(x.to(device)).cpu(), expected)
