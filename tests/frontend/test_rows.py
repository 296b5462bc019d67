"""A few plans serve any number of rows up to 64, and what lies past a call's last row is never touched."""

import pytest
import torch
import transformers
from families import FAMILIES, GROUPED, VOCABULARY, causal_model
from static_steps import static_cache
from support import assert_matches_eager, compiled, gpu_of
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from vdc_compiler.cli.gate import judge
from vdc_compiler.cli.models import randomised
from vdc_compiler.sim import load


def with_rows(*tensors):
    for tensor in tensors:
        torch._dynamo.mark_dynamic(tensor, 0)
    return tensors


def assert_accurate(run, function, *inputs):
    """The first input's first axis counts rows, and so does any other's of that length."""
    precise, copies = [x.double() if x.is_floating_point() else x.clone() for x in inputs], [x.clone() for x in inputs]
    with_rows(*(x for x in copies if len(x) == len(inputs[0])))
    for results in zip(*map(tree_leaves, (run(*copies), function(*inputs), function(*precise))), strict=True):
        assert (verdict := judge(*results)).passed, verdict


@pytest.mark.emulated
def test_six_plans_serve_2_to_64_rows(device, plans, launches):
    def block(x, up, down):
        hidden = F.silu(F.rms_norm(x, [128]) @ up.T)
        return x + hidden @ down.T, hidden.amax(0)

    run = compiled(block, device, fallback=None, target=gpu_of(3) if device == "cpu" else None)
    up, down = (torch.randn(shape, device=device).bfloat16() / 12 for shape in ((256, 128), (128, 256)))
    counts = range(2, 65) if device == "cuda" else (3, 2, 4, 8, 5, 9, 12, 13, 31, 17, 33, 64)
    for rows in counts:
        assert_accurate(run, block, torch.randn(rows, 128, device=device).bfloat16(), up, down)
    assert (len(plans), len(launches)) == (6, len(counts))


def test_a_plan_for_many_rows_does_not_serve_few(plans, launches, caplog):
    layer = torch.nn.Linear(16, 16)
    run = torch.compile(lambda x: layer(x).relu(), backend="vdcores", dynamic=True, options={"target": gpu_of(2)})
    for rows in (100, 7, 65, 5, 3000):
        torch.testing.assert_close(run(x := torch.randn(rows, 16)), layer(x).relu())
    assert len(plans) == 2 and launches[0] is launches[2] is launches[4] is not launches[1]
    assert caplog.text.count("its number of rows varies") == 1


@pytest.mark.emulated
def test_any_number_of_rows_stays_in_the_launch_if_it_must(device, plans):
    for dtype in (torch.bfloat16, torch.float32):
        run, weight = compiled(F.linear, device), torch.randn(24, 64, device=device, dtype=dtype)
        for rows in (129, 200, 255):
            assert_accurate(run, F.linear, torch.randn(rows, 64, device=device, dtype=dtype), weight)
    assert len(plans) == 2


def test_an_op_that_needs_its_sizes_gets_a_plan_for_each_batch(plans, caplog):
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 16)).eval()
    run = torch.compile(net, backend="vdcores", dynamic=True, options={"target": gpu_of(2)})
    for rows in (5, 6, 5):
        torch.testing.assert_close(run(x := torch.randn(rows, 16)), net(x))
    assert len(plans) == 2 and "ATen" not in caplog.text


