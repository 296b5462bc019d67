"""`vdc check`, and with `vdc dump` on every kind of model that `decode` serves."""

import linecache
import re
from copy import deepcopy

import peft
import pytest
import torch
import transformers
from families import ENCODER_DECODERS, FAMILIES, GROUPED, SIZES, VOCABULARY, causal_model
from support import TINY, decoder
from torch.utils._python_dispatch import TorchDispatchMode

from vdc_compiler.cli.gate import stored, widen
from vdc_compiler.cli.main import main
from vdc_compiler.cli.models import build, randomised
from vdc_compiler.cli.static_step import forward
from vdc_compiler.cli.workloads import ForcedDecode
from vdc_compiler.frontend.lowering import LOWERINGS

TWO_LAYERS = GROUPED | {"num_hidden_layers": 2}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
GEMMA4 = TWO_LAYERS | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
MODELS = {
    "Gemma4ForConditionalGeneration": (
        "gemma4",
        {"text_config": GEMMA4 | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY}},
    ),
    "Qwen3_5ForCausalLM": (
        "qwen3_5_text",
        TWO_LAYERS
        | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    ),
    "GptOssForCausalLM": ("gpt_oss", GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 4}),
    "Glm4MoeLiteForCausalLM": ("glm4_moe_lite", SIZES | LATENT | {"num_key_value_heads": 4, "intermediate_size": 32}),
    "WhisperForConditionalGeneration": (
        "whisper",
        ENCODER_DECODERS["whisper"] | {"vocab_size": VOCABULARY, "pad_token_id": 0, "max_source_positions": 12},
    ),
    "T5ForConditionalGeneration": ("t5", ENCODER_DECODERS["t5"] | {"vocab_size": VOCABULARY}),
    "Qwen3VLForConditionalGeneration": (
        "qwen3_vl",
        {
            "text_config": GROUPED | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
            "vision_config": VISION,
        },
    ),
    "Mamba2ForCausalLM": ("mamba2", SIZES | {"state_size": 8, "num_heads": 8, "head_dim": 16, "n_groups": 1}),
    "BertForSequenceClassification": (
        "bert",
        SIZES | {"intermediate_size": 32, "architectures": ["BertForSequenceClassification"]},
    ),
}
JUDGED = {
    "GptOssForCausalLM": "logits cache experts routing",
    "Qwen3_5ForCausalLM": "logits cache state",
    "Mamba2ForCausalLM": "logits state",
    "BertForSequenceClassification": "outputs",
}


def save(kind, folder):
    family, settings = MODELS[kind]
    config = transformers.AutoConfig.for_model(family, **settings)
    randomised(build(config, torch.float32, "cpu")).save_pretrained(folder)
    return str(folder)


def test_check_passes_and_names_a_planted_fault(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    decoder(TINY).save_pretrained(tmp_path / "base")
    adapter = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), adapter)
    model.save_pretrained(tmp_path / "adapter")
    assert main(["check", str(tmp_path / "adapter"), "--batch", "2"]) == 0
    report = capsys.readouterr().out
    assert "Qwen3ForCausalLM in bfloat16, with a LORA adapter; its own weights" in report
    assert report.count(": pass") == 2

    torch._dynamo.reset()
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.silu.default, LOWERINGS[torch.ops.aten.relu.default])
    assert main(["check", str(tmp_path / "base" / "config.json")]) == 1
    report = capsys.readouterr().out
    path, line = re.search(r"ends with aten.mul.Tensor at (.+):(\d+)", report).groups()
    assert "random weights" in report and "FAIL" in report and "first to diverge is stage" in report
    assert "act_fn" in linecache.getline(path, int(line))


@pytest.mark.parametrize("kind", MODELS)
def test_check_runs_each_kind_of_model(kind, tmp_path, monkeypatch, capsys):
    """Eager mode stands in for the backend, which the next test gives the same step."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert main(["check", save(kind, tmp_path), "--batch", "2"]) == 0
    heading, *lines = capsys.readouterr().out.splitlines()
    assert f"{kind} in float32; its own weights" in heading
    assert " ".join(line.split()[0] for line in lines) == JUDGED.get(kind, "logits cache")


@pytest.mark.parametrize("kind", MODELS)
def test_dump_plans_each_kind_of_model(kind, tmp_path, capsys):
    assert main(["dump", save(kind, tmp_path), "--dtype", "bf16", "--target", "tiny", "--context", "16"]) == 0
    text = capsys.readouterr().out
    assert f"{kind} in bfloat16" in text and "compute engine of SM 0" in text


def test_experts_that_are_chosen_wrongly_fail_though_the_logits_pass():
    def worst_experts(model, *arguments):
        for weight in (routers := [layer.mlp.gate.weight for layer in model.model.layers]):
            weight.neg_()
        logits = forward(model, *arguments)
        for weight in routers:
            weight.neg_()
        return logits

    verdicts = ForcedDecode(2, 5, 16, steps=4).judge(causal_model(*FAMILIES["qwen3-moe"]), worst_experts)
    assert verdicts["logits"].passed and not verdicts["experts"].passed


def test_the_reference_makes_no_wide_copy_of_the_experts():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if type(result) is torch.Tensor and result.dtype == torch.float64:
                self.size = max(self.size, result.numel())
            return result

    model, ids = causal_model(*FAMILIES["qwen3-moe"]), torch.tensor([[3, 4]])
    experts, whole = model.model.layers[0].mlp.experts.down_proj, deepcopy(model).double()
    whole.config._experts_implementation = "eager"
    with Largest() as largest:
        logits = widen(model, torch.float64)(ids).logits
    assert torch.equal(logits, whole(ids).logits) and largest.size < experts.numel()
    assert stored(model.model.layers[0].mlp.experts.down_proj).data_ptr() == experts.data_ptr()
