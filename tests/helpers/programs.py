"""Random programs, budgets and interleavings, against eager. Run this file for a long search: `--help` says how.

All values are -1, 0 or 1 before each sum, so every order of summing is exact, and results must be equal bit for bit.
"""

import argparse
import logging
import multiprocessing
import os
import threading
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from math import prod
from unittest.mock import patch

import torch
from hypothesis import HealthCheck, Phase, given, reject, seed, settings
from hypothesis import strategies as st
from stress import stressed
from support import gpu_of
from tqdm import tqdm
from tuning import tune_process

from vdc_compiler import CompileError
from vdc_compiler.frontend.patterns import experts
from vdc_compiler.runtime import launcher
from vdc_compiler.runtime.faults import raise_pending_fault
from vdc_compiler.runtime.pools import in_pool

SMALL = st.sampled_from([1, 2, 3, 5, 7, 8, 9, 16, 17, 33])
EDGES = st.sampled_from([8, 15, 16, 24, 31, 32, 65, 72, 255, 256, 264, 520, 1016, 1024, 1032, 2049, 2056])
ROWS = st.sampled_from([3, 5, 6, 11, 13, 19, 37])  # none ends its range, so some rows are dead
MAX_ELEMENTS = 150_000
SEARCH = 25  # programs from one seed


def fold(x):
    """Brings whole numbers back to -1, 0 or 1."""
    return (x.float() % 3 - 1).to(x.dtype)


SCOPE = {"torch": torch, "fold": fold, "F": torch.nn.functional}


@dataclass
class Program:
    source: str
    inputs: list  # the source code that makes each
    options: dict
    interleaving: int
    rows: int | None  # Every input's axis of this length may vary.

    def __repr__(self):
        settings = f"{self.options}, interleaving {self.interleaving}, rows {self.rows}"
        return "\n".join(["", self.source, *self.inputs, settings])

    def arguments(self, device):
        tensors = [make(text, number, device) for number, text in enumerate(self.inputs)]
        for x in tensors:
            torch._dynamo.maybe_mark_dynamic(x, [axis for axis, extent in enumerate(x.shape) if extent == self.rows])
        return tensors


def make(text, number, device):
    generator = torch.Generator().manual_seed(number)
    makers = {
        "values": lambda dtype, *shape: torch.randint(-1, 2, shape, generator=generator).to(device, dtype),
        "indices": lambda below, *shape: torch.randint(below, shape, generator=generator).to(device),
        "pooled": lambda x: in_pool(x, "host", x.device),
        "distinct": lambda below, count: torch.randperm(below, generator=generator)[:count].to(device),
    }
    return eval(text, SCOPE | makers)


