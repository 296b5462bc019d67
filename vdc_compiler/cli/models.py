"""Decoders to plan and to time: named shapes or any transformers configuration, with random weights or none."""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

_PREFILL_TOKENS = 4096


class UsageError(Exception):
    """A mistake on the command line, reported in one line."""


@dataclass(frozen=True)
class Shape:
    family: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    tie_word_embeddings: bool
    more: Mapping[str, int] = field(default_factory=dict)

    def config(self) -> Any:
        sizes = {name: size for name, size in vars(self).items() if name not in ("family", "more")}
        return transformers().AutoConfig.for_model(self.family, **sizes, **self.more)


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SHAPES = {
    "smollm2-135m": Shape("llama", 576, 1536, 30, 9, 3, 64, 49152, True),
    "qwen3-0.6b": Shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, True),
    "llama-3.2-1b": Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256, True),
    "qwen3-1.7b": Shape("qwen3", 2048, 6144, 28, 16, 8, 128, 151936, True),
    "llama-3.2-3b": Shape("llama", 3072, 8192, 28, 24, 8, 128, 128256, True),
    "llama-3.1-8b": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),
    "qwen3-8b": Shape("qwen3", 4096, 12288, 36, 32, 8, 128, 151936, False),
    "qwen3-30b-a3b": Shape("qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151936, False, _EXPERTS),
}


def transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise UsageError("this command needs transformers. Install it, or the extra `models`.") from None
    return transformers


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def is_shape(name: str) -> bool:
    """A file or folder of the same name goes first."""
    return name.lower() in SHAPES and not Path(name).exists()


def find_config(model: str) -> Any:
    """`model` is a shape's name, a folder or file with a configuration, or a name on the Hugging Face Hub."""
    if is_shape(model):
        return SHAPES[model.lower()].config()
    local = Path(model).expanduser()
    try:
        if not local.exists():
            return transformers().AutoConfig.from_pretrained(model, trust_remote_code=False)
        settings = json.loads((local / "config.json" if local.is_dir() else local).read_bytes())
        if not isinstance(settings, dict) or "model_type" not in settings:
            raise ValueError("its configuration names no `model_type`")
        return transformers().AutoConfig.for_model(**settings)
    except UsageError:
        raise
    except Exception as error:  # the Hub's client and each configuration class have error types of their own
        cause = one_line(error)
        if local.exists():
            raise UsageError(f"cannot read the model in {model}: {cause}") from None
        raise UsageError(
            f"{model!r} is no folder, no shape ({', '.join(SHAPES)}), and not on the Hub: {cause}"
        ) from None


def build(config: Any, dtype: torch.dtype, device: str) -> Any:
    try:
        with torch.device(device):
            model = transformers().AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:  # a setting that the model cannot use
        raise UsageError(f"cannot build a causal language model: {type(error).__name__}: {one_line(error)}") from None
    return model.eval().requires_grad_(False)


def load(name: str, device: str) -> Any:
    """With its own weights, in a half type."""
    if is_shape(name):
        raise UsageError(f"{name} is only a shape, with no weights. Give a name on the Hugging Face Hub, or a folder.")
    dtype = torch.float16 if find_config(name).dtype == torch.float16 else torch.bfloat16
    try:
        model = transformers().AutoModelForCausalLM.from_pretrained(
            str(Path(name).expanduser()), dtype=dtype, trust_remote_code=False
        )
    except Exception as error:  # as in `find_config`
        raise UsageError(f"cannot load {name}: {one_line(error)}") from None
    return model.to(device).requires_grad_(False)


def randomised(model: Any, seed: int = 0) -> Any:
    """Weights under which a fault shows. The default ones have norms of one, no bias, and nearly uniform attention."""
    generator = torch.Generator(model.device).manual_seed(seed)
    for name, weight in model.named_parameters():
        sharp = (
            2**0.5 if any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")) else 1
        )  # scores of about 2
        if weight.dim() == 1:
            weight.normal_(0 if "bias" in name else sharp, 0.2, generator=generator)
        else:
            gain = 0.5 if "o_proj" in name or "down_proj" in name else sharp  # a deep stack must not turn chaotic
            weight.normal_(0, 1 if "embed" in name else gain * weight.shape[-1] ** -0.5, generator=generator)
    return model


class Int8Linear(torch.nn.Module):
    """A linear layer with int8 weights and a scale for each output, in plain PyTorch."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        scale = layer.weight.abs().amax(dim=1) / 127
        self.weight = torch.nn.Parameter((layer.weight / scale[:, None]).round().clamp(-127, 127).char(), False)
        self.scale, self.bias = torch.nn.Parameter(scale, False), layer.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = torch.nn.functional.linear(x, self.weight.to(x.dtype)) * self.scale
        return result if self.bias is None else result + self.bias


def in_int8(model: Any) -> Any:
    for name in [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]:
        model.set_submodule(name, Int8Linear(model.get_submodule(name)))
    return model


def twin(model: Any) -> Any:
    """With the same weights."""
    return deepcopy(model, {id(weight): weight for weight in model.parameters()})


def prefill(model: Any, ids: torch.Tensor, **inputs: Any) -> None:
    """In pieces, because a long prompt's mask and activations would not fit."""
    for piece in ids.split(_PREFILL_TOKENS, dim=1):
        model(piece, **inputs, logits_to_keep=1)


def static_cache(model: Any, batch: int, capacity: int) -> Any:
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache = transformers().StaticCache(config=model.config, max_cache_len=capacity)
    cache.early_initialization(batch, heads, size, model.dtype, model.device)
    return cache
