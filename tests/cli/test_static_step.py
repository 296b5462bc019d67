"""`Step`, the one way to build a model's decode step, against the model's own forward."""

import peft
import pytest
import torch
import transformers
from families import ENCODER_DECODERS, GROUPED, SIZES, VOCABULARY
from support import TINY, decoder, gpu_of, plan_of

from vdc_compiler import CompileError
from vdc_compiler.cli import static_step as steps
from vdc_compiler.cli.static_step import Step, forward
from vdc_compiler.decoding.hf.allow_list import unserved_request
from vdc_compiler.decoding.hf.request import Request

TWO = GROUPED | {"num_hidden_layers": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
STATE = {"state_size": 8, "num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 4}
CAUSAL, SEQ2SEQ = transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM
MODELS = {
    "t5": (SEQ2SEQ, ENCODER_DECODERS["t5"] | {"vocab_size": VOCABULARY, "num_decoder_layers": 2}),
    "whisper": (
        transformers.AutoModelForSpeechSeq2Seq,
        ENCODER_DECODERS["whisper"] | {"vocab_size": VOCABULARY, "pad_token_id": 0, "max_source_positions": 12},
    ),
    "qwen3_vl": (transformers.AutoModelForImageTextToText, {"text_config": GROUPED | MROPE, "vision_config": VISION}),
    "gemma4_text": (
        CAUSAL,
        GROUPED
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4}
        | {"num_kv_shared_layers": 2, "global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY},
    ),
    "glm4_moe_lite": (
        CAUSAL,
        SIZES
        | EXPERTS
        | {"num_hidden_layers": 2, "num_key_value_heads": 4, "intermediate_size": 32, "n_routed_experts": 4}
        | {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    ),
    "gpt_oss": (CAUSAL, TWO | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}),
    "qwen3_5_text": (
        CAUSAL,
        TWO
        | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    ),
    "mamba2": (CAUSAL, {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": VOCABULARY} | STATE),
    "falcon_h1": (CAUSAL, GROUPED | {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 4}),
}


def model_of(family, device):
    loader, settings = MODELS[family]
    with torch.device(device):
        return loader.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()


def assert_follows_the_model(model, mask=None):
    """Two steps after a prompt give the logits of one forward over all the tokens."""
    ids = torch.randint(1, VOCABULARY, (2, 8))
    step, logits = Step.after(model, ids[:, :6], 16, None if mask is None else mask[:, :6]), []
    for token in ids[:, 6:].split(1, dim=1):
        step.token.copy_(token)
        logits.append(forward(*step.arguments))
    inputs = {"input_ids": ids} if mask is None else {"input_ids": ids, "attention_mask": mask}
    if model.config.is_encoder_decoder:
        inputs = {"decoder_input_ids": ids, "encoder_outputs": step.inputs["encoder_outputs"]}
    torch.testing.assert_close(torch.cat(logits, dim=1), model(**inputs).logits[:, 6:], rtol=1e-4, atol=1e-4)
    return step


@pytest.mark.parametrize("family", MODELS)
def test_a_step_follows_its_prompt(family):
    model = model_of(family, "cpu")
    step = assert_follows_the_model(model)
    assert bool(step.states) == (family in ("qwen3_5_text", "mamba2", "falcon_h1"))
    if not model.config.is_encoder_decoder:
        assert_follows_the_model(model, (torch.arange(8) >= torch.tensor([[0], [2]])).long())


@pytest.mark.parametrize("family", MODELS)
def test_a_blank_step_reads_no_values(family):
    step = Step.blank(model_of(family, "meta"), batch=2, capacity=16, masked=True)
    assert forward(*step.arguments).shape == (2, 1, VOCABULARY)
    assert all(rows.shape[2] == 16 for rows in step.rows)


def test_layers_that_share_keys_are_served():
    model = model_of("gemma4_text", "cpu")

    def check(model, ids, logits_processor, stopping_criteria, generation_config, **kwargs):
        request = Request.of_generate(model, ids, [], [], generation_config, kwargs, None, None)
        return unserved_request(request) or "served"

    assert model.generate(torch.ones(1, 3, dtype=torch.int64), max_new_tokens=2, custom_generate=check) == "served"


def test_a_long_prompt_an_adapter_and_a_rewind(monkeypatch):
    monkeypatch.setattr(steps, "_PROMPT_CHUNK", 4)
    adapter = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    step = assert_follows_the_model(peft.get_peft_model(decoder(TINY, "cpu", torch.float32), adapter).eval())
    step.rewind()
    first = forward(*step.arguments)
    step.rewind()
    assert torch.equal(forward(*step.arguments), first)
    with pytest.raises(CompileError, match="no room"):
        Step.blank(step.model, 1, capacity=1)


def test_a_step_without_a_mask_is_the_kernel_of_a_static_cache():
    model = decoder(TINY, "meta")
    cache = transformers.StaticCache(config=model.config, max_cache_len=64)
    cache.early_initialization(1, TINY.num_key_value_heads, TINY.head_dim, model.dtype, model.device)
    step = Step.blank(model, 1, 64)
    plain = plan_of(lambda: model(step.token, **{steps.cache_name(step.inputs): cache}).logits, target=gpu_of(3))
    assert plan_of(forward, *step.arguments, target=gpu_of(3)).cuda == plain.cuda
