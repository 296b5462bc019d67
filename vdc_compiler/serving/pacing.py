"""Sizes the chunks of a prompt so that the requests that run pause only briefly."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from math import ceil
from time import perf_counter
from typing import NamedTuple

import torch

from ..decoding.packing import Chunk
from ..decoding.pages import PAGE_TOKENS, Span
from ..runtime.faults import finish
from .rehearsal import SHORT_CHUNK, Rehearsal
from .runner import Runner

_PAUSE_S = 0.040  # between two tokens of a request, while another's prompt runs
_MARGIN = 0.8  # for a chunk whose time is only estimated
_SHORT = 3  # A short chunk takes at most so many times as long as the shortest.


class ChunkSize(NamedTuple):
    """What a prompt may take while others wait."""

    tokens: int  # at most
    slices: int = 1  # The others take a step after each, if the chunk can pause between its layers.


Pace = Callable[[int, int], ChunkSize]
"""From the length of a chunk's past, and the bytes of keys in the others' step."""


@dataclass(frozen=True)
class Pacing:
    step_s: float  # of all rows, with no keys to read
    shortest_chunk_s: float
    token_s: float  # in a long chunk
    short_chunks_s: Mapping[int, float]  # by their tokens
    weight_bytes: float  # that the step reads
    hidden_size: int

    def __call__(self, past: int, key_bytes: int) -> ChunkSize:
        """A chunk that is not much slower than the shortest would only make the prompt take longer.

        Each chunk pays for reading the weights, and for widening quantized ones. That is much of a short chunk's time,
        so these are timed, and may use the whole pause.
        """
        step_s = self.step_s * (1 + key_bytes / self.weight_bytes)
        slice_s = _MARGIN * _PAUSE_S - step_s
        attention = past / (6 * self.hidden_size)  # its arithmetic, over that of the matmuls
        token_s = self.token_s * (1 + attention)
        chunk_s = max(slice_s, 1.5 * self.shortest_chunk_s, PAGE_TOKENS * token_s)
        fitting = [n for n, seconds in self.short_chunks_s.items() if step_s + seconds * (1 + attention) < _PAUSE_S]
        return ChunkSize(max([round(chunk_s / token_s), *fitting]), ceil(chunk_s / max(slice_s, step_s)))


def time_step(rehearsal: Rehearsal, runner: Runner, rows: int) -> float:
    rehearsal.fill(runner, rows)
    rehearsal.scheduler.next_step(1)
    return _seconds(partial(runner.step, 1), rehearsal.scheduler.cache.device)


def time_chunks(rehearsal: Rehearsal, runner: Runner) -> tuple[float, float, dict[int, float]]:
    """The seconds of the shortest, of a token in the longest, and of each short one that fits in a pause.

    The libraries and tapes see each length first.
    """
    cache, prompts = rehearsal.scheduler.cache, runner.prompts
    longest = min(prompts.most_tokens(0), cache.context - 1 - SHORT_CHUNK)
    padded = sorted({min(Chunk([Span(0, range(n))], []).padded_tokens, longest) for n in range(1, longest + 1)})
    lengths = padded if prompts.most_parts > 1 else [padded[0], longest]

    def run(length: int) -> None:
        rehearsal.clear(runner)
        rehearsal.join(runner, length)

    def seconds(length: int) -> float:
        return _seconds(partial(run, length), cache.device)

    for length in reversed(lengths):
        run(length)
        rehearsal.clear(runner)
        rehearsal.prompt(prompts, SHORT_CHUNK, length)
        prompts.prepare()
    shortest_s, longest_s = seconds(lengths[0]), seconds(longest)
    times = ((length, seconds(length)) for length in lengths[1:-1])
    most_s = min(_SHORT * shortest_s, _PAUSE_S)
    return shortest_s, longest_s / longest, dict(takewhile(lambda timed: timed[1] <= most_s, times))


def _seconds(function: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(3):
        finish(device)
        start = perf_counter()
        function()
        finish(device)
        times.append(perf_counter() - start)
    return min(times)
