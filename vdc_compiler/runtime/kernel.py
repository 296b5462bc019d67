"""A program loaded on a GPU.

A kernel keeps no state between launches: pointers go by value, scratch memory is allocated for each call, and signals
are reset in stream order. So launches may be queued, captured in a CUDA graph or run on several streams at once.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from itertools import count
from weakref import WeakValueDictionary

import numpy as np
import torch

from ..ir.errors import LaunchError
from ..ir.program import LAUNCH_FIELDS, MAILBOX_FIELDS, Cause, Fault, Program
from ..ir.schedule import Engine
from ..ir.target import THREADS
from . import driver
from .image import Image

_SCRATCH, _MARKS = LAUNCH_FIELDS.index("scratch"), LAUNCH_FIELDS.index("marks")

_numbers = count(1)
_reporters: WeakValueDictionary[int, Kernel] = WeakValueDictionary()
_captured: set[Kernel] = set()  # a CUDA graph holds their streams' addresses, and we cannot see when it dies


@cache
def _mailbox() -> tuple[torch.Tensor, np.ndarray]:
    """Pinned host memory, which the GPU can write and we can read without synchronising."""
    pinned = torch.zeros(len(MAILBOX_FIELDS), dtype=torch.int64, device="cpu", pin_memory=True)
    return pinned, pinned.numpy()


def fault_in(mailbox: np.ndarray) -> tuple[int, Fault]:
    """The number of the kernel that has reported, and its fault."""
    mail = dict(zip(MAILBOX_FIELDS, mailbox.tolist(), strict=True))
    engine: Engine = "load" if mail["loading"] else "compute"
    return mail["kernel"], Fault(Cause(mail["cause"]), mail["sm"], engine, mail["op"], mail["detail"])


def raise_pending_fault() -> None:
    mailbox = _mailbox()[1]
    if mailbox[0]:
        number, fault = fault_in(mailbox)
        mailbox[0] = 0
        what = fault.describe(kernel.origins[fault.op]) if (kernel := _reporters.get(number)) else fault
        raise LaunchError(f"An earlier launch stopped, and its results are not valid. {what}")


def parameter_words(program: Program, streams: Mapping[str, torch.Tensor], **fields: int) -> np.ndarray:
    """The kernel's parameter, but for what `bind` fills in on each call."""
    ring = program.ring
    fields |= asdict(ring) | {"ring_start_bytes": ring.start_bytes, "scratch": 0, "marks": 0}
    for name, stream in streams.items():
        fields |= {f"{name}_stream": stream.data_ptr(), f"{name}_length": len(stream)}
    return np.array([*(fields[name] for name in LAUNCH_FIELDS), *[0] * program.pointer_capacity], np.uint64)


def bind(words: np.ndarray, scratch: int, pointers: np.ndarray, marks: int = 0) -> np.ndarray:
    bound = words.copy()
    bound[_SCRATCH], bound[_MARKS] = scratch, marks
    bound[len(LAUNCH_FIELDS) : len(LAUNCH_FIELDS) + len(pointers)] = pointers
    return bound


def upload(program: Program, device: torch.device) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(words.view(np.int32)).to(device) for name, words in program.streams.items()}


class Kernel:
    def __init__(self, image: Image, device: torch.device, deadline_us: float) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise LaunchError("A kernel cannot be loaded during CUDA graph capture. Make the same call once before it.")
        program, self.origins = image.program, image.origins
        self._program, self._device = program, device
        self._function = driver.load_function(image.cubin, "vdcores", device.index)
        self._streams = upload(program, device)
        number, cycles = next(_numbers), int(deadline_us * driver.target_of(device.index).clock_mhz)
        _reporters[number] = self
        mailbox = _mailbox()[0].data_ptr()
        self._parameter = parameter_words(
            program, self._streams, mailbox=mailbox, kernel=number, deadline_cycles=cycles
        )

    def launch(self, pointers: np.ndarray, marks: int = 0) -> None:
        raise_pending_fault()
        program = self._program
        if torch.cuda.is_current_stream_capturing():
            _captured.add(self)
        scratch = torch.empty(program.scratch_bytes, dtype=torch.uint8, device=self._device)
        parameter = bind(self._parameter, scratch.data_ptr(), pointers, marks)
        with driver.current_stream(self._device.index) as stream:
            stream.fill_with_ones(scratch.data_ptr(), program.reset_bytes)
            stream.launch(self._function, program.sms, THREADS, program.ring.stop_bytes, parameter)
