"""The load of `vdc bench --serve`: users who each send their next request as soon as the last is answered."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from http.client import HTTPConnection
from itertools import pairwise
from statistics import median
from threading import local
from time import perf_counter
from urllib.parse import urlsplit

import numpy as np

Ask = Callable[[list[int], int], Sequence[float]]
"""Takes a prompt and the length of its answer, and gives the `perf_counter` at which each token has come."""


@dataclass(frozen=True)
class Latencies:
    """Medians and 99th percentiles."""

    token_ms: float
    token_p99_ms: float
    first_ms: float
    first_p99_ms: float
    tokens_per_s: float  # of all users, with the time of their prompts


@dataclass(frozen=True)
class Load:
    vocabulary: int
    context: int
    answer: int = 256
    requests: int = 3  # of each user
    idle_prompts: tuple[tuple[int, int], ...] = ((0, 128), (0, 2048), (4096, 32))  # tokens seen before, and new ones
    idle_rounds: int = 9

    def _ids(self, length: int) -> list[int]:
        """New ones each time, so that no prefix is found by chance."""
        return np.random.default_rng().integers(self.vocabulary, size=length).tolist()

    def of_users(self, ask: Ask, users: int, prompt: int) -> Latencies:
        def user(prompts: list[list[int]]) -> list[list[float]]:
            return [[perf_counter(), *ask(ids, self.answer)] for ids in prompts]

        with ThreadPoolExecutor(users) as pool:
            for requests in (1, self.requests):  # the first round warms up
                prompts = [[self._ids(prompt) for _ in range(requests)] for _ in range(users)]
                start, times = perf_counter(), [each for answers in pool.map(user, prompts) for each in answers]
        tokens_per_s = len(times) * self.answer / (perf_counter() - start)
        gaps = [later - earlier for each in times for earlier, later in pairwise(each[1:])]
        firsts = [each[1] - each[0] for each in times]
        token_ms, first_ms = (np.percentile(1000 * np.array(seconds), [50, 99]).tolist() for seconds in (gaps, firsts))
        return Latencies(token_ms[0], token_ms[1], first_ms[0], first_ms[1], tokens_per_s)

    def idle_first_ms(self, ask: Ask) -> dict[str, float]:
        def first_ms(seen: list[int], new: int) -> float:
            ids, start = seen + self._ids(new), perf_counter()
            return 1000 * (ask(ids, 2)[0] - start)

        medians = {}
        for seen, new in self.idle_prompts:
            if seen + new + 2 <= self.context:
                history, name = self._ids(seen), f"1st of {new:,}" + f" after {seen:,}" * bool(seen)
                medians[name] = median([first_ms(history, new) for _ in range(2 + self.idle_rounds)][2:])
        return medians

    def run(self, ask: Ask, sizes: Sequence[tuple[int, int]]) -> tuple[list[Latencies], dict[str, float]]:
        """For each number of users and length of their prompts, and then for an idle server."""
        return [self.of_users(ask, users, prompt) for users, prompt in sizes], self.idle_first_ms(ask)


class _Connections(local):
    """Each user keeps one open, as OpenAI's clients do."""

    def __init__(self) -> None:
        self.to = cache(lambda url: HTTPConnection(urlsplit(url).netloc))


_connections = _Connections()


def over_http(url: str, model: str, prompt: list[int], tokens: int) -> list[float]:
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }
    connection = _connections.to(url)
    connection.request("POST", "/v1/completions", json.dumps(body).encode())
    with connection.getresponse() as response:
        if response.status != HTTPStatus.OK:
            raise RuntimeError(json.load(response)["error"]["message"])
        events = [(perf_counter(), line) for line in response if line.startswith(b"data: {")]
    if error := json.loads(events[-1][1].removeprefix(b"data: ")).get("error"):
        raise RuntimeError(error["message"])
    return [time for time, _ in events[:-1] or events]  # The last has only the reason for the end.
