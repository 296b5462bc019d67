"""The compiler, from one segment's tensor graph to everything that is needed to run it or to read it."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from os import PathLike
from pathlib import Path

from ..codegen import emit_cuda, encode
from ..ir import printer
from ..ir.errors import CompileError
from ..ir.graph import Graph
from ..ir.program import Cause, Fault, Program
from ..ir.schedule import Schedule
from ..ir.stages import Fused
from ..passes.cost import Prediction, predict
from .nvrtc import Binary, compile_cuda


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph
    fused: Fused
    schedule: Schedule
    traced: bool = False

    @cached_property
    def program(self) -> Program:
        return encode(self.schedule)

    @cached_property
    def cuda(self) -> str:
        return emit_cuda(self.program, self.traced)

    @cached_property
    def binary(self) -> Binary:
        return compile_cuda(self.cuda, self.schedule.target.arch)

    @cached_property
    def prediction(self) -> Prediction:
        return predict(self.schedule)

    def describe(self, fault: Fault) -> str:
        op = self.schedule.ops[fault.op]
        what = {
            Cause.BAD_INDEX: f"met the index {fault.detail}, which is out of range",
            Cause.SIGNAL_TIMEOUT: f"gave up waiting for signal {fault.detail}",
            Cause.DATA_TIMEOUT: "gave up waiting for another SM's data",
            Cause.SLOT_TIMEOUT: "gave up waiting for a slot of the ring",
            Cause.QUEUE_TIMEOUT: "gave up waiting for its next instruction",
        }[fault.cause]
        return (
            f"The {fault.engine} engine of SM {fault.sm} {what}, in micro-op {fault.op}, of the stage for {op.origin}."
        )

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
