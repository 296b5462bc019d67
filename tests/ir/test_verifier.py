"""Each way to break a schedule is caught by the verifier, and shows on the simulator."""

from dataclasses import dataclass, replace

import pytest
import torch
from support import gpu_of, plan_of
from torch.nn import functional as F

from vdc_compiler import explain
from vdc_compiler.codegen import encode
from vdc_compiler.ir.errors import ScheduleError
from vdc_compiler.ir.instructions import FORMATS, Opcode
from vdc_compiler.ir.program import Cause
from vdc_compiler.ir.routines.attend import Attend
from vdc_compiler.ir.routines.base import ComputeRoutine, Effects
from vdc_compiler.ir.routines.loads import LoadWeights
from vdc_compiler.ir.routines.loops import Loops
from vdc_compiler.ir.routines.mma import Mma
from vdc_compiler.ir.schedule import Wait
from vdc_compiler.ir.verify import verified
from vdc_compiler.passes.schedule.synchronise import synchronise
from vdc_compiler.sim import simulate

SEEDS = range(12)


def program(x, first, second):
    result = F.linear(F.linear(x, first).relu(), second)
    x.zero_()
    return result


def tensors():
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(-2, 3, shape, generator=generator).float() for shape in [(2, 1024), (96, 1024), (64, 96)]]


@pytest.fixture(scope="module")
def polling():
    return explain(program, *tensors(), options={"target": gpu_of(4)})._plans[0].schedule


@pytest.fixture(scope="module")
def schedule(polling):
    """With a signal for every hand-over."""
    return replace(polling, ops=synchronise(polling.ops, (), polling.target), polled=frozenset())


def run(program_, seed):
    """The fault, or else whether the result is right. The inputs are small integers, so it must be exact."""
    x, first, second = tensors()
    expected, result = program(x.clone(), first, second), torch.full((2, 64), float("nan"))
    fault = simulate(program_, [x, first, second, result], seed=seed)
    return fault.cause if fault else torch.equal(result, expected) and not x.any()


def outcomes(schedule):
    return {run(encode(schedule), seed) for seed in SEEDS}


def changed(schedule, which, change, nth=0):
    index = [index for index, op in enumerate(schedule.ops) if which(op)][nth]
    new = change(schedule.ops[index])
    return replace(schedule, ops=(*schedule.ops[:index], *([new] if new else []), *schedule.ops[index + 1 :]))


def of(kind):
    return lambda op: isinstance(op.routine, kind)


def waiting(op):
    return bool(op.waits)


def refused(schedule, rule):
    with pytest.raises(ScheduleError, match=f"^{rule}"):
        verified(schedule)
    return schedule


def test_sound_schedules_pass_under_every_interleaving(schedule, polling):
    assert polling.polled and sum(map(waiting, polling.ops)) < sum(map(waiting, schedule.ops))
    assert outcomes(verified(schedule)) == outcomes(verified(polling)) == {True}


def test_the_simulator_runs_the_streams(schedule):
    program_ = encode(schedule)
    start = next(start for name, start, _ in FORMATS["load"].places(Opcode.LOAD_WEIGHTS) if name == "row_stride")
    program_.streams["load"][0, start] -= 1
    assert run(program_, seed=0) is False


def test_budgets(schedule):
    ring = schedule.ring
    refused(replace(schedule, target=replace(schedule.target, sms=3)), "budget")
    refused(replace(schedule, ring=replace(ring, slots=ring.slots + 1)), "budget")
    refused(replace(schedule, ring=replace(ring, in_flight=ring.slots + 1)), "budget")
    refused(replace(schedule, ring=replace(ring, start_bytes=ring.start_bytes - 1024)), "budget")


def test_a_tile_that_nobody_loads(schedule):
    broken = refused(changed(schedule, of(LoadWeights), lambda op: None, nth=-1), "slot lifetime")
    assert outcomes(broken) == {Cause.SLOT_TIMEOUT}


def test_tiles_in_the_wrong_order(schedule):
    first, second = filter(of(LoadWeights), schedule.ops)
    ops = tuple({first: second, second: first}.get(op, op) for op in schedule.ops)
    assert True not in outcomes(refused(replace(schedule, ops=ops), "slot lifetime"))


def test_a_slot_that_is_never_freed(schedule):
    refused(changed(schedule, of(Mma), lambda op: None, nth=-1), "slot lifetime")


