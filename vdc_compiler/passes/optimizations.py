"""Optimizations that can be turned off, so that `vdc bench --ablate` can show what each is worth."""

from typing import NamedTuple


class Optimizations(NamedTuple):
    run_ahead: bool = True  # without it, an op's tiles are requested only once the op has begun
    cap: bool = True  # without it, the whole ring may be in flight
    prefetch: bool = True
    pace: bool = True  # without it, a free slot is always refilled at once
    swizzle: bool = True  # without it, no tile is a box of a tensor map, and nothing runs on wgmma
    elision: bool = True  # without it, a barrier and a vote stand between any two routines, and every mma adds up
    balance: bool = True  # without it, every request has the same number of SMs for its attention
    fusion: bool = True  # without it, every node of the graph is a stage


STEP_OPTIMIZATIONS = tuple(name for name in Optimizations._fields if name != "balance")
"""Those that matter even if all requests are equally long."""
