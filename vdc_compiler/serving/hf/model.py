"""What the engine must know of a model. Most of it is found by running the model on two tokens."""

import inspect
import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import DynamicCache

from ...decoding.compiled import WHILE_NOTHING_IS_TRACED
from ...decoding.hf.allow_list import NotServed, unserved_cache, unserved_model
from ...decoding.hf.cache import format_of
from ...decoding.hf.inputs import cache_name
from ...decoding.hf.longrope import longrope_limit
from ...decoding.hf.prefill import context_of
from ...decoding.hf.recurrent import states_in
from ...decoding.hf.request import code_version
from ...ir.errors import CompileError
from ..request import Row
from ..scheduler import Part

log = logging.getLogger("vdc_compiler")

_UNSTATED_CONTEXT = 1 << 17
_SAMPLING = "temperature", "top_k", "top_p", "min_p"
# Settings of `generate` that change its tokens, and for which the sampler has no rule.
_UNSERVED = (
    "bad_words_ids", "begin_suppress_tokens", "epsilon_cutoff", "eta_cutoff", "forced_bos_token_id",
    "forced_eos_token_id", "min_length", "min_new_tokens", "no_repeat_ngram_size", "sequence_bias", "top_h",
)  # fmt: skip

_probed: WeakKeyDictionary[Any, tuple[Hashable, tuple[str, list[Any], int]]] = WeakKeyDictionary()


class Model:
    """A subclass may keep more of each row than its cache: see `heads.py`."""

    row_tensors: Sequence[Tensor] = ()
    packs_prompts = True  # if its code allows
    catches_up = True  # as a draft, with the tokens of plain steps

    def __init__(self, module: Any, role: str = "target") -> None:
        """Raises `NotServed` if it cannot be."""
        self.role = role
        if not (hasattr(module, "can_generate") and module.can_generate()) or module.config.is_encoder_decoder:
            raise CompileError(f"The engine serves transformers' decoders, and {type(module).__name__} is not one.")
        self.module = _without_wrapper(getattr(module, "_orig_mod", module))  # that of `torch.compile`
        _refuse(next(unserved_model(self.module, modules := list(module.modules())), None))
        self.device: torch.device = module.device
        self.config = module.config.get_text_config(decoder=True)
        self.takes = set(inspect.signature(self.module.forward).parameters)
        self.version: Hashable = code_version(modules), module.dtype, self.device, repr(vars(self.config))
        """Changes with its code and settings, and not with its weights."""

        if (probed := _probed.get(self.module)) is None or probed[0] != self.version:
            probed = _probed[self.module] = self.version, self._probe()
        self.cache_name, self.layers, self.vocabulary = probed[1]
        self.formats = list(map(format_of, self.layers))
        self.states = dict(states_in(self.layers))

    def _probe(self) -> tuple[str, list[Any], int]:
        with WHILE_NOTHING_IS_TRACED:
            outputs = self.module(input_ids=torch.zeros(1, 2, dtype=torch.int64, device=self.device), use_cache=True)
        _refuse(next(unserved_cache(outputs.get(name := cache_name(outputs) or "")), None))
        embedded = self.module.get_input_embeddings().weight.shape[0]
        return name, outputs[name].layers, min(outputs.logits.shape[-1], embedded)

    @property
    def context(self) -> int:
        """Without the lengths at which RoPE's frequencies would change for the whole batch."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        limits = [context_of(self.config), longrope_limit(self.config)]
        limits += [self.config.max_position_embeddings] if rope.get("rope_type") == "dynamic" else []
        return min(filter(None, limits), default=_UNSTATED_CONTEXT)

    def empty_layers(self) -> list[Any]:
        return DynamicCache(config=self.module.config).layers

    def logits_after(self, part: Part, ids: Tensor, **inputs: Any) -> Tensor:
        """Of its own forward."""
        inputs |= {"logits_to_keep": 1} if "logits_to_keep" in self.takes else {}
        return self.module(input_ids=ids, **inputs, return_dict=True).logits[:, -1, : self.vocabulary]

    def enter(self, index: int, row: Row) -> None:
        """Fills that row of `row_tensors`."""

    def for_step(self, module: Any, rows: int) -> tuple[Any, dict[str, Any]]:
        """What a step calls in the place of the traceable module, and its constant inputs."""
        return module, {"use_cache": True}

    def default_settings(self) -> dict[str, Any]:
        """Those of its `generation_config`."""
        config = self.module.generation_config
        unserved = [name for name in _UNSERVED if getattr(config, name, None)]
        unserved += [name for name in ("num_beams", "typical_p") if getattr(config, name, None) not in (None, 1)]
        if unserved:
            log.warning("vdcores: the engine leaves out %s of the model's generation_config.", ", ".join(unserved))
        stated = {name: getattr(config, name) for name in (*_SAMPLING, "repetition_penalty")}
        settings = {name: value for name, value in stated.items() if value is not None}
        settings["temperature"] = settings.get("temperature", 1.0) if config.do_sample else 0.0
        ends = [] if config.eos_token_id is None else config.eos_token_id
        banned = {token: -torch.inf for token in config.suppress_tokens or () if 0 <= token < self.vocabulary}
        return settings | {"end_tokens": torch.as_tensor(ends).flatten().tolist(), "logit_bias": banned}


@contextmanager
def refusals_as_errors() -> Iterator[None]:
    try:
        yield
    except NotServed as cause:
        raise CompileError(f"The engine cannot serve this model, because of {cause}.") from None


def _without_wrapper(module: Any) -> Any:
    """LoRA lives in the layers. PEFT's other adapters may need its wrapper, which takes no paged cache."""
    if not (adapter := getattr(module, "active_peft_config", None)):
        return module
    if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
        _refuse("an adapter other than plain LoRA")
    return module.get_base_model()


def _refuse(cause: str | None) -> None:
    if cause:
        raise NotServed(cause)
