"""All that a GPU needs of a plan, and its form in the disk cache: a line of JSON, the streams, the machine code."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from ..ir.errors import Origin
from ..ir.instructions import INSTRUCTION_WORDS
from ..ir.program import Program
from ..ir.schedule import ENGINES, Ring
from ..passes.slow_paths import SlowPath

_SIZES = ("boxes", "outputs", "sms", "sizes", "symbols", "arguments", "scratch_bytes", "reset_bytes")


@cache
def compiler_digest() -> str:
    """A hash of this package's source. It is in the cache's keys, so that no other release's plan is ever loaded."""
    root = Path(__file__).parents[1]
    sources = sorted([*root.rglob("*.py"), *root.rglob("*.cuh")])
    return sha256(b"\0".join(map(Path.read_bytes, sources))).hexdigest()


@dataclass(frozen=True, eq=False)
class Image:
    program: Program  # its bundles are in the machine code, and are not stored
    cubin: bytes
    predicted_us: float
    origins: tuple[str, ...]  # of each micro-op
    slow_paths: tuple[SlowPath, ...]

    def to_bytes(self) -> bytes:
        program = self.program
        header = {name: getattr(program, name) for name in _SIZES} | {
            "ring": asdict(program.ring),
            "lengths": [len(program.streams[engine]) for engine in ENGINES],
            "predicted_us": self.predicted_us,
            "origins": self.origins,
            "slow_paths": list(map(astuple, self.slow_paths)),
        }
        streams = (program.streams[engine].tobytes() for engine in ENGINES)
        return b"".join([json.dumps(header).encode(), b"\n", *streams, self.cubin])

    @staticmethod
    def from_bytes(entry: bytes) -> Image:
        line, _, rest = entry.partition(b"\n")
        header: Mapping = json.loads(line)
        words = np.frombuffer(rest, np.uint32, sum(header["lengths"]) * INSTRUCTION_WORDS)
        streams = np.split(words.reshape(-1, INSTRUCTION_WORDS).copy(), header["lengths"][:1])
        sizes = {name: _frozen(header[name]) for name in _SIZES}
        program = Program(dict(zip(ENGINES, streams, strict=True)), (), ring=Ring(**header["ring"]), **sizes)
        slow_paths = tuple(SlowPath(Origin(*origin), *facts) for origin, *facts in header["slow_paths"])
        return Image(program, rest[words.nbytes :], header["predicted_us"], tuple(header["origins"]), slow_paths)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
