"""Attention: its masks, its splits, and the cache rows that it must and must not see."""

import pytest
import torch
from support import assert_matches_eager, compiled, gpu_of, plan_of
from torch.nn.functional import scaled_dot_product_attention as sdpa

from vdc_compiler import explain
from vdc_compiler.frontend.capture import attention
from vdc_compiler.ir.graph import Attention
from vdc_compiler.ir.routines.attend import Attend

pytestmark = pytest.mark.emulated


def inputs(batch, heads, key_heads, tokens, keys, size, dtype=torch.bfloat16):
    query = torch.randn(batch, heads, tokens, size) * 2
    return [x.to(dtype) for x in (query, *torch.randn(2, batch, key_heads, keys, size))]


def grouped(query, key, value, mask=None):
    return sdpa(query, key, value, mask, enable_gqa=True)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 4, 1, 1, 1500, 128),  # several splits
        (1, 2, 2, 3, 900, 64, torch.float16),
        (3, 8, 1, 4, 70, 32),  # two blocks of query rows
        (2, 10, 2, 4, 333, 80),  # a short last block of query rows
        (1, 2, 1, 2, 300, 256),
        (9, 2, 2, 1, 1, 16),
        (2, 4, 2, 3, 50, 24, torch.float32),  # written out as reductions
    ],
    ids=str,
)
def test_sizes(device, sizes):
    assert_matches_eager(grouped, *inputs(*sizes), device=device)


