"""One call of `generate`: which path serves it, its prompt, and what it returns."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, fields
from types import NoneType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import Cache
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput, GenerationMode

from ..ir.errors import CompileError
from ..runtime.options import Options
from .cache import unsupported_cache
from .loops import Generated, choose_on_device, choose_on_host
from .rules import NeedsHost, Rules
from .step import Stepper

log = logging.getLogger("vdc_compiler")

_idle: WeakKeyDictionary[Any, dict[Options, Stepper]] = WeakKeyDictionary()
_warned: set[str] = set()


@dataclass(frozen=True)
class Request:
    model: Any
    prompt: Tensor
    processors: Any
    criteria: Any
    config: Any
    inputs: dict[str, Any]  # the model's other arguments
    streamer: Any
    assistant: Any
    synced_gpus: bool

    @property
    def cache(self) -> Any:
        return next((value for value in self.inputs.values() if isinstance(value, Cache)), None)


def serve(request: Request) -> Any:
    model, config, options = request.model, request.config, _options(request)
    modules = list(model.modules())
    if reason := _needs_transformers(request, modules):
        _warn(f"transformers' own loop runs, because of {reason}")
        return model._sample(
            request.prompt, request.processors, request.criteria, config, request.synced_gpus, request.streamer,
            **request.inputs,
        )  # fmt: skip

    with _without_autograd(modules):
        first = model._prefill(request.prompt, config, request.inputs)
    logits, inputs = first.logits[:, -1], dict(request.inputs)
    inputs = model._update_model_kwargs_for_generation(first, inputs, model.config.is_encoder_decoder)
    with _stepper(model, options) as stepper, getattr(model, "_optimize_model_for_decode", nullcontext)():
        stepper.follow(model, request.prompt, inputs)
        try:
            rules = Rules.of(request.prompt, logits, request.processors, request.criteria, config)
        except NeedsHost as refusal:
            _warn(f"the host chooses each token, because of {refusal}")
            generated = choose_on_host(
                stepper, request.prompt, logits, request.processors, request.criteria, config, request.streamer
            )
        else:
            generated = choose_on_device(stepper, request.prompt, logits, rules, request.streamer)
        if config.return_dict_in_generate or getattr(request.cache, "_is_user_defined", False):
            stepper.hand_back(generated.sequences.shape[1] - request.prompt.shape[1] - 1)
    if request.streamer is not None:
        request.streamer.end()
    return _output(request, generated) if config.return_dict_in_generate else generated.sequences


def _options(request: Request) -> Options:
    config = request.config
    mode = config.get_generation_mode(request.assistant)
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        raise CompileError(
            f"vdc_compiler.decode does greedy search and sampling, not {mode.value.replace('_', ' ')}. "
            "Leave out `custom_generate`, and pass `compile_config` instead."
        )
    if config.compile_config and config.compile_config.backend != "vdcores":
        raise CompileError(
            f"`compile_config` names the backend {config.compile_config.backend!r}. "
            'With vdc_compiler.decode, name "vdcores" or leave it out.'
        )
    return Options.parse(config.compile_config and config.compile_config.options)


def _needs_transformers(request: Request, modules: Sequence[Module]) -> str | None:
    model, config = request.model, request.config
    adapter = getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config", None)
    rescaled_at = getattr(model.config, "original_max_position_embeddings", None) or -1
    passes_it = request.prompt.shape[1] <= rescaled_at < config.max_length
    reasons = {
        "`disable_compile`": config.disable_compile,
        "`output_attentions`": config.output_attentions and config.return_dict_in_generate,
        "`output_hidden_states`": config.output_hidden_states and config.return_dict_in_generate,
        "`synced_gpus`": request.synced_gpus,
        "`use_cache=False`": not config.use_cache,
        "a model without `_can_compile_fullgraph`, which may misread a static cache": not model._can_compile_fullgraph,
        "a forward hook, which a replayed step would not run": _has_hooks(modules),
        "PEFT's prompt learning": getattr(adapter, "is_prompt_learning", False),
        "passing `original_max_position_embeddings`, where the cache is rebuilt": passes_it,
        "weights on several devices": len(set(getattr(model, "hf_device_map", {}).values())) > 1,
    }
    return next((name for name, holds in reasons.items() if holds), None) or unsupported_cache(request.cache)


def _has_hooks(modules: Sequence[Module]) -> bool:
    """Other than those with which transformers, PEFT and DTensor do their own work."""
    hooks = (hook for own in modules for hook in (*own._forward_pre_hooks.values(), *own._forward_hooks.values()))
    homes = {f"{getattr(getattr(hook, 'func', hook), '__module__', '')}." for hook in hooks}
    return not all(own.startswith(("transformers.", "peft.", "torch.distributed.tensor.")) for own in homes)


def _without_autograd(modules: Sequence[Module]) -> AbstractContextManager[Any]:
    """A short prompt is bound by the host, and autograd takes a sixth of that time even with no gradients.

    Inference mode would spare it too, but would spoil for training whatever tensors the model keeps. A subclass of
    tensors would be shown other ops than it is used to.
    """
    plain = {type(weight) for own in modules for weight in own._parameters.values()} <= {Parameter, NoneType}
    return torch._C._AutoDispatchBelowADInplaceOrView() if plain else nullcontext()


def _warn(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        log.warning("vdcores: %s. That is slower.", message)


@contextmanager
def _stepper(model: Any, options: Options) -> Iterator[Stepper]:
    """The model's last one, unless another thread is using that."""
    idle = _idle.setdefault(model, {})
    stepper = idle.pop(options, None) or Stepper(options)
    try:
        yield stepper
    finally:
        stepper.rest()
        idle[options] = stepper


def _output(request: Request, generated: Generated) -> Any:
    config, encodes = request.config, request.model.config.is_encoder_decoder
    kind = GenerateEncoderDecoderOutput if encodes else GenerateDecoderOnlyOutput
    cache_name = next(field.name for field in fields(kind) if field.name in ("cache", "past_key_values"))
    return kind(
        sequences=generated.sequences,
        scores=generated.scores if config.output_scores else None,
        logits=generated.logits if config.output_logits else None,
        **{cache_name: request.cache},
    )
