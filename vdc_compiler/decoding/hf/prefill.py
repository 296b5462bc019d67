"""Runs a request's prompt: packed and compiled where that is known to be right, and otherwise as `generate` would."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import deepcopy
from functools import cache, partial
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from ..compiled import WHILE_NOTHING_IS_TRACED
from ..packing import CHUNK_TOKENS, Prompts, chunks
from ..pages import KvFormat, PagedCache, Places, reserve
from ..prompt_attention import FindPast
from ..prompt_buffers import PromptBuffers, Staged
from .allow_list import NotServed, is_library_code, unserved_cache
from .cache import OneSpan, format_of, length_of, load, self_attention_cache, window_of
from .inputs import cache_name
from .longrope import longrope_limit
from .masks import RowMasks
from .packed_prompt import NewPages, PackedPrompt, PromptCode
from .request import Request
from .slow_paths import warn
from .traceable import is_experts

PACKING_DEVICES = ("cuda",)
"""On the CPU, eager mode is far quicker than the simulator."""

_PACKED_INPUTS = ("attention_mask", "position_ids", "logits_to_keep")
_CAUSAL_LAYERS = {"full_attention", "sliding_attention"}
_STRETCHING_ROPES = ("linear", "dynamic", "yarn")  # A configuration may give the context before their `factor`.


class Prefill(NamedTuple):
    logits: Tensor  # [row, vocabulary]
    outputs: Any  # the model's, if it has written to `generate`'s cache
    length: int  # of each row
    pages: Callable[[], PagedCache]  # They are filled at the first call, for which the first token need not wait.


class HeadStart(NamedTuple):
    prompts: Prompts
    first: Staged


def head_start(request: Request, buffers: PromptBuffers) -> HeadStart | None:
    """Starts the first chunk as the last prompt was run, since checking that takes as long as a short prompt."""
    cache = request.cache
    if not buffers.windows or type(cache) is not DynamicCache or torch._C._len_torch_dispatch_stack():
        return None
    with suppress(NotServed, RuntimeError, AttributeError, IndexError):  # The checks will find the cause, and name it.
        past = cache.get_seq_length()
        if not past or len(request.prompt) == 1:
            prompts, find_past = _prompts(request, past), partial(OneSpan, cache.layers, past)
            first = buffers.stage(prompts, next(chunks(prompts, CHUNK_TOKENS)), buffers.windows, find_past)
            first.start_early()
            return HeadStart(prompts, first)
    return None


def prefill(request: Request, code: PromptCode, buffers: PromptBuffers, early: HeadStart | None) -> Prefill:
    """If it raises for want of context or memory, `generate`'s cache is as it was."""
    past = length_of(request.cache)
    _check_context(request)
    if request.device.type in PACKING_DEVICES:
        try:
            return _packed(request, past, code, buffers, early)
        except NotServed as cause:
            warn(request, f"the prompt runs in eager mode, because of {cause}")
    with _undone_if_out_of_memory(request), _without_autograd(request), WHILE_NOTHING_IS_TRACED:
        outputs = request.model._prefill(request.prompt, request.config, request.kwargs)
    _adopt_new_cache(request, outputs)
    length = length_of(request.cache)
    return Prefill(outputs.logits[:, -1], outputs, length, cache(partial(_loaded, request, length, length)))


def _adopt_new_cache(request: Request, outputs: Any) -> None:
    """A model may drop its cache at the prompt, as Phi-3 does past its original context. `generate` then goes on."""
    name = cache_name(request.kwargs) or ""
    if (new := outputs.get(name)) is not request.cache and not any(unserved_cache(new)):
        request.kwargs[name] = new


def context_of(config: Any) -> int | None:
    """The most tokens that the model takes."""
    config = config.get_text_config(decoder=True)
    context, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    stretch = rope.get("factor") if rope.get("rope_type") in _STRETCHING_ROPES else None
    return context and int(context * (stretch or 1))


def _check_context(request: Request) -> None:
    if not (context := context_of(request.model.config)) or request.model.config.is_encoder_decoder:
        return
    mask, embeddings = request.kwargs.get("attention_mask"), request.kwargs.get("inputs_embeds")
    tokens = max(x.shape[1] for x in (request.prompt, mask, embeddings) if x is not None)
    if tokens > context and mask is not None and mask.dim() == 2:
        tokens = int(mask.count_nonzero(1).max())
    if tokens > context:
        raise ValueError(
            f"The prompt has {tokens:,} tokens, and the model's context is {context:,}. Shorten it, or raise "
            "`max_position_embeddings` in the model's configuration."
        )


def _new_pages(request: Request, length: int, formats: list[KvFormat | None]) -> PagedCache:
    """They keep what `generate`'s cache would, so that it can be brought up to date from them."""
    windows = dict(enumerate(map(window_of, self_attention_cache(request.cache).layers)))
    formats = [form and form._replace(window=windows.get(number)) for number, form in enumerate(formats)]
    return reserve(formats, len(request.prompt), length, length + request.max_steps, request.device)


def _loaded(request: Request, past: int, length: int) -> PagedCache:
    layers = self_attention_cache(request.cache).layers
    load(pages := _new_pages(request, length, list(map(format_of, layers))), layers, past)
    return pages


