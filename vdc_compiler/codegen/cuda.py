"""The kernel's source: the templates, the layouts that they share with Python, and a function for each routine."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import takewhile

from ..ir import instructions, target, tiles
from ..ir.graph import KvSplit
from ..ir.instructions import FORMATS, Fields, Format, Opcode
from ..ir.program import LAUNCH_FIELDS, MAILBOX_FIELDS, OUTPUT_FIELDS, SIGNAL_BYTES, Bundle, Cause, Mark, Program
from ..ir.routines.base import ComputeRoutine
from ..ir.target import Target
from .routine import RoutineWriter, struct

_CONSTANTS = {
    target: "THREADS COMPUTE_WARPS COMPUTE_THREADS PIECES PIECE_BYTES LINE_BYTES PITCH_BYTES SLOT_BYTES FAR_SHIFT "
    "TENSOR_MAP_BYTES GEMV_WARP_BYTES GEMV_FRAGMENT_BYTES MAX_SLOTS MAX_PIECE_KEYS CONTROL_BYTES",
    instructions: "MAX_WAITS SCRATCH_BIT SIZE_BIT NO_SIGNAL",
    tiles: "STRIP_STEP",
}


def emit_cuda(program: Program, gpu: Target, traced: bool = False) -> str:
    """One self-contained file, with only the templates that the program uses."""
    writers = {routine: RoutineWriter(routine, number) for number, routine in enumerate(program.routines)}
    headers = sorted({header for writer in writers.values() for header in writer.headers})
    lines = [f'#include "{header}"' for header in ("engine/kernel.cuh", *headers)]
    for writer in writers.values():
        lines += ["", *writer.definition]
    calls = {number: list(_calls(bundle, writers, gpu)) for number, bundle in enumerate(program.bundles)}
    lines += ["", "DEVICE void run_bundle(Compute& engine, u32 bundle) {", *_indented(_switch(calls)), "}"]
    generated = {"layout.cuh": "\n".join(_layout(program, gpu.instruction_set, traced)) + "\n"}
    source = _with_includes("\n".join(lines) + "\n", generated)
    return source + "".join(f"{line}\n" for writer in writers.values() for line in writer.last_lines)


def standalone(template: str, **constants: int) -> str:
    """The source of a small kernel that is one template."""
    head = "".join(f"constexpr int {name} = {value};\n" for name, value in constants.items())
    return head + _with_includes(_template(template), {})


def _calls(bundle: Bundle, writers: Mapping[ComputeRoutine, RoutineWriter], gpu: Target) -> Iterator[str]:
    yield from (line for _, routine in bundle for line in writers[routine].preload)
    (_, first), *rest = bundle
    yield writers[first].call
    since_barrier = [first]
    for distance, routine in rest:
        barrier = _barrier(since_barrier, routine, gpu)
        yield f"{barrier}engine.go_on({distance}); {writers[routine].call}"
        since_barrier = [routine] if barrier else [*since_barrier, routine]
    yield "return;"


def _barrier(earlier: Sequence[ComputeRoutine], routine: ComputeRoutine, gpu: Target) -> str:
    """What must stand before a routine, while other warps may still be in the `earlier` ones: the less, the quicker."""
    if not (gpu.elides_barriers and routine.is_harmless):
        return "if (!engine.sync_is_sound()) return; "
    return "engine.sync(); " if any(routine.effects.meets_in_arena(other.effects) for other in earlier) else ""


def _switch(bundles: Mapping[int, Sequence[str]]) -> Iterator[str]:
    """Bundles that begin alike share that code, as the branches of a matmul do their input's. It spares the caches."""
    by_first_line = defaultdict[str, dict[int, Sequence[str]]](dict)
    for number, lines in bundles.items():
        by_first_line[lines[0]][number] = lines
    yield "switch (bundle) {"
    for alike in by_first_line.values():
        common = [same[0] for same in takewhile(lambda each: len(set(each)) == 1, zip(*alike.values(), strict=False))]
        rests = {number: lines[len(common) :] for number, lines in alike.items()}
        body = [*common, *(_switch(rests) if len(alike) > 1 else ())]
        yield from _indented([" ".join(f"case {number}:" for number in alike) + " {", *_indented(body), "}"])
    yield from ("  default: __builtin_unreachable();", "}")


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


