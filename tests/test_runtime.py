"""PyTorch's contract at run time: tensors that change between calls, streams, graphs, and faults."""

import threading
from dataclasses import replace

import pytest
import torch
from support import compiled
from torch import nn

from vdc_compiler import LaunchError, passes
from vdc_compiler.runtime import driver, launcher


def mlp(device):
    return nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 64)).to(device)


def fault_of(call, device):
    """The simulator raises at once. A GPU cannot: its fault is raised by the first call after it has happened."""
    with pytest.raises(LaunchError) as raised:
        call()
        if device == "cuda":
            torch.cuda.synchronize()
            call()
    return str(raised.value)


def test_weights_are_read_on_each_call_and_outputs_are_the_callers(device):
    model, x = mlp(device), torch.randn(2, 256, device=device)
    run = compiled(model, device)
    first, expected = run(x), model(x)
    model[0].weight = nn.Parameter(torch.randn_like(model[0].weight) / 16)
    model[2].weight.mul_(3)
    torch.testing.assert_close(run(x), model(x))
    torch.testing.assert_close(first, expected)


def test_inputs_that_lose_their_alignment(device):
    run = compiled(lambda x, weight: (x @ weight.T, x * 2), device)
    memory = torch.randn(5000, device=device) / 8
    for offset in (0, 1, 4, 3):
        x, weight = memory[offset:][:128].view(2, 64), memory[offset + 128 :][:4096].view(64, 64)
        torch.testing.assert_close(run(x, weight), (x @ weight.T, x * 2))


def test_inputs_that_come_to_overlap_are_refused(device):
    run = compiled(lambda x, y: x.add_(y), device)
    memory = torch.ones(64, device=device)
    run(memory[:32:2], torch.ones(32, device=device)[::2])
    run(memory[:32:2], memory[1:32:2])  # interleaved, and sharing nothing
    before = memory.clone()
    assert before[:2].tolist() == [3, 1]
    with pytest.raises(LaunchError, match="overlaps another"):
        run(memory[:32:2], memory[2:34:2])
    assert torch.equal(memory, before)


def test_the_same_inputs_give_the_same_bits(device):
    run, x = compiled(mlp(device), device), torch.randn(3, 256, device=device)
    first = run(x)
    assert all(torch.equal(run(x), first) for _ in range(5))  # the simulator takes a new interleaving each time


@pytest.mark.emulated
def test_a_bad_index_is_reported_and_nothing_is_written(device):
    def update(cache, at, rows):
        cache.index_copy_(0, at, rows)

    run, cache, rows = compiled(update, device), torch.zeros(4, 8, device=device), torch.ones(1, 8, device=device)
    message = fault_of(lambda: run(cache, torch.tensor([-1], device=device), rows), device)
    assert "index -1" in message and "index_copy" in message and "test_runtime.py" in message
    assert not cache.any()
    run(cache, torch.tensor([3], device=device), rows)
    assert cache.sum(1).tolist() == [0, 0, 0, 8]


@pytest.mark.emulated
def test_a_bad_pick_of_a_weight_is_reported(device):
    run = compiled(lambda x, weights, ids: x @ weights[ids].mT, device)
    x, weights = torch.ones(2, 1, 64, device=device), torch.ones(3, 32, 64, device=device)
    assert "index 3" in fault_of(lambda: run(x, weights, torch.tensor([0, 3], device=device)), device)
    assert (run(x, weights, torch.tensor([2, -3], device=device)) == 64).all()


@pytest.mark.emulated
@pytest.mark.parametrize(("polled_bytes", "awaited"), [(0, "signal"), (1 << 16, "another SM's data")])
def test_a_lost_store_is_a_report_and_not_a_hang(device, monkeypatch, tmp_path, polled_bytes, awaited):
    plan = passes.plan

    def lose_store(*arguments):
        fused, schedule = plan(*arguments)
        lost = next(op for op in schedule.ops if op.kind == "store")
        ops = tuple(replace(op, sms=op.sms[1:], parts=op.parts[1:]) if op is lost else op for op in schedule.ops)
        return fused, replace(schedule, ops=ops)

    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))).to(device)  # more weights than the rings hold
    x = torch.randn(1, 2048, device=device)
    with monkeypatch.context() as patch:
        patch.setenv("VDC_CACHE_DIR", str(tmp_path))  # nothing else may find this plan
        patch.setattr(passes, "plan", lose_store)
        patch.setattr(passes.hand_over, "_MAX_POLLED_BYTES", polled_bytes)
        patch.setattr(launcher, "_MIN_DEADLINE_US", 2e5)
        broken = compiled(model, device)
        message = fault_of(lambda: broken(x), device)
        assert f"gave up waiting for {awaited}" in message
    torch._dynamo.reset()
    torch.testing.assert_close(compiled(model, device)(x), model(x))


@pytest.mark.gpu
def test_replay_from_a_cuda_graph():
    model, x = mlp("cuda"), torch.randn(2, 256, device="cuda")
    run, graph = compiled(model, "cuda"), torch.cuda.CUDAGraph()
    run(x)
    with torch.cuda.graph(graph):
        replayed = run(x)
    for _ in range(200):
        x.normal_()
        graph.replay()
        assert torch.equal(replayed, run(x))


@pytest.mark.gpu
def test_a_call_that_recurs_is_replayed_and_still_sees_every_change(monkeypatch):
    replays, launch = [], driver.Replay.launch
    monkeypatch.setattr(driver.Replay, "launch", lambda *args: replays.append(1) or launch(*args))
    model, x = mlp("cuda"), torch.randn(2, 256, device="cuda")
    run = compiled(model, "cuda")
    for step in range(90):
        x.normal_()
        if step % 30 == 29:
            model[0].weight.data = torch.randn_like(model[0].weight) / 16
        torch.testing.assert_close(run(x), model(x))
    assert len(replays) > 30


@pytest.mark.gpu
def test_threads_on_streams_of_their_own():
    model, inputs = mlp("cuda"), torch.randn(3, 2, 256, device="cuda")
    run = compiled(model, "cuda")
    expected, results = [run(x) for x in inputs], {}
    torch.cuda.synchronize()

    def work(index):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            results[index] = [run(inputs[index]) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected[index]) for index in range(3) for result in results[index])
