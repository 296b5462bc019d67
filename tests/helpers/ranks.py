"""What each rank runs for `test_distributed.py`: `torchrun ranks.py FOLDER DEVICE`.

A case only records what happened. An assertion that failed on one rank would leave the other in a collective.
"""

import gc
import io
import logging
import os
import pickle
import runpy
import sys
import traceback
from contextlib import contextmanager, nullcontext, redirect_stdout
from copy import deepcopy
from datetime import timedelta
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
from support import compiled, decoder, without_slow_ops
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_leaves
from transformers.distributed import DistributedConfig
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES
from tuning import tune_process

import vdc_compiler
from vdc_compiler.cli.gate import judge
from vdc_compiler.cli.models import Shape
from vdc_compiler.cpython import on_a_roomy_stack
from vdc_compiler.runtime.launcher import Variant

SHAPE = Shape("llama", 64, 96, 1, 4, 2, 16, 128, False, {"attention_bias": True, "mlp_bias": True})
STYLES = dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], "colwise")
STYLES |= dict.fromkeys(["o_proj", "down_proj"], "rowwise")

ops = torch.ops._c10d_functional


@contextmanager
def recording():
    """Launches, starts and waits, in the order in which the host issues them."""
    events = []
    names = {ops.all_reduce: "reduce", ops.all_gather_into_tensor: "gather", ops.wait_tensor: "wait"}

    def watch(owner, method, event):
        function = getattr(owner, method)

        def noted(self, /, *args, **kwargs):
            if name := event or names.get(self.overloadpacket):
                events.append(name)
            return function(self, *args, **kwargs)

        return patch.object(owner, method, torch.compiler.disable(noted))

    with (
        watch(Variant, "launch", "launch"),
        watch(Variant, "simulate", "launch"),
        watch(torch._ops.OpOverload, "__call__", None),
        watch(dist.ProcessGroup, "allreduce", "eager-reduce"),
        watch(dist.Work, "wait", "eager-wait"),
    ):
        yield events


