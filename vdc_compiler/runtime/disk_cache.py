"""Compiled kernels and plans, kept between processes. An entry that is damaged or of another version is missing."""

import logging
import os
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

_VERSION = b"vdc-kernel-1"
_DIGEST_BYTES = sha256().digest_size

log = logging.getLogger("vdc_compiler")


def _path(key: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "vdc_compiler"
    return Path(os.environ.get("VDC_CACHE_DIR") or default) / f"{sha256(key.encode()).hexdigest()}.entry"


def _seal(key: str, content: bytes) -> bytes:
    return sha256(b"\0".join((_VERSION, key.encode(), content))).digest()


def read(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    content = entry[_DIGEST_BYTES:]
    return content if entry[:_DIGEST_BYTES] == _seal(key, content) else None


def write(key: str, content: bytes) -> None:
    path = _path(key)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:  # so that the entry appears whole or not at all
            draft = Path(folder) / path.name
            draft.write_bytes(_seal(key, content) + content)
            draft.replace(path)
    except OSError as error:
        log.warning("vdcores: the kernel was not cached (%s). Set VDC_CACHE_DIR to a folder with room.", error)
