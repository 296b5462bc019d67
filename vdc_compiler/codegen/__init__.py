"""From a schedule to instruction streams, and to the CUDA that runs them."""

from .cuda import emit_cuda, standalone
from .encode import encode

__all__ = ["emit_cuda", "encode", "standalone"]
