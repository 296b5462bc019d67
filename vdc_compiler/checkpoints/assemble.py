"""Makes a model from a checkpoint's contents. transformers loads the plain tensors, and the packed ones are put in."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    dot_natural_key,
    rename_source_key,
)
from transformers.utils.logging import tqdm

from .classes import model_class
from .contents import Contents
from .experts import LAST_PROJECTION
from .files import FLOATS, Unreadable, reading
from .layers import holders, install, lies_transposed
from .lossless import pack_model
from .repack import Repacked, joined, stacked
from .weights import PackedWeight

# Activations and the KV cache are not quantized, so their scales are not needed.
_UNUSED = re.compile(r"[._](input|output|activation|q|k|v|kv|prob)_(global_scale|scale|zero_point)$")
_SHOWN_KEYS = 3


class _Sources(NamedTuple):
    """The quantized weights that make one parameter: runs of rows, each one weight or else a stack of experts."""

    runs: list[list[str]]
    stacks: bool


class _Packed(NamedTuple):
    weight: PackedWeight
    order: Tensor | None


def assemble(contents: Contents, dtype: torch.dtype | None, device: torch.device, lossless: bool = False) -> Any:
    config = contents.config
    dtype = dtype or config.dtype or config.get_text_config().dtype or _stored_type(contents)
    if dtype not in FLOATS:
        raise ValueError(f"`dtype` must be one of {', '.join(map(str, FLOATS))}, and is {dtype!r}.")
    if lossless and dtype != torch.bfloat16:
        raise ValueError(f'`pack="lossless"` is for bfloat16, and the model is in {dtype}.')
    with reading(contents.source), torch.device("meta"):
        skeleton = model_class(config)._from_config(deepcopy(config), dtype=dtype)
    packed = _read_quantized(contents, skeleton, dtype, device)
    model = _with_plain_tensors(contents, skeleton, packed, dtype)
    with reading(contents.source):
        _install_all(model, packed)
    if contents.rope_divisors is not None:
        model.base_model.rotary_emb.inv_freq /= contents.rope_divisors
    if lossless:
        pack_model(model, device)
    if packed or lossless:
        model.save_pretrained = _refuse_to_save
    model.name_or_path = model.config.name_or_path = contents.source
    return placed(model, device).eval()


def placed(model: Any, device: torch.device | str) -> Any:
    """On the CPU a weight would stay a view of its file, off the 16-byte boundary that a bulk copy needs."""
    for parameter in model.to(device).parameters():
        if type(parameter) is Parameter and parameter.data_ptr() % 16:
            parameter.data = parameter.data.clone()
    return model


def _stored_type(contents: Contents) -> torch.dtype:
    return next((x.dtype for x in contents.tensors.left.values() if x.dtype in FLOATS), torch.float32)


def _read_quantized(contents: Contents, skeleton: Any, dtype: torch.dtype, device: torch.device) -> dict[str, _Packed]:
    """One that the model has no place for is left to transformers, which knows those that may be ignored."""
    sources, known, packed = _sources(contents, skeleton), skeleton.state_dict(), {}
    # The largest go first, so that what repacking needs is taken while the device is still empty.
    by_size = sorted(sources, key=lambda name: -known[name].numel() if name in known else 0)
    for name in tqdm(by_size, desc="Repacking weights") if by_size else ():
        with reading(f"{contents.quantized[sources[name].runs[0][0]].file}: {name}", RuntimeError):
            found = _repacked(contents, sources[name], device if name in known else torch.device("meta"))
            packed[name] = _Packed(weight := found.kind(dtype, **found.parts), found.order)
            if name in known:
                is_transposed = lies_transposed(skeleton.get_submodule(name.rpartition(".")[0]))
                if weight.shape != (shape := (known[name].mT if is_transposed else known[name]).shape):
                    raise ValueError(
                        f"it has the shape {list(weight.shape)}, and the model's config gives {list(shape)}"
                    )
    return packed


def _sources(contents: Contents, skeleton: Any) -> dict[str, _Sources]:
    """By the names in the model, which transformers derives from a checkpoint's. It also stacks and joins experts."""
    transforms, known = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if transform not in converters]
    by_name: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(contents.quantized, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, known)
        name, pattern = (name, pattern) if name in known or key not in known else (key, None)
        by_name[name][pattern].append(key)

    def ordered(name: str, runs: Mapping[str | None, list[str]]) -> _Sources:
        converter = next((x for x in converters if runs.keys() <= {*x.source_patterns}), None)
        steps = [(type(step), step.dim) for step in converter.operations if hasattr(step, "dim")] if converter else []
        if not converter and list(map(len, runs.values())) == [1]:
            return _Sources(list(runs.values()), stacks=False)
        stacks = steps[:1] == [(MergeModulelist, 0)]
        if converter and len(steps) == len(converter.operations) and steps[stacks:] in ([], [(Concatenate, stacks)]):
            return _Sources([runs[pattern] for pattern in converter.source_patterns if pattern in runs], stacks)
        raise Unreadable(f"{contents.source}: transformers rearranges {name} in a way that packed weights do not allow")

    return {name: ordered(name, runs) for name, runs in by_name.items()}


