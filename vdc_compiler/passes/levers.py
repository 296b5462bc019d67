"""What makes a schedule quick. `vdc bench --ablate` turns each off in turn, to show what it is worth."""

from typing import NamedTuple


class Levers(NamedTuple):
    run_ahead: bool = True  # without it, an op's tiles are requested only once the op has begun
    cap: bool = True  # on the tiles in flight
    prefetch: bool = True
    fusion: bool = True  # without it, every node of the graph is a stage
