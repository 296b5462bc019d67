"""A program loaded on a GPU.

A kernel keeps no state between launches: pointers go by value, scratch memory is allocated for each call, and signals
are reset in stream order. So launches may be queued, captured in a CUDA graph or run on several streams at once.
A call that keeps coming with the same addresses is started from a CUDA graph, which costs the host less.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import asdict
from struct import Struct
from threading import local

import numpy as np
import torch
from torch import _C

from ..ir.errors import LaunchError
from ..ir.expr.size import Values, evaluator
from ..ir.program import LAUNCH_FIELDS, Program
from ..ir.target import THREADS
from . import driver, faults, lifetime
from .image import Image
from .tensor_maps import Encode, table_of

_CALLS_BEFORE_GRAPH = 4  # with the same arguments; building a graph takes as long as several launches
_KEPT_CALLS = 64


class Parameter:
    """The kernel's parameter. Only its first three fields and the arguments differ from call to call."""

    def __init__(self, program: Program, tables: Mapping[str, torch.Tensor], **fields: int) -> None:
        fields |= asdict(program.ring) | {"ring_start_bytes": program.ring.start_bytes}
        for name, table in tables.items():
            fields |= {name: table.data_ptr(), f"{name.partition('_')[0]}_length": len(table)}
        assert LAUNCH_FIELDS[:3] == ("scratch", "stop", "marks")
        self._fixed = np.array([fields[name] for name in LAUNCH_FIELDS[3:]], np.uint64).tobytes()
        self._pack = Struct(f"3Q{len(self._fixed)}s{8 * program.argument_capacity}s").pack
        self._sizes = evaluator(program.sizes)
        self._pack_symbols, self._pack_sizes = (Struct(f"{n}q").pack for n in (program.symbols, len(program.sizes)))

    def bound(self, scratch: int, marks: int, pointers: bytes, values: Values, stop: int = 0) -> bytes:
        arguments = self._pack_symbols(*values) + pointers + self._pack_sizes(*self._sizes(values))
        return self._pack(scratch, stop or scratch, marks, self._fixed, arguments)


def upload(program: Program, device: torch.device, encode: Encode = driver.tensor_map) -> dict[str, torch.Tensor]:
    tables = {f"{engine}_stream": words for engine, words in program.streams.items()}
    tables["outputs_table"] = np.array(program.outputs, np.uint64)
    uploaded = {name: torch.from_numpy(words.view(np.int32)).to(device) for name, words in tables.items()}
    return uploaded | {"maps_table": table_of(program.boxes, device, encode)}


class _RecentCalls(local):
    """One thread's calls of a kernel, and their graphs. CUDA does not let threads share a graph."""

    def __init__(self, index: int) -> None:
        driver.ensure_context(index)
        self._counts, self.graphs = Counter[Hashable](), dict[Hashable, driver.Graph]()

    def has_recurred(self, call: Hashable) -> bool:
        if len(self._counts) >= _KEPT_CALLS:
            self._counts, self.graphs = Counter(), {}
        self._counts[call] += 1
        return self._counts[call] > _CALLS_BEFORE_GRAPH


class Kernel:
    def __init__(self, image: Image, device: torch.device, deadline_us: float, traps: bool) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise LaunchError("A kernel cannot be loaded during CUDA graph capture. Make the same call once before it.")
        program, self.origins, self.traps = image.program, image.origins, traps
        self._index, self._reset_bytes = device.index, program.reset_bytes
        module = lifetime.load(image.cubin, device.index)
        self._function = driver.CooperativeFunction(module, "vdcores", program.sms, THREADS, program.ring.stop_bytes)
        self._scratch_bytes = evaluator([program.scratch_bytes])
        self._recent = _RecentCalls(device.index)
        tables = upload(program, device)
        lifetime.keep_for(self, tables, device.index)
        cycles = int(deadline_us * driver.target_of(device.index).clock_mhz)
        self._parameter = Parameter(program, tables, deadline_cycles=cycles, **faults.register(self))

    def scratch_bytes(self, values: Values) -> int:
        return self._scratch_bytes(values)[0]

    def bind(self, pointers: bytes, values: Values, scratch: int, stop: int = 0, marks: int = 0) -> driver.Launch:
        """`pointers` are those of the inputs, then the outputs."""
        parameter = self._parameter.bound(scratch, marks, pointers, values, stop)
        return driver.Launch(self._function, parameter, scratch, self._reset_bytes)

    def launch(self, pointers: bytes, values: Values, stop: int, marks: int = 0) -> None:
        """Scratch memory is freed at once, as a tensor's would be: the allocator reuses it only in stream order."""
        stream, recent = _C._cuda_getCurrentRawStream(self._index), self._recent
        scratch = _C._cuda_cudaCachingAllocator_raw_alloc(self._scratch_bytes(values)[0], stream)
        try:
            call = pointers, values, scratch, stop, marks
            if stream and _C._cuda_isCurrentStreamCapturing():  # the default stream cannot be captured
                lifetime.keep_while_captured(self, stream)
                self.bind(*call).start(stream)
            elif graph := recent.graphs.get(call):
                graph.launch(stream)
            else:
                launch = self.bind(*call)
                launch.check_fits(driver.green_sms(stream))
                launch.start(stream)
                if recent.has_recurred(call):
                    recent.graphs[call] = driver.Graph([launch])
        finally:
            _C._cuda_cudaCachingAllocator_raw_delete(scratch)