def test_more_slots_held_than_there_are(schedule):
    refused(replace(schedule, ring=replace(schedule.ring, slots=0)), "slot lifetime")


def test_a_local_that_was_never_written(schedule):
    broken = refused(changed(schedule, of(Loops), lambda op: replace(op, routine=Loops(()))), "arena lifetime")
    assert outcomes(broken) == {False}


def test_locals_that_overlap(schedule):
    def overlay(op):
        return replace(op, routine=replace(op.routine, partials=replace(op.routine.partials, start_bytes=0)))

    refused(changed(schedule, of(Mma), overlay), "arena lifetime")


@pytest.mark.parametrize(("error", "outcome"), [(1, Cause.SIGNAL_TIMEOUT), (-3, False)])
def test_a_wrong_count(schedule, error, outcome):
    def miscount(op):
        return replace(op, waits=tuple(Wait(wait.signal, wait.count + error) for wait in op.waits))

    assert outcome in outcomes(refused(changed(schedule, waiting, miscount, nth=-1), "signal count"))


def test_a_signal_that_nobody_raises(schedule):
    broken = changed(schedule, lambda op: op.signal is not None, lambda op: replace(op, signal=None))
    assert outcomes(refused(broken, "signal count")) == {Cause.SIGNAL_TIMEOUT}


def test_a_wait_cycle(schedule):
    later = [op for op in schedule.ops if op.waits][-1].waits
    broken = changed(schedule, of(LoadWeights), lambda op: replace(op, waits=later))
    assert outcomes(refused(broken, "wait cycle")) == {Cause.SIGNAL_TIMEOUT}


@pytest.mark.parametrize("nth", [0, 1], ids=["write after read", "read after write"])
def test_a_missing_wait(schedule, nth):
    assert False in outcomes(refused(changed(schedule, waiting, lambda op: replace(op, waits=()), nth), "race"))


def test_polling_what_is_never_reset(schedule):
    refused(replace(schedule, polled=frozenset(schedule.outputs)), "race")


def test_an_output_that_is_never_written(schedule):
    refused(changed(schedule, lambda op: op.kind == "store", lambda op: None, nth=-1), "race")


@dataclass(frozen=True)
class Stranger:
    """Not a routine at all."""

    source: object


@dataclass(frozen=True)
class Secretive(ComputeRoutine):
    """A routine that does not declare what it touches."""

    source: object
    header = "elementwise/loops.cuh"
    duration_us = describe = emit_cuda = simulate = None

    def declare_effects(self):
        return Effects()


@pytest.mark.parametrize("kind", [Stranger, Secretive])
def test_a_routine_that_cannot_be_accounted_for(schedule, kind):
    last, mma = schedule.ops[-1], next(filter(of(Mma), schedule.ops)).routine
    for source in (schedule.outputs[0], mma.x, mma.tiling):
        refused(replace(schedule, ops=(*schedule.ops, replace(last, routine=kind(source)))), "effects")


@pytest.mark.parametrize("left_out", ["header", "declare_effects", "duration_us", "describe", "emit_cuda", "simulate"])
def test_a_routine_with_a_part_left_out_cannot_be_defined(left_out):
    parts = {name: part for name, part in vars(Secretive).items() if not name.startswith("_") and name != left_out}
    with pytest.raises(TypeError, match=f"Partial does not define {left_out}"):
        type("Partial", (ComputeRoutine,), parts)


def test_the_partial_results_and_tickets_of_attention():
    def twice(query, keys):
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(query, keys, keys), keys, keys)

    query, keys = (torch.empty(1, 1, rows, 64, dtype=torch.bfloat16, device="meta") for rows in (1, 2000))
    schedule = plan_of(twice, query, keys, target=gpu_of(4)).schedule
    first, second = (op.routine for op in filter(of(Attend), schedule.ops))
    assert second.max_splits > 1
    faults = [
        {"tickets": first.tickets},
        {"partials": first.partials},
        {"partials": second.tickets},
        {"partials": replace(second.partials, size=second.partials.size - 1)},
        {"tickets": replace(second.tickets, size=1)},
        {"tickets": schedule.inputs[0]},
        {"work_item_count": second.work_item_count + 1},
    ]
    for fault in faults:
        broken = changed(schedule, of(Attend), lambda op, fault=fault: replace(op, routine=replace(second, **fault)), 1)
        refused(broken, "workspace")
    refused(replace(schedule, scratch_aliases={second.partials: first.partials}), "workspace")
