"""Warnings that come once for each model.

Python's own registry shows a warning once for each line that gives it, and Dynamo compiles once for all models of one
class. Either would leave the second model silent, so this is called at run time and keeps its own record.
"""

import sys
import warnings
from collections.abc import Hashable, Iterable
from types import FrameType

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

_given = WeakIdKeyDictionary()
_MODULE_CALL = nn.Module.__call__.__code__


def given_to_model(args: Iterable[object], stand_in: object) -> set[Hashable]:
    """What the model that is being called has been warned of. Add to it.

    The model is the outermost module on the stack. In a plain function, the first weight among `args` tells one model
    from another. If there is none, `stand_in` takes its place.
    """
    frame: FrameType | None = sys._getframe()
    model = None
    while frame:
        model, frame = frame.f_locals["self"] if frame.f_code is _MODULE_CALL else model, frame.f_back
    if model is None:
        model = next((arg for arg in args if isinstance(arg, nn.Parameter)), stand_in)
    return _given.setdefault(getattr(model, "_orig_mod", model), set())  # the module behind `torch.compile`'s wrapper


def warn_once_per_model(message: str, args: Iterable[object], stand_in: object) -> None:
    if message not in (given := given_to_model(args, stand_in)):
        caller = sys._getframe(1)
        module = caller.f_globals["__name__"]
        warnings.warn_explicit(f"vdcores: {message}", UserWarning, caller.f_code.co_filename, caller.f_lineno, module)
        given.add(message)  # last, so that a filter which turns the warning into an error does so every time
