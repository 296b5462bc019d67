"""The entry point that `torch.compile(backend="vdcores")` finds."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .frontend.capture import AtenGraph, capture, needs_gradients
from .runtime.executable import Executable
from .runtime.options import Options


def vdcores(
    module: AtenGraph, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` is accepted, since transformers passes one, and changes nothing: a step is one launch already."""
    parsed = Options.parse(options)
    if needs_gradients(module):
        warnings.warn(
            "vdcores: this graph needs gradients, so it runs in eager mode. For inference, use torch.no_grad().",
            stacklevel=1,
        )
        return module.forward
    return capture(module, inputs, lambda graph: Executable(graph, parsed))
