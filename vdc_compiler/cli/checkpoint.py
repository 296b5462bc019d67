"""What a command's MODEL names: a shape, a folder, a file or a repository on the Hugging Face Hub."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from os.path import expanduser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.modeling_utils import get_state_dict_dtype, load_state_dict
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME, find_adapter_config_file

from ..checkpoints.assemble import assemble, listed, placed
from ..checkpoints.classes import model_class, named_class
from ..checkpoints.files import read_json
from ..checkpoints.readers import GPTQ_CONFIG_NAME, READERS, find_gguf, method_of, open_checkpoint, read_config
from ..decoding.hf.traceable import configs_of
from .errors import UsageError, failing_as
from .models import SHAPES, build, randomised

# Formats that transformers cannot load are listed too, so that such a folder is refused and not given random weights.
_WEIGHT_FILES = ("*.safetensors", "*model*.bin", "*.index.json", "*.gguf", "*.pt", "*.pth", "*.h5", "*.onnx")
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
_PYTORCH_ATTENTION = (None, "eager", "sdpa")
_PYTORCH_EXPERTS = (None, "auto", "eager", "batched_mm", "grouped_mm")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Any
    weights: str | None = None  # the folder or repository of the base model's weights
    adapter: str | None = None  # that of a PEFT adapter on top of them
    adapter_config: Any = None

    def build(self, dtype: torch.dtype | None, device: str) -> Any:
        """Without its weights, unless they are packed. The type defaults to the checkpoint's."""
        if self.is_packed:
            return self.load(dtype, device)
        model = build(deepcopy(self.config), dtype or self.dtype, device)
        if self.adapter:
            with failing_as(f"cannot add the adapter in {self.adapter}"), torch.device(device):
                model.add_adapter(deepcopy(self.adapter_config))
        return model.eval().requires_grad_(False)

    def randomised(self, dtype: torch.dtype | None, device: str) -> Any:
        """Packed weights are its own."""
        model = self.build(dtype, device)
        return model if self.is_packed or device == "meta" else randomised(model)

    def load(self, dtype: torch.dtype | None, device: str) -> Any:
        """With every weight from the checkpoint. The type defaults to the checkpoint's."""
        if self.weights is None:
            raise UsageError(f"{self.name} has no weights. Give a name on the Hugging Face Hub, or a folder with them.")
        if self.is_packed:
            with failing_as(f"cannot load {self.name}"):
                list(_use_pytorch_kernels((contents := open_checkpoint(self.weights)).config))
                return assemble(contents, dtype, torch.device(device)).requires_grad_(False)
        kind = model_class(self.config)
        with failing_as(f"cannot load {self.name}"), _without_adapter(self.weights) as source:
            model, found = kind.from_pretrained(
                source, config=deepcopy(self.config), dtype=dtype or "auto", output_loading_info=True
            )
            if (file := Path(source) / GENERATION_CONFIG_NAME).exists():  # transformers skips one that it cannot parse
                model.generation_config = read_json(file, file.name, None, GenerationConfig.from_pretrained)
            # transformers fills missing weights with random numbers. Spare ones mean that a guessed class is wrong.
            spare = found["unexpected_keys"]
            _require_match(self.weights, kind, found["missing_keys"], () if named_class(self.config) else spare)
            if spare:
                note(f"{kind.__name__} does not use {listed(spare)}.")
            if self.adapter:
                found = model.load_adapter(self.adapter, peft_config=deepcopy(self.adapter_config))
                _require_match(self.adapter, kind, found.missing_keys, found.unexpected_keys)
            return placed(model, device).eval().requires_grad_(False)

    def tokenizer(self) -> Any:
        """An adapter's folder may have its own. Given no files, transformers would make one with no vocabulary."""
        beside_adapter = self.adapter if self.adapter and _files(self.adapter, _TOKENIZER_FILES) else None
        source = beside_adapter or self.weights or self.name
        if Path(source).is_dir() and not _files(source, _TOKENIZER_FILES):
            raise UsageError(f"cannot load the tokenizer of {self.name}: {source} has none.")
        with failing_as(f"cannot load the tokenizer of {self.name}"):
            if self.quantization == "gguf":
                return AutoTokenizer.from_pretrained(Path(source).parent, gguf_file=Path(source).name)
            return AutoTokenizer.from_pretrained(source, config=self.config, trust_remote_code=False)

    def describe(self, model: Any) -> str:
        """The class and the type of a model that `build` or `load` has made."""
        parts = [f"{type(model).__name__} in {str(model.dtype).removeprefix('torch.')}"]
        if self.quantization:
            is_quantized = self.is_packed or getattr(model, "is_quantized", False)
            parts.append(f"quantized by {self.quantization}" if is_quantized else "not quantized")
        if self.adapter:
            parts.append(f"with a {self.adapter_config.peft_type.value} adapter")
        return ", ".join(parts)

    @property
    def dtype(self) -> torch.dtype:
        """Found without loading or downloading the weights."""
        if stated := self.config.dtype or self.config.get_text_config().dtype:
            return stated
        if self.weights is None:
            return torch.bfloat16
        for file in _files(self.weights, ["*.safetensors"])[:1]:
            with failing_as(f"cannot read {file}"):
                return get_state_dict_dtype(load_state_dict(str(file), map_location="meta"))
        return torch.float32  # what transformers saved before it began to state the type

    @property
    def quantization(self) -> str | None:
        """The method that its `quantization_config` or its files name."""
        for config in configs_of(self.config):
            if settings := getattr(config, "quantization_config", None):
                return method_of(settings)
        if self.weights and Path(self.weights).is_file():
            return "gguf"
        return "gptq" if self.weights and Path(self.weights, GPTQ_CONFIG_NAME).is_file() else None

    @property
    def is_packed(self) -> bool:
        """Whether `vdc_compiler.load` reads its weights. PEFT can add an adapter only to transformers' own layers."""
        return bool(self.weights and not self.adapter and self.quantization in (*READERS, "gguf"))


