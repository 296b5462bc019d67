"""A launch that meets a bad index or a lost hand-over stops, says where, and leaves nothing that looks right."""

import subprocess
import sys
from dataclasses import replace
from functools import partial, partialmethod

import emulator
import numpy as np
import pytest
import support
import torch
from static_steps import static_cache
from support import TINY, decoder
from torch import nn

from vdc_compiler import LaunchError, passes
from vdc_compiler.ir.program import Cause
from vdc_compiler.passes.schedule import polling
from vdc_compiler.runtime import call_end, faults, launcher, nvrtc
from vdc_compiler.runtime.faults import raise_pending_fault

compiled = partial(support.compiled, on_fault="report")


def update(cache, at, rows):
    cache.index_copy_(0, at, rows)


def layers(device):
    """A model with more weights than the rings hold, and its input."""
    width = 2048 if device == "cuda" else 512
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).to(device), torch.randn(1, width, device=device)


def fault_of(call, device):
    """The simulator raises at once. A GPU cannot: its fault is raised by the first call after it has happened."""
    with pytest.raises(LaunchError) as raised:
        call()
        if device == "cuda":
            torch.cuda.synchronize()
            call()
    return str(raised.value)


@pytest.mark.emulated
def test_a_bad_index_is_reported_and_nothing_is_written(device):
    run, cache, rows = compiled(update, device), torch.zeros(4, 8, device=device), torch.ones(1, 8, device=device)
    message = fault_of(lambda: run(cache, torch.tensor([-1], device=device), rows), device)
    assert "index -1" in message and "index_copy" in message and "test_faults.py" in message
    assert not cache.any()
    run(cache, torch.tensor([3], device=device), rows)
    assert cache.sum(1).tolist() == [0, 0, 0, 8]


@pytest.mark.emulated
def test_a_bad_index_in_one_warp_stops_the_stores_of_the_others(device):
    """The warp that stores the first row's result has met no bad index, and may have run the matmul."""
    run = compiled(lambda state, table, ids, weight: state.copy_(table[ids] @ weight.T), device)
    table, weight, state = (torch.ones(shape, device=device).half() for shape in [(4, 256), (16, 256), (2, 16)])
    assert "index 4" in fault_of(lambda: run(state, table, torch.tensor([0, 4], device=device), weight), device)
    assert (state == 1).all()
    assert (run(state, table, torch.tensor([0, 3], device=device), weight) == 256).all()


@pytest.mark.emulated
def test_a_bad_pick_of_a_weight_is_reported(device):
    run = compiled(lambda x, weights, ids: x @ weights[ids].mT, device)
    x, weights = torch.ones(2, 1, 64, device=device), torch.ones(3, 32, 64, device=device)
    assert "index 3" in fault_of(lambda: run(x, weights, torch.tensor([0, 3], device=device)), device)
    assert (run(x, weights, torch.tensor([2, -3], device=device)) == 64).all()


@pytest.mark.emulated
@pytest.mark.parametrize(("polled_bytes", "awaited"), [(0, "signal"), (1 << 16, "another SM's data")])
def test_a_lost_store_is_a_report_and_not_a_hang(device, outputs, monkeypatch, tmp_path, polled_bytes, awaited):
    plan = passes.plan

    def lose_store(*arguments):
        fused, schedule = plan(*arguments)
        lost = next(op for op in schedule.ops if op.kind == "store")
        ops = tuple(
            replace(op, sms=op.sms[1:], work_items=op.work_items[1:]) if op is lost else op for op in schedule.ops
        )
        return fused, replace(schedule, ops=ops)

    model, x = layers(device)
    with monkeypatch.context() as patch:
        patch.setenv("VDC_CACHE_DIR", str(tmp_path))  # nothing else may find this plan
        patch.setattr(passes, "plan", lose_store)
        patch.setattr(polling, "_MAX_POLLED_BYTES", polled_bytes)
        patch.setattr(launcher, "_MIN_DEADLINE_US", 2e5)
        broken = compiled(model, device)
        message = fault_of(lambda: broken(x), device)
        assert f"gave up waiting for {awaited}" in message and "engine of SM" in message and "micro-op" in message
        assert outputs is None or outputs[0].isnan().all()
    torch._dynamo.reset()
    torch.testing.assert_close(compiled(model, device)(x), model(x))


def test_a_preempted_launch_does_not_pass_its_deadline(monkeypatch):
    """The other SMs wait for the first, and meanwhile the clock jumps by thousands of deadlines."""
    monkeypatch.setattr(launcher.Variant, "simulate", partialmethod(emulator.run, late_turns=5000))
    model, x = layers("cpu")
    torch.testing.assert_close(compiled(model)(x), model(x))


def test_by_default_a_fault_traps(monkeypatch):
    """The emulator checks that the kernel trapped if and only if it was told to."""
    variants = []
    monkeypatch.setattr(launcher.Variant, "simulate", lambda *args: variants.append(args[0]) or emulator.run(*args))
    with pytest.raises(LaunchError, match="index 4"):
        support.compiled(update)(torch.zeros(4, 8), torch.tensor([4]), torch.ones(1, 8))
    assert variants[0].traps


@pytest.fixture
def outputs(request, device, monkeypatch):
    """Those of the first launch. The simulator has none to show: it raises before the call returns."""
    if request.node.callspec.params["device"] == "cpu":
        return None
    made, allocator = [], launcher._allocator
    monkeypatch.setattr(launcher, "_allocator", lambda on: lambda *args: made.append(allocator(on)(*args)) or made[-1])
    return made


