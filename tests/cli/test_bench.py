"""`vdc bench`: its measurements on the GPU, and all that surrounds them on the CPU."""

import json
from contextlib import nullcontext
from dataclasses import replace
from threading import Barrier

import numpy as np
import pytest
import torch
import transformers
from families import DECODED, GROUPED, causal_model
from static_steps import static_cache
from support import QWEN3, TINY, gpu_of, plan_of
from torch.utils._python_dispatch import TorchDispatchMode

from vdc_compiler.checkpoints.layers import PackedLinear
from vdc_compiler.cli.bench import decode, decoder, floor, processes, prompts, quantized, timing
from vdc_compiler.cli.bench.case import Case
from vdc_compiler.cli.bench.results import Comparison, GenerationRow, StepRow
from vdc_compiler.cli.gate import summary, widen
from vdc_compiler.cli.main import main
from vdc_compiler.cli.routing import distinct_experts
from vdc_compiler.cli.static_step import forward
from vdc_compiler.cli.workloads import ForcedDecode
from vdc_compiler.decoding.hf.inputs import cache_name
from vdc_compiler.passes.optimizations import STEP_OPTIMIZATIONS


@pytest.fixture
def folder(tmp_path):
    QWEN3.config().save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.gpu
def test_bench(folder, capsys):
    assert main(["bench", folder, "--no-inductor", "--ablate"]) == 0
    heading, row = capsys.readouterr().out.splitlines()[-2:]
    assert "of floor" in heading and "no run-ahead" in heading and row.endswith("pass")


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["int4", "fp8"])
def test_bench_of_packed_weights(tmp_path, capsys, weights):
    replace(QWEN3, hidden_size=512, intermediate_size=1536).config().save_pretrained(tmp_path)
    assert main(["bench", str(tmp_path), "--no-inductor", "--weights", weights]) == 0
    assert capsys.readouterr().out.endswith("pass\n")


@pytest.mark.gpu
def test_the_baseline_for_int4_is_the_same_layer_on_torchs_kernel():
    with torch.device("cuda"):
        layer = PackedLinear(quantized.FORMATS["int4"](torch.Size([64, 256]), 0.06), torch.randn(64).bfloat16())
        x = torch.randn(2, 3, 256).bfloat16()
    (peer,) = quantized.on_torchs_int4_kernel(torch.nn.Sequential(layer))
    assert isinstance(peer, quantized.TorchInt4Linear)
    torch.testing.assert_close(peer(x), layer(x), rtol=0.02, atol=0.04)


@pytest.mark.gpu
def test_bench_of_the_server(tmp_path, capsys):
    pytest.importorskip("fastapi")
    QWEN3.config(max_position_embeddings=8192).save_pretrained(tmp_path)
    assert main(["bench", str(tmp_path), "--serve", "--batch", "1,9", "--no-inductor"]) == 0
    assert capsys.readouterr().out.endswith("pass\n")


