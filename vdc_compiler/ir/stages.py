"""The fused program. A stage reads and writes global memory only at its ends, and between two stages lies a hop."""

from dataclasses import dataclass
from typing import Literal

from .errors import Origin
from .expr.scalar import Buffer
from .expr.tree import Expr
from .expr.view import View
from .graph import Attention, Recurrence, Tilewise
from .loop import Loop
from .weight import Weight

Instruction = Literal["mma", "gemv", "wgmma", "widening wgmma", "strip mma"]


def _targets(*loops: Loop) -> tuple[Buffer, ...]:
    return tuple(loop.target for loop in loops if isinstance(loop.target, Buffer))


@dataclass(frozen=True)
class MapStage:
    loop: Loop
    origin: Origin

    @property
    def results(self) -> tuple[Buffer, ...]:
        return _targets(self.loop)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.loop.exprs


@dataclass(frozen=True)
class MapChain:
    """Small maps that feed one another, such as a router's. One SM runs them all, with no hop between them."""

    loops: tuple[Loop, ...]
    local: tuple[Buffer, ...]  # the targets that stay in the arena for the later loops
    results: tuple[Buffer, ...]  # the targets that other stages need
    origin: Origin

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(expr for loop in self.loops for expr in (loop.value, loop.offset))


@dataclass(frozen=True)
class Branch:
    """Matmuls whose columns must meet on one SM, such as gate and up, and the epilogue that reads their sums."""

    sums: tuple[Buffer, ...]  # the name under which `stores` read each weight's sums
    weights: tuple[Weight, ...]
    stores: tuple[Loop, ...] = ()  # over `[row, column]`

    @property
    def columns(self) -> int:
        return self.weights[0].columns


@dataclass(frozen=True)
class MatmulStage:
    """All the matmuls of one input. Their weights are of one kind."""

    x: View
    branches: tuple[Branch, ...]
    origin: Origin
    instruction: Instruction = "mma"
    k_splits: int = 1

    @property
    def weights(self) -> list[Weight]:
        return [weight for branch in self.branches for weight in branch.weights]

    @property
    def results(self) -> tuple[Buffer, ...]:
        return _targets(*(store for branch in self.branches for store in branch.stores))

    @property
    def exprs(self) -> tuple[Expr, ...]:
        stores = [store.value for branch in self.branches for store in branch.stores]
        return self.x.element, *(expr for weight in self.weights for expr in weight.exprs), *stores


Stage = MapStage | MapChain | MatmulStage | Attention | Tilewise | Recurrence


@dataclass(frozen=True)
class Fused:
    inputs: tuple[Buffer, ...]
    stages: tuple[Stage, ...]  # running them one after another gives the graph's meaning
    outputs: tuple[Buffer, ...]
