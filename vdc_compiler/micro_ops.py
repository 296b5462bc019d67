"""`micro_op`: a user's own compute micro-op."""

import inspect
import linecache
import re
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, get_type_hints

import torch
from torch import Tensor

from .frontend.lowering import MICRO_OPS
from .frontend.lowering.snippets import Axes, lower_snippet
from .ir.graph import Snippet


def micro_op(name: str, *, axes: str, cuda: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Makes a PyTorch custom op of a function, which the backend runs in its launch from a few lines of CUDA C.

    `name` is `"namespace::name"`. `axes` names each tensor's axes, as in `"... n, n -> ... n"`. The leading `...` are
    tiled: one warp runs `cuda` for each of their elements, with the tensors and the result `out` in shared memory.
    The decorated function is the reference, for eager mode and the simulator. docs/extending.md has the rest.
    """
    caller = inspect.stack(0)[1]

    def define(reference: Callable[..., Tensor]) -> Callable[..., Tensor]:
        signature, types = inspect.signature(reference), get_type_hints(reference)
        tensors = [own for own in signature.parameters if types.get(own) is Tensor]
        numbers = [own for own in signature.parameters if types.get(own) in (int, float, bool)]
        if list(signature.parameters) != [*tensors, *numbers] or not tensors or types.get("return") is not Tensor:
            raise TypeError(f"{name} must be annotated as taking tensors, then perhaps numbers, and giving one tensor.")
        parsed = Axes.parse(axes, tensors)
        if len(names := [*signature.parameters, *parsed.names, "out"]) > len(set(names)):
            raise ValueError(f"The arguments of {name}, its axes and `out` must all have different names.")

        def empty(*args: Any, **_: Any) -> Tensor:
            return args[0].new_empty(parsed.result_shape([own.shape for own in args[: len(tensors)]]))

        @wraps(reference)
        def eager(*args: Any, **kwargs: Any) -> Tensor:
            result, given = empty(*args), reference(*args, **kwargs)
            if given.shape != result.shape:
                raise ValueError(f"{name} gave the shape {list(given.shape)}, where `axes` says {list(result.shape)}.")
            return result.copy_(given)

        op = torch.library.custom_op(name, eager, mutates_args=())
        op.register_fake(empty)
        snippet = Snippet(name, cuda, *_place_of(cuda, caller.filename, caller.lineno))
        MICRO_OPS[name] = partial(lower_snippet, snippet, parsed, signature, types)
        return op

    return define


def _place_of(text: str, file: str, near: int) -> tuple[str, int]:
    """The file and the line at which a string starts, as far as that can be found."""
    own: Sequence[str] = text.splitlines()
    skipped = next((number for number, line in enumerate(own) if line.strip()), 0)
    wanted = own[skipped].strip() if own else ""
    found = [number for number, line in enumerate(linecache.getlines(file), 1) if wanted and wanted in line]
    if not found:
        return "cuda", 1
    return re.sub(r"[^\w./ -]", "_", file, flags=re.ASCII), max(min(found, key=lambda at: abs(at - near)) - skipped, 1)
