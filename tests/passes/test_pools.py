"""Weights in host memory."""

import gc
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from static_steps import Decoding, static_cache
from stress import stressed
from support import QWEN3, compiled, decoder, gpu_of, newest_ops
from torch import nn

from vdc_compiler import decode, explain, offload
from vdc_compiler.cli.models import SHAPES, build
from vdc_compiler.ir.errors import ScheduleError
from vdc_compiler.ir.routines.stage_weights import StageWeights
from vdc_compiler.ir.verify import verified
from vdc_compiler.runtime import driver, lifetime
from vdc_compiler.runtime.ablation import ablated
from vdc_compiler.runtime.pools import pool_of


def stack(device):
    """The staging buffer holds two of the small weights, and not the large one."""
    layers = [nn.Linear(128, 128) for _ in range(6)] + [nn.Linear(128, 400), nn.Tanh(), nn.Linear(400, 7)]
    return nn.Sequential(*layers).to(device)


def step_report(model, **options):
    token = torch.zeros(1, 1, dtype=torch.int64, device="meta")
    return explain(model, token, past_key_values=static_cache(model, 1, 128), options=options)


@pytest.mark.emulated
@pytest.mark.parametrize("sms", [None, 1, 5])
def test_offloading_changes_no_bit(device, launches, sms):
    model, x = stack(device), torch.randn(3, 128, device=device)
    run = compiled(model, device, sms=sms)
    before = run(x)
    assert offload(model, "*") == [name for name, _ in model.named_parameters()]
    assert torch.equal(run(x), before)
    staged, direct = newest_ops(launches[-1]), launches[-1].variant().plan.schedule.ops
    assert [sum(isinstance(op.routine, StageWeights) for op in ops) for ops in (staged, direct)] == [6, 0]
    model[1].weight.mul_(2)
    torch.testing.assert_close(run(x), model(x))


@pytest.mark.emulated
@pytest.mark.parametrize("target", ["h100", "a100"])
def test_many_rows_from_a_pool_beside_the_gpus_own_weights(device, launches, target):
    model = nn.Sequential(nn.Linear(640, 200), nn.Linear(200, 96)).to(device, torch.bfloat16)
    x, run = torch.randn(20, 640, device=device).bfloat16(), compiled(model, device, target=gpu_of(3, like=target))
    before = run(x)
    offload(model, "0")
    assert torch.equal(run(x), before)
    loads = [op.routine for op in newest_ops(launches[-1]) if op.engine == "load"]
    assert {bool(load.pool) for load in loads} == {True, False}
    assert {load.tiling.swizzled for load in loads if load.pool} == {target == "h100"}  # whole lines cross the link


def test_the_ablation_of_swizzled_tiles_reaches_staging():
    offload(model := stack("meta"), "*")
    with ablated("swizzle"):
        ops = explain(model, torch.ones(3, 128, device="meta"))._plans[0].schedule.ops
    assert any(isinstance(op.routine, StageWeights) for op in ops)
    assert not any(op.routine.tiling.swizzled for op in ops if op.engine == "load")


def test_staging_that_does_not_wait_for_room_is_refused():
    offload(model := stack("meta"), "*")
    schedule = explain(model, torch.ones(3, 128, device="meta"))._plans[0].schedule
    ops = tuple(replace(op, waits=()) if isinstance(op.routine, StageWeights) else op for op in schedule.ops)
    with pytest.raises(ScheduleError, match=r"^race.*staging"):
        verified(replace(schedule, ops=ops))


@pytest.mark.gpu
def test_staging_under_stress():
    model, x = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12))).cuda(), torch.randn(2, 1024, device="cuda")
    offload(model, "*.weight")
    with stressed():
        run = compiled(model, "cuda")
        results = [run(x) for _ in range(30)]
    torch.testing.assert_close(results[0], model(x))
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_decoder_under_a_budget(device):
    model = decoder(replace(QWEN3, num_hidden_layers=2), "cpu")
    sizes = {name: weight.nbytes for name, weight in model.named_parameters()}
    moved = offload(model, budget=sum(sizes.values()) * 0.6, device=device)
    assert 0.4 < sum(map(sizes.get, moved)) / sum(sizes.values()) < 0.7
    assert all(
        weight.device.type == device and bool(pool_of(weight)) == (name in moved)
        for name, weight in model.named_parameters()
    )
    verdicts = Decoding(batch=2, prompt=9, steps=2, capacity=64).judge(model, compiled(model, device))
    assert all(verdict.passed for verdict in verdicts.values()), verdicts


