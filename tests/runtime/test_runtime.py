"""PyTorch's contract at run time: tensors that change between calls, streams, graphs, and leaks."""

import gc
import re
import threading
import tracemalloc
import weakref

import pytest
import torch
from static_steps import static_cache
from support import TINY, compiled, decoder, gpu_of
from torch import nn

from vdc_compiler import explain
from vdc_compiler.runtime import driver, lifetime
from vdc_compiler.runtime.kernel import Kernel
from vdc_compiler.runtime.launcher import Variant
from vdc_compiler.runtime.plan import Plan


def mlp(device):
    return nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 64)).to(device)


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


def test_the_same_inputs_give_the_same_bits(device):
    run, x = compiled(mlp(device), device), torch.randn(3, 256, device=device)
    first = run(x)
    assert all(torch.equal(run(x), first) for _ in range(5))  # the simulator takes a new interleaving each time


@pytest.mark.gpu
def test_a_call_that_recurs_is_replayed_and_still_sees_every_change(monkeypatch):
    replays, launch = [], driver.Graph.launch
    monkeypatch.setattr(driver.Graph, "launch", lambda *args: replays.append(1) or launch(*args))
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


@pytest.mark.emulated
def test_any_layout(device):
    def function(x, weight, row, nothing):
        return (
            x @ weight.T + row,
            x.sum(0),
            weight * 2,
            nothing + 1,
            torch.cat([nothing, x]),
            x[:0].as_strided((2,), (1,)),
        )

    memory = torch.randn(20_000, device=device).bfloat16()
    row, nothing = memory[7:8].expand(5, 40), memory[:0].view(0, 48)
    layouts = [
        (memory[8:248].view(5, 48), memory[256:2176].view(40, 48)),
        (memory[3:243].view(48, 5).T, memory[1:1921].view(48, 40).T),
        (memory[5:53].expand(5, 48), memory.as_strided((40, 48), (104, 2), 9)),
        (memory.as_strided((5, 48), (1, 1)), memory[64:112].expand(40, 48)),
    ]
    for x, weight in layouts:
        ours, eager = (
            compiled(function, device, fallback="aten")(x, weight, row, nothing),
            function(x, weight, row, nothing),
        )
        torch.testing.assert_close(ours, eager, rtol=0.02, atol=0.1)
        assert ours[2].stride() == eager[2].stride()


def test_a_swapped_cache_is_seen(device, launches):
    model, token = decoder(TINY, device, torch.float32), torch.ones(1, 1, dtype=torch.int64, device=device)
    step, caches = compiled(model, device), [static_cache(model, 1, 16) for _ in range(4)]
    for cache in caches[1::2]:
        model(torch.tensor([[5, 6, 7]], device=device), past_key_values=cache)
    for ours, eagers in [(0, 2), (1, 3), (0, 2)]:
        expected = model(token, past_key_values=caches[eagers]).logits
        torch.testing.assert_close(step(token, past_key_values=caches[ours]).logits, expected, rtol=1e-4, atol=1e-4)
    assert len(set(launches)) == 1


def beyond_32_bits(data, table, weight, x, keys, at):
    data[-5:] += 1
    attended = nn.functional.scaled_dot_product_attention(keys[:, :, -1:], keys[:, :, -300:], keys[:, :, -300:])
    return data + 1, data.argmax(), data[at], table[at // 64], x @ weight.T, attended


def huge_inputs(device):
    data, halves = (
        torch.zeros(2**31 + 640, dtype=torch.int8, device=device),
        torch.empty(2**31 + 8192, dtype=torch.bfloat16, device=device),
    )
    halves.normal_()
    x, at = halves[:4096].view(1, -1) / 64, torch.tensor([2**31 + 637, 3], device=device)
    return data, halves.view(-1, 64), halves.view(-1, 4096), x, halves.view(1, 2, -1, 64), at


def test_more_than_two_billion_elements_are_addressed_with_64_bits():
    (plan,) = explain(beyond_32_bits, *huge_inputs("meta"), options={"fallback": "error"})._plans
    assert re.search(r"work_item \* \d+ll", plan.cuda) and plan.binary.cubin


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    data, *rest = huge_inputs("cuda")
    ours, eager = compiled(beyond_32_bits, "cuda")(data, *rest), beyond_32_bits(eagers := torch.zeros_like(data), *rest)
    assert torch.equal(data, eagers) and int(ours[1]) == len(data) - 5
    assert all(map(torch.equal, ours[:4], eager[:4]))
    torch.testing.assert_close(ours[4:], eager[4:], rtol=0.02, atol=0.02)


@pytest.mark.gpu
def test_two_streams_at_once_beside_a_busy_kernel():
    model, inputs = mlp("cuda"), torch.randn(2, 2, 256, device="cuda")
    run, busy = compiled(model, "cuda"), torch.randn(4096, 4096, device="cuda")
    expected, (*streams, other) = [run(x) for x in inputs], [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()
    results = []
    for _ in range(100):
        with other:
            busy @ busy, torch.cuda._sleep(200_000)
        for stream, x in zip(streams, inputs, strict=True):
            with stream:
                results.append(run(x * 1))  # it must wait for its own stream, and no other
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected[number % 2]) for number, result in enumerate(results))


