"""NVRTC's check of many kernels' syntax. Their templates take it as long as their own code, so kernels share those."""

import os
import re
from collections import defaultdict

from emulator import engines_and_routines

from vdc_compiler.runtime import nvrtc

FLAGS = "--gpu-architecture=sm_90a", "--std=c++17", "--fdevice-syntax-only", "--minimal"
AT_ONCE = 24


class SyntaxCheck:
    """An error may be raised during a later test. It names the test whose kernel it is in."""

    def __init__(self):
        self._seen, self._waiting = set(), defaultdict(list)

    def add(self, cuda):
        engines, routines = engines_and_routines(cuda)
        if engines not in self._seen:
            nvrtc._compile(engines + "DEVICE void run_bundle(Compute&, u32) {}", FLAGS)
        if routines not in self._seen:
            first = re.search(r"void (routine_0|run_bundle)\(Compute& engine", routines).start()
            templates = routines[: routines.rindex("\n\n\n", 0, first)]
            name, test = f"kernel{len(self._seen)}", re.sub(r"[^\w/.:]+", " ", os.environ["PYTEST_CURRENT_TEST"])
            entry = f"__global__ void entry(Compute* engine) {{ {name}::run_bundle(*engine, 0); }}"
            code = routines.removeprefix(templates)
            self._waiting[templates].append(f'\n#line 1 "{test}"\nnamespace {name} {{{code}{entry}}}')
            if len(self._waiting[templates]) == AT_ONCE:
                self._check(templates)
        self._seen |= {engines, routines}

    def finish(self):
        for templates in list(self._waiting):
            self._check(templates)

    def _check(self, templates):
        nvrtc._compile(templates + "".join(self._waiting.pop(templates)), FLAGS)
