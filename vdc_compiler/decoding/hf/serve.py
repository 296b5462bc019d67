"""Serves one call of `generate`: chooses its path, runs its prompt and its loop, and builds its result."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ..loop import generate_tokens
from ..rules import Rules
from .allow_list import runs_users_code, unserved_request
from .cache import length_of, row_tensors, self_attention_cache
from .host_loop import Generated, choose_on_host
from .inputs import cache_name
from .prefill import head_start, prefill
from .recurrent import states_in
from .request import Request
from .settings import NeedsHost, read_rules
from .shared import Shared
from .slow_paths import hand_over, warn
from .stepper import ModelStepper


def serve(request: Request) -> Any:
    shared = Shared.of(request)
    with shared.workspace(request.device) as workspace:
        early = head_start(request, workspace.prompt)
        if cause := unserved_request(request):
            return _left_to_transformers(request, cause)
        # Reading the settings' tensors on this stream would wait for the chunk. The head start has waited for them.
        with torch.cuda.Stream() if early and request.device.type == "cuda" else nullcontext():
            rules = _rules(request)
        prompt = prefill(request, shared.prompt, workspace.prompt, early)
        stepper = ModelStepper(request, prompt, shared, workspace.rows(len(request.prompt)))
        if isinstance(rules, NeedsHost):
            warn(request, f"the host chooses each token, because of {rules}")
            generated = _on_host(request, prompt.logits, stepper)
        else:
            generated = _on_device(request, prompt.logits, stepper, rules(prompt.logits))
        if request.streamer is not None:
            request.streamer.end()
    return (
        _output(request, generated, stepper.eager.kwargs)
        if request.config.return_dict_in_generate
        else generated.sequences
    )


def _rules(request: Request) -> Callable[[Tensor], Rules] | NeedsHost:
    try:
        return read_rules(request.prompt, request.processors, request.criteria, request.config)
    except NeedsHost as setting:
        return setting.with_traceback(None)


def _left_to_transformers(request: Request, cause: str) -> Any:
    hand_over(request, cause)
    return type(request.model)._sample(
        request.model, request.prompt, logits_processor=request.processors, stopping_criteria=request.criteria,
        generation_config=request.config, synced_gpus=request.synced_gpus, streamer=request.streamer, **request.kwargs,
    )  # fmt: skip


def _on_host(request: Request, logits: Tensor, stepper: ModelStepper) -> Generated:
    try:
        return choose_on_host(request, logits, _step_for_host(request, stepper))
    finally:
        if request.shows_cache:
            stepper.hand_back(stepper.steps)


def _on_device(request: Request, logits: Tensor, stepper: ModelStepper, rules: Rules) -> Generated:
    streamer, tokens = request.streamer, list[Tensor]()
    if streamer_may_read_cache := request.has_callers_cache and _has_users_streamer(request):
        warn(request, "your cache is brought up to date after each token, because your streamer may read it")
    try:
        with closing(generate_tokens(stepper, stepper.sampler(rules), logits, rules.max_tokens)) as loop:
            for token in loop:
                tokens.append(token)
                if streamer_may_read_cache:
                    stepper.hand_back(len(tokens) - 1)
                if streamer is not None:
                    streamer.put(token)
    finally:  # also after an exception or Ctrl-C, where `generate` leaves the rows of the steps so far
        if request.shows_cache:
            stepper.hand_back(max(len(tokens) - 1, 0))
    return Generated(torch.cat([request.prompt, torch.stack(tokens, dim=1).to(request.prompt.device)], dim=1))


def _step_for_host(request: Request, stepper: ModelStepper) -> Callable[[Tensor], Tensor]:
    """Between two steps, the user's code may change the model, and may read or change a cache that it has passed."""
    may_change_model = runs_users_code([*request.processors, *request.criteria])
    may_use_cache = request.has_callers_cache and (may_change_model or _has_users_streamer(request))
    if may_use_cache:
        stepper.hand_back(0)
    is_unchanged = _watch(request.cache) if may_use_cache else None

    def step(token: Tensor) -> Tensor:
        nonlocal is_unchanged
        if is_unchanged and not is_unchanged():
            stepper.go_eager("a logits processor or a stopping criterion that may change the cache")
        if may_change_model:
            stepper.check_guards()
        logits = stepper.logits_after(token)
        if is_unchanged:
            stepper.hand_back(stepper.steps)
            is_unchanged = _watch(request.cache)
        return logits

    return step


def _watch(cache: Any) -> Callable[[], bool]:
    """Tells later whether the cache is known to be as it is now. Tensors made in inference mode count no writes."""

    def state() -> tuple[list[Tensor], list[object]]:
        layers = self_attention_cache(cache).layers
        tensors = [*row_tensors(layers), *(tensor for _, tensor in states_in(layers))]
        versions = [(id(rows), object() if rows.is_inference() else rows._version) for rows in tensors]
        return tensors, [*versions, length_of(cache)]

    before = state()  # with the tensors, so that no others get their ids
    return lambda: state()[1] == before[1]


def _has_users_streamer(request: Request) -> bool:
    return request.streamer is not None and runs_users_code([request.streamer])


def _output(request: Request, generated: Generated, kwargs: dict[str, Any]) -> Any:
    config = request.config
    kind = GenerateEncoderDecoderOutput if request.model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    cache_field = next(field.name for field in fields(kind) if "Cache" in str(field.type))  # its name varies
    return kind(
        sequences=generated.sequences,
        scores=generated.scores if config.output_scores else None,
        logits=generated.logits if config.output_logits else None,
        **{cache_field: kwargs.get(cache_name(kwargs) or "")},
    )