@cache
def _template(name: str) -> str:
    return (files("vdc_compiler") / "templates" / name).read_text(encoding="utf-8")


def _with_includes(source: str, generated: Mapping[str, str]) -> str:
    seen: set[str] = set()

    def include(match: re.Match[str]) -> str:
        name = match[1]
        if name in seen:
            return ""
        seen.add(name)
        return expand((generated.get(name) or _template(name)).replace("#pragma once\n", "")) + "\n"

    def expand(text: str) -> str:
        return re.sub(r'^#include "(.+)"\n', include, text, flags=re.MULTILINE)

    return expand(source)


def _layout(program: Program, instruction_set: int, traced: bool) -> Iterator[str]:
    yield "// Generated from the tables in `vdc_compiler.ir`."
    yield f"#define ARCH {min(instruction_set, 90)}"
    yield '#include "engine/ptx.cuh"'
    yield from (f"constexpr bool {name} = {value:d};" for name, value in _features(program, traced).items())
    constants = {name: getattr(module, name) for module, names in _CONSTANTS.items() for name in names.split()}
    for name, value in (constants | {"SIGNAL_BYTES": SIGNAL_BYTES, "LOADERS": program.ring.loaders}).items():
        yield f"constexpr {'int' if value < 1 << 31 else 'u32'} {name} = {value};"
    for enum in (Opcode, Cause, Mark):
        yield f"enum {enum.__name__} : u32 {{ {', '.join(f'{member.name} = {member.value}' for member in enum)} }};"
    for engine, form in FORMATS.items():
        yield from _instruction(f"{engine.title()}Instruction", form)
    arguments = f"u64 arguments[{program.argument_capacity}]"
    yield from struct("Launch", [*(f"u64 {name}" for name in LAUNCH_FIELDS), arguments])
    yield from struct("KvSplit", (f"int {field.name.lower()}" for field in KvSplit))
    yield from struct("Output", (f"u64 {name}" for name in OUTPUT_FIELDS))
    yield from struct("Mailbox", (f"i64 {name}" for name in MAILBOX_FIELDS))


def _features(program: Program, traced: bool) -> dict[str, bool]:
    """The engines leave out the code for whatever the program does not use."""
    loads = program.loads
    keys = [load for load in loads if load.opcode == Opcode.LOAD_KEYS]
    strips = [load for load in loads if load.opcode == Opcode.LOAD_STRIP]
    return {
        "TRACED": traced,
        "RUN_AHEAD": program.ring.run_ahead,
        "SIZES_VARY": bool(program.sizes),
        "SCARCE_REGISTERS": any(routine.needs_most_registers for routine in program.routines),
        "LOADS": bool(program.ring.slots),
        "BOXES": bool(program.boxes),
        "STRIPS": bool(strips),
        "WARP_STRIPS": not all(load.box for load in strips),
        "PAGES": any(load.page_keys for load in keys),
        "UNEQUAL_ROWS": any(len(set(load.row_bytes)) > 1 for load in keys),
        "GATHERS": any(load.gathers for load in keys),
    }


def _instruction(name: str, form: Format) -> Iterator[str]:
    """The descriptor of `LOAD_KEYS` is a struct `LoadKeys`, and the instruction's member `keys`."""

    def members(fields: Fields) -> list[str]:
        return [f"u32 {field}" + (f"[{length}]" if length > 1 else "") for field, length in fields.items()]

    variants = members({"words": form.descriptor_words} if form.descriptor_words else {})
    for opcode, fields in form.descriptors.items():
        words = Opcode(opcode).name.lower().split("_")
        yield from struct(c_type := "".join(map(str.title, words)), members(fields))
        variants.append(f"{c_type} {words[-1]}")
    descriptor = [f"union {{ {'; '.join(variants)}; }}"] if variants else []
    operands = f"static constexpr int OPERANDS = {form.operands}", "u32 operands[OPERANDS]"
    yield from struct(name, [*members(form.header), *descriptor, *operands])
