"""Runs each case in a process of its own. Cases compile side by side, and are then timed one at a time."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

from ..gate import precise_type
from ..workloads import meta_step
from .case import Case
from .decoder import random_model
from .floor import step_bytes
from .timing import require_gpu

T = TypeVar("T")

_PROCESS_BYTES = 3 << 29  # a CUDA context, and a prompt's activations


def measure(cases: Sequence[Case], job: Callable[[Case, Any, Any], T]) -> list[T]:
    """A job gets its case, a barrier to wait at once it has compiled, and a lock that gives it the GPU alone."""
    require_gpu()
    context, rows = multiprocessing.get_context("spawn"), dict[Case, T]()
    for group in groups_that_fit(cases, torch.cuda.get_device_properties().total_memory):
        with context.Manager() as manager, ProcessPoolExecutor(len(group), context) as pool:
            all_compiled, gpu_lock = manager.Barrier(len(group)), manager.Lock()
            futures = {case: pool.submit(job, case, all_compiled, gpu_lock) for case in group}
            rows |= {case: future.result() for case, future in futures.items()}
    return [rows[case] for case in cases]


def groups_that_fit(cases: Sequence[Case], memory_bytes: int) -> Iterator[list[Case]]:
    """Puts as many cases in a group as the GPU's memory holds."""
    needs = {case: _bytes_needed(case) for case in cases}

    def fits(group: Sequence[Case]) -> bool:
        return sum(needs[case][0] for case in group) + max(needs[case][1] for case in group) <= memory_bytes

    left = list(needs)
    while left:
        group = left[:1]
        for case in left[1:]:
            if fits([*group, case]):
                group.append(case)
        left = [case for case in left if case not in group]
        yield group


def _bytes_needed(case: Case) -> tuple[int, int]:
    """What a case holds while it waits, and how much more the floor or the gate takes while it has the GPU."""
    model = random_model(case, "meta")
    step = meta_step(model, case.batch, case.capacity)
    weights = sum(weight.nbytes for weight in (*model.parameters(), *model.buffers()))
    widest = max(weight.nbytes for weight in model.parameters() if weight.dim() == 2)
    cache = sum(tensor.nbytes for tensor in (*step.rows, *step.states))
    widening = precise_type(model).itemsize // 2
    for_gate = widest * widening + cache * widening + 2 * _PROCESS_BYTES
    return weights + cache + _PROCESS_BYTES, max(for_gate, step_bytes(case))
