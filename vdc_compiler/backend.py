"""The entry point that `torch.compile(backend="vdcores")` finds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .frontend.aliasing import strides_outside_a_written_view
from .frontend.capture import UNTRACEABLE_STRIDES, AtenGraph, capture, needs_gradients
from .runtime.executable import Executable
from .runtime.notices import warn_once_per_model
from .runtime.options import Options


def vdcores(
    module: AtenGraph, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` is accepted, since transformers passes one, and changes nothing: a step is one launch already."""
    parsed = Options.parse(options)
    if needs_gradients(module):
        return _eager(
            module, "this graph needs gradients, so it runs in eager mode. For inference, use torch.no_grad()."
        )
    if parsed.fallback != "error" and strides_outside_a_written_view(module):
        return _eager(module, f"this graph {UNTRACEABLE_STRIDES}, so it runs in eager mode.")
    return capture(module, inputs, lambda graph: Executable(graph, parsed))


def _eager(module: AtenGraph, warning: str) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        warn_once_per_model(warning, args, module)
        return module.forward(*args)

    return call
