"""Tests that take `device` run on the simulator and (marked `gpu`) on the GPU.

Those marked `emulated` also run the generated CUDA itself, compiled for the CPU: see `emulator.py`.
"""

import gc
from contextlib import contextmanager
from functools import partial
from inspect import signature
from unittest.mock import patch
from zlib import crc32

import emulator
import pytest
import torch
from syntax import SyntaxCheck
from tuning import tune_process

from vdc_compiler import passes
from vdc_compiler.cpython import on_a_roomy_stack
from vdc_compiler.ir.fingerprint import fingerprint
from vdc_compiler.runtime import ahead
from vdc_compiler.runtime.launcher import Launcher, Variant
from vdc_compiler.serving.hf import steps, warm_up

TWINS = pytest.StashKey()


def pytest_ignore_collect(collection_path, config):
    """These have no test for a GPU, and a GPU machine's own Python need not have the extra `serve`."""
    if config.option.markexpr == "gpu" and collection_path.parent.name == "api":
        return True


def pytest_collection_finish():
    tune_process()


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        emulated = ["emulated"] * bool(metafunc.definition.get_closest_marker("emulated"))
        metafunc.parametrize("device", ["cpu", *emulated, pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test's simulated and emulated forms go to one worker, where the second takes over the traces of the first.

    A test that takes other fixtures is traced afresh, since those may watch or change the compiler.
    """
    for item in items:
        item.runtest = partial(on_a_roomy_stack, item.runtest)
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        has_twin = item.get_closest_marker("emulated") and parameters.get("device") in ("cpu", "emulated")
        if has_twin and signature(item.function).parameters.keys() <= parameters.keys():
            item.stash[TWINS] = f"{crc32(item.nodeid.replace('emulated', 'cpu').encode()):x}"
            item.add_marker(pytest.mark.xdist_group(item.stash[TWINS]))


@pytest.fixture
def device(request, monkeypatch, simulated_kernels_compile):
    if request.param != "emulated":
        return request.param
    monkeypatch.setattr(Variant, "simulate", emulator.run)
    return "cpu"


@pytest.fixture
def launches(monkeypatch):
    """The launcher of each launch that the test makes, in order."""
    calls, run = [], Launcher.run
    monkeypatch.setattr(Launcher, "run", lambda self, *args: calls.append(self) or run(self, *args))
    return calls


@pytest.fixture
def plans(monkeypatch, tmp_path):
    """The arguments of each plan that the test makes, from an empty disk cache."""
    made, plan = [], passes.plan
    monkeypatch.setenv("VDC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(passes, "plan", lambda *args: made.append(args) or plan(*args))
    return made


@contextmanager
def in_eager_mode():
    """Eager mode gathers every page of a table, and has no kernels that a wider table would spare."""
    with torch.compiler.set_stance("force_eager"), patch.object(steps, "MIN_TABLE_PAGES", 1):
        yield


@pytest.fixture
def eager():
    """Eager mode stands in for the backend, in tests of the engine's bookkeeping that take thousands of steps."""
    with in_eager_mode():
        yield


@pytest.fixture(scope="module")
def uncompiled():
    """The same, for tests that share an engine."""
    with in_eager_mode():
        yield


@pytest.fixture
def memory_given_back():
    """For tests that take many gigabytes of the GPU, which their worker's allocator would otherwise keep."""
    yield
    torch._dynamo.reset()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VDC_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def fresh_start(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.fail("this test needs a GPU", pytrace=False)
    twins, last = request.node.stash.get(TWINS, None), request.config.stash.get(TWINS, None)
    request.config.stash[TWINS] = twins
    if not twins or twins != last:
        torch._dynamo.reset()
        gc.collect(), gc.freeze()  # so that no later collection walks what has outlived its test
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def syntax_check():
    yield (check := SyntaxCheck())
    check.finish()


@pytest.fixture(autouse=True)
def simulated_kernels_compile(monkeypatch, syntax_check):
    """Every simulated kernel must also pass NVRTC's syntax check, since the simulator never reads the CUDA."""
    simulate = Variant.simulate

    def compile_and_simulate(self, *args):
        syntax_check.add(self.plan.cuda)
        simulate(self, *args)

    monkeypatch.setattr(Variant, "simulate", compile_and_simulate)


@pytest.fixture
def warmed_as_on_a_gpu(device, plans, monkeypatch):
    """An engine packs its prompts, and a dry run must find every kernel that its steps take."""
    monkeypatch.setattr(warm_up, "PACKING_DEVICES", (device,))
    monkeypatch.setattr(warm_up, "COMPILING_DEVICES", (device,))
    if device == "cpu":
        monkeypatch.setattr(ahead, "compile_cuda", lambda *_: None)
    prove = warm_up._WarmUp._prove_step

    def prove_without_planning(*args):
        planned = len(plans)
        prove(*args)
        assert all(fingerprint(plan) in map(fingerprint, plans[:planned]) for plan in plans[planned:])

    monkeypatch.setattr(warm_up._WarmUp, "_prove_step", prove_without_planning)
