"""The cost model's estimate for one step of a Llama-3.1-70B shape on eight H100s. It needs no GPU and no weights."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import vdc_compiler
from vdc_compiler.cli.models import Shape, build
from vdc_compiler.cli.static_step import forward
from vdc_compiler.cli.workloads import meta_step
from vdc_compiler.ir.target import TARGETS

SHAPE = Shape("llama", 8192, 28672, 80, 64, 8, 128, 128256, False)
RANKS, CAPACITY = 8, 1024
COLLECTIVE_US = 5, 10, 20  # guesses, because the cost model does not cover collectives

dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
mesh = dist.init_device_mesh("cpu", (RANKS,))
model = build(SHAPE.config(), torch.bfloat16, "meta")
plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
for layer in model.model.layers:
    parallelize_module(layer, mesh, plan)
parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))

step = meta_step(model, batch=1, capacity=CAPACITY)
facts = vdc_compiler.explain(forward, *step.arguments, options={"fallback": "error"}).to_dict()
dist.destroy_process_group()

collectives, floor_us = len(facts["collectives"]), facts["bytes_loaded"] / TARGETS["h100"].memory_bytes_per_us
print(
    f"each rank: {facts['launches']} launches, {collectives} collectives, {facts['bytes_loaded'] / 1e9:.2f} GB loaded"
)
print(f"those bytes at the memory's speed: {floor_us / 1e3:.2f} ms")
print(f"the launches, modelled: {facts['predicted_us'] / 1e3:.2f} ms")
for each_us in COLLECTIVE_US:
    print(f"with {each_us} us for each collective: {(facts['predicted_us'] + collectives * each_us) / 1e3:.2f} ms")
