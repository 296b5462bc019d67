"""A GGUF model of Llama's kind, as the configuration and the tensors that transformers would have saved."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGUFReader
from torch import Tensor
from transformers import AutoConfig, GenerationConfig

from ..contents import Contents, Quantized, require
from ..files import Tensors, Unreadable, reading
from ..repack import Repacked, joined
from .gguf_blocks import BLOCK_TYPES, repacked

_FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
_PLAIN_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_EXPERT_SETTINGS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_up_proj",
    "ffn_up_exps": "mlp.experts.gate_up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling of the rotary frequencies


def open_gguf(shards: Sequence[Path]) -> Contents:
    readers = [_open_shard(file, number, len(shards)) for number, file in enumerate(shards)]
    files = {tensor.name: file for file, reader in zip(shards, readers, strict=True) for tensor in reader.tensors}
    with reading(file := shards[0]):
        stored = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        if len(stored) != sum(len(reader.tensors) for reader in readers):
            raise ValueError("its files repeat a tensor, so they are not of one model")
        config = _config(readers[0], stored)
        divisors = _bytes_of(stored.pop(_ROPE_DIVISORS)).view(torch.float32) if _ROPE_DIVISORS in stored else None
        if divisors is not None and divisors.shape != (config.head_dim // 2,):
            raise ValueError(f"{_ROPE_DIVISORS} has {len(divisors)} factors, and a head has {config.head_dim} values")
        by_key: dict[str, list[Any]] = {}
        for name in sorted(stored):  # so that gate comes before up
            by_key.setdefault(_key(name), []).append(stored[name])
            require(f"the type of {name}", stored[name].tensor_type.name, *_PLAIN_TYPES, *BLOCK_TYPES)

        tensors, quantized = Tensors(files={_key(name): shard for name, shard in files.items()}), {}
        for key, parts in by_key.items():
            reorder = _row_order(key, config)
            if all(part.tensor_type.name in _PLAIN_TYPES for part in parts):
                values = [_bytes_of(part).view(_PLAIN_TYPES[part.tensor_type.name]) for part in parts]
                tensors.left[key] = reorder(torch.cat(values, -2) if len(values) > 1 else values[0])
            else:
                quantized[key] = Quantized(tensors.files[key], partial(_read, parts, reorder))
    return Contents(str(file), config, GenerationConfig.from_model_config(config), tensors, quantized, "gguf", divisors)


def _open_shard(file: Path, number: int, count: int) -> GGUFReader:
    with reading(file):
        try:
            reader = GGUFReader(file)
        except FileNotFoundError:
            raise Unreadable(f"there is no file {file}") from None
        except (ValueError, IndexError, KeyError) as error:
            raise ValueError(f"it is cut short, damaged, or no GGUF file: {error}") from None
        place, total = (field.contents() if (field := reader.get_field(f"split.{x}")) else 0 for x in ("no", "count"))
        if (place, total or 1) != (number, count):
            raise ValueError(f"it is file {place + 1} of {total or 1}, and its name says {number + 1} of {count}")
    return reader


def _config(reader: GGUFReader, tensors: Mapping[str, Any]) -> Any:
    """transformers' own reading of it leaves out the scaling of RoPE and the experts' size."""
    metadata = {key: field.contents() for key, field in reader.fields.items() if len(field.types) == 1}
    family = require("general.architecture", metadata.get("general.architecture"), *_FAMILIES)
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items() if key.startswith(f"{family}.")}
    has_experts = _FAMILIES[family].endswith("moe")
    if not has_experts:
        require(f"{family}.expert_count", own.get("expert_count", 0), 0)
    names = _SETTINGS | (_EXPERT_SETTINGS if has_experts else {})
    if missing := [key for key in names if key not in own] or {"token_embd.weight"} - tensors.keys():
        raise ValueError(f"it has no {', '.join(missing)}")
    settings = {name: own[key] for key, name in names.items()} | ({"norm_topk_prob": True} if has_experts else {})
    head = own.get("attention.key_length", settings["hidden_size"] // settings["num_attention_heads"])
    require(f"{family}.rope.dimension_count", own.get("rope.dimension_count", head), head)
    ends = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return AutoConfig.for_model(
        _FAMILIES[family],
        **settings,
        dtype=torch.bfloat16,
        head_dim=head,
        num_key_value_heads=own.get("attention.head_count_kv", settings["num_attention_heads"]),
        vocab_size=int(tensors["token_embd.weight"].shape[-1]),
        rope_parameters=_rope(own),
        attention_bias="blk.0.attn_output.bias" in tensors,
        tie_word_embeddings="output.weight" not in tensors,
        bos_token_id=metadata.get("tokenizer.ggml.bos_token_id"),
        eos_token_id=list(dict.fromkeys(token for token in ends if token is not None)) or None,
    )


def _rope(own: Mapping[str, Any]) -> dict[str, Any]:
    scaling = {key.removeprefix("rope.scaling."): x for key, x in own.items() if key.startswith("rope.scaling.")}
    kind = require("rope.scaling.type", scaling.pop("type", "none"), "none", "linear", "yarn")
    rope = {"rope_type": "default" if kind == "none" else kind, "rope_theta": own.get("rope.freq_base", 10000.0)}
    names = {"factor": "factor", "original_context_length": "original_max_position_embeddings"}
    names |= {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}
    if kind != "none" and ("factor" not in scaling or scaling.keys() - {*names, "finetuned"}):
        raise ValueError(f"its scaling of RoPE is not read: {scaling}")
    return rope | {names[key]: value for key, value in scaling.items() if kind != "none" and key in names}


def _key(name: str) -> str:
    """A tensor that has no counterpart keeps its name, by which it is refused."""
    found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
    layer, module, kind = found.groups() if found else (None, name, "")
    if not (path := (_MODULES if layer is None else _LAYER_MODULES).get(module)):
        return name
    path = path if layer is None else f"model.layers.{layer}.{path}"
    return path if module.endswith("_exps") and kind == "weight" else f"{path}.{kind}"


def _row_order(key: str, config: Any) -> Callable[[Tensor], Tensor]:
    """In a Llama's file, RoPE turns neighbours. transformers pairs each head's first half with its second."""
    if config.model_type != "llama" or not re.search(r"\.[qk]_proj\.", key):
        return lambda rows: rows

    def reorder(rows: Tensor) -> Tensor:
        if len(rows) % config.head_dim:
            raise ValueError(f"{key} has {len(rows)} rows, and a head has {config.head_dim}")
        return rows.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)

    return reorder


def _bytes_of(tensor: Any) -> Tensor:
    return torch.tensor(tensor.data).view(torch.uint8)


def _read(parts: list[Any], reorder: Callable[[Tensor], Tensor], device: torch.device) -> Repacked:
    def one(tensor: Any) -> Repacked:
        block_type = require(f"the type of {tensor.name}", tensor.tensor_type.name, *BLOCK_TYPES)
        rows = torch.tensor(tensor.data, device=device)
        return repacked(block_type, reorder(rows).unflatten(-1, (-1, GGML_QUANT_SIZES[tensor.tensor_type][1])))

    return joined(list(map(one, parts))) if len(parts) > 1 else one(parts[0])
