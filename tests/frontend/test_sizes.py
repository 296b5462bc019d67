"""Sizes that change from call to call are served by one plan."""

import gc
import weakref

import pytest
import torch
import transformers
from families import FAMILIES, GROUPED, VOCABULARY, causal_model
from support import compiled, gpu_of, newest_ops, plan_of
from torch.nn import functional as F

from vdc_compiler import LaunchError
from vdc_compiler.cli.gate import judge
from vdc_compiler.codegen.loops import emit_loops
from vdc_compiler.ir.expr.scalar import Reduce
from vdc_compiler.ir.expr.size import varies
from vdc_compiler.runtime.launcher import Launcher


def assert_one_plan(function, calls, device, plans):
    """Axes of length 3 are static and all others dynamic. The values are integers, so sums are exact in any order."""
    run = compiled(function, device)
    for shapes in calls:
        inputs = [torch.randint(-9, 9, shape, device=device).double() for shape in shapes]
        for x in inputs:
            torch._dynamo.mark_dynamic(x, [axis for axis, extent in enumerate(x.shape) if extent != 3])
        torch.testing.assert_close(run(*inputs), function(*inputs))
    assert len(plans) == 1


@pytest.mark.emulated
def test_views_maps_and_reductions(device, plans):
    def function(x, y):
        rows, columns = x.shape[0], x.shape[2]
        return (
            x.transpose(0, 2).reshape(-1, 3) * rows,
            x[1:, :, -1] + torch.arange(columns, columns + 3, device=x.device),
            torch.cat([x.flip(0), y[:, :, None].expand(-1, -1, columns)]).softmax(0),
            x.argmax(),
            x.mean((0, 2)),
            x.roll(rows - 1, 2).tril(),
            y[x[:, 0, 0].long() % y.shape[0]],
        )

    calls = [[(5, 3, 7), (4, 3)], [(6, 3, 6), (6, 3)], [(130, 3, 41), (9, 3)], [(4, 3, 700), (2, 3)]]
    assert_one_plan(function, calls, device, plans)


@pytest.mark.emulated
def test_warps_share_a_row_of_any_length(device, plans):
    def function(x):
        return x.sum(), (x - 10).amax(), (x + 10).amin(), x.sign().add(0.5).sign().prod(), (x > -10).all()

    assert_one_plan(function, [[(length,)] for length in (2, 7, 8, 9, 257, 5001)], device, plans)


def test_ranges_as_indices_are_checked_only_where_they_may_miss(launches):
    def indexed(x, y, shift):
        return x[torch.arange(2)[:, None], torch.arange(y.shape[1]) + shift]

    def is_checked(x, y, shift):
        torch._dynamo.reset()
        torch._dynamo.mark_dynamic(y, 1)
        assert torch.equal(compiled(indexed)(x, y, shift), indexed(x, y, shift))
        return any("checked" in str(op.routine).lower() for op in newest_ops(launches[-1]))

    x, shorter, longer = (torch.randn(2, length) for length in (9, 5, 10))
    assert not is_checked(x, x, 0)
    assert is_checked(x, x, -1) and is_checked(x, shorter, 4)
    for y, shift in ((x, 1), (longer, 0)):
        with pytest.raises(LaunchError, match="index 9"):
            is_checked(x, y, shift)


def test_padding_cancels_where_many_axes_vary(plans):
    """Padded strides that did not cancel would overflow, and the simulator would refuse the addresses."""

    def function(x):
        marked, start = x.clone(), x.shape[0]
        marked[..., start : start + 2] = 1
        return marked, x.diagonal(0, 0, -1) * 2

    assert_one_plan(function, [[(2, 4, 5, 6, 7)], [(4, 2, 2, 5, 9)]], "cpu", plans)


def test_left_padding_is_found_with_no_scan(device, plans):
    def padding(x):
        return (x > 7).cumsum(-1) == torch.zeros_like(x), (x > 0).cumsum(0) == 0

    assert_one_plan(padding, [[(3, 9)], [(3, 4000)], [(3, 2)]], device, plans)


