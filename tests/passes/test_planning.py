"""What the planner does for larger batches, its optimizations, and its cache."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from static_steps import Decoding
from support import QWEN3, assert_matches_eager, compiled, decoder, gpu_of, plan_of
from torch import nn

from vdc_compiler import explain, passes
from vdc_compiler.codegen import encode
from vdc_compiler.ir.errors import ScheduleError
from vdc_compiler.ir.fingerprint import fingerprint
from vdc_compiler.ir.routines.mma import Mma
from vdc_compiler.ir.verify import verified
from vdc_compiler.passes.optimizations import STEP_OPTIMIZATIONS
from vdc_compiler.runtime import nvrtc
from vdc_compiler.runtime.ablation import ablated


@pytest.mark.emulated
@pytest.mark.parametrize(("rows", "depth", "dtype"), [(8, 8192, torch.bfloat16), (11, 3392, torch.float32)])
def test_a_deep_matmul_is_split(device, rows, depth, dtype):
    def gated(x, gate, up, residual):
        return residual + (x @ gate.T).sigmoid() * (x @ up.T)

    inputs = [(torch.randn(n, depth) / 8).to(dtype) for n in (rows, 44, 44)] + [torch.randn(rows, 44).to(dtype)]
    assert any("splits" in str(buffer) for buffer in plan_of(gated, *inputs, target=gpu_of(7)).schedule.polled)
    assert_matches_eager(gated, *inputs, device=device)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype", "splits"),
    [
        (11, 1344, 44, torch.bfloat16, False),
        (13, 1024, 2000, torch.bfloat16, False),
        (17, 320, 500, torch.float16, False),
        (64, 8192, 44, torch.bfloat16, True),
        (75, 64, 130, torch.bfloat16, False),
    ],
)
def test_matmuls_of_many_rows(device, rows, depth, columns, dtype, splits):
    def gated(x, gate, up, bias):
        return ((x[:, 8:] @ gate.T).sigmoid() * (x[:, 8:] @ up.T) + bias), (x[:, :-8] * 2) @ gate[:9].T

    shapes = (rows, depth + 8), (columns, depth), (columns, depth), (columns,)
    inputs = [(torch.randn(shape) / depth**0.25).to(dtype) for shape in shapes]
    plan = plan_of(gated, *inputs, target=gpu_of(7), fallback="error")
    assert "Wgmma<" in plan.cuda and ("_splits" in str(plan.schedule.ops)) == splits
    assert "Wgmma<" not in plan_of(gated, *inputs, target="rtx6000pro", fallback="error").cuda
    assert_matches_eager(gated, *inputs, device=device)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("rows", "columns", "is_small"), [(1, 44, True), (2, 212, True), (8, 104, True), (8, 212, False)]
)
def test_the_epilogue_adds_up_a_small_work_items_sums(device, rows, columns, is_small):
    """The two matmuls then share only their input, and need no barrier between them."""

    def gated(x, gate, up):
        return (x @ gate.T).sigmoid() * (x @ up.T)

    inputs = [(torch.randn(n, 320) / 4).bfloat16() for n in (rows, columns, columns)]
    plan = plan_of(gated, *inputs, target=gpu_of(7))
    assert [op.routine.sums is None for op in plan.schedule.ops if isinstance(op.routine, Mma)] == [is_small] * 2
    assert plan.cuda.count("engine.sync(); engine.go_on(") == (1 if is_small else 2)
    assert_matches_eager(gated, *inputs, device=device)


@pytest.mark.emulated
def test_without_elision_a_vote_stands_between_any_two_routines(device):
    inputs = [(torch.randn(n, 320) / 4).bfloat16() for n in (1, 44)]
    with ablated("elision"):
        plan = plan_of(nn.functional.linear, *inputs, target=gpu_of(7))
        assert_matches_eager(nn.functional.linear, *inputs, device=device)
    assert [op.routine.sums is None for op in plan.schedule.ops if isinstance(op.routine, Mma)] == [False]
    assert plan.cuda.count("engine.sync_is_sound()) return; engine.go_on(") == plan.cuda.count("engine.go_on(") > 1


@pytest.mark.parametrize(("rows", "on_wgmma"), [(8, False), (9, True), (16, True)])
def test_a_matmul_of_many_waves_streams_its_input(rows, on_wgmma):
    x, weight = (torch.empty(n, 2560, device="meta").bfloat16() for n in (rows, 100_000))
    assert ("Wgmma<" in plan_of(nn.functional.linear, x, weight).cuda) == on_wgmma


@pytest.mark.emulated
def test_many_rows_fetch_their_residual_during_the_hop(device):
    def block(x, up, down):
        return x + (x @ up.T).relu() @ down.T

    inputs = [(torch.randn(shape) / 4).bfloat16() for shape in ([19, 128], [64, 128], [128, 64])]
    plan = plan_of(block, *inputs, target=gpu_of(7))
    assert "Wgmma<" in plan.cuda and all(access.writes for access in plan.schedule.ops[-1].effects.accesses)
    assert_matches_eager(block, *inputs, device=device)


@pytest.mark.emulated
def test_a_large_norm_is_a_stage_of_its_own(device):
    model = nn.Sequential(nn.Linear(64, 1000), nn.LayerNorm(1000), nn.Linear(1000, 24)).bfloat16()
    few, many = (torch.randn(rows, 64).bfloat16() for rows in (2, 11))
    assert [explain(model, x).to_dict()["stages"] for x in (few, many)] == [2, 3]
    assert_matches_eager(model, many, device=device)


def chain(x):
    for _ in range(8):
        x = x.flip(0).sin()
    return x


def test_scratch_is_reused(device):
    with ablated("fusion"):
        schedule = plan_of(chain, torch.ones(300, 512), target=gpu_of(7)).schedule
        assert_matches_eager(chain, torch.randn(300, 512), device=device)
    assert encode(schedule).scratch_bytes < encode(replace(schedule, scratch_aliases={})).scratch_bytes / 2


def test_scratch_that_is_reused_too_soon_is_refused():
    with ablated("fusion"):
        schedule = plan_of(chain, torch.ones(300, 512), target=gpu_of(7)).schedule
    written = dict.fromkeys(access.buffer for op in schedule.ops for access in op.effects.accesses if access.writes)
    first, *others = (buffer for buffer in written if buffer.size == 300 * 512 and buffer not in schedule.outputs)
    for aliases in (dict.fromkeys(others, first), {schedule.outputs[0]: first}):
        with pytest.raises(ScheduleError, match=r"^(scratch lifetime|race)"):
            verified(replace(schedule, scratch_aliases=aliases))


@pytest.mark.parametrize("optimization", STEP_OPTIMIZATIONS)
def test_each_optimization_changes_the_plan_and_not_the_result(device, optimization):
    def block(outer, inner):
        return nn.Sequential(nn.Linear(outer, inner), nn.RMSNorm(inner), nn.GELU(), nn.Linear(inner, outer))

    with torch.device("meta"):  # Prefetches are for long stages, and the loads' pace is for short ones.
        width = 64 if optimization == "pace" else 4096
        planned = block(width, width), torch.empty(2, width)
    with ablated(optimization):
        without = plan_of(*planned).schedule
        assert_matches_eager(block(64, 640), torch.randn(2, 64), device=device)
    assert without != plan_of(*planned).schedule


@pytest.mark.emulated
def test_loads_that_may_not_run_ahead(device):
    model, decoding = decoder(replace(QWEN3, num_hidden_layers=1), device), Decoding(prompt=9, steps=2, capacity=64)
    with ablated("run_ahead"):
        assert all(verdict.passed for verdict in decoding.judge(model, compiled(model, device)).values())


def test_a_second_process_neither_plans_nor_compiles(monkeypatch, tmp_path):
    monkeypatch.setenv("VDC_CACHE_DIR", str(tmp_path))
    plan = plan_of(lambda x, w: x @ w, torch.ones(3, 64), torch.ones(64, 48))
    first = plan.image
    with monkeypatch.context() as patch:
        patch.delattr(passes, "plan")
        patch.delattr(nvrtc, "_compile")
        second = replace(plan).image
    assert second.slow_paths == first.slow_paths != ()
    assert (second.cubin, second.origins, second.predicted_us) == (first.cubin, first.origins, first.predicted_us)
    assert vars(replace(second.program, streams={})) == vars(replace(first.program, streams={}, bundles=()))
    np.testing.assert_equal(second.program.streams, first.program.streams)

    for entry in tmp_path.glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:-1])
    assert replace(plan).image.cubin == first.cubin


def test_plans_that_differ_have_different_keys():
    x, factors = torch.ones(4, 6), (0.1, 0.10000001, 0.1)
    plans = [plan_of(lambda x, factor=factor: x.double() * factor, x) for factor in factors]
    assert fingerprint(plans[0]) == fingerprint(plans.pop())
    plans += [replace(plans[0], target=plans[0].target.within(5, None)), replace(plans[0], traced=True)]
    assert len(set(map(fingerprint, plans))) == 4


def test_few_tiles_are_in_flight_where_hops_matter_most():
    def ring(columns, depth, dtype):
        x, weight = (
            torch.empty(1, depth, device="meta").bfloat16(),
            torch.empty(columns, depth, device="meta").to(dtype),
        )
        found = plan_of(lambda x, weight: x @ weight.bfloat16().T, x, weight).schedule.ring
        return found.in_flight, bool(found.prefetch)

    assert ring(16384, 4096, torch.bfloat16) == (3, True)
    assert ring(1024, 1024, torch.bfloat16) == ring(16384, 4096, torch.int8) == (2, False)
    assert ring(65536, 1024, torch.int8) == (3, False)  # two of its half tiles would not keep the memory busy


def test_long_stages_of_experts_keep_their_tiles_in_flight():
    def ring(picks):
        x, router, experts = (torch.empty(*shape, 4096, device="meta").bfloat16() for shape in ([], [64], [64, 3072]))
        found = plan_of(lambda x, router, experts: experts[(router @ x).topk(picks)[1]] @ x, x, router, experts)
        return found.schedule.ring.in_flight, found.schedule.ring.prefetch

    assert (ring(2), ring(8)) == ((2, 0), (3, 0))


def test_nothing_is_prefetched_beside_strips_or_bare_hops():
    def prefetch(step):
        x, large, small = (torch.empty(rows, 4096, device="meta").bfloat16() for rows in (1, 16384, 64))
        return plan_of(step, x, large, small).schedule.ring.prefetch

    assert prefetch(lambda x, large, _: x @ large.T)
    assert not prefetch(lambda x, large, _: x @ large.view(4096, -1))
    assert not prefetch(lambda x, large, small: (x @ large.T)[:, :4096] @ small.T)


def test_the_gap_between_loads_follows_the_sm_with_the_most_weights():
    x, *weights = (torch.empty(n, 1024, device="meta").bfloat16() for n in (1, 8 * 132, 8 * 66))
    on_all, on_half = (plan_of(torch.nn.functional.linear, x, weight).schedule for weight in weights)
    assert on_all.sms == 2 * on_half.sms
    assert on_all.ring.gap_cycles == pytest.approx(2 * on_half.ring.gap_cycles, abs=1)


def test_the_gap_between_loads_is_shorter_for_smaller_tiles():
    def gap(depth):
        x, weight = (torch.empty(n, depth, device="meta").bfloat16() for n in (1, 8 * 132))
        return plan_of(torch.nn.functional.linear, x, weight).schedule.ring.gap_cycles

    assert gap(640) == pytest.approx(gap(1024) * 640 / 1024, abs=1)


@pytest.mark.parametrize("budget", [{"smem": 100_000}, {"sms": 100}], ids=str)
def test_only_long_rings_on_all_sms_keep_a_gap_between_their_loads(budget):
    x, weight = (torch.empty(n, 1024, device="meta").bfloat16() for n in (1, 8 * 132))
    whole, budgeted = (plan_of(torch.nn.functional.linear, x, weight, **each).schedule.ring for each in ({}, budget))
    assert whole.gap_cycles and not budgeted.gap_cycles


def test_fewer_sms_keep_as_many_tiles_in_flight():
    x, weight = (torch.empty(n, 4096, device="meta").bfloat16() for n in (1, 16384))
    whole, half = (plan_of(torch.nn.functional.linear, x, weight, sms=sms).schedule.ring for sms in (None, 66))
    assert half.in_flight == 2 * whole.in_flight


@pytest.mark.emulated
def test_boxes_of_any_rows_and_lines(device):
    def products(x, weight):
        lone, repeated, shifted = weight[3:4, :1088], weight[:1, :1088].expand(9, -1), weight[2:, 8:]
        return x @ lone.T, x @ repeated.T, x @ shifted.T, x[:, :1080] @ weight[:, :1080].T

    inputs = torch.randn(2, 1088).bfloat16(), torch.randn(21, 1096).bfloat16()
    loads = plan_of(products, *inputs, target=gpu_of(7)).program.loads
    assert {load.depth_bytes: bool(load.box) for load in loads} == {2176: True, 2160: False}
    assert_matches_eager(products, *inputs, device=device)
