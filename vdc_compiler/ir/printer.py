"""Each level of the IR as stable text."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from .dependencies import hand_overs
from .errors import Origin
from .expr.scalar import Apply, Buffer, Cast, Reduce, buffers, type_name
from .expr.tree import Expr, walk
from .graph import Graph, Map, Node, Recurrence, Tilewise
from .loop import Loop
from .routines.loops import Loops
from .schedule import Engine, MicroOp, Schedule, Wait
from .stages import Fused, MapChain, MapStage, MatmulStage
from .tiles import KvTiling

Sources = Mapping[int, Wait | None]


def _typed(buffer: Buffer) -> str:
    return f"{buffer}: {type_name(buffer.dtype)}[{buffer.size}]"


def _range(values: range) -> str:
    return f"{values[0]}-{values[-1]}" if len(values) > 1 else str(values[0])


def _formula(root: Expr) -> str:
    """With a name for each subexpression that is used twice, so that the text stays as small as the expression."""
    uses = Counter(child for expr in walk(root) for child in expr.children)
    texts: dict[Expr, str] = {}
    named: list[str] = []
    for expr in walk(root):
        texts[expr] = expr.show(*(texts[child] for child in expr.children))
        if uses[expr] > 1 and isinstance(expr, Apply | Cast | Reduce):
            named.append(f"v{len(named)} = {texts[expr]}")
            texts[expr] = f"v{len(named) - 1}"
    return texts[root] + (f" where {', '.join(named)}" if named else "")


def _loop(loop: Loop) -> str:
    ranges = ", ".join(f"{axis} < {axis.extent}" for axis in loop.axes if axis.extent != 1)
    guards = "".join(f" if {guard.index} < {guard.limit}" for guard in loop.guards)
    head = f"for {ranges}{guards}" if ranges else guards.lstrip()
    assignment = f"{loop.target}[{_formula(loop.offset)}] = {_formula(loop.value)}"
    return f"{head}: {assignment}" if head else assignment


def _node(node: Node) -> str:
    results = ", ".join(map(_typed, node.results))
    if isinstance(node, Map):
        return f"{results} = map {list(node.value.shape)} {_formula(node.value.element)}"
    kind = node.routine.name if isinstance(node, Tilewise) else type(node).__name__.lower()
    return f"{results} = {kind}({'; '.join(map(_formula, node.exprs))})"


def _all(_: object) -> bool:
    return True


def graph(graph: Graph, shown: Callable[[Origin], bool] = _all) -> str:
    nodes = [node for node in graph.nodes if shown(node.origin)]
    writes = [write for write in graph.writes if shown(write.origin)]
    used = {write.target.buffer for write in writes}
    used.update(buffers(*(expr for line in (*nodes, *writes) for expr in line.exprs)))
    lines = [f"input {_typed(buffer)}" for buffer in graph.inputs if buffer in used]
    lines += [f"{_node(node)}  # {node.origin}" for node in nodes]
    lines += [f"write {w.target.buffer}({'; '.join(map(_formula, w.exprs))})  # {w.origin}" for w in writes]
    return "\n".join([*lines, f"output {', '.join(map(str, graph.outputs))}", ""])


def stages(fused: Fused, shown: Callable[[Origin], bool] = _all) -> str:
    lines = []
    for number, stage in enumerate(fused.stages):
        if not shown(stage.origin):
            continue
        lines.append(f"stage {number}  # {stage.origin}")
        if isinstance(stage, MapStage):
            lines.append(f"  {_loop(stage.loop)}")
        elif isinstance(stage, MatmulStage):
            lines += (f"  {line}" for line in _matmuls(stage))
        elif isinstance(stage, MapChain | Recurrence):
            lines += (f"  {_loop(loop)}" for loop in stage.loops)
        else:
            lines.append(f"  {_node(stage)}")
    return "\n".join([*lines, ""])


def _matmuls(stage: MatmulStage) -> Iterator[str]:
    yield f"x {list(stage.x.shape)} = {_formula(stage.x.element)}"
    how = stage.instruction + (f", split-K {stage.k_splits}" if stage.k_splits > 1 else "")
    for branch in stage.branches:
        for sums, weight in zip(branch.sums, branch.weights, strict=True):
            index = f"[{weight.index.matrices}]" if weight.index else ""
            stored = f"{weight.storage.buffer}{index}{list(weight.storage.shape)}"
            yield f"{sums} = x @ {stored}.T  ({type(weight.format).__name__}, {how})"
        yield from map(_loop, branch.stores)


def summary(op: MicroOp) -> str:
    return op.routine.describe()


def _line(index: int, op: MicroOp, sources: Sources, detail: str) -> str:
    ways = (f"#{source} ({f's{wait.signal} = {wait.count}' if wait else 'polled'})" for source, wait in sources.items())
    waits = f"; after {', '.join(ways)}" if sources else ""
    signal = "" if op.signal is None else f"; raises s{op.signal}"
    return f"#{index:<5} stage {op.stage:<4} {op.kind:<8} {summary(op)}{detail}{waits}{signal}"


def micro_ops(ops: Sequence[MicroOp], shown: Callable[[MicroOp], bool], sources: Sequence[Sources] = ()) -> str:
    """Without `sources`, waits are shown by their signals."""
    raisers, lines = {op.signal: index for index, op in enumerate(ops)}, []
    for index, op in enumerate(ops):
        if shown(op):
            awaited = sources[index] if sources else {raisers[wait.signal]: wait for wait in op.waits}
            lines.append(_line(index, op, awaited, f"; work items {_range(op.work_items)} on SMs {_range(op.sms)}"))
            lines += [f"         {_loop(loop)}" for loop in (op.routine.loops if isinstance(op.routine, Loops) else ())]
    return "\n".join([*lines, ""])


def schedule(schedule: Schedule, shown: Callable[[MicroOp], bool] = _all) -> str:
    return f"{schedule.target}\n{schedule.ring}\n{micro_ops(schedule.ops, shown, hand_overs(schedule))}"


def stream(schedule: Schedule, engine: Engine, sm: int, shown: Callable[[MicroOp], bool] = _all) -> Iterator[str]:
    """What one engine of a physical SM runs. Slots are numbered as if every key were live."""
    sources, tiles = hand_overs(schedule), 0
    for wave in (wave for wave in schedule.waves() if sm in wave.physical_sms):
        virtual_sm = wave.sms[wave.physical_sms.index(sm)]
        for index in (index for index in wave.ops if schedule.ops[index].engine == engine):
            op, detail = schedule.ops[index], ""
            if tiling := op.effects.tiling:
                count, bound = tiling.tile_count(op.work_item_on(virtual_sm)), "up to " * isinstance(tiling, KvTiling)
                detail = f"; {bound}{count} tiles from slot {tiles % schedule.ring.slots}"
                tiles += count
            if shown(op):
                yield _line(index, op, sources[index], detail)