def test_writes_to_slices_with_gaps(device, plans):
    def interleaved(x, y):
        result = x + 1
        result[:, 1::2] = y[:, :1]
        result[:, 2] = y[:, 0]
        return result

    assert_one_plan(interleaved, [[(rows, 3)] * 2 for rows in (2, 4, 9)], device, plans)


def test_sizes_that_were_equal_by_chance(device, plans):
    run = compiled(lambda x, y: torch.cat([x, y]), device)
    for lengths in ((4, 4), (6, 6), (5, 8), (7, 7), (9, 2)):
        x, y = (torch.randn(n, device=device) for n in lengths)
        torch._dynamo.mark_dynamic(x, 0), torch._dynamo.mark_dynamic(y, 0)
        assert torch.equal(run(x, y), torch.cat([x, y]))
    assert len(plans) == 2


def test_an_index_is_checked_against_this_calls_size(plans):
    run = compiled(lambda x, at: x.index_fill_(0, at, 1))
    for length in (9, 8, 7):
        assert run(torch.zeros(length), torch.tensor([6])).nonzero().tolist() == [[6]]
    with pytest.raises(LaunchError, match="index 6"):
        run(torch.zeros(6), torch.tensor([6]))
    assert len(plans) == 2


def test_overlap_is_checked_at_this_calls_size():
    run, memory = compiled(lambda x, y: x.add_(y)), torch.ones(32)
    for length in (4, 5):
        run(torch.ones(length), torch.ones(length))
    run(memory[:8], memory[8:16])
    with pytest.raises(LaunchError, match="overlaps another"):
        run(memory[:9], memory[8:17])


@pytest.mark.emulated
def test_attention_over_any_number_of_keys(device, plans):
    def step(query, keys, values, new, mask):
        keys, values = torch.cat([keys, new], 2), torch.cat([values, -new], 2)
        return F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True), keys

    run = compiled(step, device, target=gpu_of(8))
    for length in (5, 6, 300, 901, 2):
        shapes = [(2, 4, 1, 64), (2, 2, length, 64), (2, 2, length, 64), (2, 2, 1, 64)]
        inputs = [torch.randn(shape, device=device).bfloat16() for shape in shapes]
        mask = torch.rand(2, 1, 1, length + 1, device=device) < 0.8
        mask[..., -1] = True
        (ours, keys), (eager, expected) = run(*inputs, mask), step(*inputs, mask)
        assert torch.equal(keys, expected)
        assert judge(ours, eager, step(*(x.double() for x in inputs), mask)[0]).passed
    assert len(plans) == 2  # Dynamo takes sizes for constants until one has changed


def test_a_mask_of_any_length_is_scanned_at_once_by_an_sm_for_each_request():
    def step(query, keys, padding, length):
        mask = padding & (torch.arange(keys.shape[2], device="meta") < length)
        return F.scaled_dot_product_attention(query, keys, keys, mask[:, None, None])

    query, keys = (torch.empty(4, 2, n, 64, dtype=torch.bfloat16, device="meta") for n in (1, 99))
    padding, length = torch.empty(4, 99, dtype=torch.bool, device="meta"), torch.tensor(5, device="meta")
    torch._dynamo.mark_dynamic(keys, 2), torch._dynamo.mark_dynamic(padding, 1)
    schedule = plan_of(step, query, keys, padding, length).schedule
    scans = [
        (len(op.sms), op.waits)
        for op in schedule.ops
        for loop in getattr(op.routine, "loops", ())
        if isinstance(loop.value, Reduce) and varies(loop.value.var.extent)
    ]
    assert scans == [(4, ())] * 3