def replayed(function):
    """The function, from a CUDA graph. Its kernels must have been loaded."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog queries events meanwhile
        result = function()
    return lambda: graph.replay() or result


# Decoders


class Reduce(torch.nn.Module):
    def forward(self, x):
        return reduce(x)


def by_pytorch(model, mesh, folder):
    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    names = (name for name, _ in model.named_modules())
    plan = {name: styles[style]() for name in names if (style := STYLES.get(name.rpartition(".")[2]))}
    model = parallelize_module(deepcopy(model), mesh, plan)
    if mesh.size() == 1:  # DTensor leaves out a sum over one rank
        for name in (name for name, style in plan.items() if isinstance(style, RowwiseParallel)):
            model.set_submodule(name, torch.nn.Sequential(model.get_submodule(name), Reduce()))
    return model


def by_transformers(model, mesh, folder):
    if mesh.size() > 1:
        model.save_pretrained(folder)  # only the first rank writes
        dist.barrier()
        sharding = DistributedConfig(tp_size=mesh.size())
        return type(model).from_pretrained(folder, dtype=model.dtype, distributed_config=sharding)
    model = deepcopy(model)  # `from_pretrained` does not shard for one rank, but its styles do
    for name, module in model.named_modules():
        if style := STYLES.get(name.rpartition(".")[2]):
            for parameter in ("weight", "bias"):
                ALL_PARALLEL_STYLES[style].shard_param(module, parameter, mesh)
            ALL_PARALLEL_STYLES[style].install_forward(module, mesh)
    return model


def steps(shard, mesh, folder, graphed=False):
    device = mesh.device_type
    model = decoder(SHAPE, device)
    ids = torch.randint(SHAPE.vocab_size, (2, 10 if device == "cpu" else 16)).to(device)

    def run(model, step, graphed=False):
        cache, token = transformers.StaticCache(config=model.config, max_cache_len=32), ids[:, :1].clone()
        model(ids[:, :8], past_key_values=cache)

        def call():
            return step(token, past_key_values=cache).logits

        logits = []
        for number, new in enumerate(ids[:, 8:].split(1, dim=1)):
            token.copy_(new)
            call = replayed(call) if graphed and number == 2 else call
            with recording() if number else nullcontext() as events:  # the first step traces
                logits.append(call().clone())
        return torch.stack(logits), events

    sharded, precise = shard(model, mesh, folder), deepcopy(model).double()
    ours, events = run(sharded, compiled(sharded, device), graphed)
    verdict = judge(ours, run(model, model)[0], run(precise, precise)[0])
    return {"verdicts": [verdict], "events": events, "layers": SHAPE.num_hidden_layers}


def decoding(shard, mesh, folder):
    device = mesh.device_type
    model = decoder(SHAPE, device, torch.float32)
    options = {"fallback": "error"} | ({"target": "tiny"} if device == "cpu" else {})
    config = transformers.CompileConfig(backend="vdcores", mode=None, options=options)
    prompt, tokens = torch.tensor([[5, 17, 100, 3]], device=device), 4 if device == "cpu" else 12
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
    sharded = shard(model, mesh, folder)
    ours = sharded.generate(prompt, **settings, custom_generate=vdc_compiler.decode, compile_config=config)
    return {"ours": ours.tolist(), "unsharded": model.generate(prompt, **settings).tolist()}


# Programs, of activations that differ between ranks and two weights


def reduce(x):
    return functional.all_reduce(x, "sum", dist.group.WORLD)


def gather(x):
    return ops.wait_tensor(ops.all_gather_into_tensor(x, dist.get_world_size(), dist.group.WORLD.group_name))


def independent_matmul(x, a, b):
    return reduce(x @ a.T) + x @ b.T


def matmul_after_the_first_user(x, a, b):
    return reduce(x @ a.T).relu() @ a.T + x @ b.T


def independent_attention(x, a, b):
    total = reduce(x @ a.T)
    return total + torch.nn.functional.scaled_dot_product_attention(x[None, None], a[None, None], b[None, None])[0, 0]


def matmul_before(x, a, b):
    other = x @ b.T
    return reduce(x @ a.T) + other


def light_work_only(x, a, b):
    return reduce(x @ a.T) + x.sin() + x[:, :1] @ b[:1]


def two_halves(x, a, b):
    first, second = reduce(x[:2] @ a.T), reduce(x[2:] @ a.T)
    return reduce(first @ b.T), reduce(second @ b.T)


def two_gathers(x, a, b):
    first, second = gather(x), gather(a)
    return first @ b.T, second @ b.T


def input_overwritten(x, a, b):
    everyones = gather(x)
    x.copy_(x @ a.T)
    return everyones


def read_beside_the_wait(x, a, b):
    total = ops.all_reduce(x @ a.T, "sum", dist.group.WORLD.group_name)
    other = x @ b.T
    ops.wait_tensor(total)
    return total + other


def in_place(x, a, b):
    total = x @ a.T
    dist.all_reduce(total)
    return total


def with_a_handle(x, a, b):
    total = x @ a.T
    work = dist.all_reduce(total, async_op=True)
    other = x @ b.T
    work.wait()
    return total + other


def beside_a_fallback(x, a, b):
    return reduce(x @ a.T) + a.median()


def program(function, mesh, folder, graphed=False, **options):
    device = mesh.device_type
    torch.manual_seed(dist.get_rank())
    inputs = [torch.randn(rows, 64).div(4).bfloat16().to(device) for rows in (4, 64, 64)]
    ours = compiled(function, device, **options)

    def results(function, inputs):
        return [tensor.clone() for tensor in tree_leaves([function(*inputs), inputs])]

    results(ours, deepcopy(inputs))
    with recording() as events:
        found = results(ours, deepcopy(inputs))
    if graphed:
        zeros = list(map(torch.zeros_like, inputs))
        replay = replayed(lambda: results(ours, zeros))
        torch._foreach_copy_(zeros, inputs)
        found = replay()
    eager, reference = results(function, deepcopy(inputs)), results(function, [x.double() for x in inputs])
    return {"verdicts": list(map(judge, found, eager, reference)), "events": events}


def explained(mesh, folder):
    inputs = (torch.ones(rows, 64, device=mesh.device_type) for rows in (4, 64, 64))
    report = vdc_compiler.explain(beside_a_fallback, *inputs)
    return {"facts": report.to_dict(), "text": str(report)}


def quantized(mesh, folder):
    def layers(x, a, b):
        return reduce(x @ a.to(x.dtype).T) @ b.to(x.dtype).T

    x = torch.empty(1, 1024, dtype=torch.bfloat16, device="meta")
    weights = [torch.empty(1024, 1024, dtype=torch.int8, device="meta") for _ in range(2)]
    return {
        "facts": vdc_compiler.explain(layers, x, *weights).to_dict(),
        "bytes": sum(weight.nbytes for weight in weights),
    }


SHARDINGS = {"pytorch": by_pytorch, "transformers": by_transformers}
PROGRAMS = (
    *(independent_matmul, matmul_after_the_first_user, independent_attention, matmul_before, light_work_only),
    *(two_halves, two_gathers, input_overwritten, read_beside_the_wait, in_place, with_a_handle),
)


def cases(device):
    found = {f"steps by {name}": partial(steps, shard) for name, shard in SHARDINGS.items()}
    found |= {function.__name__: partial(program, function) for function in PROGRAMS}
    found |= {
        f"fallback {runner}": partial(program, beside_a_fallback, fallback=runner) for runner in ("aten", "inductor")
    }
    found |= {"explain": explained, "quantized": quantized}
    found |= {f"decode by {name}": partial(decoding, shard) for name, shard in SHARDINGS.items()}
    if device == "cuda":  # last, because a capture that fails can spoil what follows
        found |= {"graphed program": partial(program, independent_matmul, graphed=True)}
        found |= {f"graphed steps by {name}": partial(steps, shard, graphed=True) for name, shard in SHARDINGS.items()}
    return found


def example():
    try:
        with redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(Path(__file__).parents[2] / "examples" / "9_tensor_parallel.py"))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return {"printed": printed.getvalue()}


def main(folder, device):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    logging.getLogger("vdc_compiler").addHandler(log := BufferingHandler(sys.maxsize))

    def record(name, case):
        torch._dynamo.reset(), torch.manual_seed(0), log.flush()
        try:
            outcome = case() | {"warnings": without_slow_ops(log.buffer)}
        except Exception:
            outcome = {"error": traceback.format_exc()}
        (folder / f"{name}.{rank}").write_bytes(pickle.dumps(outcome))

    tune_process()
    record("example", example)  # it has a process group of its own
    torch.set_grad_enabled(False)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=120),
    )
    mesh = dist.init_device_mesh(device, (size,))
    for name, case in cases(device).items():
        record(name, partial(case, mesh, folder / name))
    gc.collect()  # NCCL does not let go of a group while a CUDA graph refers to it
    dist.destroy_process_group()


if __name__ == "__main__":
    on_a_roomy_stack(main, Path(sys.argv[1]), sys.argv[2])