@pytest.mark.gpu
def test_200_000_replays_give_the_bits_of_a_fresh_run():
    model, patterns = decoder(TINY, "cuda"), 97
    cache, run = static_cache(model, 2, 2048), compiled(model, "cuda")
    (layer,) = cache.layers
    layer.keys.normal_(), layer.values.normal_()
    tokens, lengths = (
        torch.randint(333, (patterns, 2, 1), device="cuda"),
        torch.randint(2000, (patterns,), device="cuda"),
    )
    saved, which = layer.keys.clone(), torch.zeros(1, dtype=torch.int64, device="cuda")
    saved_values, differences = layer.values.clone(), torch.zeros((), dtype=torch.int64, device="cuda")

    def step():
        layer.keys.copy_(saved), layer.values.copy_(saved_values), layer.cumulative_length.copy_(lengths[which][0])
        logits = run(tokens[which][0], past_key_values=cache).logits
        which.add_(1).remainder_(patterns)
        return logits.view(torch.int16)

    fresh, graph = torch.stack([step() for _ in range(patterns)]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(100):
            differences += (fresh[which][0] != step()).sum()
    torch._dynamo.reset()  # the graph keeps the kernel
    run = None
    gc.collect(), lifetime.release_retired()
    for _ in range(2000):
        graph.replay()
    assert int(differences) == 0 and int(which) == 200_000 % patterns


def test_calls_leak_nothing(device):
    run, x = (
        compiled(lambda x: x.sum(1) * 2, device, target=gpu_of(1)),
        torch.randn(1_000_000 if device == "cuda" else 3000, device=device),
    )
    calls, held = 10_000 if device == "cuda" else 300, []
    while gc.collect():  # what earlier tests left would otherwise go between the two readings
        lifetime.release_retired()
    tracemalloc.start()
    for _ in range(2):
        for call in range(calls):
            run(x[4 * call :][:32].view(4, 8))  # never the same address
        gc.collect()
        held.append((tracemalloc.get_traced_memory()[0], torch.cuda.memory_allocated() if device == "cuda" else 0))
    tracemalloc.stop()
    assert held[1][0] - held[0][0] < 50_000 and held[1][1] == held[0][1]


def test_dropped_functions_leak_nothing(device, monkeypatch):
    made, loaded, load, unload = weakref.WeakSet(), set(), driver.driver.cuModuleLoadData, driver.driver.cuModuleUnload
    for kind in (Plan, Variant, Kernel):
        monkeypatch.setattr(
            kind, "__init__", lambda self, *args, init=kind.__init__, **kw: made.add(self) or init(self, *args, **kw)
        )
    monkeypatch.setattr(
        driver.driver, "cuModuleLoadData", lambda cubin: (result := load(cubin), loaded.add(int(result[1])))[0]
    )
    monkeypatch.setattr(driver.driver, "cuModuleUnload", lambda module: loaded.discard(int(module)) or unload(module))
    x, allocated = torch.ones(4, 8, device=device), []
    for cycle in range(200 if device == "cuda" else 5):
        run = compiled(lambda x, factor=cycle % 3: x.sum(1) * factor, device)
        assert run(x).tolist() == [cycle % 3 * 8] * 4
        if device == "cuda" and cycle % 10 == 0:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                run(x)
        del run
        torch._dynamo.reset()
        if cycle in (1, 4, 199):
            gc.collect(), lifetime.release_retired(), gc.collect(), lifetime.release_retired()
            allocated.append(torch.cuda.memory_allocated() if device == "cuda" else 0)
            assert not made and not loaded
    assert len(set(allocated)) == 1
