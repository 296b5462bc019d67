"""`model.generate(..., custom_generate=vdc_compiler.decode)`. Only this package's other modules need transformers."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool | None = None,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """A decoding loop for transformers' `generate`, in which the GPU never waits for the host between two tokens.

    It gives what `generate` would. A setting that it cannot serve takes a slower path, with a warning that names it,
    or raises `CompileError`.
    """
    from .request import Request, serve

    withheld = _arguments_of_generate()
    request = Request(
        model, input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs,
        streamer=withheld.get("streamer") if streamer is None else streamer,
        assistant=withheld.get("assistant_model"),
        synced_gpus=bool(synced_gpus or withheld.get("synced_gpus")),
    )  # fmt: skip
    return serve(request)


def _arguments_of_generate() -> Mapping[str, Any]:
    """`generate` gives a streamer the prompt, but passes neither it nor an assistant on to a custom loop."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "generate" and "custom_generate" in frame.f_locals):
        frame = frame.f_back
    return frame.f_locals if frame else {}