class Writer:
    """Writes a random program. It runs each line as it goes, and so knows every shape."""

    def __init__(self, draw):
        self.draw, self.lines, self.inputs, self.names, self.scope = draw, [], [], [], dict(SCOPE)
        self.gpu = self.pick("h100", "h100", "a100", "h200")
        self.gemvs = self.gpu == "h200"  # A gemv needs one row, a half type and a large depth.
        self.dtype = self.pick(*[torch.float32] * (not self.gemvs), torch.bfloat16, torch.float16)

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def below(self, limit):
        return self.draw(st.integers(0, limit - 1))

    def given(self, text):
        name = f"in{len(self.inputs)}"
        self.scope[name] = make(text, len(self.inputs), "cpu")
        self.inputs.append(text)
        return name

    def values(self, *shape):
        layouts = [f"values({self.dtype}, *{shape})"] * 3
        layouts += [
            f"values({self.dtype}, {prod(shape) + 8})[{start}:][:{prod(shape)}].view({shape})" for start in (3, 8)
        ]
        layouts += [f"values({self.dtype}, *{shape[::-1]}).permute({tuple(reversed(range(len(shape))))})"]
        return self.given(self.pick("{}", "{}", "pooled({})").format(self.pick(*layouts)))

    def weight(self, columns, depth):
        """A new input or an earlier value, to serve as a weight. Later lines may read and write it."""
        earlier = [name for name in self.names if self.scope[name].shape == (columns, depth)]
        self.names.insert(0, self.pick(None, *earlier) or self.values(columns, depth))
        return self.names[0]

    def matrices(self, *shape, index="..."):
        """A new weight, perhaps in bytes or nibbles with a scale for each group.

        Round its sums before folding them: digits can leave a millionth in place of zero, which would fold to 2.
        """
        *outer, depth = shape
        group = self.pick(None, *(size for size in (16, 32, 128) if depth % size == 0))
        if not group:
            return f"{self.values(*shape)}[{index}]"
        codes = f"{self.given(f'values({self.pick(torch.int8, torch.float8_e4m3fn)}, *{shape})')}[{index}].float()"
        if self.pick(True, False):
            packed = self.given(f"(values(torch.int8, *{(*outer, depth // 2)}) + 1).byte() * 15 + 2")
            codes = f"(torch.stack([{packed}[{index}] & 15, {packed}[{index}] >> 4], -1).flatten(-2).float() - 1)"
        scales = f"{self.values(*outer, depth // group, 1)}[{index}]"
        return f"({codes}.unflatten(-1, (-1, {group})) * {scales}).flatten(-2).to({self.dtype})"

    def like(self, x):
        """An earlier value or a new input that broadcasts to `x`."""
        shape = tuple(self.scope[x].shape)
        earlier = [name for name in self.names if self.scope[name].shape == shape]
        if self.pick(True, False):
            return self.pick(*earlier)
        self.names.append(self.values(*(self.pick(extent, extent, 1) for extent in shape)))
        return self.names[-1]

    def write(self, text):
        name = f"v{len(self.lines)}"
        try:
            value = eval(text, self.scope)
        except RuntimeError:  # such as a write to an expanded tensor
            return
        self.lines.append(f"{name} = {text}")
        self.scope[name] = value
        if value.dim() and value.numel() <= MAX_ELEMENTS:
            self.names.append(name)

    def step(self):
        x = self.pick(*self.names[-3:], self.pick(*self.names))
        shape = tuple(self.scope[x].shape)
        matmuls = [self.matmul, *[self.bottleneck] * (3 * self.gemvs), *[self.batch] * (self.gpu == "h100")]
        writes = self.mutation, self.mutation, self.recurrence
        kind = self.pick(self.view, self.pointwise, self.reduction, *matmuls, self.gather, *writes)
        self.write(kind(x, shape, self.below(len(shape))))

    def view(self, x, shape, dim):
        start, before = self.below(shape[dim]), ":, " * dim
        return self.pick(
            f"{x}.transpose({dim}, -1)", f"{x}[{before}{start}::{self.pick(1, 2, 3)}]", f"{x}[{before}:{start + 1}]",
            f"{x}.select({dim}, {start})", f"{x}.unsqueeze({dim}).expand({(*[-1] * dim, 3, *[-1] * len(shape[dim:]))})",
            f"{x}.reshape({x}.shape[::-1])", f"{x}.flatten()", f"{x}.flip({dim})", f"{x}.roll({start}, {dim})",
            f"torch.cat([{x}, -{x}], {dim})", f"F.pad({x}, (1, 2), value=1)",
            f"{x}[{before}:in0.shape[0]]",
        )  # fmt: skip

    def pointwise(self, x, shape, dim):
        y = self.like(x)
        return self.pick(f"fold({x} + {y})", f"{x} * {y}", f"torch.where({x} > {y}, {y}, -{x})", f"{x}.maximum({y})")

    def reduction(self, x, shape, dim):
        reduced = self.pick(
            f"{x}.float().sum({dim})", f"{x}.float().sum({dim}, keepdim=True) + {x}", f"{x}.amax({dim})",
            f"{x}.argmax({dim})", f"{x}.float().cumsum({dim})", f"({x} * {x}.flip({dim})).float().sum({dim})",
            f"{x}.sort(dim={dim}, stable=True).indices" if shape[dim] <= 72 else f"{x}.amin({dim})",
        )  # fmt: skip
        return f"fold({reduced}).to({self.dtype})"

    def matmul(self, x, shape, dim):
        rows, depth = prod(shape[:-1]), shape[-1]
        columns = min(self.draw(EDGES | SMALL), max(4 * MAX_ELEMENTS // max(depth, rows), 1))
        if depth > 4096:  # its sums could be rounded
            return self.reduction(x, shape, len(shape) - 1)
        kind = self.pick("linear", "linear", "transposed", "gated", "indexed" if rows <= 40 else "linear", "other")
        if kind == "other" and len(shape) == 3 and shape[1] * columns * depth <= 4 * MAX_ELEMENTS:
            heads = self.pick(f"{self.values(shape[1], columns, depth)}.mT", self.values(shape[1], depth, columns))
            return f"fold({x}.transpose(0, 1) @ {heads})"
        if kind == "other" and len(shape) > 1:  # rows that are padded for the matmul, and cut off after it
            padded = f"F.pad({x}, (0, 0, 0, {1 << shape[-2].bit_length()} - {x}.shape[-2]))"
            return f"fold(F.linear({padded}, {self.weight(columns, depth)})[..., :{x}.shape[-2], :])"
        if kind == "indexed":
            weights = self.matrices(3, columns, depth, index=self.given(f"indices(3, {rows})"))
            return f"fold(torch.bmm({x}.reshape(-1, 1, {x}.shape[-1]), {weights}.mT).round())"
        if kind == "linear" and self.pick(True, False):
            return f"fold(F.linear({x}, {self.matrices(columns, depth)}).round())"
        if kind == "transposed":
            return f"fold({x} @ {self.values(depth, columns)})"
        return " * ".join(f"fold(F.linear({x}, {self.weight(columns, depth)}))" for _ in range(1 + (kind == "gated")))

    def bottleneck(self, x, shape, dim):
        """Two matmuls, of which the second is a gemv that must wait for its input."""
        depth, columns = self.pick(2048, 4096), self.draw(SMALL | st.sampled_from([72, 131]))
        few = f"{x}.flatten()[None, :{min(prod(shape), 32)}]"
        wide = f"fold(F.linear({few}, {self.values(depth, min(prod(shape), 32))}))"
        return " * ".join(f"fold(F.linear({wide}, {self.weight(columns, depth)}))" for _ in range(self.pick(1, 2)))

    def batch(self, x, shape, dim):
        """A matmul of many rows and whole lines, as wgmma needs."""
        rows, depth = self.pick(17, 24, 32, 45, 64, 70), self.pick(128, 256, 384, 768, 1280)
        picked = f"{x}.flatten()[{self.given(f'indices({prod(shape)}, {rows}, {depth})')}]"
        return f"fold(F.linear({picked}, {self.matrices(self.pick(65, 131, 264, 520), depth)}).round())"

    def gather(self, x, shape, dim):
        if self.pick(True, False, False):
            at = self.given(f"indices({shape[dim]}, *{shape})")
            return f"fold({x}.float().scatter_add({dim}, {at}, {self.like(x)}.expand_as({x}).float())).to({self.dtype})"
        if self.pick(True, False):
            return f"{x}.gather({dim}, {self.given(f'indices({shape[dim]}, *{shape})')})"
        return f"{x}.index_select({dim}, {self.given(f'indices({shape[dim]}, {self.draw(SMALL)})')})"

    def recurrence(self, x, shape, dim):
        """A state that is updated once or twice, and read out after each update."""
        length = self.pick(2, 16, 33)
        if prod(shape) * length > MAX_ELEMENTS:
            return self.mutation(x, shape, dim)
        state, sums = self.values(*shape[:-1], length, shape[-1]), []
        for _ in range(self.pick(1, 2)):
            key = self.values(*shape[:-1], length, 1)
            self.write(f"{state}.copy_(fold({state} + {key} * fold({x} - ({state} * {key}).sum(-2))[..., None, :]))")
            self.write(f"fold(({state} * {key}).sum(-2))")
            sums.append(f"v{len(self.lines) - 1}")
        return " * ".join([x, *sums])

    def mutation(self, x, shape, dim):
        if self.pick(True, False):
            source = self.pick(
                x, f"{x}.flip({dim})", f"{x}.roll(1, {dim})", f"{x}.mT" if shape[-2:] == shape[-1:] * 2 else x
            )
            return f"{x}.copy_(fold({source} + {self.like(x)}))"
        if len(shape) > 1 and self.pick(True, False):
            return f"{x}.select({dim}, {self.below(shape[dim])}).copy_(-{x}.select({dim}, {self.below(shape[dim])}))"
        count = 1 + self.below(min(shape[dim], 9))
        at = self.given(f"distinct({shape[dim]}, {count})")
        return f"{x}.index_copy_({dim}, {at}, -{x}.narrow({dim}, 0, {count}))"


@st.composite
def programs(draw, most_sms):
    writer = Writer(draw)
    rows = st.lists(SMALL, min_size=1, max_size=2).filter(lambda shape: prod(shape) <= 72)
    varying = None if writer.gemvs else draw(st.none() | ROWS)
    leading = [1] if writer.gemvs else [varying, *writer.pick([], [2], [4])] if varying else draw(rows)
    writer.names.append(writer.values(*leading, draw(EDGES | SMALL)))
    for _ in range(draw(st.integers(2, 9))):
        writer.step()
    if not writer.lines:
        reject()
    results = dict.fromkeys([f"v{len(writer.lines) - 1}", *writer.names[-2:], writer.pick(*writer.names)])
    head = f"def program({', '.join(f'in{number}' for number in range(len(writer.inputs)))}):"
    source = "\n    ".join([head, *writer.lines, f"return {', '.join(results)},"])
    target = gpu_of(writer.pick(1, 2, 3, 7, most_sms, most_sms), writer.gpu)
    budgets = {"target": target, "sms": writer.pick(None, None, 1 + writer.below(target.sms))}
    budgets |= {"smem": writer.pick(None, None, 101_376, 70_000)}
    options = budgets | {"fallback": "aten" if varying else "error"}  # Some ops need to know their sizes.
    return Program(source, writer.inputs, options, draw(st.integers(0, 1000)), varying)


def assert_agrees(program, device):
    exec(program.source, scope := dict(SCOPE))
    eager, ours = program.arguments("cpu"), program.arguments(device)
    torch._dynamo.reset()
    interleaving = patch.object(launcher, "count", lambda: iter(range(program.interleaving, 1 << 30)))
    with torch.no_grad(), interleaving, patch.object(experts, "_MIN_SAVED_BYTES", 0):  # small experts are grouped too
        expected = scope["program"](*eager)
        try:
            results = torch.compile(scope["program"], backend="vdcores", options=program.options)(*ours)
        except CompileError as error:
            if "bytes of shared memory" in str(error):
                reject()
            raise
    torch.testing.assert_close([x.cpu() for x in (*results, *ours)], [*expected, *eager], rtol=0, atol=0)
    if device == "cuda":
        raise_pending_fault()


def search(number, count, device, conditions=(nullcontext,), shrink=True):
    """Draws `count` programs from the seed `number`, and returns them. Fails on one that differs from eager."""
    agreed, phases = set(), [Phase.generate, *[Phase.shrink] * shrink]

    @seed(number)
    @settings(max_examples=count, deadline=None, database=None, phases=phases, suppress_health_check=list(HealthCheck))
    @given(programs(torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 12))
    def agrees(program):
        for condition in conditions:
            with condition():
                assert_agrees(program, device)
        agreed.add(repr(program))

    agrees()
    return agreed


def _job(shrink, number):
    warnings.simplefilter("ignore")
    on_gpu = torch.cuda.is_available()
    return search(number, SEARCH, "cuda" if on_gpu else "cpu", (nullcontext, stressed)[: 1 + on_gpu], shrink)


def start_worker():
    tune_process()
    tqdm.set_lock(threading.RLock())  # Dynamo's progress bars would take a semaphore, which a terminated worker leaks
    logging.getLogger("vdc_compiler").setLevel(logging.ERROR)  # many random programs take slow paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="On the simulator, or on a GPU both as it is and under stress.")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--no-shrink", action="store_true", help="report a failing program as it was found")
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(args.jobs, start_worker) as pool:
        agreed = set()
        for found in pool.imap_unordered(partial(_job, not args.no_shrink), range(args.seed, args.seed + args.count)):
            agreed |= found
            print(f"{len(agreed)} distinct programs agree with eager", flush=True)
            if len(agreed) >= args.count:
                break
