"""States that are updated and read out in one stage."""

from functools import partial

import pytest
import torch
from support import assert_matches_eager, compiled, gpu_of, plan_of

from vdc_compiler.ir.expr.digits import owning_terms, spell_out
from vdc_compiler.ir.expr.index import Var, unflatten
from vdc_compiler.ir.graph import Recurrence


def delta_rule(state, query, key, value, decay):
    """The sums run down the state's columns, and the update needs one of them."""
    key = key * key.square().sum(-1, keepdim=True).rsqrt()
    new = state * decay.sigmoid()[..., None]
    new = new + key[..., None] * (value - (new * key[..., None]).sum(-2))[..., None, :]
    state.copy_(new)
    return (new * query[..., None]).sum(-2)


def state_space(state, query, key, value, decay):
    """Here they run along its rows, as a batched matmul."""
    state.copy_(new := state * decay.sigmoid()[..., None] + key[..., None] * value[..., None, :])
    return (new @ value[..., None])[..., 0]


def in_a_ring(ring, query, key, value, decay, length):
    rows = torch.arange(len(ring), device=ring.device)
    result = delta_rule(state := ring[rows, length % 3], query, key, value, decay)
    ring[rows, (length + 1) % 3] = state
    return result


def three_tokens(ring, query, key, value, decay, length):
    rows, results, states = torch.arange(len(ring), device=ring.device), [], []
    state = ring[rows, length % 4]
    for token in range(3):
        results.append(delta_rule(state, query.roll(token, -1), key + token, value, decay))
        states.append(state.clone())
    for token, state in enumerate(states, 1):
        ring[rows, (length + token) % 4] = state
    return results


def convolved_tokens(ring, query, key, value, decay, length, tokens=3):
    """Each token's key takes in the one before, and its readout a norm."""
    rows, results, states = torch.arange(len(ring), device=ring.device), [], []
    state, last = ring[rows, length % 4], query
    for token in range(tokens):
        new = (key * (token + 1)).sin()
        result = delta_rule(state, query, (new + last).tanh(), value, decay)
        results.append(result * result.square().mean(-1, keepdim=True).rsqrt())
        states.append(state.clone())
        last = new
    for token, state in enumerate(states, 1):
        ring[rows, (length + token) % 4] = state
    return torch.stack(results, dim=1)


def changes_its_rule(ring, query, key, value, decay, length):
    rows = torch.arange(len(ring), device=ring.device)
    ring[rows, (length + 1) % 4] = first = ring[rows, length % 4] + key[..., None]
    ring[rows, (length + 2) % 4] = second = first * key[..., None]
    return (first * query[..., None]).sum(-2), (second * query[..., None]).sum(-2)


def skips_a_version(ring, query, key, value, decay, length):
    rows = torch.arange(len(ring), device=ring.device)
    old = ring[rows, length % 4]
    ring[rows, (length + 1) % 4] = first = old * 0.5 + key[..., None]
    ring[rows, (length + 2) % 4] = second = first - old
    return (second * query[..., None]).sum(-2)


def mixes_columns(state, query, key, value, decay):
    state.copy_(new := state.roll(1, -1) + key[..., None])
    return (new * query[..., None]).sum(-2)


def shows_the_old_state(state, *vectors):
    return state.amax(-1), delta_rule(state, *vectors)


def overwrites_an_operand(state, query, key, value, decay):
    state.copy_(new := torch.addcmul(key[..., None] * state, state, decay[..., None]))
    result = (new * query[..., None]).sum(-2)
    key[:, 1] = 5
    return result, key * 2


def in_any_slot(pool, query, key, value, decay, slot):
    """One row may read what another writes."""
    result = delta_rule(state := pool[slot], query, key, value, decay)
    pool[slot.flip(0)] = state
    return result


def operands(*state):
    return [torch.randn(*state, 48, 32), *(torch.randn(2, 3, size) for size in (48, 48, 32, 48))]


def recurrences(function, inputs, **options):
    return sum(isinstance(stage, Recurrence) for stage in plan_of(function, *inputs, **options).fused.stages)