@pytest.mark.parametrize(("heads", "tokens", "size"), [(20, 1, 512), (12, 3, 64)])
def test_few_splits_leave_an_sm_to_each_slice_of_the_rows(device, heads, tokens, size):
    block, target = 8 * min(1024 // size, 16), gpu_of(10)
    *operands, holes = *inputs(1, heads, 1, tokens, 30 * block, size), masks("holes", 1, heads, tokens, 30 * block)
    for blocks in (1, 6, 11):  # one split, a few, and too many for slices
        mask = holes & (torch.arange(30 * block) < blocks * block - 7)
        assert_matches_eager(grouped, *operands, mask, device=device, target=target)
    ops = plan_of(grouped, *operands, holes, target=target).schedule.ops
    assert [bool(op.routine.row_slice) for op in ops if isinstance(op.routine, Attend)] == [True]


def test_query_rows_take_the_sms_that_one_pass_would_leave_idle():
    def rows(sms):
        operands = *inputs(1, 4, 1, 16, 384, 128), masks("holes", 1, 4, 16, 384)
        ops = plan_of(grouped, *operands, target=gpu_of(sms)).schedule.ops
        return {op.routine.rows for op in ops if isinstance(op.routine, Attend)}

    assert (rows(3), rows(5)) == ({64}, {16})


@pytest.mark.parametrize("sizes", [(16, 8, 600, 128), (9, 5, 300, 256), (20, 1, 300, 512)], ids=str)
def test_many_query_rows_share_one_pass_over_the_keys(device, sizes):
    heads, tokens, keys, size = sizes
    operands = *inputs(1, heads, 1, tokens, keys, size), masks("holes", 1, heads, tokens, keys)
    assert_matches_eager(grouped, *operands, device=device, target=gpu_of(2))
    ops = plan_of(grouped, *operands, target=gpu_of(2)).schedule.ops
    assert [op.routine.rows for op in ops if isinstance(op.routine, Attend)] == [heads * tokens]


@pytest.mark.parametrize(("sms", "rows"), [(10, 3), (35, 8)])
def test_many_splits_share_their_merge_and_give_the_same_bits_in_waves(device, sms, rows):
    operands = inputs(1, rows, 1, 1, sms * 48 - 5, 512)
    assert_matches_eager(grouped, *operands, device=device, target=gpu_of(sms))
    operands = [x.to(device) for x in operands]
    assert plan_of(grouped, *operands, target=gpu_of(sms)).fused.stages[-1].splits.max_splits == sms
    assert torch.equal(*(compiled(grouped, device, target=gpu_of(sms), sms=n)(*operands) for n in (None, 6)))


def masks(kind, batch, heads, tokens, keys):
    holes = torch.rand(batch, heads, tokens, keys) < 0.7
    window = (torch.arange(keys) >= 130 * torch.arange(batch).view(-1, 1, 1, 1)) & (torch.arange(keys) < keys - 45)
    return {
        "window": window,
        "holes": holes & window,
        "additive": torch.randn(holes.shape).masked_fill(~holes, float("-inf")).bfloat16(),
    }[kind]


@pytest.mark.parametrize("kind", ["window", "holes", "additive"])
def test_masks(device, kind):
    query, key, value = inputs(2, 4, 1, 2, 700, 128)

    def masked(query, key, value, mask):
        return grouped(query, key, value, mask)

    assert_matches_eager(masked, query, key, value, masks(kind, 2, 4, 2, 700), device=device)


def test_causal(device):
    assert_matches_eager(
        lambda *qkv: sdpa(*qkv, is_causal=True, scale=0.1), *inputs(1, 2, 2, 40, 40, 64), device=device
    )


def test_causal_with_a_mask(device):
    def attend(query, key, value, mask):
        """What `capture` makes of it, in the releases of torch that accept both."""
        return attention(query, key, value, mask, True, None, False, (0, 1, 2, 3))

    query, key, value = (x.to(device) for x in inputs(1, 2, 2, 4, 4, 16))
    mask = torch.tensor([[True, False, True, True]], device=device)
    both = compiled(grouped, device)(query, key, value, mask.expand(4, 4).tril())
    assert torch.equal(compiled(attend, device)(query, key, value, mask), both)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_dead_keys_reach_nothing(device, dtype):
    query, key, value = (x.to(device) for x in inputs(3, 2, 1, 2, 200, 64, dtype))
    live = (torch.rand(3, 1, 1, 200, device=device) < 0.5).repeat(1, 1, 2, 1)
    dead = ~live[:, :, 0, :, None]
    live[1], live[2, :, 1] = False, False
    attend = compiled(grouped, device)
    clean = attend(query, key, value, live)
    poisoned = attend(query, key.masked_fill(dead, float("nan")), value.masked_fill(dead, float("nan")), live)
    assert torch.equal(clean, poisoned)
    assert clean[0].all() and not clean[1].any() and not clean[2, :, 1].any()


def test_rows_written_in_the_same_launch_are_seen(device):
    def step(query, keys, values, new_key, new_value, at):
        keys[:, :, at], values[:, :, at] = new_key * 2, new_value
        return grouped(query, keys, values)

    _, new_key, new_value = inputs(2, 4, 2, 3, 3, 128)
    at = torch.tensor([499, 7, -200])
    assert_matches_eager(step, *inputs(2, 4, 2, 3, 500, 128), new_key, new_value, at, device=device)


def test_keys_that_the_launch_computes(device):
    def attend(query, key, value):
        return sdpa(query, key.flip(2).tanh(), value.transpose(2, 3))

    assert_matches_eager(attend, *inputs(2, 2, 2, 2, 64, 64), device=device)


def written_out(kind):
    def attend(query, key, value, mask):
        key, value = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (key, value))
        scores = query @ key.mT * 0.2
        if kind == "capped":
            scores = (scores / 3).tanh() * 3 + torch.where(mask, 0, -3e38).to(query.dtype)
        elif kind == "filled":
            scores = scores.masked_fill(~mask, float("-inf"))
        elif kind == "nudged":
            scores = scores + mask
        elif kind == "reversed":
            scores = scores.flip(-1)
        elif kind == "by position":
            scores = scores * torch.arange(scores.shape[-1], device=scores.device).cos().to(query.dtype)
        weights = scores.softmax(-2 if kind == "down the queries" else -1, dtype=torch.float32).to(query.dtype)
        return (weights.flip(1) if kind == "other heads" else weights) @ value

    return attend


@pytest.mark.parametrize("kind", ["capped", "filled", "nudged"])
def test_attention_that_is_written_out(device, kind):
    operands = *inputs(2, 4, 2, 2, 200, 32), masks("window", 2, 4, 2, 200)
    (stage,) = (stage for stage in plan_of(written_out(kind), *operands).fused.stages if isinstance(stage, Attention))
    assert stage.key.shape[1] == 2 and stage.key.strided.buffer.name.startswith("in")
    assert_matches_eager(written_out(kind), *operands, device=device)


@pytest.mark.parametrize(
    ("dtype", "fill"), [(torch.float16, torch.finfo(torch.float16).min), (torch.bfloat16, -1e4)], ids=str
)
def test_a_fully_masked_row_is_as_in_eager(device, dtype, fill):
    """Adding such a mask rounds the scores away, so the row's weights are equal. With -inf, they are NaN."""
    query, key, value = (x.to(device) for x in inputs(1, 4, 2, 3, 40, 16, dtype))
    mask = torch.zeros(1, 1, 3, 40, dtype=dtype, device=device)
    mask[..., 0, 25:], mask[..., 1, :], mask[..., 2, :] = fill, fill, -torch.inf
    attend = written_out("nudged")
    ours, eager = compiled(attend, device)(query, key, value, mask), attend(query, key, value, mask)
    assert eager[:, :, 2].isnan().all()
    torch.testing.assert_close(ours, eager, rtol=0, atol=0.03, equal_nan=True)


