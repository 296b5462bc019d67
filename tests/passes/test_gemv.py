"""Matmuls of one row on a high-bandwidth memory: weights stream as they lie, and the first tiles wait in registers."""

from dataclasses import replace

import pytest
import torch
from static_steps import Decoding
from stress import stressed
from support import QWEN3, compiled, decoder, explain_step, gpu_of, newest_ops, plan_of
from torch import nn
from torch.nn import functional as F

from vdc_compiler import offload
from vdc_compiler.cli.models import SHAPES
from vdc_compiler.ir.dependencies import consumers
from vdc_compiler.ir.errors import ScheduleError
from vdc_compiler.ir.routines.gemv import Gemv
from vdc_compiler.ir.routines.mma import Mma
from vdc_compiler.ir.target import TARGETS, has_high_bandwidth
from vdc_compiler.ir.verify import verified

H200 = gpu_of(3, like="h200")


def chain(x, first, second):
    return F.linear(F.linear(x, first).relu(), second)


def tensors(depth, columns, dtype=torch.bfloat16, device="cpu", rows=1):
    """Small integers, so that the sums are exact."""
    return [
        torch.randint(-1, 2, shape, device=device).to(dtype) for shape in [(rows, 32), (depth, 32), (columns, depth)]
    ]


def exactly(inputs):
    return chain(*(x.double() for x in inputs)).to(inputs[0].dtype)


def preloaded_pairs(schedule):
    return [op.routine.preloaded_pairs for op in schedule.ops if isinstance(op.routine, Gemv)]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("sizes", "pairs"),
    [
        ((2048, 19), 1),
        ((2048, 35), 2),
        ((4096, 110, torch.float16), 2),
        ((6144, 50), 2),
        ((14336, 9), 2),
        ((2560, 70), 2),
        ((2304, 20), 1),
    ],
)
def test_whole_and_ragged_work_items(device, launches, sizes, pairs):
    inputs = tensors(*sizes, device=device)
    assert torch.equal(compiled(chain, device, target=H200)(*inputs), exactly(inputs))
    assert preloaded_pairs(launches[-1].variant().plan.schedule) == [pairs]


@pytest.mark.emulated
def test_an_infinity_stays_in_its_column(device):
    x, weight = torch.ones(1, 4096, device=device).bfloat16(), torch.ones(24, 4096, device=device).bfloat16()
    x[0, 9], weight[5, 1], weight[6, 9], weight[7, 3000] = 0, torch.inf, torch.inf, torch.nan
    ours = compiled(F.linear, device, target=H200)(x, weight)
    torch.testing.assert_close(ours, F.linear(x.double(), weight.double()).bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.emulated
@pytest.mark.parametrize("sms", [None, 2])
def test_pools_and_budgets_change_no_bit(device, launches, sms):
    layers = nn.Linear(32, 2048), nn.Linear(2048, 16), nn.Linear(16, 2048), nn.Linear(2048, 70)
    model, x = nn.Sequential(*layers).to(device, torch.bfloat16), torch.randn(1, 32, device=device).bfloat16()
    before = compiled(model, device, target=H200)(x)
    offload(model, "*.weight")
    assert torch.equal(compiled(model, device, target=H200, sms=sms)(x), before)
    ops = newest_ops(launches[-1])
    loads = [ops[load].routine for load, user in consumers(ops).items() if isinstance(ops[user].routine, Gemv)]
    assert {(bool(load.pool), load.tiling.swizzled) for load in loads} == {(False, True), (True, True)}


@pytest.mark.gpu
def test_under_stress():
    inputs = tensors(6144, 3001, device="cuda")
    with stressed():
        run = compiled(chain, "cuda", target="h200")
        results = [run(*inputs) for _ in range(30)]
    assert all(torch.equal(result, exactly(inputs)) for result in results)


@pytest.mark.gpu
def test_a_decoder():
    model = decoder(replace(QWEN3, num_hidden_layers=2, hidden_size=2048, intermediate_size=6144), "cuda")
    verdicts = Decoding(batch=1, prompt=40, steps=4, capacity=64).judge(model, compiled(model, "cuda", target="h200"))
    assert all(verdict.passed for verdict in verdicts.values()), verdicts


def test_other_matmuls_use_mma():
    x, first, second = tensors(4096, 16)
    cases = [
        tensors(2048, 16, rows=2),
        tensors(2056, 16),
        tensors(2048, 16, torch.float32),
        (x, first[:2048], second[:, :2048]),
    ]
    for inputs in cases:
        assert not preloaded_pairs(plan_of(chain, *inputs, target=H200).schedule)
    assert not preloaded_pairs(plan_of(chain, x, first, second, target="h100").schedule)


def test_a_large_decoder_keeps_its_ring():
    shape = replace(SHAPES["llama-3.1-8b"], num_hidden_layers=2)
    low, high = (explain_step(shape, target=name)._plans[0].schedule for name in ("h100", "h200"))
    assert high.ring.slots == low.ring.slots and low.ring.prefetch and not high.ring.prefetch
    assert not any(isinstance(op.routine, Mma) for op in high.ops)


def test_named_targets_are_classed_as_their_gpus_would_be():
    real = [target for name, target in TARGETS.items() if name != "tiny"]
    assert all(target.high_bandwidth == has_high_bandwidth(target.memory_bytes_per_us, target.sms) for target in real)


def test_tiles_may_not_overtake_others_or_wait_for_their_own_op():
    def gated(x, first, gate, up):
        return F.linear(hidden := F.linear(x, first), gate) * F.linear(hidden, up)

    def all_preloaded(op):
        return replace(op, routine=replace(op.routine, preloaded_pairs=1)) if isinstance(op.routine, Gemv) else op

    x, first, gate = tensors(4096, 96)
    schedule = plan_of(gated, x, first, gate, gate.clone(), target=H200).schedule
    assert preloaded_pairs(schedule) == [2, 0]
    for changes in (
        {"ops": tuple(map(all_preloaded, schedule.ops))},
        {"ring": replace(schedule.ring, run_ahead=False)},
    ):
        with pytest.raises(ScheduleError, match=r"^slot lifetime.*preloads"):
            verified(replace(schedule, **changes))
