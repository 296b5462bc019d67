"""Refuses a call in which a mutated input shares memory with another input. The plan took them to be separate."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from ..ir.errors import LaunchError
from ..ir.scalar import Layout


class OverlapCheck:
    def __init__(self, layouts: Sequence[Layout], mutated: Sequence[int]) -> None:
        self._layouts, self._mutated = layouts, mutated
        self._span_bytes = np.array([layout.span * layout.dtype.itemsize for layout in layouts], np.int64)

    def check(self, starts: np.ndarray) -> None:
        stops = starts + self._span_bytes
        if (np.sort(stops)[:-1] <= np.sort(starts)[1:]).all():  # no two inputs even come near each other
            return
        for written in self._mutated:
            for other in ((starts < stops[written]) & (stops > starts[written])).nonzero()[0]:
                if other != written and np.shares_memory(self._array(written, starts), self._array(other, starts)):
                    raise LaunchError(
                        "A tensor that this call writes in place overlaps another of its inputs, which it did not when "
                        "the function was compiled. Nothing was written by this launch. Pass a clone of one of them."
                    )

    def _array(self, position: int, starts: np.ndarray) -> np.ndarray:
        """The tensor's addresses, for NumPy to reason about. They are never read."""
        layout = self._layouts[position]
        itemsize = layout.dtype.itemsize
        strides = tuple(stride * itemsize for stride in layout.strides)
        interface = {
            "data": (int(starts[position]), True),
            "shape": layout.shape,
            "strides": strides,
            "typestr": f"|V{itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))
