"""The arguments of a model's forward, as `generate` names and prepares them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import Cache

POSITIONS = ("position_ids", "decoder_position_ids", "cache_position")

_UNUSED_INPUTS = ("output_attentions", "output_hidden_states")


def decoder_input(model: Any, name: str) -> str:
    """An encoder-decoder gives the plain names of the token and the mask to its encoder."""
    return f"decoder_{name}" if model.config.is_encoder_decoder else name


def cache_name(inputs: Mapping[str, Any]) -> str | None:
    """Found by the value's type, because the name differs between models and between versions of transformers."""
    return next((name for name, value in inputs.items() if isinstance(value, Cache)), None)


def next_inputs(model: Any, ids: Tensor, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """What `generate` would call the model with for the last of `ids`. `kwargs` are its arguments for the model."""
    inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **kwargs)
    return {name: value for name, value in inputs.items() if value is not None and name not in _UNUSED_INPUTS}
