"""What `vdc dump` can plan: a model's step, a function's module and inputs, or an exported program."""

import sys
from argparse import Namespace
from collections.abc import Mapping
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import is_zipfile

import torch

from ..errors import UsageError, failing_as
from .exported import NeedsTrust, read_exported


class Call(NamedTuple):
    title: str
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = {}


def find_call(args: Namespace) -> Call:
    name = args.model
    if not (name.endswith((".pt2", ".py")) or ".py:" in name):
        return _model_call(name, args.dtype, args.batch, args.context)
    if args.dtype:
        raise UsageError(f"--dtype is for a checkpoint or a shape. The program in {name} has its own types.")
    file, _, function = name.rpartition(":") if ".py:" in name else (name, "", "")
    if not (path := Path(file).expanduser()).is_file():
        raise UsageError(f"there is no file {file}.")
    return _exported_call(name, path, args.trust_code) if path.suffix == ".pt2" else _script_call(name, path, function)


def _model_call(name: str, dtype: torch.dtype | None, batch: int, context: int) -> Call:
    # Imported here, because the other kinds of input need no transformers.
    from ..checkpoint import find_checkpoint
    from ..static_step import forward
    from ..workloads import OnePass, meta_step

    checkpoint = find_checkpoint(name)
    model = checkpoint.build(dtype, "meta")
    title = f"{name}: {checkpoint.describe(model)}; batch {batch}"
    if model.can_generate():
        return Call(f"{title}, cache of {context}", forward, meta_step(model, batch, context).arguments)
    tokens = min(context, getattr(model.config, "max_position_embeddings", context))
    return Call(f"{title}, one pass over {tokens} tokens", OnePass.forward, OnePass(batch, tokens).arguments(model))


def _exported_call(title: str, path: Path, trust_code: bool) -> Call:
    if not is_zipfile(path):  # torch would log a traceback of its own
        raise UsageError(f"{path} is not a program that torch.export.save wrote.")
    with failing_as(f"cannot load {path}"):
        if trust_code:
            program = torch.export.load(path)
            if program.example_inputs is None:
                raise UsageError(f"{path} was saved without example inputs.")
            return Call(title, program.module(check_guards=False), *program.example_inputs)
        try:
            return Call(title, *read_exported(path))
        except NeedsTrust as reason:
            raise UsageError(
                f"cannot read {path} as plain data: {reason}. If you trust the file, --trust-code loads it with "
                "torch.export.load, which may run code from it."
            ) from None


def _imported(path: Path) -> Any:
    """As a module that stays in `sys.modules`, where Dynamo looks for the globals of the functions that it traces."""
    sys.path.insert(0, str(path.parent))  # as Python does for a script
    spec: Any = spec_from_file_location(f"vdc_script_{abs(hash(path.resolve()))}", path)
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _script_call(title: str, path: Path, name: str) -> Call:
    if not name:
        raise UsageError(f"name the function that returns a module and its inputs, as in {path}:build.")
    with failing_as(f"cannot run {path}"):
        if not callable(function := getattr(_imported(path), name, None)):
            raise UsageError(f"{path} has no function {name!r}.")
        made = function()
    if not (isinstance(made, tuple | list) and len(made) == 2 and callable(made[0])):
        raise UsageError(f"{name}() must return a module and its inputs: a tensor, a tuple or a dict.")
    module, inputs = made
    if isinstance(inputs, Mapping):
        return Call(title, module, (), inputs)
    return Call(title, module, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,))