def assert_generates(model, generations, device, plans, launches):
    """Each generation is a prompt's length, a number of steps, and a static cache's capacity or None.

    The earlier ones warm up. The last must need no new plan, and each decode step must be one launch.
    """
    model, ids = model.to(device), torch.randint(1, VOCABULARY, (2, 400), device=device)
    mask = (torch.arange(400, device=device) >= torch.tensor([[0], [2]], device=device)).long()

    def logits(forward, prompt, steps, capacity):
        cache = transformers.StaticCache(model.config, capacity) if capacity else None
        found = []
        for start, stop in [(0, prompt), *((at, at + 1) for at in range(prompt, prompt + steps))]:
            new, seen = (x.clone(memory_format=torch.contiguous_format) for x in (ids[:, start:stop], mask[:, :stop]))
            before = len(launches)
            result = forward(new, attention_mask=seen, past_key_values=cache)
            assert forward is model or not start or len(launches) == before + 1
            cache, found = result.past_key_values, [*found, result.logits[:, -1]]
        return torch.stack(found)

    ours = compiled(model, device, fallback=None, target=gpu_of(2) if device == "cpu" else None)
    for generation in generations[:-1]:
        logits(ours, *generation)
    planned = len(plans)
    results = [logits(forward, *generations[-1]) for forward in (ours, model)]
    assert len(plans) == planned
    verdict = judge(*results, logits(model.double(), *generations[-1]))
    assert verdict.passed, verdict


def test_a_growing_cache_and_a_new_prompt(device, plans, launches):
    generations = [(65, 2, None), (67, 0, None), (91, 300 if device == "cuda" else 9, None)]
    assert_generates(causal_model("qwen3", GROUPED), generations, device, plans, launches)


@pytest.mark.emulated
def test_a_growing_cache_is_copied_once_and_in_vectors(device, launches):
    """An SM copies several heads, and the last one fewer."""

    def step(query, cache, new):
        cache = torch.cat([cache, new], dim=2)
        return torch.nn.functional.scaled_dot_product_attention(query, cache, cache), cache

    query, cache, new = (torch.randn(1, 5, rows, 64, device=device).bfloat16() for rows in (1, 40, 1))
    torch._dynamo.mark_dynamic(cache, 2)
    ours, expected = (way(query, cache, new) for way in (compiled(step, device, target=gpu_of(2)), step))
    torch.testing.assert_close(ours[0], expected[0], rtol=0.02, atol=0.02)
    assert torch.equal(ours[1], expected[1])
    plan = launches[-1].variant().plan
    old_rows = next(buffer for buffer in plan.schedule.inputs if varies(buffer.size))
    (copy,) = (op for op in plan.schedule.ops if any(access.buffer == old_rows for access in op.effects.accesses))
    (loop,) = copy.routine.loops
    code = "".join(emit_loops([loop]))
    assert loop.guards and "read<8>" in code and "return {};" not in code


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_a_sliding_window(device, plans, launches, cache):
    capacity = 32 if cache == "static" else None
    generations = [(6, 7, capacity), (7, 0, capacity), (5, 12, capacity)]
    assert_generates(causal_model(*FAMILIES["mistral"]), generations, device, plans, launches)


def test_a_new_capacity(device, plans, launches):
    generations = [(5, 2, 16), (7, 2, 24), (8, 3, 333)]
    assert_generates(causal_model("llama", GROUPED), generations, device, plans, launches)


def test_nothing_is_kept_of_sizes_that_have_passed(monkeypatch):
    launchers, run = weakref.WeakSet(), Launcher.run
    monkeypatch.setattr(Launcher, "run", lambda self, *args: launchers.add(self) or run(self, *args))
    step = compiled(lambda x, n: x.add_(n), target=gpu_of(1))

    def objects_after(lengths):
        for length in lengths:
            assert step(torch.zeros(length), length).tolist() == [length] * length
        gc.collect()
        return len(gc.get_objects())

    assert objects_after(range(2, 100)) + 400 > objects_after(range(100, 1100))
    assert len(launchers) == 2
