"""Each format loads with its weights' values kept, and a checkpoint that is not whole and known is refused."""

import json
import shutil

import pytest
import torch
from families import EXPERTS, GROUPED, causal_model
from formats import DENSE, FORMATS, mxfp4, quantized, write, write_gguf

from vdc_compiler import load
from vdc_compiler.checkpoints import layers
from vdc_compiler.checkpoints.weights import PackedWeight

IDS = torch.arange(3, 23).view(2, 10)
MOE = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32, "norm_topk_prob": True}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}  # K-quants have blocks of 256
LAYER = "model.layers.0.mlp.down_proj"


def assert_is(model, expected, packed):
    """Only a few float32 steps, such as norms, keep the two apart."""
    expected.config._experts_implementation = "eager"
    assert sum(isinstance(module, PackedWeight) for module in model.modules()) == packed
    torch.testing.assert_close(model(IDS).logits, expected(IDS).logits, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_keeps_its_values(tmp_path, name):
    expected, *stored = quantized(name)
    folder = write(tmp_path, expected.config, *stored, shards=3)
    assert_is(load(folder, dtype=torch.float64, device="cpu"), expected, packed=7)


@pytest.mark.parametrize("name", ["awq", "gptq in activation order", "w4a16", "nvfp4", "fp8 in blocks"])
def test_experts_are_stacked(tmp_path, name):
    expected, *stored = quantized(name, "qwen3_moe", MOE | {"moe_intermediate_size": 96})
    assert_is(load(write(tmp_path, expected.config, *stored), dtype=torch.float64, device="cpu"), expected, packed=6)


def test_an_experts_gate_and_up_must_share_their_order(tmp_path):
    model, settings, tensors = quantized("w4a16", "qwen3_moe", MOE)
    tensors = changed("model.layers.0.mlp.experts.1.up_proj.weight_g_idx", lambda groups: 1 - groups)(tensors)
    with pytest.raises(ValueError, match=r"gate_up_proj: .*different activation orders"):
        load(write(tmp_path, model.config, settings, tensors), device="cpu")


def test_mxfp4_experts(tmp_path):
    expected = causal_model("gpt_oss", EXPERTS | {"num_local_experts": 4}).double()
    tensors = dict(expected.state_dict())
    for key in [key for key, weight in tensors.items() if weight.dim() == 3]:
        weight = tensors.pop(key).mT
        packed, tensors[f"{key}_scales"], values = mxfp4(weight.shape)
        tensors[f"{key}_blocks"] = packed.unflatten(-1, (-1, 16))
        weight.copy_(values)
    folder = write(tmp_path, expected.config, {"quant_method": "mxfp4"}, tensors)
    assert_is(load(folder, dtype=torch.float64, device="cpu"), expected, packed=2)


LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "sizes", "block_types", "packed"),
    [
        (
            "llama",
            GROUPED
            | WIDE
            | {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
            ["Q4_K", "Q6_K", "Q5_K"],
            8,
        ),
        ("qwen2", GROUPED, ["Q4_0", "Q8_0", "Q5_0", "Q5_1", "Q4_1", "Q4_0", "Q8_0"], 9),
        ("qwen3_moe", MOE, ["Q4_0"], 8),
    ],
)
def test_gguf(tmp_path, family, sizes, block_types, packed):
    expected = causal_model(family, sizes).float()
    experts = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32} if sizes is MOE else {}
    write_gguf(tmp_path / "model.gguf", expected, block_types, **experts)
    expected.model.rotary_emb = type(expected.model.rotary_emb)(expected.config)
    model = load(tmp_path, dtype=torch.float32, device="cpu")
    assert_is(model, expected, packed)
    with pytest.raises(IndexError):
        model(-IDS)


def test_gguf_in_several_files(tmp_path):
    write_gguf(tmp_path / "model.gguf", expected := causal_model("qwen3", GROUPED).float(), ["Q8_0"], shard_tensors=5)
    first, second, *_, last = sorted(tmp_path.glob("model-*-of-*.gguf"))
    for source in (tmp_path, first, last):
        assert_is(load(source, dtype=torch.float32, device="cpu"), expected, packed=9)
    with pytest.raises(ValueError, match=r"one\.gguf: it is file 1 of 3, and its name says 1 of 1"):
        load(shutil.copy(first, tmp_path / "one.gguf"))
    last.replace(second)
    with pytest.raises(ValueError, match=f"{second.name}: it is file 3 of 3"):
        load(first)
    second.unlink()
    with pytest.raises(ValueError, match=f"no file .*{second.name}"):
        load(first)