@pytest.mark.emulated
def test_a_ring_of_versions(device):
    """With five SMs, the work items take two waves, and those two more on a budget."""
    inputs, options = [*operands(2, 3, 3), torch.tensor([5, 9])], {"target": gpu_of(5), "sms": 3}
    assert_matches_eager(in_a_ring, *inputs, device=device, **options)
    assert recurrences(in_a_ring, inputs, **options) == 1


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("step", "found"), [(three_tokens, 1), (convolved_tokens, 1), (changes_its_rule, 0), (skips_a_version, 0)]
)
def test_several_tokens_take_one_pass_if_each_does_the_same_to_the_last_state(device, step, found):
    inputs = [*operands(2, 4, 3), torch.tensor([6, 9])]
    assert_matches_eager(step, *inputs, device=device)
    assert recurrences(step, inputs) == found


def test_a_further_token_takes_no_further_stage_or_routine():
    inputs = [*operands(2, 4, 3), torch.tensor([6, 9])]
    few, more = (plan_of(partial(convolved_tokens, tokens=tokens), *inputs) for tokens in (2, 3))
    assert (len(few.fused.stages), len(few.program.routines)) == (len(more.fused.stages), len(more.program.routines))


@pytest.mark.parametrize("step", [delta_rule, state_space])
def test_no_hop_comes_before_the_readout(device, step):
    assert_matches_eager(step, *operands(2, 3), device=device, target=gpu_of(12))
    plan = plan_of(step, *operands(2, 3))
    assert isinstance(plan.fused.stages[0], Recurrence) and not plan.slow_paths


@pytest.mark.parametrize("step", [mixes_columns, shows_the_old_state, overwrites_an_operand, in_any_slot])
def test_what_is_no_recurrence_is_still_right(device, step):
    inputs = [*operands(2, 3), *[torch.tensor([0, 1])] * (step is in_any_slot)]
    assert_matches_eager(step, *inputs, device=device)
    assert not recurrences(step, inputs)


def test_a_state_whose_strides_vary_runs_under_a_budget(device):
    inputs = [torch.randn(16, 16, 4, 6, device=device).permute(3, 2, 1, 0), *torch.randn(4, 6, 4, 16, device=device)]
    weight = torch.eye(16, device=device)  # A matmul bounds the rows.
    expected = delta_rule(old := inputs[0].clone(), *inputs[1:])
    for x in inputs:
        torch._dynamo.mark_dynamic(x, 0)
    step = compiled(lambda *args: delta_rule(*args) @ weight, device, target=gpu_of(12), sms=11)
    torch.testing.assert_close((step(*inputs), inputs[0]), (expected, old), rtol=1e-4, atol=1e-4)


def test_two_states_with_one_readout(device):
    def step(first, second, *vectors):
        first.mul_(0.5), second.add_(vectors[0][..., None])
        return (first * second).sum(-2)

    assert_matches_eager(step, torch.randn(2, 3, 48, 32), *operands(2, 3), device=device)


def test_work_items_own_an_element_only_if_its_offset_tells_them_apart():
    item, row, column = Var("work_item", 24), Var("row", 8), Var("column", 4)

    def is_owned(*offsets):
        terms = owning_terms(offsets, lambda atom: atom.free == {item})
        return terms is not None and spell_out([atom for atom, _ in terms], item)

    head, block = unflatten(item + 0, (6, 4))
    apart = head * 128 + row * 16 + block * 4 + column
    assert is_owned(apart, apart - column)
    assert not is_owned(head * 128 + row * 16 + block * 3 + column)
    assert not is_owned(head * 128 + row * 16 + column)
    assert not is_owned(apart, apart + 4) and not is_owned(apart, apart + column)


def test_large_states_leave_less_of_l2_to_prefetches():
    def prefetched_tiles(rows):
        def step(weight, *inputs):
            return delta_rule(*inputs).flatten(1).bfloat16() @ weight.T

        shapes = (rows, 32, 128, 128), *[(rows, 32, 128)] * 3, (rows, 32, 1)
        inputs = [torch.empty(shape, device="meta") for shape in shapes]
        return plan_of(step, torch.empty(8192, 4096, device="meta").bfloat16(), *inputs).schedule.ring.prefetch

    assert (prefetched_tiles(1), prefetched_tiles(8)) == (12, 8)
