"""A model's own head for a further token (multi-token prediction), as a draft model.

The head is one more layer. At each position it takes the token, and the model's last hidden state for the one before.
"""

from copy import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from transformers import DynamicCache
from transformers.modeling_layers import MtpLayer, MtpModel
from transformers.modeling_outputs import CausalLMOutput

from ...checkpoints.weights import LosslessWeight, PackedWeight
from ...decoding.compiled import WHILE_NOTHING_IS_TRACED, equate_shapes, first_rows
from ...decoding.hf.cache import format_of
from ...ir.errors import CompileError
from ...ir.target import MAX_LAUNCH_ROWS
from ..request import Row
from ..scheduler import Part
from .model import Model

_KEPT = 4  # positions of each row, in a ring: the head's two, and those that a step may take back
_CHUNK = "hidden states"  # in a row's state: those of the last chunk, after that of the token before it

_loaded: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class ModelWithHead(Model):
    """It keeps its last hidden states."""

    packs_prompts = False

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        shape = MAX_LAUNCH_ROWS, _KEPT, self.config.hidden_size
        self.row_tensors = [torch.zeros(shape, dtype=self.module.dtype, device=self.device)]

    def ring(self, rows: int) -> Tensor:
        return first_rows(self.row_tensors[0], rows)

    def logits_after(self, part: Part, ids: Tensor, **inputs: Any) -> Tensor:
        """After a reused prefix, the state before the chunk is not known. That only makes a draft a little worse."""
        outputs, hidden = _Keeping(self.module, only_last=True).run(input_ids=ids, **inputs, return_dict=True)
        before = part.row.state.get(_CHUNK, torch.zeros_like(hidden[:, :1]))
        part.row.state[_CHUNK] = torch.cat([before[:, -1:], hidden], dim=1)
        return outputs.logits[:, -1, : self.vocabulary]

    def enter(self, index: int, row: Row) -> None:
        for back in (1, 2):
            self.row_tensors[0][index, (row.prompt_length - back) % _KEPT] = row.state[_CHUNK][0, -back]

    def for_step(self, module: Any, rows: int) -> tuple[Any, dict[str, Any]]:
        return _Keeping(module, only_last=False), {"use_cache": True, "ring": self.ring(rows)}


class Head(Model):
    """Of several heads, only the first drafts."""

    role, packs_prompts, catches_up = "draft", False, False

    def __init__(self, target: ModelWithHead) -> None:
        self.module, self._target = _Head(_load(target.module), target.cache_name), target
        self.device, self.config, self.cache_name = target.device, target.config, target.cache_name
        self.version = target.version
        self.vocabulary, self.takes, self.states = target.vocabulary, {"position_ids"}, {}
        ids, cache = torch.zeros(1, 1, dtype=torch.int64, device=self.device), DynamicCache()
        with WHILE_NOTHING_IS_TRACED:
            self.module(ids, ids, hidden=target.ring(1)[:, :1], **{self.cache_name: cache})
        self.layers, self.formats = cache.layers, list(map(format_of, cache.layers))

    def logits_after(self, part: Part, ids: Tensor, **inputs: Any) -> Tensor:
        return self.module(ids, hidden=part.row.state[_CHUNK][:, : ids.shape[1]], **inputs).logits[:, -1]

    def for_step(self, module: Any, rows: int) -> tuple[Any, dict[str, Any]]:
        return module, {"ring": self._target.ring(rows)}


def has_heads(module: Any) -> bool:
    return bool(getattr(module.config.get_text_config(), "num_mtp_layers", None))


def _load(module: Any) -> Any:
    """From the model's checkpoint, once."""
    is_packed = any(isinstance(x, PackedWeight) and not isinstance(x, LosslessWeight) for x in module.modules())
    if is_packed or getattr(module, "is_quantized", False):
        raise CompileError("`use_mtp` takes no quantized model, since transformers loads heads without their scales.")
    heads = _loaded.get(module)
    if heads is None or (heads.device, heads.dtype) != (module.device, module.dtype):
        try:
            heads = MtpModel.from_pretrained(module, device_map={"": module.device})
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise CompileError(f"`use_mtp` cannot load the heads of {type(module).__name__}: {error}") from error
        kinds = getattr(heads.config, "layer_types", None) or ["full_attention"]
        if type(heads.layers[0]) is not MtpLayer or kinds[0] != "full_attention" or heads.rotary_emb is None:
            raise CompileError(
                "`use_mtp` takes heads with full attention and RoPE, and this model's are of another kind."
            )
        heads.layers.to(module.dtype).requires_grad_(False).eval()
        heads.config._attn_implementation = "sdpa"
        _loaded[module] = heads
    return heads


def _rows(ring: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    equate_shapes([ring, positions], axes=1)
    return torch.arange(positions.shape[0], device=ring.device)[:, None], positions % _KEPT


class _Tap(Module):
    """Notes what the output layer is given."""

    def __init__(self, layer: Module, only_last: bool) -> None:
        super().__init__()
        self.layer, self.only_last, self.given = layer, only_last, list[Tensor]()

    def forward(self, hidden: Tensor) -> Tensor:
        self.given.append(hidden)
        return self.layer(hidden[:, -1:] if self.only_last else hidden)


class _Keeping(Module):
    def __init__(self, model: Any, only_last: bool) -> None:
        """With `only_last`, the other positions get no logits."""
        super().__init__()
        self.model, self.config = copy(model), model.config
        self.model._modules = model._modules | {"lm_head": _Tap(model.lm_head, only_last)}

    def run(self, **inputs: Any) -> tuple[Any, Tensor]:
        return self.model(**inputs), self.model.lm_head.given.pop()

    def forward(self, ring: Tensor, **inputs: Any) -> Any:
        outputs, hidden = self.run(**inputs)
        ring[_rows(ring, inputs["position_ids"])] = hidden
        return outputs


class _Head(Module):
    def __init__(self, heads: Any, cache_name: str) -> None:
        super().__init__()
        self.heads, self.config, self.cache_name = heads, heads.config, cache_name

    def forward(
        self, input_ids: Tensor, position_ids: Tensor, ring: Any = None, hidden: Any = None, **inputs: Any
    ) -> Any:
        """Position 0 has no state before it, so no other attends to it."""
        heads, cache, at = self.heads, inputs[self.cache_name], position_ids[:, None, :, None]
        hidden = hidden if ring is None else ring[_rows(ring, position_ids + _KEPT - 1)]
        keys = torch.arange(cache.get_mask_sizes(input_ids.shape[1], 0)[0], device=at.device)
        embeddings, mask = heads.embed_tokens(input_ids), (keys <= at) & (keys >= at.clamp(max=1))
        rope = heads.rotary_emb(embeddings, position_ids=position_ids)
        hidden = heads.layers[0](embeddings, hidden, rope, mask, position_ids, cache)
        hidden = heads.shared_post_norm(hidden) if heads.use_shared_post_norm else hidden
        return CausalLMOutput(logits=heads._project_to_logits(hidden[:, -2:]))