@pytest.mark.emulated
def test_every_output_of_a_failed_launch_is_poisoned(device, outputs):
    def function(table, ids, other):
        return table[ids], other.half(), other.long(), other.to(torch.int8), other.to(torch.uint8), other > 9

    table, other = torch.ones(4, 3, device=device), torch.ones(20_001, device=device)
    torch._dynamo.mark_dynamic(other, 0)
    fault_of(lambda: compiled(function, device)(table, torch.tensor([4], device=device), other), device)
    if outputs is not None:
        assert outputs[0].isnan().all() and outputs[1].isnan().all()
        assert [output.unique().tolist() for output in outputs[2:6]] == [[-(2**63)], [-128], [255], [True]]


def test_a_decoders_bad_token_and_a_step_past_its_cache(device):
    model = decoder(TINY, device)
    step, cache = compiled(model, device), static_cache(model, 1, 16)

    def call(token, length):
        cache.layers[0].cumulative_length.fill_(length)
        return step(torch.tensor([[token]], device=device), past_key_values=cache).logits

    good = call(1, 3)
    for token, length, index in [(333, 3, 333), (1, 16, 16)]:
        message = fault_of(partial(call, token, length), device)
        assert f"index {index}," in message and "/transformers/" in message
        assert torch.equal(call(1, 3), good)


def test_a_trap_is_raised_once_with_its_line_or_logged_at_exit(monkeypatch, caplog):
    class Trapping:
        origins, traps = ("aten.index at model.py:7",), True

    mailbox, kernel = np.zeros(6, np.int64), Trapping()
    monkeypatch.setattr(faults, "_mailboxes", [mailbox]), monkeypatch.setitem(faults._reporters, -1, kernel)
    mailbox[:] = mail = [Cause.BAD_INDEX, -1, 0, 0, 0, 9]
    with pytest.raises(LaunchError, match=r'index 9.*model\.py:7.*"on_fault": "report"'):
        raise_pending_fault()
    faults._log_pending_fault()
    assert not caplog.text
    mailbox[:] = mail
    faults._log_pending_fault()
    assert "model.py:7" in caplog.text


@pytest.mark.gpu
def test_a_fault_under_graph_replay():
    table, ids = torch.ones(4, 3, device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")
    run, graph = compiled(lambda table, ids: table[ids] * 2, "cuda"), torch.cuda.CUDAGraph()
    run(table, ids)
    with torch.cuda.graph(graph):
        result = run(table, ids)
    for index, expected in [(9, float("nan")), (7, float("nan")), (1, 2.0)]:
        ids.fill_(index)
        graph.replay()
        torch.testing.assert_close(result, torch.full_like(result, expected), equal_nan=True)
    with pytest.raises(LaunchError, match="index 9"):
        run(table, ids)
    assert run(table, ids).sum() == 6
    raise_pending_fault()


@pytest.mark.gpu
def test_later_parts_of_a_call_do_not_make_a_fault_look_good():
    """An index on ATen would assert on poison, and an argmax would hide it."""

    def function(table, ids, log):
        rows = table[ids]
        on_aten = torch.ops.aten._unsafe_index.Tensor(table, [rows.argmax(1)]).median(1).values
        log.copy_(on_aten + 5)
        return on_aten, rows.mode(1).indices, on_aten.isnan(), table[1:]

    table, ids = torch.arange(12.0, device="cuda").view(4, 3), torch.zeros(1, dtype=torch.int64, device="cuda")
    run, graph, log = compiled(function, "cuda", fallback="aten"), torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    good = run(table, ids, log)
    with torch.cuda.graph(graph):
        results = run(table, ids, log)
    ids.fill_(9), log.zero_(), graph.replay()
    assert results[0].isnan().all() and results[1].item() == -(2**63) and results[2].all()
    assert table.flatten().tolist() == list(range(12)) and not log.any()
    ids.fill_(0), graph.replay()
    assert all(map(torch.equal, results, good)) and log.item() == 12
    with pytest.raises(LaunchError, match="index 9"):
        raise_pending_fault()


FAILS_AT_THE_READ = """
import torch
def function(table, index):
    rows = table[index]
    return {result}
run = torch.compile(function, backend="vdcores")
table, index = torch.randn(4, 8, device="cuda"), torch.tensor([1], device="cuda")
for _ in range({good_calls}):
    run(table, index).tolist()
try:
    run(table, index.fill_(9)).tolist()  # An ATen op that synchronises raises sooner, as it would in eager.
except RuntimeError:
    print("raised at the read")
if {calls_again}:
    run(table, index)
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("result", "line", "good_calls", "calls_again"),
    [("rows.argmax(-1)", 5, 10, False), ("rows.mode(1).values + 1", 4, 0, True)],  # the lookup fuses into `argmax`
    ids=["one launch from a graph, and no more calls", "several parts, and another call"],
)
def test_by_default_a_failed_launch_raises_at_the_read(tmp_path, result, line, good_calls, calls_again):
    """In a process of its own, since the CUDA context is lost."""
    script = tmp_path / "script.py"
    script.write_text(FAILS_AT_THE_READ.format(result=result, good_calls=good_calls, calls_again=calls_again))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert "raised at the read" in done.stdout, done.stderr
    assert "index 9" in done.stderr and f"script.py:{line}" in done.stderr
    assert ("LaunchError" in done.stderr) == calls_again


def test_the_end_of_a_call_compiles():
    assert nvrtc.compile_cuda(call_end.KERNEL.cuda, 80).cubin