@pytest.mark.gpu
def test_bench_of_a_generation(folder, capsys):
    assert main(["bench", folder, "--generate", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["new_kernels"] == 0 and row["accurate"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flag", "column"),
    [
        (["--sms", "3"], "3 SMs"),
        (["--speculate"], "never accepted"),
        (["--offload", "20%"], "link's floor"),
        (["--paged", "--no-inductor"], "pages [head, token]"),
    ],
)
def test_bench_of_variants(folder, capsys, flag, column):
    assert main(["bench", folder, *flag, "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["ms"][column] > 0 and row["accurate"]


def test_bench_prints_raw_figures_and_fails_with_the_gate(monkeypatch, capsys):
    def measure(cases, job):
        return [
            StepRow(case, 1.0, 1.2345678, 1.5, None, 9.0, False, 80, 3, 5, 20, None, {"cap": 1.3}) for case in cases
        ]

    monkeypatch.setattr(processes, "measure", measure)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "none")
    command = ["bench", "smollm2-135m", "--batch", "2,3", "--prompt", "1024,7/99"]
    assert main([*command, "--json"]) == 1
    figures = json.loads(capsys.readouterr().out)
    assert (figures["version"], figures["gpu"], figures["rows"][0]["device_ms"]) == (1, "none", 1.2345678)
    cases = [(row["batch"], row["prompt"], row["capacity"]) for row in figures["rows"]]
    assert cases == [(2, 1024, 2048), (2, 7, 99), (3, 1024, 2048), (3, 7, 99)]
    assert main(command) == 1
    assert capsys.readouterr().out.split()[-7:] == ["1.000", "1.235", "81.0%", "1.300", "1.500", "9.00x", "FAIL"]


@pytest.mark.parametrize(
    "flag",
    [
        ["--batch", "1,,2"],
        ["--batch", "0"],
        ["--prompt", "128/130"],
        ["--prompt", "x/y"],
        ["--offload", "12"],
        ["--offload", "101%"],
        ["--targets", "h101"],
    ],
)
def test_bench_refuses_bad_sizes(flag, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *flag])
    assert f"argument {flag[0]}" in capsys.readouterr().err


def test_bench_runs_together_what_fits_in_memory(tmp_path):
    for name, vocabulary in (("large", 120_000_000), ("small", 10_000_000)):  # 15 GB and 1.3 GB of weights
        replace(TINY, vocab_size=vocabulary).config().save_pretrained(tmp_path / name)
    large, small = ([Case(str(tmp_path / name), batch) for batch in (1, 2)] for name in ("large", "small"))
    assert list(processes.groups_that_fit(large + small, 45e9)) == [[large[0], *small], [large[1]]]
    replace(TINY, intermediate_size=8_000_000, num_hidden_layers=10).config().save_pretrained(tmp_path / "deep")
    deep = [Case(str(tmp_path / "deep"), batch) for batch in (1, 2)]  # the floor reads a buffer of its 15 GB too
    assert [len(list(processes.groups_that_fit(deep, size))) for size in (45e9, 55e9)] == [2, 1]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (
            StepRow(Case("x"), *[1] * 11, {}),
            "floor_ms device_ms wall_ms inductor_ms error accurate host_us extra_mb compile_s first_call_s "
            "inductor_first_call_s without_ms",
        ),
        (
            GenerationRow(Case("x"), *[1] * 8),
            "prompt_ms eager_prompt_ms token_ms eager_token_ms host_us new_kernels error accurate",
        ),
        (Comparison(Case("x"), {}, 1, True), "ms start_ms error accurate"),
    ],
)
def test_the_released_keys(row, keys, folder, monkeypatch, capsys):
    monkeypatch.setattr(processes, "measure", lambda *_: [row])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "none")
    assert main(["bench", folder, "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert {*figures} >= {"version", "gpu", "torch", "rows"}
    assert {*figures["rows"][0]} >= {"model", "batch", "prompt", "capacity", "weights", *keys.split()}
    assert {*STEP_OPTIMIZATIONS} >= {"run_ahead", "cap", "prefetch", "fusion"}  # the keys of `without_ms`


def test_the_timed_step_is_that_of_a_static_cache(tmp_path):
    replace(TINY, family="llama").config().save_pretrained(tmp_path)
    model = decoder.random_model(case := Case(str(tmp_path), batch=2), "meta")
    timed = decoder.Decoder.prefilled(case, model)
    ours, cache = plan_of(forward, *timed.arguments, target=gpu_of(3)), static_cache(model, 2, case.capacity)
    plain = plan_of(lambda: model(timed.step.token, past_key_values=cache), target=gpu_of(3))
    assert ours.cuda == plain.cuda
    # Dynamo numbers the inputs in the order of their first use, and our cache's keys also give its capacity.
    words, plain_words = (np.concatenate(list(plan.program.streams.values())) for plan in (ours, plain))
    renumbered = {*zip(words[words != plain_words], plain_words[words != plain_words], strict=True)}
    assert sorted(new for new, _ in renumbered) == sorted(old for _, old in renumbered)
    assert len(dict(renumbered)) == len(renumbered) < ours.program.arguments


def test_the_floor_counts_what_a_step_reads(tmp_path):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    replace(TINY, family="qwen3_moe", more=experts).config().save_pretrained(tmp_path)
    case = Case(str(tmp_path), batch=2, prompt=20)
    everything = sum(weight.numel() for weight in decoder.random_model(case, "meta").parameters())
    idle = 8 * (6 / 8) ** 2  # experts that neither row chooses
    table, idle_experts, rows = 333 * 32, idle * 3 * 16 * 32, 2 * 2 * (20 + 9) * 16
    assert floor.step_bytes(case) == 2 * (everything - table - idle_experts + rows)

    transformers.GPT2Config(n_layer=1, pad_token_id=0).save_pretrained(tmp_path)  # it looks for padding in its tokens
    everything = sum(weight.numel() for weight in decoder.random_model(case, "meta").parameters())
    positions, rows = 1024 * 768, 2 * 2 * (20 + 9) * 768  # its other table is also its output layer
    assert floor.step_bytes(case) == 2 * (everything - positions + rows)


@pytest.mark.parametrize(("weights", "bytes_each"), [("int4", 0.5 + 2 / 128), ("lossless", 1.5 + 34 / 512)])
def test_the_floor_counts_packed_weights_with_their_scales(tmp_path, weights, bytes_each):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 32, "num_key_value_heads": 32}
    replace(TINY, **sizes).config().save_pretrained(tmp_path)
    plain, packed = (floor.step_bytes(Case(str(tmp_path), weights=form)) for form in ("bf16", weights))
    assert plain - packed == (7 * 512 + 333 * (weights == "lossless")) * 512 * (2 - bytes_each)


def test_rows_choose_their_experts_independently_and_the_floor_counts_those(tmp_path, monkeypatch):
    experts = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    replace(TINY, family="qwen3_moe", more=experts).config().save_pretrained(tmp_path)
    model = decoder.random_model(case := Case(str(tmp_path), batch=32, prompt=8, capacity=16), "cpu")
    model.get_input_embeddings().weight.add_(2)  # which all tokens have in common
    model(torch.randint(333, (32, 1)))
    assert distinct_experts(model, 32) < 16
    timed = decoder.Decoder.prefilled(case, model)
    timed.forced_logits(forward, 1)
    assert distinct_experts(model, 32) > 23  # 27.9 are expected
    assert floor.step_bytes(case, 24) - floor.step_bytes(case, 23) == 2 * 3 * 16 * 32


def test_the_reference_widens_a_weight_once_for_all_rows():
    class Largest(TorchDispatchMode):
        size_bytes = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if any(kind is not torch.Tensor for kind in types):
                return NotImplemented
            result = op(*args, **kwargs or {})
            self.size_bytes = max(self.size_bytes, result.untyped_storage().nbytes())
            return result

    model, x = causal_model("llama", GROUPED), torch.randn(50, 3, 64).double()
    weight = model.lm_head.weight.double()
    head = widen(model, torch.float64).lm_head
    with Largest() as largest:
        logits = torch.bmm(x, head.weight.T.expand(50, -1, -1))
    torch.testing.assert_close(logits, x @ weight.T)
    assert largest.size_bytes == logits.nbytes


def test_the_gate_over_a_random_cache():
    def stale(model, inputs, positions):
        inputs[cache_name(inputs)].layers[0].values[:, :, :20].zero_()
        return forward(model, inputs, positions)

    decoding = ForcedDecode(2, 40, 48, steps=3, random_cache=True)
    for step, passes in ((forward, True), (stale, False)):
        verdicts = decoding.judge(causal_model(*DECODED["qwen3-moe"]), step)
        assert summary(verdicts)[1] == passes and "experts" in verdicts


@pytest.mark.parametrize(
    "flags", ["--ablate --weights int8", "--uneven --prompt 64 --batch 2", "--lora", "--paged --prompt 9/50", "--sms 2"]
)
def test_each_benchmark_runs_its_steps_through_the_gate(flags, tmp_path, monkeypatch, capsys):
    """Eager mode stands in for the compilers, and a constant for the GPU's clock."""

    def measure(cases, job):
        return [job(case, Barrier(1), nullcontext()) for case in cases]

    def eager(function, **_):
        return function

    def one_ms(step, rewind):
        rewind(), step()
        return 1.0

    TINY.config().save_pretrained(tmp_path)
    monkeypatch.setattr(Case, "device", "cpu")
    monkeypatch.setattr(processes, "measure", measure)
    monkeypatch.setattr(torch, "compile", eager)
    monkeypatch.setattr(floor, "read_once", len)
    monkeypatch.setattr(timing.TimedBackend, "__init__", lambda self, _: setattr(self, "seconds", [1.0, 1.0]))
    for module, name in ((timing, "device_ms"), (timing, "wall_ms"), (floor, "device_ms")):
        monkeypatch.setattr(module, name, one_ms)
    for name in ("synchronize", "memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "none")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: type("Gpu", (), {"multi_processor_count": 8}))
    assert main(["bench", str(tmp_path), "--no-inductor", "--json", *flags.split()]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["error"] == 1 and len(row.get("ms") or row["without_ms"]) > 1


def test_the_first_tokens_of_three_kinds_of_prompt_are_timed_and_judged(monkeypatch):
    monkeypatch.setattr(prompts, "finish", lambda: None)
    for name, tokens in (("_LONG", 20), ("_SEEN", 40), ("_NEW", 3), ("_ROUNDS", 1)):
        monkeypatch.setattr(prompts, name, tokens)
    model = causal_model("llama", GROUPED | {"max_position_embeddings": 64}).float()
    singles = prompts.Prompts(model, short=5)
    assert list(singles.first_ms()) == ["1st of one request", "of 20", "of 3 after 40"] and not singles.extra_mb()
    torch.testing.assert_close(singles.logits(ours=True), singles.logits(ours=False), rtol=1e-4, atol=1e-4)


def test_the_decode_benchmark_gives_one_pass_the_experts_that_the_loop_chose(tmp_path, monkeypatch):
    """Three tokens on the simulator, and constants for the clocks."""
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "max_position_embeddings": 64}
    replace(TINY, family="qwen3_moe", more=experts).config().save_pretrained(tmp_path)
    monkeypatch.setattr(Case, "device", "cpu")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(timing, "device_ms", lambda *_: 1.0)
    monkeypatch.setattr(prompts, "_ROUNDS", 1)
    for name, value in (("_TOKENS", 3), ("_ROUNDS", 1), ("_SETTLED", 1), ("_SAMPLED", {})):
        monkeypatch.setattr(decode, name, value)
    monkeypatch.setattr(decoder.Decoder, "release", lambda _: None)  # the simulator has lent the weights to NumPy
    monkeypatch.setattr(decode, "in_one_launch", lambda: forward)
    row = decode.measure_tokens(Case(str(tmp_path), batch=2, prompt=5, capacity=32), Barrier(1), nullcontext(), False)
    assert row.accurate and row.error < 1.5
