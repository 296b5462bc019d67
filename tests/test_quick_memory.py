"""Where the memory is quick, tiles wait for a product's input in registers. Where it is not, they wait in L2."""

from dataclasses import replace

import pytest
import torch
from stress import stressed
from support import compiled, gpu_of, plan_of
from torch.nn import functional as F

from vdc_compiler.ir.errors import ScheduleError
from vdc_compiler.ir.routines import Multiply
from vdc_compiler.ir.target import TARGETS
from vdc_compiler.ir.verify import verified

QUICK = gpu_of(3)
SLOW = replace(QUICK, memory_bytes_per_us=3 * 20e3)


def chain(x, first, second):
    return F.linear(F.linear(x, first).relu(), second.to(x.dtype))


def tensors(rows, depth, columns, dtype=torch.bfloat16, device="cpu"):
    """Small integers, so that the sums are exact."""
    x, first, second = (torch.randint(-1, 2, own, device=device) for own in [(rows, 32), (depth, 32), (columns, depth)])
    return x.bfloat16(), first.bfloat16(), second.to(dtype)


def early_pairs(schedule):
    return [op.routine.early_pairs for op in schedule.ops if isinstance(op.routine, Multiply)]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("sizes", "pairs"),
    [((1, 512, 20), 1), ((1, 2048, 110), 2), ((1, 1504, 50), 2), ((1, 3104, 70), 2), ((1, 4160, 70, torch.int8), 2)],
)
def test_early_tiles(device, launches, sizes, pairs):
    inputs = tensors(*sizes, device=device)
    expected = chain(*(own.double() for own in inputs)).bfloat16()
    assert torch.equal(compiled(chain, device, target=QUICK)(*inputs), expected)
    schedule = launches[-1].variant().plan.schedule
    assert max(early_pairs(schedule)) == pairs and not schedule.ring.prefetch


@pytest.mark.gpu
@pytest.mark.parametrize("like", ["h100", "a100"])
def test_early_tiles_under_stress(like):
    inputs = tensors(1, 4096, 900, device="cuda")
    with stressed():
        run = compiled(chain, "cuda", target=gpu_of(40, like))
        results = [run(*inputs) for _ in range(30)]
    expected = chain(*(own.double() for own in inputs)).bfloat16()
    assert all(torch.equal(own, expected) for own in results)


@pytest.mark.emulated
def test_prefetched_tiles(device, launches):
    inputs = tensors(1, 2048, 400, device=device)
    result = compiled(chain, device, target=SLOW if device == "cpu" else None)(*inputs)
    assert torch.equal(result, chain(*(own.double() for own in inputs)).bfloat16())
    schedule = launches[-1].variant().plan.schedule
    assert bool(schedule.ring.prefetch) != any(early_pairs(schedule)) == schedule.target.has_quick_memory


@pytest.mark.parametrize(("name", "pairs"), [("h100", [0, 0]), ("h200", [0, 2])])
def test_only_a_product_behind_a_hop_takes_tiles_early(name, pairs):
    schedule = plan_of(chain, *tensors(1, 4096, 4096), target=TARGETS[name]).schedule
    assert early_pairs(schedule) == pairs and bool(schedule.ring.prefetch) != any(pairs)


def test_tiles_may_not_overtake_others_or_wait_for_their_own_op():
    def all_early(op):
        return replace(op, routine=replace(op.routine, early_pairs=1)) if isinstance(op.routine, Multiply) else op

    schedule = plan_of(chain, *tensors(1, 20480, 96), target=QUICK).schedule
    assert early_pairs(schedule)[-2:] == [2, 0]  # the second product is in chunks
    for changes in ({"ops": tuple(map(all_early, schedule.ops))}, {"ring": replace(schedule.ring, run_ahead=False)}):
        with pytest.raises(ScheduleError, match=r"^slot lifetime.*early"):
            verified(replace(schedule, **changes))