def test_an_unquantized_checkpoint_keeps_its_type_and_its_settings(tmp_path):
    expected = causal_model("qwen3_moe", MOE | {"tie_word_embeddings": True}).half()
    expected.generation_config.max_new_tokens = 7
    expected.save_pretrained(tmp_path, max_shard_size="20KB")
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), encoding="utf-8-sig")
    model = load(tmp_path, device="cpu")
    assert model.generation_config.max_new_tokens == 7 and model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_cast_of_the_model_changes_no_packed_value_and_saving_is_refused(tmp_path):
    expected, *stored = quantized("fp8 in blocks")
    model = load(write(tmp_path, expected.config, *stored), device="cpu").bfloat16().double()
    assert torch.equal(model.get_submodule(LAYER).weight[:], expected.get_submodule(LAYER).weight)
    with pytest.raises(ValueError, match="cannot be saved"):
        model.save_pretrained(tmp_path / "saved")


def test_eager_mode_widens_a_few_rows_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "MAX_WIDENED_BYTES", 20_000)
    expected, *stored = quantized("fp8 in blocks", sizes=DENSE | {"mlp_bias": True})
    assert_is(load(write(tmp_path, expected.config, *stored), dtype=torch.float64, device="cpu"), expected, packed=7)


def changed(key, change):
    return lambda tensors: {**tensors, key: change(tensors.get(key))}


def without(key):
    return lambda tensors: {name: x for name, x in tensors.items() if name != key}


@pytest.mark.parametrize(
    ("name", "settings", "change", "message"),
    [
        ("gptq", {"quant_method": "aqlm"}, dict, r"config\.json: .*'aqlm'"),
        ("gptq", {"bits": 3}, dict, r"config\.json: bits is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, dict, r"config\.json: checkpoint_format is 'marlin'"),
        ("gptq", {"bits": 8}, dict, r"model\.safetensors: .*has the shape"),
        ("gptq", {"group_size": 32}, dict, r"model\.safetensors: .*scales has the shape"),
        ("gptq", {}, without(f"{LAYER}.qzeros"), r"model\.safetensors: .*there is no .*qzeros"),
        ("gptq", {}, without("model.norm.weight"), r"lacks weights .*model\.norm\.weight"),
        ("gptq", {}, changed(f"{LAYER}.g_idx", torch.zeros_like), r"model\.safetensors: .*g_idx does not"),
        ("gptq", {}, changed(f"{LAYER}.bias", torch.ones_like), r"model\.safetensors: neither .*bias"),
        ("gptq", {}, changed("model.norm.weight", lambda x: x[1:]), r"model\.safetensors: .*\[63\]"),
        ("awq", {"version": "gemv"}, dict, r"config\.json: version is 'gemv'"),
        ("awq", {}, changed("model.layers.0.mlp.act_fn.scales", lambda _: torch.ones(160)), r"neither awq"),
        ("w4a16", {}, without(f"{LAYER}.weight_zero_point"), r"there is no .*zero_point"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, dict, r"config\.json: transform_config"),
        ("fp8 in blocks", {}, without(f"{LAYER}.weight_scale_inv"), r"model\.safetensors: .*float8"),
        ("fp8 by rows", {}, changed(f"{LAYER}.weight", lambda x: x[:, :128]), r"\[64, 128\].*\[64, 160\]"),
        ("nf4", {"bnb_4bit_quant_type": "fp4"}, dict, r"there is no .*fp4"),
    ],
)
def test_tensors_and_settings_that_disagree(tmp_path, name, settings, change, message):
    model, known, tensors = quantized(name)
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, model.config, known | settings, change(tensors)), device="cpu")


def test_files_that_are_missing_or_cut(tmp_path):
    model, *stored = quantized("awq")
    folder, shard = write(tmp_path / "awq", model.config, *stored, shards=2), tmp_path / "awq" / "model-1.safetensors"
    gguf = write_gguf(tmp_path / "model.gguf", causal_model("llama", GROUPED), ["Q8_0"])
    for file, source in ((shard, folder), (gguf, gguf)):
        file.write_bytes(file.read_bytes()[:-100])
        with pytest.raises(ValueError, match=f"{file.name}.* cut short"):
            load(source)
        file.unlink()
        with pytest.raises(ValueError, match=f"no .*{file.name}"):
            load(source)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "../model-0.safetensors"}}))
    with pytest.raises(ValueError, match=r"index\.json: .*files beside it"):
        load(folder)
