"""`vdc bench`: one decode step against tuned Inductor, and against the floor that reading its bytes sets."""

import json
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from statistics import median
from time import perf_counter
from typing import Any

import torch

from ..runtime.floor import read_once
from ..runtime.kernel import raise_pending_fault
from .gate import Decoding
from .models import UsageError, build, find_config, randomised, static_cache

PROMPT, CAPACITY = 128, 1024
_JSON_VERSION = 1
_STEPS, _ROUNDS = 16, 15  # each round starts again from the prompt


@dataclass(frozen=True)
class Row:
    model: str
    batch: int
    floor_ms: float
    device_ms: float
    wall_ms: float
    inductor_ms: float | None
    error: float  # our logits' RMSE over eager's
    accurate: bool


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise UsageError("this command needs a GPU. `vdc dump` plans without one.")


def _finish() -> None:
    """A launch that stopped early must not be timed as a quick one."""
    torch.cuda.synchronize()
    raise_pending_fault()


class StandardCase:
    """Random weights in bfloat16, a prompt of 128 tokens in a static cache of 1,024, and the logits of one more."""

    def __init__(self, config: Any, batch: int) -> None:
        self.model = randomised(build(config, torch.bfloat16, "cuda"))
        self._cache = static_cache(self.model, batch, CAPACITY)
        prompt = torch.randint(self.model.config.vocab_size, (batch, PROMPT), device="cuda")
        self.model(prompt, past_key_values=self._cache, logits_to_keep=1)
        self._token = prompt[:, -1:].clone(memory_format=torch.contiguous_format)

    def _rewind(self) -> None:
        for layer in self._cache.layers:
            layer.cumulative_length.fill_(PROMPT)

    def step(self, forward: Callable[..., Any]) -> Callable[[], object]:
        """Compiled and warm."""
        for _ in range(3):
            forward(self._token, past_key_values=self._cache)
            _finish()
        return lambda: forward(self._token, past_key_values=self._cache)

    def device_ms(self, step: Callable[[], object]) -> float:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()

        def once() -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._rewind()
            graph.replay()  # keeps the GPU busy while the others are queued
            start.record()
            for _ in range(_STEPS):
                graph.replay()
            end.record()
            _finish()
            return start.elapsed_time(end) / _STEPS

        return median(once() for _ in range(_ROUNDS))

    def wall_ms(self, step: Callable[[], object]) -> float:
        def once() -> float:
            self._rewind()
            torch.cuda.synchronize()
            start = perf_counter()
            for _ in range(_STEPS):
                step()
            torch.cuda.synchronize()
            return (perf_counter() - start) * 1000 / _STEPS

        return median(once() for _ in range(_ROUNDS))

    def floor_ms(self) -> float:
        """Every weight but an embedding table that is only looked up, and the cache rows live on an average step."""
        table, head = self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight
        weights = sum(weight.nbytes for weight in self.model.parameters() if weight is head or weight is not table)
        live = sum(2 * layer.keys[:, :, : PROMPT + 1 + _STEPS // 2].nbytes for layer in self._cache.layers)
        memory = torch.empty((weights + live) // 2, dtype=torch.bfloat16, device="cuda").normal_()
        read_once(memory)
        return self.device_ms(lambda: read_once(memory))


def _measure(name: str, batch: int, inductor: bool, all_compiled: Any, turn: Any) -> Row:
    """Cases compile side by side, and then have the GPU to themselves, one at a time."""
    with torch.no_grad():
        try:
            case = StandardCase(find_config(name), batch)
            ours = torch.compile(case.model, backend="vdcores", dynamic=False, options={"fallback": "error"})
            step = case.step(ours)
            tuned = torch.compile(case.model, dynamic=False, options={"coordinate_descent_tuning": True})
            baseline = case.step(tuned) if inductor else None
        finally:
            all_compiled.wait()
        with turn:
            times = case.floor_ms(), case.device_ms(step), case.wall_ms(step), baseline and case.device_ms(baseline)
            torch.cuda.empty_cache()
            verdicts = Decoding(batch, prompt=PROMPT, capacity=CAPACITY).judge(case.model, ours)
            for weight in case.model.parameters():  # the next case needs the room
                weight.untyped_storage().resize_(0)
            torch.cuda.empty_cache()
    error = verdicts["logits"].rmse / verdicts["logits"].eager_rmse
    return Row(name, batch, *times, error, all(verdict.passed for verdict in verdicts.values()))


def measure(models: Sequence[str], batch: int, inductor: bool) -> list[Row]:
    for name in models:
        find_config(name)
    require_gpu()
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(models), context) as pool:
        shared = manager.Barrier(len(models)), manager.Lock()
        return [job.result() for job in [pool.submit(_measure, name, batch, inductor, *shared) for name in models]]


def as_json(rows: Sequence[Row]) -> str:
    conditions = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "prompt": PROMPT,
        "capacity": CAPACITY,
    }
    return json.dumps({"version": _JSON_VERSION, **conditions, "rows": list(map(asdict, rows))}, indent=1)


def table(rows: Sequence[Row]) -> str:
    lines = [["model", "batch", "floor", "vdcores", "of floor", "Inductor", "speed-up", "wall", "error", "gate"]]
    for row in rows:
        ours = [f"{row.floor_ms:.3f}", f"{row.device_ms:.3f}", f"{row.floor_ms / row.device_ms:.1%}"]
        theirs = (
            [f"{row.inductor_ms:.3f}", f"{row.inductor_ms / row.device_ms:.2f}x"] if row.inductor_ms else ["-", "-"]
        )
        gate = [f"{row.error:.2f}x", "pass" if row.accurate else "FAIL"]
        lines.append([row.model, str(row.batch), *ours, *theirs, f"{row.wall_ms:.3f}", *gate])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    heading = (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n"
        "Milliseconds a step: device time, except for `wall`.\n"
        "Inductor is tuned by coordinate descent. `error` is our logits' RMSE over eager's.\n"
    )
    return "\n".join([heading, *("  ".join(map(str.rjust, line, widths)) for line in lines)])
