"""Tiny models of many families, and a check of their decode steps against the accuracy gate."""

import torch
import transformers
from support import compiled, gpu_of

from vdc_compiler.cli.gate import judge
from vdc_compiler.cli.models import build, randomised

PROMPT, STEPS, CAPACITY, VOCABULARY = 9, 3, 24, 131


def assert_decodes(model, start, device, precise=torch.float64, **options):
    """`start(model)` begins a generation, and returns `call(forward, ids)`, which gives the next tokens' logits."""
    ids, model = torch.randint(1, VOCABULARY, (2, PROMPT + STEPS)).to(device), model.to(device)
    prompt, *steps = ids.split([PROMPT, *[1] * STEPS], dim=1)

    def logits(forward):
        call = start(model)
        call(model, prompt)
        return torch.stack([call(forward, step.clone(memory_format=torch.contiguous_format)) for step in steps])

    ours, eager = logits(compiled(model, target=gpu_of(3) if device == "cpu" else None, **options)), logits(model)
    verdict = judge(ours, eager, logits(model.to(precise)))
    assert verdict.passed, verdict


SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
}
GROUPED = SIZES | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
WINDOW = GROUPED | {"sliding_window": PROMPT + 1}  # The first step fills the window.
EXPERTS = GROUPED | {"num_experts_per_tok": 2}
FAMILIES = {
    "qwen2": ("qwen2", GROUPED),
    "mistral": ("mistral", WINDOW),
    "gemma2": ("gemma2", WINDOW),
    "gemma3": ("gemma3_text", WINDOW),
    "phi3": ("phi3", GROUPED),
    "gpt2": ("gpt2", SIZES),
    "eager-attention": ("llama", GROUPED | {"attn_implementation": "eager"}),
    "qwen3-moe": (
        "qwen3_moe",
        EXPERTS | {"num_experts": 8, "moe_intermediate_size": 32, "experts_implementation": "batched_mm"},
    ),
    "mixtral": ("mixtral", EXPERTS | {"num_local_experts": 4, "experts_implementation": "grouped_mm"}),
}


def causal_model(family, settings):
    return randomised(build(transformers.AutoConfig.for_model(family, **settings), torch.bfloat16, "cpu"))


def with_static_cache(model):
    cache = transformers.StaticCache(config=model.config, max_cache_len=CAPACITY)
    return lambda forward, ids: forward(ids, past_key_values=cache).logits


ENCODER_DECODERS = {
    "whisper": {
        "d_model": 64,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "decoder_ffn_dim": 96,
    },
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4},
}

TWO_LAYERS = GROUPED | {"num_hidden_layers": 2}
DELTA_NET = TWO_LAYERS | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 2, "mamba_chunk_size": 4}
LATENT = SIZES | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "intermediate_size": 32,
    "kv_lora_rank": 32,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
MODERN = {
    "qwen3.5": ("qwen3_5_moe_text", DELTA_NET | SHARED_EXPERT),
    "qwen3-next": ("qwen3_next", DELTA_NET | SHARED_EXPERT),
    "lfm2": ("lfm2", TWO_LAYERS | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "granite-4": (
        "granitemoehybrid",
        TWO_LAYERS
        | MAMBA
        | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 32},
    ),
    "nemotron-h": (
        "nemotron_h",
        GROUPED
        | {"layers_block_type": ["mamba", "mlp", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 32}
        | {"ssm_state_size": 16, "n_groups": 2, "chunk_size": 4, "num_hidden_layers": 3},
    ),
    "mamba2": ("mamba2", SIZES | {"state_size": 16, "num_heads": 4, "head_dim": 32, "n_groups": 2, "chunk_size": 4}),
    "gpt-oss": (
        "gpt_oss",
        TWO_LAYERS
        | {"hidden_size": 128, "intermediate_size": 80, "sliding_window": 4}
        | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "glm-4.7": ("glm4_moe_lite", LATENT),
    "deepseek-v3": ("deepseek_v3", LATENT | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}),
    "gemma-4": (
        "gemma4_text",
        TWO_LAYERS
        | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4, "global_head_dim": 32}
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16},
    ),
    "olmo2": ("olmo2", TWO_LAYERS),
}
NARROW_WINDOW = GROUPED | {"sliding_window": 4}
DECODED = MODERN | {
    "gpt2": FAMILIES["gpt2"],
    "mistral": ("mistral", NARROW_WINDOW),
    "gemma2": ("gemma2", NARROW_WINDOW | {"attn_implementation": "eager"}),
    "gemma3": ("gemma3_text", NARROW_WINDOW),
    "qwen3-moe": ("qwen3_moe", FAMILIES["qwen3-moe"][1] | {"experts_implementation": None}),
    "llama4": (
        "llama4_text",
        GROUPED | {"attention_chunk_size": 4, "num_local_experts": 2, "no_rope_layers": [1]},
    ),
}
LONGROPE = GROUPED | {
    "original_max_position_embeddings": 12,
    "rope_parameters": {"rope_type": "longrope", "factor": 4.0, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8},
}