def _packed(request: Request, past: int, code: PromptCode, buffers: PromptBuffers, early: HeadStart | None) -> Prefill:
    model, name = request.model, cache_name(request.kwargs) or ""
    guessed, buffers.windows = buffers.windows, None
    if cause := code.refusals and code.refusals.get(request.code_version):
        raise NotServed(cause)
    windows, inputs = _windows(request), _constant_inputs(request, name)
    prompts, first = early if early and windows == guessed else (_prompts(request, past), None)

    length = prompts.tokens.stop
    if length > (longrope_limit(model.config) or length):  # all chunks would have to know, and the past may be redone
        raise NotServed("LongRoPE past the model's original context")
    find_past: FindPast | None = None
    new_pages: NewPages = partial(_new_pages, request, length)
    if past:
        loaded = cache(partial(_loaded, request, past, length))
        new_pages = lambda _: loaded()  # noqa: E731
        is_one_row = len(request.prompt) == 1  # Its past is read where it lies, so the first token waits for no copy.
        find_past = partial(OneSpan, request.cache.layers, past) if is_one_row else partial(Places, loaded())
    try:
        logits, finish = PackedPrompt(model, inputs, name, windows, code, buffers).run(
            prompts, new_pages, find_past, first
        )
    except NotServed as refusal:
        code.refusals[request.code_version] = str(refusal)
        raise
    buffers.windows = windows
    return Prefill(logits, None, length, cache(finish))


def check_packing(model: Any, modules: Iterable[Module], layers: Sequence[Any]) -> None:
    """Raises `NotServed` unless the model's prompts can be packed. `layers` are those of its cache."""
    config = model.config
    if not (RowMasks.serve(model) and is_library_code(model.forward) and model._supports_logits_to_keep()):
        raise NotServed("a forward that is not known to take packed prompts")
    if any(isinstance(layer, LinearAttentionLayer) for layer in layers):
        raise NotServed("recurrent layers")
    if any(map(is_experts, modules)):  # the step's form of them would copy a matrix for each token's pick
        raise NotServed("experts")
    is_causal = getattr(config, "is_causal", True) and not getattr(config, "attention_chunk_size", None)
    if config.sub_configs or not (is_causal and set(getattr(config, "layer_types", None) or ()) <= _CAUSAL_LAYERS):
        raise NotServed("attention that may be other than causal, with or without a sliding window")


def _windows(request: Request) -> list[int | None]:
    """Of each layer's attention. `generate` makes its cache from the same settings as it makes its masks."""
    config = request.model.config
    layers = self_attention_cache(request.cache).layers
    check_packing(request.model, request.modules, layers)
    kept = list(map(window_of, layers))
    windows = list(map(window_of, DynamicCache(config=config).layers)) if request.has_callers_cache else kept
    if any(ours and ours != theirs for ours, theirs in zip(kept, windows, strict=False)):
        raise NotServed("a cache with another sliding window than the model's")
    return windows


def _constant_inputs(request: Request, cache_name: str) -> dict[str, Any]:
    inputs = {name: value for name, value in request.kwargs.items() if name not in (*_PACKED_INPUTS, cache_name)}
    for name, value in inputs.items():
        if not isinstance(value, int | float | str | NoneType):
            raise NotServed(f"the model's input `{name}`")
    return {name: value for name, value in inputs.items() if value is not None}


def check_left_padding(live: Any) -> None:
    """`live` is `[row, token]`, in numpy or torch."""
    if not live[:, -1].all() or (live[:, :-1] > live[:, 1:]).any():
        raise NotServed("padding that is not on the left")


def _prompts(request: Request, past: int) -> Prompts:
    """`generate` takes the prompt to include the cache's tokens, unless the mask is longer than it."""
    mask, positions = request.kwargs.get("attention_mask"), request.kwargs.get("position_ids")
    if positions is None or positions.dim() != 2 or (mask is not None and mask.dim() != 2):
        raise NotServed("a mask or positions that are not one number for each token")
    if mask is None and past and getattr(request.config, "_mask_length", -1) != request.prompt.shape[1]:
        length = past + request.prompt.shape[1]
    else:
        length = request.prompt.shape[1] if mask is None else mask.shape[1]
    live = np.ones((len(request.prompt), length), bool) if mask is None else mask.cpu().numpy() != 0
    if not 0 < (new := length - past) <= positions.shape[1] or request.prompt.shape[1] not in (new, length):
        raise NotServed("a mask that is not as long as the cache and the prompt")
    check_left_padding(live)
    values = np.broadcast_arrays(*(x[:, -new:].cpu().numpy() for x in (request.prompt, positions)))
    return Prompts(np.stack(values).astype(np.int64), past, live.argmax(1).tolist(), request.shows_cache)


@contextmanager
def _undone_if_out_of_memory(request: Request) -> Iterator[None]:
    """A dynamic layer replaces its tensors, and a static one only adds rows. Counters and states change in place."""

    def saved(value: Any) -> Any:
        return deepcopy(value) if isinstance(value, dict) or (isinstance(value, Tensor) and not value.dim()) else value

    layers = self_attention_cache(request.cache).layers if request.has_callers_cache else []
    before = [(layer, {name: saved(value) for name, value in vars(layer).items()}) for layer in layers]
    try:
        yield
    except torch.OutOfMemoryError as error:
        layers[:] = (layer for layer, _ in before)
        for layer, attributes in before:
            layer.__dict__ = attributes
        raise torch.OutOfMemoryError("The prompt does not fit in memory. Shorten it, or send fewer at once.") from error


def _without_autograd(request: Request) -> AbstractContextManager[Any]:
    """A short prompt is bound by the host, and autograd's dispatch takes a sixth of that time even under `no_grad`.

    Inference mode would skip it too, but tensors that the model keeps could then no longer be used in training. Weights
    of a tensor subclass need the dispatch, which decomposes ops into those that the subclass implements.
    """
    types = {type(weight) for module in request.modules for weight in module._parameters.values()}
    return torch._C._AutoDispatchBelowADInplaceOrView() if types <= {Parameter, NoneType} else nullcontext()