def _repacked(contents: Contents, sources: _Sources, device: torch.device) -> Repacked:
    runs = [[contents.quantized[key].read(device) for key in run] for run in sources.runs]
    parts = [stacked(run) if sources.stacks else run[0] for run in runs]
    return joined(parts) if len(parts) > 1 else parts[0]


def _with_plain_tensors(contents: Contents, skeleton: Any, packed: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Each packed weight has a stand-in, of one element."""
    files, known = contents.tensors.files, skeleton.state_dict()
    plain = {key: x for key, x in contents.tensors.left.items() if not (packed and _is_unused(key, x, known))}
    for key, tensor in plain.items():
        if tensor.dtype not in FLOATS and (tensor.is_floating_point() or key.endswith(".weight")):
            raise Unreadable(f"{files[key]}: {key} is {tensor.dtype}, and the config does not say how it is quantized")
    stand_ins = {
        name: torch.zeros((), dtype=dtype).expand(known[name].shape if name in known else 1) for name in packed
    }
    with reading(contents.source, RuntimeError):
        model, found = type(skeleton).from_pretrained(
            None, config=contents.config, state_dict=plain | stand_ins, dtype=dtype, output_loading_info=True,
            generation_config=contents.generation_config, ignore_mismatched_sizes=True,
        )  # fmt: skip
    for key, shape, expected in sorted(found["mismatched_keys"])[:1]:
        place = files.get(key, contents.source)
        raise Unreadable(f"{place}: {key} has the shape {list(shape)}, and the model's config gives {list(expected)}")
    if missing := found["missing_keys"]:
        raise Unreadable(f"{contents.source} lacks weights that {type(model).__name__} needs: {listed(missing)}.")
    if packed and (spare := found["unexpected_keys"]):  # They may change what the quantized weights mean.
        place = files.get(min(spare), contents.source)
        raise Unreadable(
            f"{place}: neither {contents.method} nor {type(model).__name__} has a use for {listed(spare)}."
        )
    return model


def _is_unused(key: str, tensor: Tensor, known: Mapping[str, Tensor]) -> bool:
    """Some quantizers give every layer a bias, of zeros."""
    is_added_bias = key.endswith(".bias") and key not in known and key.removesuffix("bias") + "weight" in known
    return bool(_UNUSED.search(key)) or (is_added_bias and not tensor.any())


def _install_all(model: Any, packed: Mapping[str, _Packed]) -> None:
    orders: dict[bytes, Parameter] = {}  # Layers that share an input stay one stage if they share its order too.
    for name, sharers in sorted(holders(model, packed).items(), key=lambda item: item[0].endswith(LAST_PROJECTION)):
        weight, order = packed[name]
        if order is not None and order.dim() > 1 and len(sharers) > 1:
            raise ValueError(f"{name} is in activation order, which is not read for experts that are tied")
        shared = None if order is None else orders.setdefault(order.numpy().tobytes(), Parameter(order, False))
        for holder in sharers:
            install(model, holder, weight, shared)


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("A model with packed weights cannot be saved. Keep the checkpoint that it was loaded from.")


def listed(keys: Collection[str]) -> str:
    more = len(keys) - _SHOWN_KEYS
    return ", ".join(sorted(keys)[:_SHOWN_KEYS]) + (f" and {more} more" if more > 0 else "")
