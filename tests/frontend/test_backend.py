"""What users meet around the kernel: fallbacks, gradients, changing sizes, options and `explain`."""

import gc
import logging

import pytest
import torch
from static_steps import static_cache
from support import TINY, assert_matches_eager, compiled, decoder
from torch import nn
from torch._inductor import config as inductor_config
from torch._inductor import metrics

from vdc_compiler import CompileError, LaunchError, explain, passes
from vdc_compiler.cli.gate import judge
from vdc_compiler.frontend import limits
from vdc_compiler.ir import program
from vdc_compiler.runtime import driver, nvrtc


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.WARNING, "vdc_compiler")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "vdc_compiler"]


@torch.library.custom_op("tests::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    """An op that will never have a lowering."""
    return x.cumsum(0)


running_sum.register_fake(lambda x: x.cumsum(0))


def splits(x):
    mantissa, exponent = (x * 2).frexp()
    return mantissa.T + 1, exponent, x.exp()


FREXP_LINE = f"test_backend.py:{splits.__code__.co_firstlineno + 1}"


def test_an_op_without_a_lowering_runs_on_aten(device, log):
    assert_matches_eager(splits, torch.randn(4, 9), device=device, fallback="aten")
    (line,) = log()
    assert "aten.frexp.Tensor" in line and FREXP_LINE in line and "no lowering" in line


def test_explain_names_the_fallback():
    report = explain(splits, torch.randn(4, 9, device="meta"))
    facts = report.to_dict()
    (fallback,) = facts["fallbacks"]
    assert facts["launches"] == 2 and fallback["op"] == "aten.frexp.Tensor" and fallback["line"].endswith(FREXP_LINE)
    assert fallback["reason"] in str(report)


def test_strict_mode_names_the_op_the_line_and_a_remedy():
    with pytest.raises(CompileError, match=rf"aten\.frexp\.Tensor at .*{FREXP_LINE}.*\"fallback\": \"aten\""):
        compiled(splits)(torch.randn(4, 9))


def reads_then_writes(x, y):
    running = running_sum(x)  # ATen must read x before the launch overwrites it
    x.add_(1)
    y.copy_(running.flip(0))
    return x.as_strided((2,), (3,)) * 2, torch.cat([y[:0], y]), x[:0] + 1


def test_mutation_around_fallbacks(device):
    assert_matches_eager(reads_then_writes, torch.randn(8), torch.randn(8), device=device, fallback="aten")


def test_a_result_with_gaps_reaches_aten_intact():
    def clear_row(x):
        x[1] = 0
        return running_sum(x)

    x = torch.randn(4, 8)
    expected = clear_row(x.clone()[:, :4])
    assert torch.equal(compiled(clear_row, fallback="aten")(x[:, :4]), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.rfft(x).conj().imag * 2,
        lambda x: x[:3] + torch.arange(0.5, 4, 1.5, dtype=torch.int64)[:3],
        lambda x: x * 2**63,
    ],
)
def test_oddities_are_left_to_aten(function):
    assert_matches_eager(function, torch.randn(8), fallback="aten")


@torch.library.custom_op("tests::misdeclared", mutates_args=())
def misdeclared(x: torch.Tensor, length: int) -> torch.Tensor:
    return x[:length].half()


misdeclared.register_fake(lambda x, length: torch.empty_like(x))


def test_an_aten_result_that_is_not_as_traced_is_never_misread():
    run, x = compiled(lambda x, length: misdeclared(x, length) * 2, fallback="aten"), torch.arange(8.0)
    assert torch.equal(run(x, 8), x * 2)
    with pytest.raises(LaunchError, match=r"shape \[3\], where tracing gave \[8\]"):
        run(x, 3)


def test_outputs_alias_as_in_eager():
    def views(x):
        doubled = x * 2
        return doubled, doubled.T, x[1], x.clone()

    x = torch.randn(3, 4)
    doubled, transposed, row, clone = compiled(views)(x)
    assert (
        transposed.data_ptr() == doubled.data_ptr()
        and transposed.stride() == (1, 4)
        and torch.equal(transposed, x.T * 2)
    )
    assert row.data_ptr() == x[1].data_ptr() and clone.data_ptr() != x.data_ptr()


def test_random_numbers_keep_their_order():
    def noisy(x):
        return torch.rand_like(running_sum(x * 2)), torch.rand(3)

    run = compiled(noisy, fallback="aten")
    run(torch.ones(3))
    results = [(torch.manual_seed(5), function(torch.ones(3)))[1] for function in (run, noisy)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("rows", "size", "falls_back"),
    [(64, 8192, False), (128, 8192, True), (128, 1024, False), (512, 4096, True), (10**6, 64, True)],
)
def test_a_matmul_goes_to_cublas_only_where_that_is_faster(rows, size, falls_back):
    x, weight = (torch.empty(n, size, dtype=torch.bfloat16, device="meta") for n in (rows, size))
    fallbacks = explain(lambda: x @ weight.T).to_dict()["fallbacks"]
    assert [fallback["reason"] for fallback in fallbacks] == [f"cuBLAS is faster at its {rows} rows"] * falls_back


def test_prefill_hands_its_attention_to_aten(device, log):
    model, ids = decoder(TINY, device), torch.randint(200, (1, 70), device=device)
    step = compiled(model, device, fallback="aten")
    cache = static_cache(model, 1, 96)
    ours = torch.cat([step(new, past_key_values=cache).logits for new in (ids, ids[:, :1])], dim=1)
    assert len(log()) == 1 and "70 query tokens" in log()[0]
    both = torch.cat([ids, ids[:, :1]], dim=1)
    assert judge(ours, model(both).logits, model.double()(both).logits).passed


def test_the_default_dynamic_cache(device):
    model, ids = decoder(TINY, device), torch.randint(200, (1, 6), device=device)
    step, logits, cache = compiled(model, device), [], None
    for new in ids.split([4, 1, 1], dim=1):
        result = step(new.contiguous(), past_key_values=cache)
        logits, cache = [*logits, result.logits], result.past_key_values
    assert judge(torch.cat(logits, dim=1), model(ids).logits, model.double()(ids).logits).passed


def test_gradients(device):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(device), torch.randn(2, 8, device=device)
    run = compiled(model, device)
    with torch.enable_grad(), pytest.warns(UserWarning, match=r"torch\.no_grad\(\)") as caught:
        ours = [torch.autograd.grad(run(x).sum(), list(model.parameters())) for _ in range(2)]
        torch.testing.assert_close(ours[1], torch.autograd.grad(model(x).sum(), list(model.parameters())))
    assert sum("no_grad" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_modes(mode):
    layer, x = nn.Linear(32, 32), torch.randn(1, 2, 3, 32)

    def attend(x):
        return nn.functional.scaled_dot_product_attention(layer(x), x, x)

    with mode():
        ours, eager = compiled(attend)(x), attend(x)
    assert ours.dtype == eager.dtype and judge(ours, eager, attend(x) if ours.dtype != x.dtype else eager).rmse < 0.01


def test_explain_runs_nothing():
    x = torch.ones(4)
    facts = explain(lambda x: x.add_(1), x).to_dict()
    assert facts["launches"] == 1 and facts["micro_ops"] == {"load": 0, "compute": 0, "store": 1}
    assert x.tolist() == [1] * 4


def test_explain_sees_past_a_graph_break():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    assert [explain(broken, torch.ones(4)).to_dict()["launches"] for _ in range(10)] == [2] * 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"falback": "aten"}, "Did you mean 'fallback'"),
        ({"fallback": "never"}, "Choose from 'aten', 'inductor', 'error'"),
        ({"target": "H100"}, "Did you mean 'h100'"),
        ({"sms": 0}, "positive integer"),
        ({"sms": 133}, "at most 132"),
        ({"smem": 20_000}, r"needs \d+ bytes of shared memory"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):  # Dynamo wraps what a backend raises while it compiles
        torch.compile(nn.Linear(64, 64), backend="vdcores", options=options)(torch.ones(1, 64))


def test_the_dump_option(tmp_path):
    compiled(nn.Linear(64, 64), dump=tmp_path)(torch.ones(1, 64))
    texts = {path.name: path.read_text() for path in tmp_path.glob("launch-*/*")}
    assert "matmul(" in texts["1-graph.txt"] and "stage 0" in texts["2-stages.txt"]
    assert "mma" in texts["3-schedule.txt"] and "__global__" in texts["4-kernel.cu"]


def test_inductor_as_the_fallback(device, launches, caplog, monkeypatch):
    def function(x, state):
        mantissa, exponent = (x * 3).frexp()
        state.add_(mantissa.T.ldexp(exponent.T - 1).sum(0))
        return (exponent.flatten() << 1) + 1, mantissa, x[x > 0].sum()

    x, ours, eagers = torch.randn(5, 7, device=device), *torch.zeros(2, 5, device=device).unbind()
    run, ours = compiled(function, device, fallback="inductor"), ours.clone()
    # Probing the CPU's vector instructions and precompiling headers would take Inductor longer than all the rest.
    monkeypatch.setattr(inductor_config.cpp, "vec_isa_ok", False)
    monkeypatch.setattr(inductor_config, "cpp_cache_precompile_headers", False)
    metrics.reset()
    for _ in range(2):
        torch.testing.assert_close((run(x, ours), ours), (function(x, eagers), eagers))
    assert launches and metrics.generated_kernel_count and "run on Inductor" in caplog.text


def test_an_unsupported_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "T4")
    monkeypatch.setattr(driver, "_attribute", lambda index, name: 7 if name.endswith("MAJOR") else 5)
    with pytest.raises(CompileError, match=r"T4 is sm_75, and vdcores needs sm_\d+ or later. Use another backend"):
        driver.target_of.__wrapped__(0)


def test_a_missing_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcVersion", None)
    with pytest.raises(CompileError, match=r"NVRTC was not found\. Install"):
        nvrtc.nvrtc_version.__wrapped__()


def test_mixed_devices():
    with pytest.raises(CompileError, match=r"a tensor on cpu \(move that to meta"):
        explain(lambda x, y: (x + 1, y + 1), torch.ones(4, device="meta"), torch.ones(4), options={"fallback": "error"})


def test_too_large_a_graph_is_refused_before_planning(monkeypatch):
    monkeypatch.delattr(passes, "plan")
    monkeypatch.setattr(program, "MAX_ARGUMENTS", 10), monkeypatch.setattr(limits, "MAX_GRAPH_OPS", 40)
    with pytest.raises(CompileError, match="takes and gives 13 tensors"):
        compiled(lambda xs: sum(xs))([torch.ones(2) for _ in range(12)])
    with pytest.raises(Exception, match=r"the limit is 40\. Compile the body"):
        compiled(lambda x: sum([x] * 50))(torch.ones(2))


@pytest.mark.parametrize("is_on", [True, False])
def test_planning_pauses_the_collector_and_leaves_it_as_it_was(is_on, monkeypatch, request):
    def refusing(*_):
        raise CompileError(f"collecting: {gc.isenabled()}")

    request.addfinalizer(gc.enable if gc.isenabled() else gc.disable)
    gc.enable() if is_on else gc.disable()
    assert_matches_eager(lambda x: x + 1, torch.ones(4))
    assert gc.isenabled() == is_on
    monkeypatch.setattr(passes, "plan", refusing)
    with pytest.raises(CompileError, match="collecting: False"):
        compiled(lambda x: x + 2)(torch.ones(4))
    assert gc.isenabled() == is_on