@pytest.mark.gpu
def test_an_offloaded_model_is_a_model_like_any_other(monkeypatch, tmp_path):
    model, prompt = decoder(QWEN3, "cuda"), torch.arange(9, device="cuda")[None]
    settings = {"max_new_tokens": 8, "do_sample": False, "custom_generate": decode}
    state, tokens, held = (
        deepcopy(model.state_dict()),
        model.generate(prompt, **settings),
        torch.cuda.memory_allocated(),
    )
    moved = offload(model, "*.mlp")
    assert held - torch.cuda.memory_allocated() >= sum(state[name].nbytes for name in moved)
    assert torch.equal(model.generate(prompt, **settings)[:, :12], tokens[:, :12])
    torch.save(model.state_dict(), tmp_path / "state")
    torch.testing.assert_close(torch.load(tmp_path / "state"), state, rtol=0, atol=0)

    freed, synchronise = [], driver.synchronise
    gc.collect(), lifetime.release_retired()
    monkeypatch.setattr(driver, "synchronise", lambda index: freed.append(synchronise(index)))
    model.float(), gc.collect(), lifetime.release_retired()
    assert len(freed) >= len(moved)


def test_experts_cost_only_the_chosen_bytes():
    config = replace(SHAPES["qwen3-30b-a3b"], num_hidden_layers=1).config()
    config._experts_implementation = "batched_mm"
    model = build(config, torch.bfloat16, "meta")
    moved = offload(model, "*.experts")
    (pool,) = step_report(model).to_dict()["pools"]
    assert pool["bytes_loaded"] == sum(model.get_parameter(name).nbytes for name in moved) * 8 // 128


def test_indexed_weights_in_a_pool(device):
    holder = nn.ParameterList([torch.randn(6, 96, 128, device=device)])
    x, ids = torch.randn(3, 1, 128, device=device), torch.tensor([5, 0, 2], device=device)
    offload(holder, "0")
    ours = compiled(lambda x, ids: x @ holder[0][ids].mT, device)(x, ids)
    torch.testing.assert_close(ours, x @ holder[0][ids].mT, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
@torch.no_grad()
def keys_offloaded():
    """A model, its predicted time before that, and its report after."""
    model = decoder(replace(SHAPES["llama-3.1-8b"], num_hidden_layers=4, vocab_size=1024), "meta")
    in_hbm = step_report(model).to_dict()["predicted_us"]
    offload(model, "*.k_proj")
    return model, in_hbm, step_report(model)


@pytest.mark.xdist_group("keys_offloaded")
def test_a_gh200_hides_its_link(keys_offloaded):
    _, in_hbm, report = keys_offloaded
    (plan,) = report._plans
    assert replace(plan, target=gpu_of(132, like="gh200")).prediction.time_us < in_hbm


@pytest.mark.xdist_group("keys_offloaded")
def test_the_cost_model_knows_each_link_and_overlaps_it(keys_offloaded):
    model, in_hbm, report = keys_offloaded
    (pool,), time_us = report.to_dict()["pools"], report.to_dict()["predicted_us"]
    link_us = pool["bytes_loaded"] / pool["bytes_per_us"]
    assert max(link_us, in_hbm) < time_us < link_us + in_hbm / 2 and "47 GB/s (measured)" in str(report)
    (plan,) = report._plans
    assert replace(plan, target=gpu_of(132, like="gh200")).prediction.time_us < link_us
    offload(model, "*.k_proj", pool="cxl")
    assert "cxl pool" in (text := str(step_report(model))) and "(modelled)" in text


def test_a_budget_takes_tables_and_then_small_weights_from_all_over():
    model = decoder(SHAPES["llama-3.1-8b"], "meta")
    table, *rest = offload(model, budget=15.2e9 - 0.1e9)
    layers = [int(name.split(".")[2]) for name in rest]
    assert "embed" in table and all("k_proj" in name or "v_proj" in name for name in rest)
    assert len(rest) < 10 and layers[0] < 8 and layers[-1] > 23
    assert offload(model, budget=15.1e9) == []


def test_a_model_that_stays_on_the_cpu_beside_a_gpu_is_told_so(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    offload(stack("cpu"), "0", device="cpu")
    assert not caplog.text
    offload(stack("cpu"), "0")
    assert 'Pass it device="cuda"' in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Name the weights"),
        ({"names": ["0", "nine"]}, "matches 'nine'"),
        ({"budget": 1000}, r"at least [\d,]+ bytes"),
        ({"budget": float("nan")}, "number of bytes"),
        ({"budget": "12GB"}, "number of bytes"),
        ({"names": "0", "pool": "disk"}, "Choose from 'host', 'cxl'"),
    ],
)
def test_mistakes_move_nothing(arguments, message):
    model = stack("cpu")
    with pytest.raises(ValueError, match=message):
        offload(model, **arguments)
    assert not any(map(pool_of, model.parameters()))