def test_keys_under_the_least_number_are_skipped_unless_a_row_has_no_others(device):
    query, key, value = (x.to(device) for x in inputs(2, 4, 2, 2, 300, 16))
    mask = torch.full((2, 1, 2, 300), torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16, device=device)
    mask[0, :, 0, 130:140], mask[0, :, 1, 135:150], mask[1, :, 0, :9] = 0, -1e4, 0
    attend, unread = written_out("nudged"), value.clone()
    unread[0, :, :130], unread[0, :, 150:] = torch.nan, torch.nan
    ours = compiled(attend, device)(query, key, unread, mask)
    torch.testing.assert_close(ours, attend(query, key, value, mask), rtol=0, atol=0.03)


def test_patterns_are_matched_before_fallbacks_are_chosen():
    """Alone, the first matmul would go to cuBLAS. The mask comes from ATen, a launch later than the scores could."""

    def attend(query, key, value, mask):
        return written_out("nudged")(query, key.tanh().frexp()[0], value, mask.frexp()[0].sin().frexp()[0])

    operands = [x.to("meta") for x in (*inputs(1, 64, 32, 1, 1, 128), torch.zeros(1, 1, 1, 1).bfloat16())]
    operands[1:] = (x.new_empty(*x.shape[:2], 8192, 128) for x in operands[1:3])
    report = explain(attend, *operands, operands[0].new_empty(1, 1, 1, 8192))
    assert {fallback["op"] for fallback in report.to_dict()["fallbacks"]} == {"aten.frexp.Tensor"}
    assert [any(isinstance(stage, Attention) for stage in plan.fused.stages) for plan in report._plans][-1]
    assert not report.to_dict()["slow_paths"]


def test_an_additive_mask_on_meta_tensors():
    operands = (x.to("meta") for x in (*inputs(1, 4, 2, 1, 64, 16), torch.zeros(1, 1, 1, 64).bfloat16()))
    assert explain(grouped, *operands, options={"fallback": "error"}).to_dict()["launches"] == 1


def test_what_only_looks_like_attention():
    operands = *inputs(1, 4, 2, 2, 24, 16), None
    for kind in ("reversed", "by position", "down the queries", "other heads"):
        assert "Attend<" not in plan_of(written_out(kind), *operands).cuda
        assert_matches_eager(written_out(kind), *operands)


def attention_stage(function, *operands):
    plan = plan_of(function, *operands, target=gpu_of(7))
    (stage,) = (stage for stage in plan.fused.stages if isinstance(stage, Attention))
    assert not plan.slow_paths
    return stage


def test_keys_and_values_of_different_sizes(device):
    query, key, _ = inputs(1, 6, 2, 1, 100, 48)
    operands = query, key, torch.randn(1, 2, 100, 512).bfloat16()
    assert_matches_eager(grouped, *operands, device=device)
    assert attention_stage(grouped, *operands).result_size == 512


def with_sinks(query, key, value, mask, sinks):
    logits = torch.cat([query @ key.mT / 8 + mask, sinks.view(1, -1, 1, 1).expand(*query.shape[:3], 1)], -1)
    return (logits - logits.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ value


def test_sinks(device):
    """One request has several splits, and the other no live key."""
    live = torch.arange(1000) < torch.tensor([950, 0]).view(2, 1, 1, 1)
    operands = (
        *inputs(2, 1, 1, 3, 1000, 32),
        torch.where(live, 0, -torch.inf).bfloat16(),
        torch.tensor([7.0]).bfloat16(),
    )
    assert_matches_eager(with_sinks, *operands, device=device)
    assert attention_stage(with_sinks, *operands).sinks


def latent(query, rows, shared, weight):
    """Each head's keys and values are a linear map of the same rows."""
    key, value = (rows @ weight.T).view(*rows.shape[:2], query.shape[1], -1).transpose(1, 2).split([128, 16], -1)
    return sdpa(query, torch.cat([key, shared.expand(-1, query.shape[1], -1, -1)], -1), value)


def test_latent_keys_are_not_widened(device):
    shapes = (2, 5, 2, 128 + 64), (2, 120, 272), (2, 1, 120, 64), (5 * (128 + 16), 272)
    query, rows, shared, weight = (torch.randn(shape).bfloat16() for shape in shapes)
    assert_matches_eager(latent, *(operands := (query, rows, shared, weight / 8)), device=device)
    assert attention_stage(latent, *operands).is_latent
