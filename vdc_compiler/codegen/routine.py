"""One routine as a device function. The routine says what to write, and this class knows how."""

from collections.abc import Iterable, Sequence
from itertools import chain
from string import ascii_lowercase

import torch

from ..ir.expr.index import axes
from ..ir.expr.scalar import Buffer, Local, Scalar, const
from ..ir.expr.size import Extent
from ..ir.expr.view import View
from ..ir.loop import STEP, WORK_ITEM, Loop
from ..ir.routines.base import ComputeRoutine
from . import scalars
from .loops import emit_loops

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}


def struct(name: str, members: Iterable[str]) -> list[str]:
    return [f"struct {name} {{", *(f"  {member};" for member in members), "};"]


def _function(name: str, parameters: Sequence[str], value: Scalar) -> str:
    (result,) = (block := scalars.Block()).emit(value)
    return f"DEVICE static float {name}({', '.join(parameters)}) {{ {' '.join([*block.lines, 'return'])} {result}; }}"


class RoutineWriter:
    """Implements `CudaWriter`."""

    def __init__(self, routine: ComputeRoutine, number: int) -> None:
        self.name, self._number = f"routine_{number}", number
        self.headers = {routine.header}
        self.last_lines: list[str] = []  # for the end of the file
        self._declarations: list[str] = []
        self._suffixes = chain([""], ascii_lowercase[1:])  # for a routine with several sets of parameters
        self._preloaded_type: str | None = None
        self._body: list[str] = []
        for buffer in routine.operands:
            address = f"engine.instruction->operand<{self.c_type(buffer.dtype)}>({buffer.name})"
            self.line(f"const auto {self.pointer(buffer)} = {address};")
        routine.emit_cuda(self)

    @property
    def definition(self) -> list[str]:
        preloaded = f", const {self._preloaded_type}& preloaded" if self._preloaded_type else ""
        head = f"DEVICE void {self.name}(Compute& engine{preloaded}) {{"
        return [*self._declarations, head, *(f"  {line}" for line in self._body), "}"]

    @property
    def preload(self) -> list[str]:
        """For the start of an instruction that runs this routine."""
        return [f"const {self._preloaded_type} preloaded(engine);"] if self._preloaded_type else []

    @property
    def call(self) -> str:
        return f"{self.name}(engine{', preloaded' if self._preloaded_type else ''});"

    def line(self, code: str) -> None:
        self._body.append(code)

    def loops(self, loops: Sequence[Loop]) -> None:
        variables = f"{WORK_ITEM} = engine.instruction->work_item(), {STEP} = engine.instruction->step"
        self._body += [f"[[maybe_unused]] const int {variables};", *emit_loops(loops)]

    def parameters(self, **members: int | torch.dtype | str | Scalar | View) -> str:
        name = f"Parameters{self._number}{next(self._suffixes)}"
        self._declarations += struct(name, (self._member(*member) for member in members.items()))
        return name

    def _member(self, name: str, value: int | torch.dtype | str | Scalar | View) -> str:
        if isinstance(value, Scalar):
            return _function(name, ["float x = 0"], value)
        if isinstance(value, View):
            return _function(name, [f"int {axis}" for axis in axes(value.shape)], value.element)
        if isinstance(value, int):
            return f"static constexpr {'int' if value < 1 << 31 else 'i64'} {name.upper()} = {value:d}"
        return f"using {name.title()} = {value if isinstance(value, str) else self.c_type(value)}"

    def pointer(self, memory: Buffer | Local) -> str:
        return scalars.pointer(memory)

    def c_type(self, dtype: torch.dtype) -> str:
        return scalars.C_TYPES[dtype]

    def literal(self, value: bool | int | float) -> str:
        return scalars.literal(const(value, _NUMBER_TYPES[type(value)]))

    def size(self, extent: Extent) -> str:
        return scalars.size(extent)

    def include(self, header: str) -> None:
        self.headers.add(header)

    def preloaded(self, c_type: str) -> str:
        self._preloaded_type = c_type
        return "preloaded"

    def define_last(self, head: str, body: Sequence[str]) -> None:
        self._declarations.append(f"{head};")
        self.last_lines += ["", f"{head} {{", *body, "}"]
