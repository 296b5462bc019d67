"""The compiler, from one segment's tensor graph to everything that is needed to run it or to read it."""

import logging
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from os import PathLike
from pathlib import Path

from .. import passes
from ..codegen import emit_cuda, encode
from ..cpython import compiler_work
from ..ir import printer
from ..ir.errors import CompileError
from ..ir.fingerprint import fingerprint
from ..ir.graph import Graph
from ..ir.program import Fault, Program
from ..ir.schedule import Schedule
from ..ir.stages import Fused
from ..ir.target import Target
from ..passes.optimizations import Optimizations
from ..passes.schedule.cost import Prediction, predict
from ..passes.slow_paths import SlowPath, find_slow_paths
from . import disk_cache
from .image import Image, compiler_digest
from .nvrtc import Binary, compile_cuda, nvrtc_version

log = logging.getLogger("vdc_compiler")


@dataclass(frozen=True, eq=False)
class Plan:
    """Each step is taken when it is first needed, and a GPU whose image is in the disk cache needs none."""

    graph: Graph
    target: Target
    optimizations: Optimizations
    traced: bool = False

    @cached_property
    @compiler_work
    def _planned(self) -> tuple[Fused, Schedule]:
        log.info("Scheduling %d operations", len(self.graph.nodes))
        return passes.plan(self.graph, self.target, self.optimizations)

    @property
    def fused(self) -> Fused:
        return self._planned[0]

    @property
    def schedule(self) -> Schedule:
        return self._planned[1]

    @cached_property
    def program(self) -> Program:
        return encode(self.schedule)

    @cached_property
    def cuda(self) -> str:
        return emit_cuda(self.program, self.schedule.target, self.traced)

    @cached_property
    def binary(self) -> Binary:
        log.info("Compiling a kernel of %d micro-ops with NVRTC", len(self.schedule.ops))
        return compile_cuda(self.cuda, self.target.arch)

    @cached_property
    def prediction(self) -> Prediction:
        """With every key live."""
        return predict(self.schedule, full=True)

    @cached_property
    def slow_paths(self) -> tuple[SlowPath, ...]:
        return find_slow_paths(self.graph, self.fused, self.target)

    @cached_property
    def key(self) -> str:
        """Of its image in the disk cache."""
        return fingerprint((compiler_digest(), nvrtc_version(), self))

    @cached_property
    @compiler_work
    def image(self) -> Image:
        if (entry := disk_cache.read(self.key)) is not None:
            return Image.from_bytes(entry)
        origins = tuple(str(op.origin) for op in self.schedule.ops)
        image = Image(self.program, self.binary.cubin, self.prediction.time_us, origins, self.slow_paths)
        disk_cache.write(self.key, image.to_bytes())
        return image

    def describe(self, fault: Fault) -> str:
        return fault.describe(str(self.schedule.ops[fault.op].origin))

    def dump(self, root: str | PathLike[str], compiled: bool) -> None:
        """Each stage's text, in a folder that is named after the contents."""
        texts = {
            "1-graph.txt": printer.graph(self.graph),
            "2-stages.txt": printer.stages(self.fused),
            "3-schedule.txt": printer.schedule(self.schedule),
            "4-kernel.cu": self.cuda,
        }
        folder = Path(root) / f"launch-{sha256(repr(texts).encode()).hexdigest()[:12]}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, text in texts.items():
                (folder / name).write_text(text, encoding="utf-8")
            if compiled:  # last, so that the source is there if NVRTC refuses it
                (folder / "5-nvrtc.log").write_text(self.binary.log, encoding="utf-8")
        except OSError as error:
            raise CompileError(f"The option `dump` needs a folder that can be written: {error}") from error