def note(text: str) -> None:
    print(f"vdc: note: {text}", file=sys.stderr)


def find_checkpoint(name: str, quiet: bool = False) -> Checkpoint:
    """Says on stderr where the model that it gives departs from what the configuration asks for."""
    checkpoint = _located(name)
    with failing_as(f"cannot read the model in {name}"):
        notes = [*_use_pytorch_kernels(checkpoint.config), *_check_class(checkpoint.config)]
        if (method := checkpoint.quantization) and not checkpoint.is_packed:
            notes.append(
                f"its quantization_config ({method}) applies only where its weights are loaded, and if transformers "
                "can use it here. A model with random weights or none is not quantized."
            )
    for text in () if quiet else notes:
        note(f"{name}: {text}")
    return checkpoint


def _located(name: str) -> Checkpoint:
    """A file or folder goes before a shape of the same name."""
    path = Path(expanduser(name))
    if name.lower() in SHAPES and not path.exists():
        return Checkpoint(name, SHAPES[name.lower()].config())
    source = str(path.parent) if path.name == ADAPTER_CONFIG_NAME else expanduser(name)
    if name.startswith((".", "/", "~")) and not path.exists():
        raise UsageError(f"there is no folder or file {name}.")
    unknown = f"{name!r} is no folder, no shape ({', '.join(SHAPES)}), and not on the Hub"
    with failing_as(f"cannot read the model in {name}" if path.exists() else unknown):
        adapter_file = None if Path(source).is_file() or find_gguf(source) else find_adapter_config_file(source)
        if adapter_file is None:
            return _base(name, source)
        from peft import PeftConfig

        settings = read_json(Path(adapter_file), ADAPTER_CONFIG_NAME, "peft_type", PeftConfig.from_pretrained)
    base = source if _files(source, _WEIGHT_FILES) else settings.base_model_name_or_path
    if not base:
        raise UsageError(f"the adapter in {name} names no `base_model_name_or_path`.")
    with failing_as(f"cannot read {base}, the base model of the adapter in {name}"):
        return replace(_base(name, expanduser(base)), adapter=source, adapter_config=settings)


def _base(name: str, source: str) -> Checkpoint:
    if gguf := find_gguf(source):
        return Checkpoint(name, open_checkpoint(gguf).config, str(gguf))
    if not (path := Path(source)).exists():
        return Checkpoint(name, AutoConfig.from_pretrained(source, trust_remote_code=False), source)
    config = read_config(path / CONFIG_NAME if path.is_dir() else path)
    config.name_or_path = source
    return Checkpoint(name, config, source if _files(source, _WEIGHT_FILES) else None)


def _files(folder: str, patterns: Collection[str]) -> list[Path]:
    """Leaves out an adapter's."""
    found = (file for pattern in patterns for file in Path(folder).glob(pattern))
    return [file for file in found if not file.name.startswith("adapter_")]


@contextmanager
def _without_adapter(source: str) -> Iterator[str]:
    """`from_pretrained` loads an adapter that lies beside the weights, and then reports only on the adapter's keys."""
    if not (Path(source) / ADAPTER_CONFIG_NAME).exists():
        yield source
        return
    with TemporaryDirectory() as folder:
        for file in _files(source, ["*"]):
            (Path(folder) / file.name).symlink_to(file.absolute())
        yield folder


def _use_pytorch_kernels(config: Any) -> Iterator[str]:
    """A named kernel would have to be installed or downloaded, and the decode step does not call it."""
    for part in configs_of(config):
        if (kernel := part._attn_implementation) not in _PYTORCH_ATTENTION:
            caps_scores = getattr(part.get_text_config(), "attn_logit_softcapping", None)  # SDPA would ignore the cap
            part._attn_implementation = "eager" if caps_scores else None
            yield f"PyTorch's own attention takes the place of {kernel!r}."
        if (kernel := part._experts_implementation) not in _PYTORCH_EXPERTS:
            part._experts_implementation = None
            yield f"PyTorch's own matmuls take the place of {kernel!r} for the experts."


def _check_class(config: Any) -> Iterator[str]:
    """An unknown class is either an old name of one in transformers, or the checkpoint's own code."""
    if config.architectures and not named_class(config):
        wanted, found = config.architectures[0], model_class(config).__name__
        yield f"transformers has no {wanted} for this model, so {found} takes its place."


def _require_match(source: str, kind: type, missing: Collection[str], spare: Collection[str]) -> None:
    if missing:
        raise UsageError(f"{source} lacks weights that {kind.__name__} needs: {listed(missing)}.")
    if spare:
        raise UsageError(f"{source} is not a {kind.__name__}, which has no place for {listed(spare)}.")
