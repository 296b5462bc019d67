"""What the cost model predicts for a schedule."""

from dataclasses import replace

import pytest
import torch
from support import plan_of

from vdc_compiler.ir.timing import STREAM_BYTES_PER_CYCLE
from vdc_compiler.passes.schedule.cost import predict


def matrix(rows, columns):
    return torch.empty(rows, columns, dtype=torch.bfloat16, device="meta")


def chain(x, *weights):
    for weight in weights:
        x = (x @ weight.T).relu()
    return x


def test_few_sms_stream_no_faster_than_their_rings():
    plan = plan_of(chain, matrix(1, 4096), weight := matrix(8192, 4096), sms=8)
    stream_us = weight.nbytes / (8 * STREAM_BYTES_PER_CYCLE * plan.target.clock_mhz)
    assert stream_us < plan.prediction.time_us < 1.1 * stream_us


def test_a_longer_last_stage_slows_no_hop_before_it():
    x, layers = matrix(1, 512), [matrix(512, 512) for _ in range(12)]
    short, long = (plan_of(chain, x, *layers, matrix(columns, 512)).schedule for columns in (512, 1 << 18))

    def last_start_us(schedule):
        ops, spans = schedule.ops, predict(replace(schedule, ring=long.ring), full=True).spans_us
        return max(ends.max() for op, (_, ends) in zip(ops, spans, strict=True) if op.stage < ops[-1].stage)

    assert last_start_us(long) == pytest.approx(last_start_us(short), rel=0.05)


def test_a_launch_without_weights_has_a_time():
    assert 0 < plan_of(torch.relu, matrix(1, 64)).prediction.time_us < 10