@pytest.mark.emulated
@pytest.mark.parametrize("keys", [40, 2100], ids=["fixed splits", "balanced splits"])
def test_dead_requests_read_no_cache(device, plans, keys):
    """The simulator refuses any read past a tensor's end."""

    def step(query, cache, new, at, lengths):
        cache[:, :, :, at] = new
        mask = torch.arange(keys, device=device) < lengths[:, None, None, None]
        return F.scaled_dot_product_attention(query, cache[:, 0], cache[:, 1], mask, enable_gqa=True), cache

    run = compiled(step, device, target=gpu_of(12))
    for rows in (5, 8, 6):
        shapes = [(rows, 2, 1, 64), (rows, 2, 1, keys, 64), (rows, 2, 1, 1, 64)]
        lengths = torch.tensor([keys, 3, keys // 2, 7, 1, 30, 9, 2][:rows], device=device)
        query, cache, new = (torch.randn(shape, device=device).bfloat16() for shape in shapes)
        assert_accurate(run, step, query, cache, new, torch.tensor([2], device=device), lengths)
    assert len(plans) == 1


@pytest.mark.emulated
def test_a_matrix_for_each_head_takes_more_rows_than_an_mma(device, launches):
    """As in latent attention, where ending the launch would also copy the cache."""

    def by_head(x, first, second):
        return (x.transpose(0, 1) @ first @ second.mT).transpose(0, 1)

    run, weights = compiled(by_head, device), [torch.randn(2, n, 256, device=device).bfloat16() / 8 for n in (80, 24)]
    assert_accurate(run, by_head, torch.randn(33, 2, 80, device=device).bfloat16(), *weights)
    torch._dynamo.reset()
    fixed = torch.randn(41, 2, 80).bfloat16(), *(weight.cpu() for weight in weights)
    assert_matches_eager(by_head, *fixed, device=device)
    assert not any(variant.plan.slow_paths for each in launches for variant in each._variants.values())


@pytest.mark.emulated
def test_dead_rows_load_no_expert(device, plans, monkeypatch):
    def routed(x, ids, experts):
        return torch.bmm(experts[ids], x[:, :, None])[:, :, 0]

    landed, land = [], load._land
    monkeypatch.setattr(load, "_land", lambda *args: landed.append(1) or land(*args))
    run, experts, tiles = compiled(routed, device), torch.randn(4, 32, 128, device=device).bfloat16(), []
    for rows in (5, 8):
        x, ids = with_rows(torch.randn(rows, 128, device=device).bfloat16(), torch.randint(4, (rows,), device=device))
        results = run(x, ids, experts), routed(x, ids, experts), routed(x.double(), ids, experts.double())
        assert judge(*results).passed
        tiles.append(len(landed) / rows)
        landed.clear()
    assert len(plans) == 1 and tiles[0] == tiles[1]


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3-moe"])
def test_a_decoder_at_any_batch_size(device, plans, launches, name):
    model = causal_model(*FAMILIES.get(name, ("llama", GROUPED))).to(device)
    ours = compiled(model, device, fallback=None, target=gpu_of(3) if device == "cpu" else None)

    def logits(forward, ids):
        cache = static_cache(model, len(ids), 10)
        model(ids[:, :-1], past_key_values=cache)
        with_rows(*(rows for layer in cache.layers for rows in (layer.keys, layer.values)))
        return forward(*with_rows(ids[:, -1:].clone()), past_key_values=cache).logits

    batches = [torch.randint(1, VOCABULARY, (rows, 5), device=device) for rows in (7, 5, 8)]
    results = [torch.cat([logits(forward, ids) for ids in batches]) for forward in (ours, model)]
    assert (len(plans), len(launches)) == (1, 3)
    verdict = judge(*results, torch.cat([logits(model.double(), ids) for ids in batches]))
    assert verdict.passed, verdict


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("batch", [1, 2])
def test_an_encoder_is_one_launch_at_every_length(device, plans, launches, batch, dtype, caplog):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=VOCABULARY, **sizes))
    model = randomised(model.eval().requires_grad_(False)).to(device, dtype)
    ours = compiled(model, device, fallback=None, target=gpu_of(3) if device == "cpu" else None)
    queries = [torch.randint(1, VOCABULARY, (batch, n // batch), device=device) for n in (9, 64, 37, 50)]

    def embedded(forward):
        outputs = [forward(ids, attention_mask=(ids % 7 > 0).long()).to_tuple() for ids in queries]
        return torch.cat([result.flatten() for result in tree_leaves(outputs)])

    verdict = judge(embedded(ours), embedded(model), embedded(model.double()))
    assert verdict.passed, verdict
    assert (len(plans), len(launches)) == (2, len(queries)) and "ATen" not in caplog.text
