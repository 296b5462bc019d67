"""A program loaded on a GPU.

A kernel keeps no state between launches: pointers go by value, scratch memory is allocated for each call, and signals
are reset in stream order. So launches may be queued, captured in a CUDA graph or run on several streams at once.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import count
from weakref import WeakValueDictionary

import numpy as np
import torch

from ..ir.errors import LaunchError
from ..ir.program import LAUNCH_FIELDS, MAILBOX_FIELDS, Cause, Fault, Program
from ..ir.target import THREADS
from . import driver

_numbers = count(1)
_reporters: WeakValueDictionary[int, Kernel] = WeakValueDictionary()
_captured: set[Kernel] = set()  # a CUDA graph holds their streams' addresses, and we cannot see when it dies


@cache
def _mailbox() -> tuple[torch.Tensor, np.ndarray]:
    """Pinned host memory, which the GPU can write and we can read without synchronising."""
    pinned = torch.zeros(len(MAILBOX_FIELDS), dtype=torch.int64, device="cpu", pin_memory=True)
    return pinned, pinned.numpy()


def raise_pending_fault() -> None:
    words = _mailbox()[1]
    if words[0]:
        mail = dict(zip(MAILBOX_FIELDS, words.tolist(), strict=True))
        words[0] = 0
        fault = Fault(
            Cause(mail["cause"]), mail["sm"], "load" if mail["loading"] else "compute", mail["op"], mail["detail"]
        )
        kernel = _reporters.get(mail["kernel"])
        raise LaunchError(
            f"An earlier launch stopped, and its results are not valid. {kernel.describe(fault) if kernel else fault}"
        )


class Kernel:
    def __init__(
        self, program: Program, cubin: bytes, device: torch.device, deadline_us: float, describe: Callable[[Fault], str]
    ) -> None:
        self.describe = describe
        self._program, self._device = program, device
        self._function = driver.load_function(cubin, "vdcores", device.index)
        self._streams = {
            name: torch.from_numpy(words.view(np.int32)).to(device) for name, words in program.streams.items()
        }
        number, ring = next(_numbers), program.ring
        _reporters[number] = self
        fields = {
            "scratch": 0,
            "mailbox": _mailbox()[0].data_ptr(),
            "kernel": number,
            "deadline_cycles": int(deadline_us * driver.target_of(device.index).clock_mhz),
            "ring_start_bytes": ring.start_bytes,
            "slots": ring.slots,
            "in_flight": ring.in_flight,
            "prefetch": ring.prefetch,
            "pace_cycles": ring.pace_cycles,
        }
        for name, stream in self._streams.items():
            fields |= {f"{name}_stream": stream.data_ptr(), f"{name}_length": len(stream)}
        self._parameter = np.array(
            [*(fields[name] for name in LAUNCH_FIELDS), *[0] * program.pointer_capacity], np.uint64
        )

    def launch(self, pointers: np.ndarray) -> None:
        raise_pending_fault()
        program = self._program
        if torch.cuda.is_current_stream_capturing():
            _captured.add(self)
        scratch = torch.empty(program.scratch_bytes, dtype=torch.uint8, device=self._device)
        parameter = self._parameter.copy()
        parameter[_SCRATCH] = address = scratch.data_ptr()
        parameter[len(LAUNCH_FIELDS) : len(LAUNCH_FIELDS) + len(pointers)] = pointers
        with driver.current_stream(self._device.index) as stream:
            stream.fill_with_ones(address, program.reset_bytes)
            stream.launch(self._function, program.sms, THREADS, program.ring.stop_bytes, parameter)


_SCRATCH = LAUNCH_FIELDS.index("scratch")
