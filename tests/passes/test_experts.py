"""A batch's rows are grouped by the expert that they choose, and a router's small maps are one stage."""

import pytest
import torch
from support import assert_matches_eager, compiled, newest_ops, plan_of

from vdc_compiler.frontend.patterns import experts
from vdc_compiler.ir.routines.mma import Mma
from vdc_compiler.ir.routines.strip_mma import StripMma
from vdc_compiler.ir.stages import MapChain, MapStage


def two_matmuls(x, chosen, first, second, biases):
    """Each row has two picks. The first weight lies as `[out, in]`, and the second as `[in, out]`."""
    picks, rows = chosen.flatten(), x.repeat_interleave(2, 0)
    hidden = (torch.bmm(first[picks], rows[..., None])[..., 0] + biases[picks]).sign()
    return torch.bmm(hidden[:, None], second[picks])[:, 0]


@pytest.mark.emulated
def test_any_choice_of_experts_by_any_number_of_rows(device, launches, monkeypatch):
    """Small integers keep the sums exact. The choices leave experts idle, fill one block, and fill several."""
    monkeypatch.setattr(experts, "_MIN_SAVED_BYTES", 0)
    weights = [torch.randint(-1, 2, shape, device=device).bfloat16() for shape in ([5, 80, 32], [5, 80, 48], [5, 80])]
    ours = compiled(two_matmuls, device)
    for chosen in (torch.randint(5, (8, 2)), torch.full((7, 2), 3), torch.tensor([[0, 4]] * 4 + [[4, 2]])):
        x, chosen = torch.randint(-1, 2, (len(chosen), 32), device=device).bfloat16(), chosen.to(device)
        torch._dynamo.maybe_mark_dynamic(x, 0), torch._dynamo.maybe_mark_dynamic(chosen, 0)
        assert torch.equal(ours(x, chosen, *weights), two_matmuls(x, chosen, *weights))
    matmuls = [op.routine for op in newest_ops(launches[-1]) if isinstance(op.routine, Mma | StripMma)]
    assert len(set(launches)) == 1 and {type(each) for each in matmuls if each.has_rows} == {Mma, StripMma}


def test_grouping_must_save_more_than_its_hops_cost():
    assert not experts.is_worth_grouping(picks=8, matrices=128, matrix_bytes=6 << 20)
    assert experts.is_worth_grouping(picks=64, matrices=128, matrix_bytes=6 << 20)


def router(x, weight, bias):
    """The best experts of the best group. Two maps write the groups' scores, and a later stage polls them."""
    scores = (x @ weight.T).sigmoid() + bias
    groups = scores.view(4, 8).amax(-1)
    allowed = (groups * 0 - 9).scatter(0, groups.argmax()[None], 0.0)
    values, chosen = (scores.view(4, 8) + allowed[:, None]).flatten().topk(3)
    return values / values.sum(), chosen, allowed[:, None] * weight[:4].repeat(1, 8)


def test_the_choice_of_experts_comes_before_their_weights():
    def routed(x, gate, up, down):
        weights, chosen = (x @ gate.T).softmax(-1).topk(4)
        weights = weights / weights.sum()
        return (
            torch.bmm(down[chosen], torch.bmm(up[chosen], x.expand(4, -1)[..., None]).relu())[..., 0] * weights[:, None]
        )

    shapes = [256], [256, 256], [256, 64, 256], [256, 256, 64]
    stages = plan_of(routed, *(torch.empty(shape, device="meta").bfloat16() for shape in shapes)).fused.stages
    _, chain, first, _ = stages
    assert chain.results[0] == first.weights[0].index.matrices and len(chain.results) == 2


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_scores_of_every_kind_are_ranked_as_in_eager(device, dtype):
    special = [torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 0.0, 1e-40, -1e-40, -3.0, -2.0, 2.0]
    scores = torch.tensor(special * 6, dtype=dtype, device=device)[torch.randperm(72)]

    def both_orders(x):
        return [x.sort(descending=descending, stable=True).indices for descending in (False, True)]

    torch.testing.assert_close(compiled(both_orders, device)(scores), both_orders(scores.cpu()), check_device=False)


def test_a_router_in_float32_streams_its_half_weight(device):
    def scores(x, weight):
        return torch.nn.functional.linear(x.float(), weight.float())

    inputs = [torch.randint(-99, 99, (rows, 512)).bfloat16() for rows in (2, 64)]
    assert_matches_eager(scores, *inputs, device=device)
    assert len(plan_of(scores, *inputs).fused.stages) == 1


@pytest.mark.emulated
def test_a_routers_maps_take_no_hop(device):
    inputs = torch.randn(64), torch.randn(32, 64) / 8, torch.randn(32) / 10
    assert_matches_eager(router, *inputs, device=device)
    assert [type(stage) for stage in plan_of(router, *inputs).fused.stages[1:]] == [MapChain, MapStage]


def test_nothing_is_prefetched_where_loads_wait_for_a_router():
    def given(x, ids, router, experts):
        return torch.bmm(experts[ids], (x @ router.T)[:, :, None])

    def routed(x, ids, router, experts):
        return given(x, (x @ router.T).argmax(1) % len(experts), router, experts)

    shapes = [1, 4096], [4096, 4096], [4, 8192, 4096]
    x, router, experts = (torch.empty(shape, device="meta").bfloat16() for shape in shapes)
    plans = (plan_of(f, x, x[:, 0].long(), router, experts) for f in (given, routed))
    assert [bool(plan.schedule.ring.prefetch) for plan in plans] == [True, False]


def test_the_prediction_leaves_out_the_blocks_that_stay_empty():
    x, weights = (torch.empty(shape, device="meta").bfloat16() for shape in ([32, 2048, 1], [32, 4096, 2048]))
    plan = plan_of(lambda x, ids, weights: torch.bmm(weights[ids], x), x, x[:, 0, 0].long(), weights)
    distinct = 32 * (1 - (31 / 32) ** 32)
    read_us = distinct * weights[0].nbytes / plan.target.memory_bytes_per_us
    assert read_us < plan.prediction.time_us < 1.3 * read_us
