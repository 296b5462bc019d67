"""One ATen graph, ready to call: its launches and the ATen ops between them, planned for each set of sizes it meets."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..frontend.capture import AtenGraph, Boxed
from ..frontend.partition import Partition
from ..frontend.sizes import Symbols
from ..frontend.stitch import stitch
from ..ir.errors import CompileError
from .launcher import Launcher
from .options import FALLBACKS, Options

_MAX_SIZES = 8  # a graph whose sizes change on every call would otherwise spend its life in NVRTC
_LOGGED_FALLBACKS = 4

log = logging.getLogger("vdc_compiler")


class Executable:
    def __init__(self, graph: AtenGraph, options: Options) -> None:
        self._graph, self._options, self._symbols = graph, options, Symbols(graph)
        self._by_sizes: dict[tuple[Any, ...], Boxed] = {}
        self._logged: set[str] = set()

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        sizes = self._symbols.values(args)
        if sizes not in self._by_sizes:
            if len(self._by_sizes) >= _MAX_SIZES and self._options.fallback != "error":
                self._log_once(
                    f"a graph has met {_MAX_SIZES} sets of sizes, each of which needs a kernel; "
                    "further ones run on ATen. For decoding, use a static cache."
                )
                return self._graph(*args)
            partition = self.partition(args)
            if partition.fallbacks:
                self._log_once(_summary(partition, self._options.fallback))
            self._by_sizes[sizes] = stitch(
                partition,
                lambda segment: Launcher(segment, partition.device, self._options).run,
                _inductor if self._options.fallback == "inductor" else None,
            )
        return self._by_sizes[sizes](args)

    def partition(self, args: Sequence[Any]) -> Partition:
        strict = self._options.fallback == "error"
        partition = Partition(self._graph, self._symbols.bind(self._symbols.values(args)), hands_off=not strict)
        if partition.device.type not in ("cuda", "cpu", "meta"):
            raise CompileError(f"vdcores does not run on {partition.device.type}. Move the model to an NVIDIA GPU.")
        if strict and partition.fallbacks:
            first, others = partition.fallbacks[0], len(partition.fallbacks) - 1
            more = f" (and {others} more)" if others else ""
            raise CompileError(
                f"Cannot lower {first.origin}: {first.reason}{more}. "
                'Pass options={"fallback": "aten"} to run it on ATen between launches, or use supported ops.'
            )
        return partition

    def _log_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.warning("vdcores: %s", message)


def _inductor(module: AtenGraph) -> Callable[..., Sequence[Any]]:
    """Through Dynamo, which guards the layouts, and breaks the graph around what Inductor cannot take either."""
    compiled = torch.compile(module.forward, dynamic=False)
    return lambda *args: compiled(*args)  # fx names a call after the function, and would find the original by that name


def _summary(partition: Partition, fallback: str) -> str:
    fallbacks, launches, runner = partition.fallbacks, len(partition.segments), FALLBACKS[fallback]
    kinds = Counter(fallbacks).most_common()
    shown = [f"{kind.origin}{f' ({n} times)' * (n > 1)}: {kind.reason}" for kind, n in kinds[:_LOGGED_FALLBACKS]]
    more = ["vdc_compiler.explain() lists the rest"] * (len(kinds) > _LOGGED_FALLBACKS)
    return f"{len(fallbacks)} op(s) run on {runner}, beside {launches} launch(es). {'; '.join([*shown, *more])}."
