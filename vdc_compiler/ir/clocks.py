"""Vector clocks: what each engine can be sure has finished, from its own order and the signals it has seen."""

import numpy as np

from .schedule import ENGINES, MicroOp


class Clocks:
    def __init__(self, sms: int) -> None:
        # [observer, sm]: the last compute op of `sm` that the observer knows to be over
        self._known = {engine: np.full((sms, sms), -1, np.int32) for engine in ENGINES}
        self._published: dict[int, np.ndarray] = {}

    def _of(self, op: MicroOp) -> np.ndarray:
        return self._known[op.engine][op.sms.start : op.sms.stop]

    def known_to(self, op: MicroOp) -> np.ndarray:
        """For each SM, the last of its compute ops that every SM of `op` knows to be over."""
        return self._of(op).min(axis=0)

    def follows(self, op: MicroOp, index: int, earlier: MicroOp) -> bool:
        """Whether every SM of `op` knows that op number `index`, `earlier`, is over on all of its SMs."""
        return bool(self._of(op)[:, earlier.sms.start : earlier.sms.stop].min() >= index)

    def observe(self, op: MicroOp, index: int) -> None:
        """`op` waits for the signal of op number `index`, and so learns all that its SMs knew."""
        np.maximum(self._of(op), self._published[index], out=self._of(op))

    def finish(self, op: MicroOp, index: int) -> None:
        if op.engine == "compute":
            self._known["compute"][op.sms, op.sms] = index
            self._published[index] = self._of(op).max(axis=0)
