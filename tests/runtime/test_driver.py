"""Graphs and contexts: the calls that we make of the driver, and what a green context does to a launch."""

import ctypes
import threading
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as cuda
from support import compiled

from vdc_compiler import LaunchError
from vdc_compiler.runtime import driver

PRIMARY, GREEN = 1, 2


class FakeDriver:
    """The real types, and functions that succeed, note their calls and return a new handle unless told otherwise."""

    def __init__(self):
        self.calls, self.results, self.parameters = [], {"cuStreamGetGreenCtx": 0}, []

    def __getattr__(self, name):
        real = getattr(cuda, name)

        def call(*args):
            self.calls.append((name, args))
            if name == "cuGraphAddKernelNode":
                self.parameters.append(ctypes.c_char_p.from_address(args[3].kernelParams).value)
            return 0, self.results.get(name, len(self.calls))

        return call if name.startswith("cu") else real

    def made(self, name):
        """The handle that each call returned, and its arguments."""
        return {handle: args for handle, (called, args) in enumerate(self.calls, 1) if called == name}


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(driver, "driver", fake := FakeDriver())
    monkeypatch.setattr(driver, "_primary_context", lambda index: PRIMARY)
    monkeypatch.setattr(driver, "target_of", lambda index: SimpleNamespace(smem_bytes=1024))
    return fake


def graph_of(*parameters, blocks):
    function = driver.CooperativeFunction(driver.Module(b"", 0), "kernel", blocks, 32, 512)
    return driver.Graph([driver.Launch(function, parameter, 4096, 128) for parameter in parameters])


def test_a_graph_is_a_chain_of_resets_and_cooperative_kernels_and_is_not_captured(fake):
    graph_of(b"first", b"second", blocks=7).launch(0)
    resets, kernels = fake.made("cuGraphAddMemsetNode"), fake.made("cuGraphAddKernelNode")
    assert [args[1] for args in resets.values()] == [[], [min(kernels)]]
    assert [args[1] for args in kernels.values()] == [[reset] for reset in resets]
    assert fake.parameters == [b"first", b"second"]
    assert {(args[3].gridDimX, args[3].blockDimX, args[3].sharedMemBytes) for args in kernels.values()} == {
        (7, 32, 512)
    }
    assert {args[3].width * args[3].elementSize for args in resets.values()} == {128}
    attributes = fake.made("cuGraphKernelNodeSetAttribute").values()
    assert [node for node, _, value in attributes if value.cooperative] == list(kernels)
    assert fake.made("cuGraphLaunch") and not fake.made("cuStreamBeginCapture")


def test_a_green_context_gets_plain_launches_if_they_fit(fake):
    resource = SimpleNamespace(sm=SimpleNamespace(smCount=8))
    fake.results |= {"cuStreamGetGreenCtx": GREEN, "cuGreenCtxGetDevResource": resource}
    with pytest.raises(LaunchError, match=r'needs 9 SMs.*"sms": 8'):
        graph_of(b"", blocks=9).launch(0)
    graph_of(b"", blocks=8).launch(0)
    assert len(fake.made("cuLaunchCooperativeKernel")) == 1 and not fake.made("cuGraphLaunch")


@pytest.mark.parametrize(("current", "made_current"), [(0, [(PRIMARY,)]), (GREEN, [])])
def test_only_a_thread_without_a_context_is_given_one(fake, current, made_current):
    fake.results["cuCtxGetCurrent"] = current
    driver.ensure_context(0)
    assert list(fake.made("cuCtxSetCurrent").values()) == made_current


@pytest.mark.gpu
def test_a_green_context_stays_current_and_limits_the_sms():
    layer, x, seen = torch.nn.Linear(2048, 2048).cuda(), torch.randn(1, 2048, device="cuda"), {}
    expected, check, device = layer(x), driver._checked, driver._device(0)
    torch.cuda.synchronize()
    sms = check(cuda.cuDeviceGetDevResource(device, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    _, groups, *_ = cuda.cuDevSmResourceSplitByCount(1, sms, 0, 16)
    description = check(cuda.cuDevResourceGenerateDesc(groups[:1], 1))
    green = check(cuda.cuGreenCtxCreate(description, device, cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM))
    context = check(cuda.cuCtxFromGreenCtx(green))

    @torch.no_grad()
    def work():  # on another thread, so that no other test finds the context current
        check(cuda.cuCtxSetCurrent(context))
        run = compiled(layer, "cuda", sms=16, on_fault="report")
        seen["errors"] = [float((run(x) - expected).abs().max()) for _ in range(20)]
        seen["context"] = int(check(cuda.cuCtxGetCurrent()))
        try:
            compiled(layer, "cuda", on_fault="report")(x)
        except LaunchError as error:
            seen["refusal"] = str(error)

    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    assert seen["context"] == int(context) and max(seen["errors"]) < 1e-3
    assert "green context has 16" in seen["refusal"]
