"""What the compiler knows about a GPU, and the fixed geometry of the machine that it builds on one."""

from dataclasses import dataclass, replace

from .errors import CompileError

COMPUTE_WARPS = 8
COMPUTE_THREADS = 32 * COMPUTE_WARPS
THREADS = COMPUTE_THREADS + 4 * 32  # the sequencer, the tiler, and the load and prefetch engines

PIECES = 8
"""A tile is eight pieces, one bulk copy each: the eight rows of one ldmatrix."""
PIECE_BYTES = 2048
PITCH_BYTES = PIECE_BYTES + 16  # pieces are spaced so that ldmatrix meets no bank conflict
SLOT_BYTES = PIECES * PITCH_BYTES
NARROW_PIECE_BYTES = PIECE_BYTES // 4
"""Or a tile is four times as many narrow pieces. Each further eight lie beside the eight before."""
HELD_TILES = 2
"""The compute engine pops tiles in pairs: sixteen columns of a weight, or a block's keys and values."""
MAX_SLOTS = 16

CONTROL_BYTES = 3840
"""Shared memory starts with barriers and decoded instructions. The arena follows, then the ring."""

MAX_PRODUCT_ROWS = 32
"""The rows that one pass over a weight serves."""
MAX_WIDE_ROWS = 64
"""The same for a wide product, which uses wgmma."""
SWIZZLE_BYTES = 1024  # what wgmma's operand in shared memory is aligned to
MAX_PIECE_KEYS = 16
MAX_QUERY_ROWS = 16
"""The query rows that one pass over the keys serves."""


@dataclass(frozen=True)
class Target:
    name: str
    arch: int  # 90 for sm_90
    sms: int
    smem_bytes: int
    l2_bytes: int
    clock_mhz: int
    memory_bytes_per_us: float
    memory_latency_us: float = 2.0  # of a bulk copy while the memory is saturated

    def within(self, sms: int | None, smem_bytes: int | None) -> "Target":
        """This GPU under the user's budgets."""
        for option, asked, limit in (("sms", sms, self.sms), ("smem", smem_bytes, self.smem_bytes)):
            if asked is not None and asked > limit:
                raise CompileError(f"{option}={asked} is more than {self.name} has. Ask for at most {limit}.")
        return replace(self, sms=sms or self.sms, smem_bytes=smem_bytes or self.smem_bytes)

    @property
    def sm_bytes_per_us(self) -> float:
        """One SM's share of the memory's speed. A few SMs cannot take all of it."""
        return min(self.memory_bytes_per_us / self.sms, 32.0 * self.clock_mhz)


TARGETS = {
    target.name: target
    for target in (
        Target("h100", 90, 132, 227 * 1024, 50 << 20, 1980, 3.1e6),
        Target("h200", 90, 132, 227 * 1024, 60 << 20, 1980, 4.4e6),
        Target("gh200", 90, 132, 227 * 1024, 60 << 20, 1980, 3.7e6),
        Target("rtx6000pro", 120, 188, 99 * 1024, 128 << 20, 2600, 1.65e6),
    )
}
"""For planning without a GPU. The H100's memory speed is measured; the others are 92% of the data sheet's."""
