"""A decoder sharded by PyTorch's tensor parallelism: over NCCL on GPUs, or else over gloo on the simulator.

torchrun --nproc-per-node 2 examples/9_tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = dist.init_device_mesh(device, (dist.get_world_size(),))

torch.manual_seed(0)  # every rank makes the same weights
config = LlamaConfig(hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=8, vocab_size=256)
model = LlamaForCausalLM(config).to(device).eval()
ids = torch.tensor([[5, 17, 200, 3]], device=device)

with torch.no_grad():
    unsharded = model(ids).logits[:, -1:]

    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)

    cache = StaticCache(config=config, max_cache_len=64)
    model(ids[:, :-1], past_key_values=cache)  # the prompt gives the cache this rank's number of heads
    step = torch.compile(model, backend="vdcores", options={"target": "tiny"} if device == "cpu" else {})
    logits = step(ids[:, -1:].clone(), past_key_values=cache).logits

torch.testing.assert_close(logits, unsharded, rtol=1e-3, atol=1e-3)
print(f"rank {dist.get_rank()} of {dist.get_world_size()} matches the unsharded model")
dist.destroy_process_group()
