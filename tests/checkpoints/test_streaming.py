"""A loaded model's packed weights go through the ring as they lie, and a prompt widens few of them at once."""

import pytest
import torch
from families import EXPERTS
from formats import quantized, write
from generation import ours, prompts, warnings_in, with_options
from support import assert_matches_eager, compiled, plan_of
from torch.nn import Sequential

from vdc_compiler import explain, load, offload
from vdc_compiler.checkpoints.layers import PackedLinear
from vdc_compiler.checkpoints.weights import Nvfp4Weight
from vdc_compiler.cli.bench.quantized import FORMATS, random_packed
from vdc_compiler.cli.checkpoint import Checkpoint
from vdc_compiler.cli.commands import dump
from vdc_compiler.cli.gate import judge
from vdc_compiler.cli.main import main
from vdc_compiler.cli.models import SHAPES
from vdc_compiler.cli.static_step import forward
from vdc_compiler.cli.workloads import meta_step
from vdc_compiler.frontend import levels
from vdc_compiler.frontend.patterns import experts
from vdc_compiler.ir.loop import shuffled
from vdc_compiler.ir.routines.loops import Loops
from vdc_compiler.ir.routines.mma import Mma


def nvfp4(shape, spread):
    codes, scales = torch.randint(256, (shape[0], shape[1] // 2)).byte(), torch.rand(shape[0], shape[1] // 16) + 1
    return Nvfp4Weight(
        torch.bfloat16, codes, scales=scales.to(torch.float8_e4m3fn), divisors=torch.tensor([[4 / spread]])
    )


def layer(form, columns, depth):
    order = torch.nn.Parameter(torch.randperm(depth).int(), False) if form == "act-order" else None
    return PackedLinear((FORMATS | {"nvfp4": nvfp4})[form](torch.Size([columns, depth]), depth**-0.5), None, order)


def mmas(plan):
    return [op.routine for op in plan.schedule.ops if isinstance(op.routine, Mma)]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("form", "rows", "depth"),
    [
        ("act-order", 8, 4608),
        ("q4_k", 1, 4608),
        ("mxfp4", 3, 2880),
        ("nvfp4", 2, 576),
        ("nf4", 17, 320),
        ("nf4", 1, 4416),
        ("fp8", 1, 384),
    ],
)
def test_each_form_is_streamed(device, launches, form, rows, depth):
    linear = layer(form, 160 if form == "fp8" else 72, depth)
    assert_matches_eager(linear, torch.randn(rows, depth).bfloat16(), device=device)
    (plan,) = (variant.plan for variant in launches[0]._variants.values())
    assert {mma.dequantizer.format.bits for mma in mmas(plan)} == {8 if form == "fp8" else 4} and not plan.slow_paths


@pytest.mark.emulated
def test_a_short_row_is_reordered_in_the_arena(device, launches):
    layers = torch.nn.Sequential(layer("int4", 512, 128), torch.nn.RMSNorm(512).bfloat16(), layer("act-order", 72, 512))
    layers[1].weight.normal_()
    assert_matches_eager(layers, torch.randn(2, 128).bfloat16(), device=device)
    (plan,) = (variant.plan for variant in launches[0]._variants.values())
    fills = [op.routine for op in plan.schedule.ops if op.stage == 1 and isinstance(op.routine, Loops)]
    assert len(plan.fused.stages) == 2 and not any(shuffled(loop) for fill in fills for loop in fill.loops)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = FORMATS["mxfp4"](torch.Size([3, 40, 288]), 0.1)

    def forward(self, x, ids):
        return x @ self.weight[ids].mT


@pytest.mark.emulated
def test_rows_that_choose_one_expert_share_its_weights_and_scales(device, monkeypatch):
    monkeypatch.setattr(experts, "_MIN_SAVED_BYTES", 0)
    inputs = torch.randn(6, 1, 288).bfloat16(), torch.tensor([2, 0, 2, 2, 2, 2])
    assert all(mma.rows == 4 for mma in mmas(plan_of(Experts(), *inputs)))
    assert_matches_eager(Experts(), *inputs, device=device)


def test_packed_weights_in_a_pool(device):
    model, x = Sequential(layer("awq", 64, 4096)).to(device), torch.randn(1, 4096).bfloat16().to(device)
    expected = compiled(model, device)(x)
    assert offload(model, "0") == ["0.weight.codes"]
    assert torch.equal(compiled(model, device)(x), expected)


@pytest.mark.parametrize(("name", "form", "batch"), [("llama-3.1-8b", "q4_k", 8), ("gpt-oss-20b", "mxfp4", 1)])
def test_real_widths_take_one_launch_and_no_slow_path(name, form, batch, monkeypatch):
    model = random_packed(Checkpoint(name, SHAPES[name].config(num_hidden_layers=1)), form, "meta")
    arguments = meta_step(model, batch, 1024).arguments
    monkeypatch.setattr(torch, "tensor", dump._traceable_tensor)
    facts = explain(forward, *arguments).to_dict()
    assert (facts["launches"], facts["fallbacks"], facts["slow_paths"]) == (1, [], [])


@pytest.mark.parametrize("name", ["awq", "w4a16", "fp8 in blocks"])
def test_decode_runs_a_loaded_model_with_experts(device, tmp_path, caplog, name):
    sizes = EXPERTS | {"hidden_size": 128, "num_experts": 2, "moe_intermediate_size": 128}
    exact, *stored = quantized(name, "qwen3_moe", sizes)
    exact.config._experts_implementation = "eager"
    model = load(write(tmp_path, exact.config, *stored), dtype=torch.bfloat16, device=device)
    settings = with_options(fallback="error") | {"output_logits": True, "return_dict_in_generate": True}
    result = ours(model, **prompts(model, 5), max_new_tokens=4, **settings)
    ids, logits = result.sequences[:, :-1], torch.stack(result.logits, 1)
    assert judge(logits.cpu(), model(ids).logits[:, -4:].cpu(), exact(ids.cpu()).logits[:, -4:]).passed
    assert not [record for record in caplog.records if "slow path" in record.getMessage()]
    assert all("output_logits" in message for message in warnings_in(caplog))


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(layer("int4", 1024, 1024) for _ in range(5))

    def forward(self, x):
        return self.layers[4](sum(each(x) for each in self.layers[1:4]).relu()) + self.layers[0](x).exp()


def test_a_prompt_widens_each_weight_just_before_its_matmul(monkeypatch):
    monkeypatch.setattr(levels, "MAX_WIDENED_BYTES", 5 << 20)
    report = explain(Branches().to("meta"), torch.empty(4096, 1024, dtype=torch.bfloat16, device="meta"))
    widened = [sum(buffer.size == 1024 * 1024 for buffer in plan.graph.outputs) for plan in report._plans]
    assert sum(widened) == 5 and max(widened) == 2


def test_the_commands_take_a_quantized_folder(tmp_path, capsys):
    model, *stored = quantized("gptq in activation order")
    folder = str(write(tmp_path, model.bfloat16().config, *stored))
    assert main(["check", folder, "--dtype", "bfloat16"]) == 0
    assert "quantized by gptq; its own weights" in capsys.readouterr().out
    assert main(["dump", folder, "--stage", "fuse"]) == 0
    assert capsys.readouterr().out.count("UInt4") == 7
