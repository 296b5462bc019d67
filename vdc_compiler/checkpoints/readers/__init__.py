"""A reader for each format. Each finds its weights among a checkpoint's tensors, and repacks them exactly."""

import json
import re
from collections.abc import Callable, Mapping
from os import PathLike, fspath
from os.path import expanduser
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from ..contents import Contents, Quantized
from ..files import Tensors, Unreadable, find_file, read_json, reading, require_file
from . import bitsandbytes, compressed_tensors, floats, gptq

READERS: Mapping[str, Callable[[Tensors, Mapping[str, Any]], dict[str, Quantized]]] = {
    "gptq": gptq.find_gptq,
    "awq": gptq.find_awq,
    "compressed-tensors": compressed_tensors.find,
    "fp8": floats.find_fp8,
    "mxfp4": floats.find_mxfp4,
    "bitsandbytes": bitsandbytes.find,
}
"""By `quant_method`."""

GPTQ_CONFIG_NAME = "quantize_config.json"  # where early GPTQ checkpoints keep their settings


def open_checkpoint(name: str | PathLike[str]) -> Contents:
    source = expanduser(fspath(name))
    if file := find_gguf(source):
        from .gguf_file import open_gguf

        return open_gguf(gguf_shards(file))
    with reading(file := require_file(source, CONFIG_NAME)):
        config = read_config(file)
    settings = vars(config).pop("quantization_config", None) or vars(config.get_text_config()).pop(
        "quantization_config", None
    )
    if not settings and (apart := find_file(source, GPTQ_CONFIG_NAME)):
        with reading(file := apart, TypeError):
            settings = {"quant_method": "gptq"} | json.loads(file.read_bytes())
    if (method := method_of(settings) if settings else None) and method not in READERS:
        raise Unreadable(f"{file}: the quantization method {method!r} is not one of {', '.join(READERS)}")
    tensors = Tensors.of_safetensors(source)
    with reading(file):
        quantized = READERS[method](tensors, settings) if method else {}
    return Contents(source, config, _generation_config(source, config), tensors, quantized, method)


def read_config(file: Path) -> Any:
    return read_json(
        file, CONFIG_NAME, "model_type", lambda at: AutoConfig.from_pretrained(at, trust_remote_code=False)
    )


def method_of(settings: Mapping[str, Any]) -> str:
    return str(settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else "unnamed")).lower()


def find_gguf(source: str) -> Path | None:
    """A file, `owner/repository/file` on the Hub, or the one in a folder that holds no other model.

    Of a model in several files it gives the first, which has the settings and the tokenizer.
    """
    path = Path(source)
    if path.is_dir():
        files = [] if (path / CONFIG_NAME).exists() else sorted({gguf_shards(x)[0] for x in path.glob("*.gguf")})
        if len(files) > 1:
            raise Unreadable(f"{source} has several GGUF files. Name one: {', '.join(file.name for file in files)}")
        return files[0] if files else None
    if path.suffix.lower() != ".gguf":
        return None
    if path.is_file():
        return gguf_shards(path)[0]
    if path.is_absolute() or len(path.parts) < 3 or source.startswith(".") or path.parent.is_dir():
        raise Unreadable(f"there is no file {source}")
    first, *_ = (require_file("/".join(x.parts[:2]), "/".join(x.parts[2:])) for x in gguf_shards(path))
    return first


def gguf_shards(file: Path) -> list[Path]:
    """All files of its model, as `llama-gguf-split` names them."""
    if not (found := re.fullmatch(r"(.*)-\d{5}-of-((?!0{5})\d{5})(\.gguf)", file.name, re.IGNORECASE)):
        return [file]
    stem, count, suffix = found.groups()
    return [file.with_name(f"{stem}-{number + 1:05}-of-{count}{suffix}") for number in range(int(count))]


def _generation_config(source: str, config: Any) -> Any:
    if not (file := find_file(source, GENERATION_CONFIG_NAME)):
        return GenerationConfig.from_model_config(config)
    with reading(file):
        return read_json(file, GENERATION_CONFIG_NAME, None, GenerationConfig.from_pretrained)
