"""Runs a plan's CUDA on the CPU: the real templates and generated code, over `host_cuda.h` in place of PTX."""

import ctypes
import re
import subprocess
from dataclasses import replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from vdc_compiler import LaunchError
from vdc_compiler.codegen.cuda import _template
from vdc_compiler.ir.expr.size import evaluator
from vdc_compiler.ir.program import MAILBOX_FIELDS
from vdc_compiler.ir.target import TENSOR_MAP_BYTES, THREADS
from vdc_compiler.runtime import faults, kernel, trace

HELPERS = Path(__file__).parent
ENTRY = "template <class P> void call(void (*f)(P), void* at) {{ f(*(P*)at); }}\n"
ENTRY += 'extern "C" void enter(void* at) {{ call({}, at); }}'
FLAGS = "-std=c++17 -pipe -fPIC -w -fno-strict-aliasing -ffp-contract=off -U_FORTIFY_SOURCE"
LESS_CODE = "-fno-exceptions -fno-rtti -fno-asynchronous-unwind-tables -fvisibility-inlines-hidden"
CHECKS = "-fsanitize=alignment -fsanitize-trap=alignment"  # a misaligned access is an illegal instruction
RACE_HOOKS = "-fsanitize=thread -mllvm -tsan-instrument-func-entry-exit=0"  # for `host_races.cc`
DEADLINE_CYCLES = 1 << 24  # the emulator counts 1,000 for each turn that all threads take


def _clang(folder, arguments):
    subprocess.run(f"clang++ {FLAGS} {LESS_CODE} {CHECKS} {arguments}".split(), cwd=folder, check=True)


@cache
def _folder(prelude):
    """It has `host_cuda.h` as a precompiled header."""
    folder = TemporaryDirectory()
    Path(folder.name, "host.h").write_text(f'{prelude}\n#include "{HELPERS}/host_cuda.h"\n')
    _clang(folder.name, f"{RACE_HOOKS} -x c++-header -fpch-instantiate-templates host.h -o host.pch")
    return folder


def engines_and_routines(cuda):
    """A kernel as two sources, of which the first is the same for many kernels. It calls the second's `run_bundle`."""
    start, last_line = cuda.index(_template("engine/load.cuh").splitlines()[0]), "run_tiler(launch);\n}\n"
    stop = cuda.index(last_line) + len(last_line)
    return cuda[:stop], cuda[:start] + cuda[stop:]


@cache
def _object(folder, source):
    path = Path(folder, f"{sha256(source.encode()).hexdigest()}.cc")
    path.write_text(re.sub(r"extern __shared__ .*|DEVICE (?=void run_bundle)", "", source))
    _clang(folder, f"-c {RACE_HOOKS} -include-pch host.pch {path}")
    return path.with_suffix(".o")


@cache
def _library(cuda, name):
    """The kernel's code runs for less time than optimizing it would take."""
    prelude, body = re.split(r"namespace ptx \{.*\}  // namespace ptx", cuda, flags=re.DOTALL)
    folder, file = _folder(re.sub(r"//.*", "", prelude).strip()).name, sha256(f"{name} {cuda}".encode()).hexdigest()
    if not hasattr(ctypes.pythonapi, "emulated_launch"):  # among the symbols of the process
        sources = f"{HELPERS}/host_cuda.cc {HELPERS}/host_races.cc"
        _clang(folder, f"-O2 -shared -Wl,-Bsymbolic -include host.h {sources} -o host.so")
        ctypes.CDLL(f"{folder}/host.so", ctypes.RTLD_GLOBAL)
    first, *others = engines_and_routines(body) if name == "vdcores" else [body]
    objects = (_object(folder, source) for source in (first + ENTRY.format(name), *others))
    subprocess.run(
        ["ld", "-shared", "-Bsymbolic", "--wrap=memcpy", *objects, "-o", f"{file}.so"], cwd=folder, check=True
    )
    return ctypes.CDLL(f"{folder}/{file}.so")


def _launch(entry, parameter, blocks, threads, late_turns=0):
    """Whether the kernel trapped."""
    (race := ctypes.c_int.in_dll(ctypes.pythonapi, "emulated_race")).value = -1
    trapped = ctypes.pythonapi.emulated_launch(entry, parameter, blocks, threads, late_turns)
    assert race.value < 0, f"warps race for byte {race.value} of shared memory"
    return bool(trapped)


def launch_standalone(standalone, _, blocks, parameter):
    constants, source = standalone.cuda.split("//", 1)  # They go after the prelude, which is compiled once.
    cuda = "#define ARCH 90\n//" + source.replace("}  // namespace ptx\n", "}  // namespace ptx\n" + constants)
    entry = _library(cuda, standalone.name).enter
    assert not _launch(entry, parameter, blocks, standalone.threads)


def _tensor_map(address, shape, strides, box, swizzle):
    return np.array([address, *shape, *strides, *box, swizzle], np.uint64).tobytes().ljust(TENSOR_MAP_BYTES, b"\0")


def run(variant, tensors, values, late_turns=0):
    marks = trace.new_recording(variant.plan, "cpu")
    plan = replace(variant.plan, traced=True) if marks else variant.plan
    program, mailbox = plan.program, np.zeros(len(MAILBOX_FIELDS), np.int64)
    streams = kernel.upload(program, "cpu", _tensor_map)
    parameter = kernel.Parameter(
        program, streams, mailbox=mailbox.ctypes.data, kernel=0, deadline_cycles=DEADLINE_CYCLES, traps=variant.traps
    )
    pointers = np.array([tensor.data_ptr() for tensor in tensors], np.uint64).tobytes()
    scratch = torch.full(evaluator([program.scratch_bytes])(values), 0xFE, dtype=torch.uint8)
    scratch[: program.reset_bytes] = 0xFF
    words = parameter.bound(scratch.data_ptr(), marks, pointers, values)
    entry = _library(plan.cuda, "vdcores").enter
    trapped = _launch(entry, words, program.sms, THREADS, late_turns)
    assert trapped == bool(mailbox[0] and variant.traps)
    if mailbox[0]:
        raise LaunchError(plan.describe(faults.fault_in(mailbox)[1]))
